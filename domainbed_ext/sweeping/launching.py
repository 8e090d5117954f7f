"""`sweep launch` and `sweep delete_incomplete`, the two commands that change a sweep's folder."""

import shlex
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path

import msgspec

from domainbed_ext.errors import EXIT_FAILED, UserError, counted
from domainbed_ext.runs.storage import run_folder
from domainbed_ext.runs.storage.states import SETTLED, State
from domainbed_ext.sweeping import claims, job_states, rounds, status
from domainbed_ext.sweeping.jobs import Job
from domainbed_ext.sweeping.launchers.base import Launcher
from domainbed_ext.sweeping.planning import plans
from domainbed_ext.sweeping.planning.request import Request
from domainbed_ext.sweeping.result import SweepResult
from domainbed_ext.sweeping.survey import SUPERSEDED, Survey
from domainbed_ext.utils import files, log

# It is called before anything is written or deleted, and says whether to go on.
Confirm = Callable[[], bool]


def launch(survey: Survey, launcher: Launcher, confirm: Confirm) -> SweepResult:
    """Runs the survey's missing jobs, in as many rounds as halving and derived jobs need."""
    survey.report()
    if launcher.TRAINS:
        survey.check_datasets_are_there()
    log.info(f"About to launch {counted(len(survey.missing), 'job')}.")
    if survey.missing and not confirm():
        return SweepResult(survey.sweep_dir, survey.states, status.tally(survey.states))
    if not launcher.TRAINS:
        launcher.launch(survey.for_launcher(_jobs_to_print(survey)))
        return SweepResult(survey.sweep_dir, survey.states, status.tally(survey.states))
    survey.check_data_and_weights()
    return _Launch(survey, launcher).run()


def _jobs_to_print(survey: Survey) -> list[Job]:
    """Returns the jobs whose commands can be run in this order. Under halving, only the next round is known."""
    jobs = {job.folder: job for job in survey.ready}
    if not survey.halved:
        for job in rounds.in_lineage_order(survey.jobs):
            if survey.states[job.folder] in job_states.TO_LAUNCH:
                jobs[job.folder] = job
    return list(jobs.values())


class _Launch:
    """The rounds of one launch. Each job gets one try in each round of halving, so a failing job is not repeated."""

    def __init__(self, survey: Survey, launcher: Launcher) -> None:
        self._survey = survey
        self._launcher = launcher
        self._sweep_dir = survey.sweep_dir
        self._tried: set[tuple[str, int | None]] = set()

    def run(self) -> SweepResult:
        with self._launcher.over_rounds() if self._survey.has_further_rounds else nullcontext():
            while self._run_round() and self._survey.has_further_rounds:
                pass
        return self._result()

    def _run_round(self) -> bool:
        """Launches the jobs that can start now, and returns whether there were any."""
        with claims.deciding(self._sweep_dir):
            self._survey.refresh()
            if not self._tried:
                for plan in self._survey.plans:
                    plans.save(plan, self._sweep_dir)
            jobs = self._survey.for_launcher(job for job in self._startable_jobs() if not self._was_tried(job))
            self._tried.update((job.folder, job.args.stop_after) for job in jobs)
            self._prepare_folders(jobs)
            if not jobs:
                return False
            claim = claims.Claim(self._sweep_dir, [job.folder for job in jobs])
        try:
            self._hand_over(jobs, claim)
        finally:
            claim.release()
        return True

    def _was_tried(self, job: Job) -> bool:
        return (job.folder, job.args.stop_after) in self._tried

    def _startable_jobs(self) -> list[Job]:
        """Returns the ready jobs and, under Slurm, the derived jobs whose unfinished parents are all in its queue."""
        survey = self._survey
        jobs = list(survey.ready)
        if not self._launcher.ORDERS_JOBS or survey.halved:
            return jobs
        slurm_ids = claims.slurm_ids(self._sweep_dir)
        for job in survey.missing:
            awaited = [parent for parent in job.args.parents if survey.states[parent] not in SETTLED]
            if awaited and all(parent in slurm_ids and survey.states[parent] in job_states.LIVE for parent in awaited):
                jobs.append(msgspec.structs.replace(job, after=[slurm_ids[parent] for parent in awaited]))
        return jobs

    def _prepare_folders(self, jobs: Sequence[Job]) -> None:
        """Moves outdated runs away, marks those that halving has dropped, and clears how the jobs last ended."""
        superseded = self._sweep_dir / SUPERSEDED
        for folder in self._survey.outdated:
            superseded.mkdir(exist_ok=True)
            (self._sweep_dir / folder).rename(superseded / f"{folder}-{time.time_ns()}")
        for folder in self._survey.to_stop:
            files.write_text(self._sweep_dir / folder / run_folder.STOPPED, "Stopped early by successive halving.\n")
        for job in jobs:
            for mark in (run_folder.FAILED, run_folder.STOPPED):
                (self._sweep_dir / job.folder / mark).unlink(missing_ok=True)
        claims.forget(self._sweep_dir, [job.folder for job in jobs])

    def _hand_over(self, jobs: Sequence[Job], claim: claims.Claim) -> None:
        """Gives the jobs to the launcher. If that raises, the jobs without a Slurm id can be launched again."""
        for line in rounds.describe_round(self._survey.halved, jobs):
            log.info(line)
        batches_of_ids = self._launcher.launch(jobs)
        if batches_of_ids is not None:
            for slurm_ids in batches_of_ids:
                claim.hand_to_slurm(slurm_ids)
        elif not self._launcher.WAITS:
            claim.hand_to_launcher()

    def _result(self) -> SweepResult:
        survey = self._survey
        states = job_states.checked_states(survey.jobs, self._sweep_dir)
        lines = status.describe(survey.jobs, states, self._sweep_dir)
        exit_code = status.exit_code(states)
        unfinished = {folder for folder, state in states.items() if state in job_states.UNFINISHED}
        if self._launcher.WAITS:
            # A job that could not even write why it failed, on a full disk for example, is simply not done.
            if any(job.folder in unfinished and self._was_tried(job) for job in survey.ready):
                exit_code = EXIT_FAILED
        elif unfinished and survey.has_waiting_jobs:
            lines.append("Some jobs wait for others. Once those have ended, launch again with the same flags.")
        summary = "\n".join(lines)
        log.info(summary)
        folder = shlex.quote(str(self._sweep_dir))
        log.info(f"For the tables: python -m domainbed_ext.scripts.collect_results --input_dir {folder}")
        return SweepResult(self._sweep_dir, states, summary, exit_code)


def delete_incomplete(request: Request, sweep_dir: Path, confirm: Confirm) -> SweepResult:
    """Deletes the unfinished jobs that are neither running nor queued.

    These are the request's jobs or, if it names no recipe, dataset or algorithm, all jobs in the folder.
    """
    scope = request.scope
    if scope.recipe or scope.datasets or scope.algorithms:
        states = Survey(request, sweep_dir).states
    else:
        states = job_states.states(job_states.known_jobs(sweep_dir), sweep_dir)
    if not states:
        raise UserError(f"{sweep_dir} holds no sweep.")
    folders = _deletable(states)
    log.info(status.tally(states))
    log.info(f"About to delete {counted(len(folders), 'job')}, with the state to resume them from.")
    if not folders or not confirm():
        return SweepResult(sweep_dir, states, "Deleted 0 jobs.")
    with claims.deciding(sweep_dir):
        folders = _deletable(job_states.states(folders, sweep_dir))  # some may have been launched meanwhile
        claims.forget(sweep_dir, folders)
        for folder in folders:
            with suppress(FileNotFoundError):  # a job that Slurm could not start has no folder
                shutil.rmtree(sweep_dir / folder)
    summary = f"Deleted {counted(len(folders), 'job')}."
    log.info(summary)
    return SweepResult(sweep_dir, states | dict.fromkeys(folders, State.NOT_STARTED), summary)


def _deletable(states: dict[str, State]) -> list[str]:
    return [folder for folder, state in states.items() if state in job_states.TO_DELETE]
