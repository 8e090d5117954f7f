"""The jobs of a sweep and their states, with what its plans and its launches' claims add to each folder's."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from domainbed_ext.errors import Damaged
from domainbed_ext.runs import folder as run_folder
from domainbed_ext.runs.states import State, reason, state_of
from domainbed_ext.sweeping import claims, slurm_queue
from domainbed_ext.sweeping.jobs import Job
from domainbed_ext.sweeping.planning import plans

TO_LAUNCH = (State.NOT_STARTED, State.INTERRUPTED, State.FAILED, State.STOPPED)
TO_DELETE = (State.INTERRUPTED, State.FAILED, State.ABANDONED)


def known_jobs(sweep_dir: Path) -> dict[str, Job]:
    """By folder: what was planned here, and what else has records, such as DomainBed's runs."""
    jobs = {job.folder: job for plan in plans.load_all(sweep_dir) for job in plan.jobs}
    for name in sorted(os.listdir(sweep_dir)) if sweep_dir.is_dir() else []:
        if name not in jobs:
            with suppress(Damaged):
                if header := run_folder.read_header(sweep_dir / name):
                    jobs[name] = Job(header.args, name, header.title, header.steps)
    return jobs


def states(folders: Iterable[str], sweep_dir: Path) -> dict[str, State]:
    claimed = claims.queued(sweep_dir)
    # A job that Slurm started and no longer has was killed, or crashed before it could say why.
    started = {
        name for name, job in claims.slurm_ids(sweep_dir).items() if slurm_queue.error_log(sweep_dir, job).exists()
    }
    started -= {name for name in started if (sweep_dir / name / run_folder.PAUSED).exists()}
    return {name: state_of(sweep_dir / name, name in claimed, name in started) for name in folders}


def reasons(folders: Iterable[str], sweep_dir: Path) -> dict[str, str]:
    """Why each of these jobs failed or diverged."""
    slurm_ids = claims.slurm_ids(sweep_dir)
    return {
        name: reason(sweep_dir / name)
        or (slurm_queue.last_words(sweep_dir, slurm_ids[name]) if name in slurm_ids else "")
        for name in folders
    }
