"""`sweep launch` and `sweep delete_incomplete`."""

import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from domainbed_ext import datasets, plugins
from domainbed_ext.datasets.loader import batches
from domainbed_ext.errors import NeedsGpu, UserError, counted
from domainbed_ext.runs import folder as run_folder
from domainbed_ext.runs import halving
from domainbed_ext.runs.states import SETTLED, State
from domainbed_ext.sweeping import claims, rounds, status
from domainbed_ext.sweeping import job_states as states
from domainbed_ext.sweeping.jobs import Job
from domainbed_ext.sweeping.launchers.base import Launcher
from domainbed_ext.sweeping.planning import plans
from domainbed_ext.sweeping.planning.match_runs import Locator
from domainbed_ext.sweeping.planning.planner import make_plans
from domainbed_ext.sweeping.planning.request import Request
from domainbed_ext.training import setup
from domainbed_ext.training.config import RunConfig
from domainbed_ext.training.speed import feature_cache
from domainbed_ext.utils import files, log
from domainbed_ext.utils.garbage import collector_paused

# Asked before anything is written or deleted.
Confirm = Callable[[], bool]
# In a sweep's folder: the runs that were trained anew.
SUPERSEDED = "superseded"


@dataclass(frozen=True)
class SweepResult:
    """How a launch ended.

    Attributes:
        folder: The sweep's folder.
        states: By the name of each job's folder.
        summary: What `sweep status` would say.
        failed: Whether a job that was to run is not done, for any cause but divergence.
    """

    folder: Path
    states: dict[str, State]
    summary: str = ""
    failed: bool = False


class Survey:
    """A request's plans, set against what the sweep's folder holds. It writes nothing there."""

    @collector_paused()
    def __init__(self, request: Request, sweep_dir: Path, needs_data: bool, launcher: Launcher | None = None) -> None:
        self.sweep_dir, self._request, self._launcher = sweep_dir, request, launcher
        self.plans, self._explanation = make_plans(request, plans.load_all(sweep_dir) if request.recipe else ())
        for dataset in {job.args.dataset for plan in self.plans for job in plan.jobs}:
            datasets.get_dataset_class(dataset).check_output_dir(request.template.data_dir, sweep_dir)
        self.halved = rounds.halved_cells(self.plans) if request.search.get("halving") else []
        self._locator = Locator(self.plans, sweep_dir, needs_data)
        self.refresh()

    @collector_paused()
    def refresh(self) -> None:
        """`missing` is all that is still to be trained, and `ready` what of that need not wait for other jobs."""
        self.jobs = self._locator.locate()
        self.states = states.states(self.jobs, self.sweep_dir)
        edited = self._locator.edited if self._request.retrain_edited else ()
        self.outdated = [name for name in edited if self.states[name] not in (State.RUNNING, State.QUEUED)]
        self._marked = [
            name for name, state in self.states.items() if state is State.QUEUED and self._mark(name).exists()
        ]
        self._lost = self._no_longer_queued(self._marked)
        self.states |= dict.fromkeys(self.outdated, State.NOT_STARTED) | dict.fromkeys(self._lost, State.INTERRUPTED)
        turns, dropped = rounds.halve(self.halved, self.states, self.sweep_dir)
        self.stopped = [name for name in dropped if self.states[name] in states.TO_LAUNCH]
        self.states |= dict.fromkeys(self.stopped, State.STOPPED)
        missing = {name for name, state in self.states.items() if state in states.TO_LAUNCH} - dropped
        changed = rounds.with_changed_parents(self.jobs, self.states, missing, self.sweep_dir)
        self.outdated += changed
        self.states |= dict.fromkeys(changed, State.NOT_STARTED)
        missing.update(changed)
        self.missing = [job for name, job in self.jobs.items() if name in missing]
        waiting = {job.folder for cell in self.halved for job in cell.jobs.values()} - turns.keys()
        self.ready = [
            rounds.stopping_after(job, turns[job.folder]) if job.folder in turns else job
            for job in self.missing
            if job.folder not in waiting and rounds.can_start(job, self.states, missing)
        ]

    @property
    def has_further_rounds(self) -> bool:
        """Whether more jobs may become ready once those that are ready now have ended."""
        return bool(self.halved) or len(self.ready) < len(self.missing)

    def _mark(self, name: str) -> Path:
        return self.sweep_dir / name / run_folder.QUEUED

    def _no_longer_queued(self, names: list[str]) -> list[str]:
        if not names or self._request.resubmit or self._launcher is None:
            return names if self._request.resubmit else []
        kept = {job.folder for job in self._launcher.queued(_ready([self.jobs[n] for n in names], self.sweep_dir))}
        return [name for name in names if name not in kept]

    def report(self) -> None:
        lines = [*self._explanation, *self._locator.changes]
        if shared := sum(len(plan.jobs) for plan in self.plans) - len(self.jobs):
            lines.append(f"{counted(shared, 'job')} of these repeat others, and are trained once.")
        lines.append(status.tally(self.states))
        if State.ABANDONED in self.states.values():
            lines.append("DomainBed's unfinished runs cannot resume. Run delete_incomplete to have them trained anew.")
        if len(self._marked) > len(self._lost):
            lines.append("Jobs that a launcher has queued are left alone. If it has lost them, add --resubmit.")
        if self.outdated:
            lines.append(
                f"{counted(len(self.outdated), 'run')} of edited code or changed parents will move to {SUPERSEDED}/."
            )
        if self.halved:
            steps = [(len(cell.jobs), next(iter(cell.jobs.values())).steps, cell.rungs) for cell in self.halved]
            share = sum(sum(halving.lengths(*cell)) for cell in steps) / sum(count * each for count, each, _ in steps)
            lines.append(f"Halving trains {share:.0%} of these searches' steps.")
        log.info("\n".join(lines))
        for warning in [] if self._request.retrain_edited else self._locator.warnings:
            log.warn(warning)

    def check_data_and_weights(self) -> None:
        """Decodes the images and builds each setting's algorithm, so that a mistake stops the launch."""
        rounds.check_parents_have_models(self.missing, self.states, self.sweep_dir)
        decoded = set()
        # Of each setting, the job with the fewest sources and the first draw.
        ordered = sorted(
            (job for job in self.missing if not job.parents),
            key=lambda job: (len(job.args.test_envs), -job.args.hparams_seed),
        )
        for job in {(j.args.dataset, j.args.algorithm, j.args.hparams): j for j in ordered}.values():
            config = RunConfig.checked(job.args)
            hparams = config.hparams
            dataset = self._locator.dataset(job.args, hparams)
            targets = [set(other.args.test_envs) for other in self.missing if other.args.dataset == job.args.dataset]
            never_sources = sorted(set.intersection(*targets))
            setup.split_domains(replace(job.args, test_envs=never_sources), hparams, dataset)
            if isinstance(dataset, datasets.ImageDataset) and id(dataset) not in decoded:
                decoded.add(id(dataset))
                batches.cached_images(dataset, hparams["image_size"])
            with suppress(NeedsGpu):  # a login node has none
                feature_cache.is_cached(config.build_algorithm(dataset), dataset, hparams)


def launch(request: Request, sweep_dir: Path, launcher: Launcher, confirm: Confirm | None = None) -> SweepResult:
    """Runs what is missing."""
    launcher.check(request.template)
    survey = Survey(request, sweep_dir, launcher.TRAINS, launcher)
    survey.report()
    log.info(f"About to launch {counted(len(survey.missing), 'job')}.")
    if survey.missing and confirm and not confirm():
        return SweepResult(sweep_dir, survey.states)
    if not launcher.TRAINS:
        derived = [] if survey.halved else rounds.in_lineage_order(survey.jobs)
        printed = {job.folder: job for job in survey.ready}
        printed |= {job.folder: job for job in derived if survey.states[job.folder] in states.TO_LAUNCH}
        launcher.launch(_ready(list(printed.values()), sweep_dir))
        return SweepResult(sweep_dir, survey.states)
    survey.check_data_and_weights()
    # A job has one try at each rung, so that one that fails ends the launch.
    tried: set[tuple[str, int | None]] = set()
    with launcher.over_rounds() if survey.has_further_rounds else nullcontext():
        while _launch_round(survey, launcher, tried) and survey.has_further_rounds:
            pass
    found = states.states(survey.jobs, sweep_dir)
    lines = status.describe(survey.jobs, found, sweep_dir)
    left = [name for name, state in found.items() if state in states.TO_LAUNCH and state is not State.STOPPED]
    if left and not launcher.WAITS and len(survey.ready) < len(survey.missing):
        lines.append("Some jobs wait for others. Once those have ended, launch again with the same flags.")
    log.info(summary := "\n".join(lines))
    # A job that could not even write why it failed, on a full disk say, is simply not done.
    unfinished = launcher.WAITS and any(
        (job.folder, job.args.stop_after) in tried for job in survey.ready if job.folder in left
    )
    return SweepResult(sweep_dir, found, summary, unfinished or State.FAILED in found.values())


def _launch_round(survey: Survey, launcher: Launcher, tried: set[tuple[str, int | None]]) -> bool:
    """Launches the jobs that can start now. Returns whether there were any."""
    sweep_dir = survey.sweep_dir
    with claims.deciding(sweep_dir):
        survey.refresh()
        startable = survey.ready + (_behind_slurm_jobs(survey) if launcher.ORDERS_JOBS and not survey.halved else [])
        jobs = [job for job in startable if (job.folder, job.args.stop_after) not in tried]
        if not tried:
            for plan in survey.plans:
                plans.save(plan, sweep_dir)
        tried.update((job.folder, job.args.stop_after) for job in jobs)
        for name in survey.outdated:
            (sweep_dir / SUPERSEDED).mkdir(exist_ok=True)
            (sweep_dir / name).rename(sweep_dir / SUPERSEDED / f"{name}-{time.time_ns()}")
        for name in survey.stopped:
            files.write_text(sweep_dir / name / run_folder.STOPPED, "Stopped early by successive halving.\n")
        ready, names = _ready(jobs, sweep_dir), [job.folder for job in jobs]
        for name in names:
            for note in (run_folder.FAILED, run_folder.QUEUED, run_folder.STOPPED):
                (sweep_dir / name / note).unlink(missing_ok=True)
        claims.forget_slurm_ids(sweep_dir, names)
        claim = claims.Claim(sweep_dir, names)
    try:
        _hand_over(ready, launcher, claim, sweep_dir)
    finally:
        claim.release()
    return bool(jobs)


def _behind_slurm_jobs(survey: Survey) -> list[Job]:
    """The derived jobs whose unfinished parents are all with Slurm."""
    found, submitted = [], claims.slurm_ids(survey.sweep_dir)
    for job in survey.missing:
        awaited = [name for name in job.args.parents if survey.states[name] not in SETTLED]
        with_slurm = (name in submitted and survey.states[name] in (State.QUEUED, State.RUNNING) for name in awaited)
        if awaited and all(with_slurm):
            found.append(msgspec.structs.replace(job, after=[submitted[name] for name in awaited]))
    return found


def _hand_over(jobs: Sequence[Job], launcher: Launcher, claim: claims.Claim, sweep_dir: Path) -> None:
    """A job removes its own mark when it starts, which may be before the launcher returns."""
    marked = jobs if launcher.MARKS_JOBS and not launcher.WAITS else ()
    marks = {job.folder: sweep_dir / job.folder / run_folder.QUEUED for job in marked}
    for mark in marks.values():
        files.write_text(mark, "")
    try:
        for slurm_ids in (launcher.launch(jobs) if jobs else None) or ():
            claim.hand_to_slurm(slurm_ids)
            for name in marks.keys() & slurm_ids.keys():
                marks.pop(name).unlink(missing_ok=True)
    except BaseException:
        # It cannot be known which were submitted, and a job that runs twice does no harm.
        for mark in marks.values():
            mark.unlink(missing_ok=True)
        raise


def delete_incomplete(request: Request, sweep_dir: Path, confirm: Confirm | None = None) -> None:
    """Deletes unfinished jobs that are neither running nor queued: the flags' jobs, or all if they name none."""
    if request.recipe or request.datasets or request.algorithms:
        found = Survey(request, sweep_dir, needs_data=False).states
    else:
        found = states.states(states.known_jobs(sweep_dir), sweep_dir)
    if not found:
        raise UserError(f"{sweep_dir} holds no sweep.")
    doomed = [name for name, state in found.items() if state in states.TO_DELETE]
    log.info(
        f"{status.tally(found)}\nAbout to delete {counted(len(doomed), 'job')}, with the state to resume them from."
    )
    if doomed and (confirm is None or confirm()):
        with claims.deciding(sweep_dir):
            doomed = [name for name, state in states.states(doomed, sweep_dir).items() if state in states.TO_DELETE]
            claims.forget_slurm_ids(sweep_dir, doomed)
            for name in doomed:
                with suppress(FileNotFoundError):  # a job that Slurm could not start has no folder
                    shutil.rmtree(sweep_dir / name)
        log.info(f"Deleted {counted(len(doomed), 'job')}.")


def _ready(jobs: Sequence[Job], sweep_dir: Path) -> list[Job]:
    """With all that another process needs to run them."""
    packed = {kind: plugins.pack(*kind) for kind in {(job.args.algorithm, job.args.dataset) for job in jobs}}
    return [
        msgspec.structs.replace(
            job,
            args=replace(job.args, output_dir=str(sweep_dir / job.folder)),
            definitions=packed[job.args.algorithm, job.args.dataset],
        )
        for job in jobs
    ]
