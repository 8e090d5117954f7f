"""`sweep status`: how many jobs are in each state, why some failed, and the time left. It imports no torch."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from domainbed_ext.errors import EXIT_DIVERGED, EXIT_FAILED, UserError, counted, examples
from domainbed_ext.runs.run import Run, load
from domainbed_ext.runs.storage.states import SETTLED, State
from domainbed_ext.sweeping import job_states, time_left
from domainbed_ext.sweeping.jobs import Job
from domainbed_ext.sweeping.planning.plans import Plan
from domainbed_ext.sweeping.result import SweepResult
from domainbed_ext.utils import log

_JOBS_NAMED_PER_REASON = 3
_NEEDS_NO_TIME = (*SETTLED, State.ABANDONED, State.DAMAGED)


def show(sweep_dir: Path) -> SweepResult:
    """Logs and returns the state of every job in the sweep's folder."""
    jobs = job_states.known_jobs(sweep_dir)
    if not jobs:
        raise UserError(f"{sweep_dir} holds no sweep.")
    states = job_states.checked_states(jobs, sweep_dir)
    summary = "\n".join(describe(jobs, states, sweep_dir))
    log.info(summary)
    return SweepResult(sweep_dir, states, summary, exit_code(states))


def describe_sweep(
    sweep_dir: Path, launched: Sequence[Plan] | None = None, runs: Mapping[str, Run] | None = None
) -> list[str]:
    """Returns the lines of `sweep status`, or none for a folder without jobs.

    A caller that has already loaded the plans, or all runs by their folders, passes them, and they are not read again.
    """
    jobs = job_states.known_jobs(sweep_dir, launched, runs)
    return describe(jobs, job_states.checked_states(jobs, sweep_dir, runs), sweep_dir, runs) if jobs else []


def exit_code(states: Mapping[str, State]) -> int:
    if State.FAILED in states.values() or State.DAMAGED in states.values():
        return EXIT_FAILED
    return EXIT_DIVERGED if State.DIVERGED in states.values() else 0


def tally(states: Mapping[str, State]) -> str:
    """Counts the jobs in each state, as in "6 jobs: 4 done, 2 queued."."""
    counts = Counter(states.values())
    parts = [f"{counts[state]:,} {state}" for state in State if counts[state]]
    return f"{counted(len(states), 'job')}: {', '.join(parts)}."


def describe(
    jobs: Mapping[str, Job], states: Mapping[str, State], sweep_dir: Path, runs: Mapping[str, Run] | None = None
) -> list[str]:
    """Returns the lines that describe these jobs, whose states are given."""
    running = [jobs[folder] for folder, state in states.items() if state is State.RUNNING]
    remaining = [jobs[folder] for folder, state in states.items() if state not in _NEEDS_NO_TIME]
    estimate = _observe_runs(jobs, states, sweep_dir, runs) if remaining else time_left.TimeLeft()

    lines = [tally(states)]
    for job in running:
        lines.append(f"Running: {job.folder} ({job.description}), {estimate.steps_done(job):,} of {job.steps:,} steps")
    lines += _describe_bad_ends(jobs, states, sweep_dir)
    waiting = [job for job in remaining if _waits_for_parents(job, states)]
    if waiting:
        lines.append(
            f"{counted(len(waiting), 'derived job')} cannot be made yet: the runs to make them from are not done."
        )
    if remaining:
        at_once = max(1, len(running))
        time = estimate.describe(remaining, at_once)
        if time is None:
            lines.append("Time left: unknown until a run is past its first checkpoints.")
        else:
            lines.append(f"Time left: {time}, with {counted(at_once, 'job')} at a time.")
    return lines


def _describe_bad_ends(jobs: Mapping[str, Job], states: Mapping[str, State], sweep_dir: Path) -> list[str]:
    """Returns two lines for each reason for which jobs ended badly: the reason, and some of the jobs."""
    folders = [folder for folder, state in states.items() if state in (State.FAILED, State.DIVERGED, State.DAMAGED)]
    by_reason = defaultdict(list)
    for folder, reason in job_states.reasons(folders, sweep_dir).items():
        by_reason[states[folder], reason].append(f"{folder} ({jobs[folder].description})")
    lines = []
    for (state, reason), names in by_reason.items():
        lines += [f"{counted(len(names), 'job')} {state}: {reason}", f"  {examples(names, _JOBS_NAMED_PER_REASON)}"]
    damaged = [load(sweep_dir / folder)[0] for folder in folders if states[folder] is State.DAMAGED]
    if any(run and run.header.is_foreign for run in damaged):
        lines.append("If a damaged run was cut off, copy its folder again.")
    elif damaged:
        lines.append("Copy a damaged run's folder again, or delete it, and the next launch trains it anew.")
    return lines


def _waits_for_parents(job: Job, states: Mapping[str, State]) -> bool:
    has_unfinished_parents = any(states.get(parent) is not State.DONE for parent in job.args.parents)
    return states[job.folder] is State.NOT_STARTED and has_unfinished_parents


def _observe_runs(
    jobs: Mapping[str, Job], states: Mapping[str, State], sweep_dir: Path, runs: Mapping[str, Run] | None
) -> time_left.TimeLeft:
    """Returns an estimate that has seen every unfinished run, and a few finished ones of each kind."""
    estimate = time_left.TimeLeft()
    for folder, state in states.items():
        job = jobs[folder]
        if state is State.NOT_STARTED or (state in SETTLED and not estimate.needs_runs_like(job)):
            continue
        if runs is None:
            estimate.observe(job, time_left.read_records(sweep_dir / folder))
        elif folder in runs:
            estimate.observe(job, runs[folder].records)
    return estimate
