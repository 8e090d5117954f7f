"""Matches planned jobs to the runs that a sweep's folder already holds, by their identity."""

import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from domainbed_ext import algorithms, datasets
from domainbed_ext.datasets import MultipleDomainDataset, balance
from domainbed_ext.errors import Damaged, UserError, counted
from domainbed_ext.hparam import Hparams
from domainbed_ext.runs import metrics, older_runs
from domainbed_ext.runs.arguments import TrainArgs
from domainbed_ext.runs.header import RunHeader
from domainbed_ext.runs.identity import DataFingerprints, Identity
from domainbed_ext.runs.storage import run_folder
from domainbed_ext.runs.storage.states import SETTLED, state_of
from domainbed_ext.sweeping.jobs import Job, in_launch_order
from domainbed_ext.sweeping.planning.plans import Plan, kind_of, load_all
from domainbed_ext.training.start import fingerprints, run_dataset
from domainbed_ext.training.start.config import RunConfig
from domainbed_ext.utils import plugin_code


class Matches(NamedTuple):
    """The outcome of matching."""

    # The distinct jobs, by folder and in the order of launching.
    jobs: dict[str, Job]
    # Sentences on the jobs that ran here with the same options before, and are now other runs.
    changes: list[str]
    # What has been edited in a plugin since a run began, by the run's folder.
    edits: dict[str, list[str]]


class _PlannedJob(NamedTuple):
    job: Job
    # The name that DomainBed would give its folder.
    usual_folder: str
    identity: Identity


class _Resolved(NamedTuple):
    """What the jobs of one setting and sample share."""

    config: RunConfig
    # None if the data cannot be read.
    dataset: MultipleDomainDataset | None
    data: DataFingerprints


class RunMatcher:
    """Finds each job's folder. It also completes the plans with the data's fingerprints and the plugins' code.

    Attributes:
        unreadable: The error of each dataset that cannot be read, by its name. It is taken to be the data of any run.
    """

    def __init__(self, plans: Sequence[Plan], sweep_dir: Path) -> None:
        self._plans = plans
        self._sweep_dir = sweep_dir
        self.unreadable: dict[str, UserError] = {}
        self._datasets: dict[str, tuple[MultipleDomainDataset | None, DataFingerprints]] = {}
        self._resolved: dict[tuple[object, ...], _Resolved] = {}
        self._acting: dict[tuple[object, ...], frozenset[str]] = {}
        self._headers: dict[str, RunHeader] = {}
        self._code: dict[str, plugin_code.PluginCode] = {}
        self._planned: list[_PlannedJob] = []
        for job in in_launch_order(job for plan in plans for job in plan.jobs):
            config, _, data = self._resolve(job.args)
            identity = Identity.of(job.args, config.setting, data)
            job.digest = identity.digest
            self._planned.append(_PlannedJob(job, job.folder, identity))
        for plan in plans:
            self._complete(plan)

    def match(self) -> Matches:
        """Points each job at its folder, as the sweep is now."""
        self._read_headers()
        folders_by_place = defaultdict(list)
        for folder, header in self._headers.items():
            folders_by_place[header.identity.place].append(folder)
        new_folders = _NewFolders(self._sweep_dir, self._headers)
        changes: Counter[str] = Counter()
        edits = {}
        for job, usual_folder, identity in self._planned:
            folders = folders_by_place[identity.place]
            if folders:
                identity = msgspec.structs.replace(identity, acting=self._acting_defaults(job.args))
            differences = {folder: identity.differences(self._headers[folder].identity) for folder in folders}
            same_runs = [folder for folder in folders if not differences[folder]]
            same_runs = same_runs or [folder for folder in folders if self._resumes_as_it_began(job, folder)]
            if same_runs:
                job.folder = max(same_runs, key=self._is_done) if len(same_runs) > 1 else same_runs[0]
                edited = self._code_of(job.args).edits_since(self._headers[job.folder].plugin_code)
                if edited:
                    edits[job.folder] = edited
            else:
                job.folder = new_folders.name_for(job.digest or "", usual_folder)
                changes.update(self._changes(job, differences))
        for plan in self._plans:
            for job in plan.jobs:
                job.args.parents = list(dict.fromkeys(plan.jobs[position].folder for position in job.parents))
        sentences = [
            f"{counted(count, 'job')} ran here with these flags before, but now {change}."
            for change, count in changes.items()
        ]
        return Matches({planned.job.folder: planned.job for planned in self._planned}, sentences, edits)

    def config_of(self, job: Job) -> RunConfig:
        """Returns the settings that a job shares with those of other targets."""
        return self._resolve(job.args).config

    def dataset(self, job: Job) -> MultipleDomainDataset:
        """Returns a job's dataset, which is loaded once for all jobs that share it."""
        dataset = self._resolve(job.args).dataset
        assert dataset is not None
        return dataset

    def domain_names(self, job: Job) -> list[str]:
        """Returns the names of a job's domains, if they come from its files and those can be read."""
        dataset = self._resolve(job.args).dataset
        return [domain.name for domain in dataset.index.domains] if isinstance(dataset, datasets.ImageDataset) else []

    def is_imbalanced(self, job: Job) -> bool:
        dataset = self._resolve(job.args).dataset
        return dataset is not None and balance.is_imbalanced(dataset, job.args.test_envs)

    def metric_of(self, job: Job) -> metrics.Metric:
        """Returns the metric that a job selects by."""
        default = metrics.BALANCED_ACCURACY if self.is_imbalanced(job) else metrics.ACCURACY
        return metrics.get_metric(job.args.metric or default)

    def _complete(self, plan: Plan) -> None:
        code = {kind_of(job.args): self._code_of(job.args) for job in plan.jobs}
        plan.code = {kind: plugin for kind, plugin in code.items() if plugin.modules}
        for table in plan.tables:
            first_job = next(plan.jobs[row.jobs[0]] for row in table.rows if row.jobs)
            table.data = self._resolve(first_job.args).data

    def _code_of(self, args: TrainArgs) -> plugin_code.PluginCode:
        kind = kind_of(args)
        if kind not in self._code:
            classes = algorithms.get_algorithm_class(args.algorithm), datasets.get_dataset_class(args.dataset)
            self._code[kind] = plugin_code.read(*classes)
        return self._code[kind]

    def _read_headers(self) -> None:
        """Reads the headers of the runs that are new since the last call, and forgets those that are gone."""
        present = sorted(os.listdir(self._sweep_dir)) if self._sweep_dir.is_dir() else []
        headers = {}
        for folder in present:
            with suppress(Damaged):
                header = self._headers.get(folder) or run_folder.read_header(self._sweep_dir / folder)
                if header:
                    headers[folder] = header
        self._headers = headers

    def _is_done(self, folder: str) -> bool:
        return (self._sweep_dir / folder / run_folder.DONE).exists()

    def _acting_defaults(self, args: TrainArgs) -> frozenset[str] | None:
        """Returns the changed defaults that have an effect on a job's data, or None if that cannot be read."""
        config, dataset, _ = self._resolve(args)
        if dataset is None:
            return None
        key = args.algorithm, args.dataset, args.hparams, args.holdout_fraction, args.trial_seed, *args.test_envs
        if key not in self._acting:
            self._acting[key] = run_dataset.acting_defaults(args, config.hparams, dataset)
        return self._acting[key]

    def _resumes_as_it_began(self, job: Job, folder: str) -> bool:
        """Says whether a folder holds the job as another release began it, and left it unfinished."""
        header = self._headers[folder]
        if not (older_runs.is_older(header) and older_runs.is_same_command(job.args, header.args)):
            return False
        if state_of(self._sweep_dir / folder) in SETTLED:
            return False
        config = RunConfig.of(job.args, older_run=header)
        _, data = self._load(job.args, config.hparams)
        return not Identity.of(job.args, config.setting, data).differences(header.identity)

    def _changes(self, job: Job, differences: dict[str, list[str]]) -> set[str]:
        """Describes how the job differs from each earlier run that had the same hyperparameters and length given."""
        changes = set()
        for folder, differing in differences.items():
            header = self._headers[folder]
            if (job.args.overrides, job.args.steps) != (header.args.overrides, header.args.steps):
                continue
            if job.parents and job.args.metric and job.args.metric != header.metric:
                continue
            if not header.identity.data.same(self._resolve(job.args).data):
                now = _describe_size([len(domain) for domain in self.dataset(job).datasets])
                differing = [*differing, f"it has {now}, and had {_describe_size(header.info.counts)}"]
            changes.add("; ".join(differing))
        return changes

    def _resolve(self, args: TrainArgs) -> _Resolved:
        """Returns a job's settings and its data. Many jobs share them."""
        # The trial changes the hyperparameters only where they are sampled.
        sample = (args.hparams_seed, args.trial_seed) if args.hparams_seed else None
        lengths = args.steps, args.checkpoint_freq
        key = args.algorithm, args.dataset, args.hparams, args.holdout_fraction, lengths, sample
        if key not in self._resolved:
            config = RunConfig.of(args)
            self._resolved[key] = _Resolved(config, *self._load(args, config.hparams))
        return self._resolved[key]

    def _load(self, args: TrainArgs, hparams: Hparams) -> tuple[MultipleDomainDataset | None, DataFingerprints]:
        dataset_hparams = [hparams.get(name) for name in datasets.get_dataset_class(args.dataset).hparam_space()]
        key = repr([args.dataset, hparams["split"], dataset_hparams])
        if key not in self._datasets:
            try:
                dataset = run_dataset.load_dataset(args, hparams)[0]
                self._datasets[key] = dataset, fingerprints.data_of(args, dataset)
            except UserError as error:
                self.unreadable.setdefault(args.dataset, error)
                self._datasets[key] = None, DataFingerprints()
        return self._datasets[key]


class _NewFolders:
    """Names the folders of jobs that have no records yet. A job that an earlier launch planned keeps its folder."""

    def __init__(self, sweep_dir: Path, headers: dict[str, RunHeader]) -> None:
        digests: dict[str, str] = {}
        for plan in load_all(sweep_dir):
            digests |= {job.folder: job.digest for job in plan.jobs if job.digest and job.folder not in headers}
        self._by_digest = {digest: folder for folder, digest in digests.items()}
        self._taken = {*headers, *digests}

    def name_for(self, digest: str, usual_folder: str) -> str:
        """Returns DomainBed's name for the folder, with the job's digest added if another run has taken that name."""
        if digest not in self._by_digest:
            folder = usual_folder
            while folder in self._taken:
                folder += f"-{digest}"
            self._by_digest[digest] = folder
            self._taken.add(folder)
        return self._by_digest[digest]


def _describe_size(domain_sizes: Sequence[int]) -> str:
    return f"{sum(domain_sizes):,} images in {len(domain_sizes)} domains"
