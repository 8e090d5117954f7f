"""Finds a sweep's jobs and their states. To what each folder shows, it adds what the plans and the claims say."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from domainbed_ext.errors import Damaged
from domainbed_ext.runs.header import RunHeader
from domainbed_ext.runs.metrics import ACCURACY
from domainbed_ext.runs.run import Run, load
from domainbed_ext.runs.storage import run_folder
from domainbed_ext.runs.storage.states import State, reason, state_of
from domainbed_ext.sweeping import claims, slurm_queue
from domainbed_ext.sweeping.jobs import Job
from domainbed_ext.sweeping.planning.plans import Plan, load_all

# A job in one of these states should end, but nobody is working on it.
UNFINISHED = (State.NOT_STARTED, State.INTERRUPTED, State.FAILED)
# The states of the jobs that `launch` and `delete_incomplete` act on.
TO_LAUNCH = (*UNFINISHED, State.STOPPED)
TO_DELETE = (State.INTERRUPTED, State.FAILED, State.ABANDONED)
# No command touches a job in one of these states.
LIVE = (State.QUEUED, State.RUNNING)


def known_jobs(
    sweep_dir: Path, plans: Sequence[Plan] | None = None, runs: Mapping[str, Run] | None = None
) -> dict[str, Job]:
    """Returns, by folder, the planned jobs and any other runs that have records, such as DomainBed's.

    A caller that has already loaded the sweep's plans or runs passes them, and they are not read again.
    """
    if plans is None:
        plans = load_all(sweep_dir)
    jobs = {job.folder: job for plan in plans for job in plan.jobs}
    if runs is None:
        headers = _read_headers(sweep_dir, skipped=jobs)
    else:
        headers = {folder: run.header for folder, run in runs.items() if folder not in jobs}
    return jobs | {folder: Job(header.args, folder, header.title, header.steps) for folder, header in headers.items()}


def states(folders: Iterable[str], sweep_dir: Path) -> dict[str, State]:
    """Returns the state of each of these jobs, by its folder."""
    queued, slurm_ids = claims.queued(sweep_dir), claims.slurm_ids(sweep_dir)
    by_folder = {}
    for folder in folders:
        state = state_of(sweep_dir / folder)
        if folder in queued and state not in (State.DONE, State.RUNNING, State.DIVERGED):
            state = State.QUEUED
        elif folder in slurm_ids and _has_died_on_its_node(sweep_dir, folder, slurm_ids[folder], state):
            state = State.FAILED
        by_folder[folder] = state
    return by_folder


def checked_states(jobs: Mapping[str, Job], sweep_dir: Path, runs: Mapping[str, Run] | None = None) -> dict[str, State]:
    """Returns the jobs' states, in which a job is not done if its records are cut off. `runs` are not read again."""
    by_folder = states(jobs, sweep_dir)
    for folder in [folder for folder, state in by_folder.items() if state is State.DONE]:
        if runs and folder in runs:
            by_folder[folder] = runs[folder].state
        elif not run_folder.ends_at(sweep_dir / folder, jobs[folder].steps - 1):
            by_folder[folder] = load(sweep_dir / folder, ACCURACY)[1]
    return by_folder


def reasons(folders: Iterable[str], sweep_dir: Path) -> dict[str, str]:
    """Returns why each of these jobs failed, diverged or is damaged, by its folder."""
    slurm_ids = claims.slurm_ids(sweep_dir)
    by_folder = {}
    for folder in folders:
        is_marked_done = state_of(sweep_dir / folder) is State.DONE
        by_folder[folder] = load(sweep_dir / folder)[2] if is_marked_done else reason(sweep_dir / folder)
        if not by_folder[folder] and folder in slurm_ids:
            by_folder[folder] = slurm_queue.end_of_log(sweep_dir, slurm_ids[folder])
    return by_folder


def _has_died_on_its_node(sweep_dir: Path, folder: str, job_id: str, state: State) -> bool:
    """Says whether a job that Slurm no longer has was killed, or crashed before it could say why."""
    has_started = slurm_queue.error_log(sweep_dir, job_id).exists()
    has_paused = (sweep_dir / folder / run_folder.PAUSED).exists()
    return has_started and not has_paused and state in (State.NOT_STARTED, State.INTERRUPTED)


def _read_headers(sweep_dir: Path, skipped: Collection[str]) -> dict[str, RunHeader]:
    present = sorted(os.listdir(sweep_dir)) if sweep_dir.is_dir() else []
    headers = {}
    for folder in present:
        if folder in skipped:
            continue
        with suppress(Damaged):
            header = run_folder.read_header(sweep_dir / folder)
            if header:
                headers[folder] = header
    return headers
