"""`sweep status`: counts, reasons for failures, and the time left."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path

from domainbed_ext.errors import EXIT_DIVERGED, EXIT_FAILED, Damaged, UserError, counted, examples
from domainbed_ext.runs import folder as run_folder
from domainbed_ext.runs.states import SETTLED, State
from domainbed_ext.sweeping import job_states
from domainbed_ext.sweeping.jobs import Job
from domainbed_ext.utils import log
from domainbed_ext.utils.progress import duration

_RUNS_TIMED_PER_KIND = 5


def show(sweep_dir: Path) -> int:
    jobs = job_states.known_jobs(sweep_dir)
    if not jobs:
        raise UserError(f"{sweep_dir} holds no sweep.")
    found = job_states.states(jobs, sweep_dir)
    log.info("\n".join(describe(jobs, found, sweep_dir)))
    return exit_code(found)


def exit_code(found: Mapping[str, State]) -> int:
    present = set(found.values())
    return EXIT_FAILED if State.FAILED in present else EXIT_DIVERGED if State.DIVERGED in present else 0


def tally(found: Mapping[str, State]) -> str:
    counts = Counter(found.values())
    return f"{counted(len(found), 'job')}: " + ", ".join(f"{counts[s]:,} {s}" for s in State if counts[s]) + "."


def describe(jobs: Mapping[str, Job], found: Mapping[str, State], sweep_dir: Path) -> list[str]:
    lines = [tally(found)]
    reasons = job_states.reasons([name for name in found if found[name] in (State.FAILED, State.DIVERGED)], sweep_dir)
    by_reason = defaultdict(list)
    for name, state in found.items():
        if state == State.RUNNING:
            done = _progress(sweep_dir / name)[0]
            lines.append(f"Running: {name} ({jobs[name].description}), {done:,} of {jobs[name].steps:,} steps")
        elif name in reasons:
            by_reason[state, reasons[name]].append(f"{name} ({jobs[name].description})")
    for (state, reason), names in by_reason.items():
        lines += [f"{counted(len(names), 'job')} {state}: {reason}", f"  {examples(names, 3)}"]
    unstarted = [jobs[name] for name, state in found.items() if state is State.NOT_STARTED]
    if waiting := sum(any(found.get(name) is not State.DONE for name in job.args.parents) for job in unstarted):
        lines.append(f"{counted(waiting, 'derived job')} cannot be made yet: the runs to make them from are not done.")
    return lines + _time_left(jobs, found, sweep_dir)


def _progress(folder: Path) -> tuple[int, float]:
    """Steps taken and seconds spent. DomainBed's records give the steps' time alone."""
    try:
        last = run_folder.read_records(folder)[1][-1]
    except (OSError, Damaged):
        return 0, 0.0
    return last["step"] + 1, last.get("elapsed", last.get("step_time", 0) * (last["step"] + 1))


def _time_left(jobs: Mapping[str, Job], found: Mapping[str, State], sweep_dir: Path) -> list[str]:
    """From the seconds per step of runs on the same dataset, with the same algorithm where there are any."""
    waiting = [name for name, state in found.items() if state not in (*SETTLED, State.ABANDONED)]
    if not waiting:
        return []
    rates: dict[tuple[str, str], list[float]] = defaultdict(list)
    steps_done = {}
    for name, state in found.items():
        title, algorithm = jobs[name].title, jobs[name].args.algorithm
        sampled = state == State.DONE and len(rates[title, algorithm]) < _RUNS_TIMED_PER_KIND
        if sampled or state in (State.RUNNING, State.INTERRUPTED):
            steps_done[name], seconds = _progress(sweep_dir / name)
            if steps_done[name] > 1:
                rates[title, algorithm].append(seconds / steps_done[name])
                rates[title, ""].append(seconds / steps_done[name])
    means = {kind: statistics.fmean(values) for kind, values in rates.items() if values}
    total, untimed = 0.0, 0
    for name in waiting:
        job = jobs[name]
        rate = means.get((job.title, job.args.algorithm), means.get((job.title, "")))
        untimed += rate is None
        total += (rate or 0) * (job.steps - steps_done.get(name, 0))
    if untimed == len(waiting):
        return ["Time left: unknown until a run is past its first checkpoints."]
    parallel = max(1, sum(state == State.RUNNING for state in found.values()))
    rest = f", plus {counted(untimed, 'job')} on data with no timed run" if untimed else ""
    return [f"Time left: about {duration(total / parallel)} with {counted(parallel, 'job')} at a time{rest}."]
