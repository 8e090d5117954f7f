"""Compares a request with what the sweep's folder holds, to find the jobs that are still to run."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import msgspec

from domainbed_ext import datasets, plugins
from domainbed_ext.datasets.benchmarks.base import NotDownloaded, how_to_download
from domainbed_ext.datasets.loader.cached_dataset import cached_images
from domainbed_ext.errors import NeedsGpu, UserError, counted, examples
from domainbed_ext.runs.storage.states import State, state_of
from domainbed_ext.sweeping import claims, job_states, rounds, status
from domainbed_ext.sweeping.jobs import Job
from domainbed_ext.sweeping.launchers.base import Launcher
from domainbed_ext.sweeping.overview import Overview
from domainbed_ext.sweeping.planning.match_runs import RunMatcher
from domainbed_ext.sweeping.planning.planner import make_plans
from domainbed_ext.sweeping.planning.plans import load_all
from domainbed_ext.sweeping.planning.request import Request
from domainbed_ext.training.speed import feature_cache
from domainbed_ext.training.start import run_dataset
from domainbed_ext.training.start.config import RunConfig
from domainbed_ext.utils import log
from domainbed_ext.utils.garbage import collector_paused

# The folder, within a sweep's, to which the runs that are trained anew are moved.
SUPERSEDED = "superseded"


class Survey:
    """A request's plans and the states of their jobs. It writes nothing into the sweep's folder.

    Attributes:
        jobs: The distinct jobs, by folder.
        states: Their states, as they will be once the launch has moved `outdated` away and marked `to_stop`.
        missing: The jobs that are still to be trained.
        ready: Those of the missing jobs that need not wait for others.
        outdated: The reason why each run is to be trained anew, by its folder.
        to_stop: The folders of the unfinished runs that halving has dropped.
        halved: The searches that are halved.
        unreadable: The error of each dataset that cannot be read, by its name.
    """

    @collector_paused()
    def __init__(
        self,
        request: Request,
        sweep_dir: Path,
        launcher: Launcher | None = None,
        retrain_edited: bool = False,
        resubmit: bool = False,
    ) -> None:
        self.sweep_dir = sweep_dir
        self._data_dir = request.template.data_dir
        self._launcher = launcher
        self._retrain_edited = retrain_edited
        self._resubmit = resubmit
        self.unreadable: dict[str, UserError] = {}
        stored = load_all(sweep_dir) if request.scope.recipe else ()
        self.plans, self._explanation = make_plans(request, stored, self.unreadable)
        # Only a check, and a launch that trains, name the datasets of the unplanned tables later, with the others.
        if not (self.plans and launcher and launcher.TRAINS):
            self.check_datasets_are_there()
        for dataset in {job.args.dataset for plan in self.plans for job in plan.jobs}:
            datasets.get_dataset_class(dataset).check_output_dir(request.template.data_dir, sweep_dir)
        self.halved = rounds.halved_searches(self.plans) if request.options.get("halving") else []
        self._matcher = RunMatcher(self.plans, sweep_dir)
        self.unreadable |= self._matcher.unreadable
        self.refresh()

    @collector_paused()
    def refresh(self) -> None:
        """Reads the sweep's folder again."""
        self.jobs, self._changes, self._edits = self._matcher.match()
        self.states = job_states.states(self.jobs, self.sweep_dir)
        self._take_back_lost_jobs()
        self.outdated: dict[str, str] = {}
        if self._retrain_edited:
            edited = [folder for folder in self._edits if self.states[folder] not in job_states.LIVE]
            self._outdate(edited, "used code that has been edited since")

        next_steps, dropped = rounds.halve(self.halved, self.states, self.sweep_dir, self._matcher.metric_of)
        self.to_stop = [folder for folder in dropped if self.states[folder] in job_states.TO_LAUNCH]
        self.states |= dict.fromkeys(self.to_stop, State.STOPPED)
        missing = {folder for folder, state in self.states.items() if state in job_states.TO_LAUNCH} - dropped
        missing |= self._outdate_with_changed_parents(missing)
        to_make = [self.jobs[folder] for folder in missing]
        to_reselect = rounds.parents_of_another_metric(to_make, self.states, self.sweep_dir, self._matcher.metric_of)
        if to_reselect:
            self._outdate(to_reselect, "kept the model that another metric selected")
            missing.update(to_reselect)
            missing |= self._outdate_with_changed_parents(missing)

        self.missing = [job for folder, job in self.jobs.items() if folder in missing]
        halved_folders = {job.folder for search in self.halved for job in search.jobs.values()}
        self.ready: list[Job] = []
        for job in self.missing:
            if job.folder in next_steps:
                self.ready.append(job.with_args(stop_after=next_steps[job.folder]))
            elif job.folder not in halved_folders and rounds.can_start(job, self.states, missing):
                self.ready.append(job)

    @property
    def halved_lengths(self) -> dict[str, list[int]]:
        """The lengths that each job of a halved search may end up with, by its folder."""
        return {job.folder: search.lengths for search in self.halved for job in search.jobs.values()}

    @property
    def has_waiting_jobs(self) -> bool:
        """Whether some missing jobs cannot start until others have ended."""
        return len(self.ready) < len(self.missing)

    @property
    def has_further_rounds(self) -> bool:
        """Whether more jobs may become ready once those that are ready now have ended."""
        return bool(self.halved) or self.has_waiting_jobs

    def for_launcher(self, jobs: Iterable[Job]) -> list[Job]:
        """Returns copies of the jobs that hold all that another process needs to run them."""
        definitions: dict[tuple[str, str], bytes] = {}
        copies = []
        for job in jobs:
            kind = job.args.algorithm, job.args.dataset
            if kind not in definitions:
                definitions[kind] = plugins.pack(*kind)
            args = replace(job.args, output_dir=str(self.sweep_dir / job.folder))
            domains = self._matcher.domain_names(job)
            copies.append(msgspec.structs.replace(job, args=args, definitions=definitions[kind], domains=domains))
        return copies

    def report(self) -> None:
        """Logs how many jobs there are and why, and what a launch would do about them."""
        overview = Overview(self.jobs, self.missing, self.halved_lengths, self._matcher)
        lines = [str(overview), *self._explanation, *self._changes]
        repeated = sum(len(plan.jobs) for plan in self.plans) - len(self.jobs)
        if repeated:
            lines.append(f"Rows with the same settings share their runs, which saves {counted(repeated, 'job')}.")
        lines.append(status.tally(self.states))
        if State.ABANDONED in self.states.values():
            lines.append("DomainBed's unfinished runs cannot resume. Run delete_incomplete to have them trained anew.")
        if self._still_with_launcher:
            lines.append("Jobs that a launcher has queued are left alone. If it has lost them, add --resubmit.")
        for reason, count in Counter(self.outdated.values()).items():
            lines.append(f"{counted(count, 'run')} {reason}, and will move to {SUPERSEDED}/ and be made anew.")
        if self.halved:
            trained = sum(sum(search.lengths) for search in self.halved)
            whole = sum(len(search.jobs) * search.steps for search in self.halved)
            lines.append(f"Halving trains {trained / whole:.0%} of these searches' steps.")
        log.info("\n".join(lines))
        if self._edits and not self._retrain_edited:
            edited = examples(sorted({name for names in self._edits.values() for name in names}))
            log.warn(
                f"The source of a plugin has been edited since {counted(len(self._edits), 'run')} here began "
                f"({edited}). Tables mark them. If the edit changes results, --retrain_edited trains them anew."
            )

    def check_records(self) -> None:
        """Raises Damaged if halving or a derived job would read a finished run whose records are damaged."""
        folders = {job.folder for search in self.halved for job in search.jobs.values()}
        folders.update(parent for job in self.jobs.values() for parent in job.args.parents)
        rounds.check_records(folders, self.states, self.sweep_dir)

    def check_datasets_are_there(self) -> None:
        """Raises one UserError that names every dataset that cannot be read."""
        errors = dict(sorted(self.unreadable.items()))
        if len(set(map(str, errors.values()))) == 1:
            raise errors.popitem()[1]
        absent = [name for name, error in errors.items() if isinstance(error, NotDownloaded)]
        lines = [f"{name}: {error}" for name, error in errors.items() if name not in absent]
        if absent:
            root = Path(self._data_dir or "").expanduser()
            lines.append(f"These datasets are not in {root}: {', '.join(absent)}. {how_to_download(absent, root)}")
        if lines:
            raise UserError("\n".join(lines))

    def check_data_and_weights(self) -> None:
        """Builds each setting's algorithm and decodes the images, so that a mistake stops the launch."""
        rounds.check_parents_have_models(self.missing, self.states, self.sweep_dir)
        self._check_parents_share_a_split()
        to_decode = {}
        for job in self._one_job_per_setting():
            config = RunConfig.checked(job.args)
            hparams = config.hparams
            dataset = self._matcher.dataset(job)
            # Every domain that some job trains on must be large enough to split.
            targets = [set(other.args.test_envs) for other in self.missing if other.args.dataset == job.args.dataset]
            run_dataset.split_domains(replace(job.args, test_envs=sorted(set.intersection(*targets))), hparams, dataset)
            if isinstance(dataset, datasets.ImageDataset):
                to_decode[id(dataset)] = dataset
            with suppress(NeedsGpu):  # a login node has none
                feature_cache.is_cached(config.build_algorithm(dataset), dataset, hparams)
        for dataset in to_decode.values():
            cached_images(dataset, dataset.hparams["image_size"])

    def _check_parents_share_a_split(self) -> None:
        """Raises UserError if only some parents of a job split imbalanced classes each by itself."""
        for job in self.missing:
            given = {self.jobs[parent].args.overrides.get("class_balanced", "auto") for parent in job.args.parents}
            if "auto" in given and len(given) > 1 and self._matcher.is_imbalanced(job):
                raise UserError(
                    f'{job.description} is made from rows that differ in "class_balanced", and so in their split of '
                    "these imbalanced classes. Give them the same value."
                )

    def _one_job_per_setting(self) -> list[Job]:
        """Returns, of each setting's missing jobs, the one with the fewest sources and then the first sample."""
        trained = [job for job in self.missing if not job.parents]
        trained.sort(key=lambda job: (len(job.args.test_envs), -job.args.hparams_seed))
        last_by_setting = {(job.args.dataset, job.args.algorithm, job.kind_hparams): job for job in trained}
        return list(last_by_setting.values())

    def _take_back_lost_jobs(self) -> None:
        """Gives the jobs that a launcher took, and no longer has, the state that their folders show."""
        taken = claims.with_launchers(self.sweep_dir)
        jobs = [job for folder, job in self.jobs.items() if folder in taken and self.states[folder] is State.QUEUED]
        if self._resubmit:
            kept = []
        elif self._launcher and jobs:
            kept = list(self._launcher.queued(self.for_launcher(jobs)))
        else:
            kept = jobs
        self._still_with_launcher = {job.folder for job in kept}
        for job in jobs:
            if job.folder not in self._still_with_launcher:
                self.states[job.folder] = state_of(self.sweep_dir / job.folder)

    def _outdate_with_changed_parents(self, missing: set[str]) -> set[str]:
        changed = rounds.with_changed_parents(self.jobs, self.states, missing, self.sweep_dir)
        self._outdate(changed, "came from parents that have changed, or are about to")
        return set(changed)

    def _outdate(self, folders: list[str], reason: str) -> None:
        self.outdated |= dict.fromkeys(folders, reason)
        self.states |= dict.fromkeys(folders, State.NOT_STARTED)
