"""Estimates the time that a sweep's jobs still need. `status`, the launchers and `check` all ask here."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from domainbed_ext.errors import Damaged, counted
from domainbed_ext.runs.records import Record, seconds_per_step
from domainbed_ext.runs.storage import run_folder
from domainbed_ext.sweeping.jobs import Job
from domainbed_ext.utils.progress import duration

# So many finished runs of a dataset and algorithm show their pace well enough.
_RUNS_TIMED_PER_KIND = 5


def seconds_for(job_seconds: Sequence[float], at_once: int) -> float:
    """Returns how long jobs of these lengths take with `at_once` side by side, which is no less than the longest."""
    return max(sum(job_seconds) / at_once, max(job_seconds, default=0))


def read_records(folder: Path) -> list[Record]:
    """Returns a run's records, or none if it has not written any that can be read."""
    try:
        _, records = run_folder.read_records(folder)
    except (OSError, Damaged):
        return []
    return records


class TimeLeft:
    """Learns the pace of runs from their records, and applies it to the jobs that remain.

    A job gets the pace of the runs of its algorithm on its dataset or, failing that, of all runs on its dataset.
    """

    def __init__(self) -> None:
        # The seconds per step, by the data's title and the algorithm. The algorithm None stands for all.
        self._paces: dict[tuple[str, str | None], list[float]] = defaultdict(list)
        self._steps_done: dict[str, int] = {}

    def needs_runs_like(self, job: Job) -> bool:
        """Says whether another finished run of the job's kind would still improve the estimate."""
        return len(self._paces[job.title, job.args.algorithm]) < _RUNS_TIMED_PER_KIND

    def observe(self, job: Job, records: Sequence[Record]) -> None:
        """Notes how far a job has come, and at what pace."""
        if not records:
            return
        self._steps_done[job.folder] = records[-1]["step"] + 1
        pace = seconds_per_step(records)
        if pace is not None:
            self._paces[job.title, job.args.algorithm].append(pace)
            self._paces[job.title, None].append(pace)

    def steps_done(self, job: Job) -> int:
        return self._steps_done.get(job.folder, 0)

    def describe(self, jobs: Iterable[Job], at_once: int) -> str | None:
        """Says how long the jobs will take, as in "about 12:30". Returns None if no run like them has been timed."""
        mean_paces = {kind: statistics.fmean(paces) for kind, paces in self._paces.items() if paces}
        job_seconds, untimed = [], 0
        for job in jobs:
            pace = mean_paces.get((job.title, job.args.algorithm), mean_paces.get((job.title, None)))
            if pace is None:
                untimed += 1
                continue
            steps = job.steps if job.args.stop_after is None else job.args.stop_after + 1
            job_seconds.append(pace * max(0, steps - self.steps_done(job)))
        if not job_seconds:
            return None
        text = f"about {duration(seconds_for(job_seconds, at_once))}"
        if untimed:
            text += f", plus {counted(untimed, 'job')} on data with no timed run"
        return text
