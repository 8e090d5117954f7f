"""Finds the folder that already holds each planned job, by its identity, and says what has changed since others ran."""

import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from domainbed_ext import algorithms, datasets
from domainbed_ext.errors import Damaged, UserError, counted, examples
from domainbed_ext.hparam import Hparams
from domainbed_ext.runs import folder as run_folder
from domainbed_ext.runs.arguments import TrainArgs
from domainbed_ext.runs.header import RunHeader
from domainbed_ext.runs.identity import Data, Identity, Setting
from domainbed_ext.sweeping.jobs import Job, in_launch_order
from domainbed_ext.sweeping.planning import plans
from domainbed_ext.sweeping.planning.plans import Plan
from domainbed_ext.training import fingerprints, setup
from domainbed_ext.training.config import RunConfig
from domainbed_ext.utils import plugin_code


class Locator:
    """Without `needs_data`, data that cannot be read is taken to be that of any run."""

    def __init__(self, made: Sequence[Plan], sweep_dir: Path, needs_data: bool) -> None:
        self._made, self._sweep_dir, self._needs_data = made, sweep_dir, needs_data
        self._datasets: dict[str, tuple[datasets.MultipleDomainDataset | None, Data]] = {}
        self._resolved: dict[tuple[object, ...], tuple[Setting, Data]] = {}
        self._headers: dict[str, RunHeader] = {}
        ordered = in_launch_order(job for plan in made for job in plan.jobs)
        self._planned = [(job, job.folder, Identity.of(job.args, *self._resolve(job.args))) for job in ordered]
        for job, _, identity in self._planned:
            job.digest = identity.digest
        kinds = {plans.kind_of(job.args): job.args for job in ordered}
        self._code = {
            kind: plugin_code.read(
                algorithms.get_algorithm_class(args.algorithm), datasets.get_dataset_class(args.dataset)
            )
            for kind, args in kinds.items()
        }
        for plan in made:
            own = {plans.kind_of(job.args) for job in plan.jobs}
            plan.code = {kind: code for kind, code in self._code.items() if kind in own and code.modules}
            for table in plan.tables:
                table.data = self._resolve(plan.jobs[next(row.jobs[0] for row in table.rows if row.jobs)].args)[1]
        self.changes: list[str] = []
        self.warnings: list[str] = []
        # By folder, for the runs of an earlier version of a plugin: what has been edited.
        self.edited: dict[str, list[str]] = {}

    def locate(self) -> dict[str, Job]:
        """Points each job at its folder, as the sweep is now. Returns the distinct jobs by folder."""
        by_place = defaultdict(list)
        for name, header in self._read_headers().items():
            by_place[header.identity.place].append(name)
        waiting = [job for plan in plans.load_all(self._sweep_dir) for job in plan.jobs if job.digest]
        digests = {job.folder: job.digest for job in waiting if job.folder not in self._headers}
        folders = {digest: name for name, digest in digests.items()}
        changes: Counter[str] = Counter()
        self.edited = {}
        for job, usual_name, identity in self._planned:
            near = {name: identity.differences(self._headers[name].identity) for name in by_place[identity.place]}
            if same := [name for name, differences in near.items() if not differences]:
                job.folder = max(same, key=self._is_done) if len(same) > 1 else same[0]
                if edits := self._code[plans.kind_of(job.args)].edits_since(self._headers[job.folder].plugin_code):
                    self.edited[job.folder] = edits
                continue
            if job.digest not in folders:
                taken = usual_name in self._headers or usual_name in digests
                folders[job.digest] = f"{usual_name}-{job.digest}" if taken else usual_name
                digests[folders[job.digest]] = job.digest
            job.folder = folders[job.digest]
            if near:
                changes.update({self._change(job, name, near[name]) for name in near if self._asked_alike(job, name)})
        for plan in self._made:
            for job in plan.jobs:
                job.args.parents = list(dict.fromkeys(plan.jobs[place].folder for place in job.parents))
        self.changes = [
            f"{counted(n, 'job')} ran here with these flags before, but now {c}." for c, n in changes.items()
        ]
        edited = examples(sorted({name for names in self.edited.values() for name in names}))
        self.warnings = [
            f"The source of a plugin has been edited since {counted(len(self.edited), 'run')} here began ({edited}). "
            "Tables mark them. If the edit changes results, --retrain_edited trains them anew."
        ] * bool(self.edited)
        return {job.folder: job for job, _, _ in self._planned}

    def dataset(self, args: TrainArgs, hparams: Hparams) -> datasets.MultipleDomainDataset:
        dataset = self._load(args, hparams)[0]
        assert dataset is not None
        return dataset

    def _read_headers(self) -> dict[str, RunHeader]:
        present = sorted(os.listdir(self._sweep_dir)) if self._sweep_dir.is_dir() else []
        self._headers = {name: self._headers[name] for name in present if name in self._headers}
        for name in present:
            with suppress(Damaged):
                if name not in self._headers and (header := run_folder.read_header(self._sweep_dir / name)):
                    self._headers[name] = header
        return self._headers

    def _is_done(self, name: str) -> bool:
        return (self._sweep_dir / name / run_folder.DONE).exists()

    def _asked_alike(self, job: Job, name: str) -> bool:
        theirs = self._headers[name].args
        return (job.args.overrides, job.args.steps) == (theirs.overrides, theirs.steps)

    def _change(self, job: Job, name: str, differences: list[str]) -> str:
        header = self._headers[name]
        if (info := header.info) and not header.identity.data.same(self._resolve(job.args)[1]):
            dataset = self.dataset(job.args, RunConfig.of(job.args).hparams)
            now = len(dataset), sum(map(len, dataset.datasets))
            sizes = [f"{images:,} images in {n} domains" for n, images in (now, (len(info.counts), sum(info.counts)))]
            differences = [*differences, f"it has {sizes[0]}, and had {sizes[1]}"]
        return "; ".join(differences)

    def _resolve(self, args: TrainArgs) -> tuple[Setting, Data]:
        shared = (args.algorithm, args.dataset, args.hparams, args.steps, args.checkpoint_freq, args.holdout_fraction)
        key = (*shared, args.hparams_seed, args.hparams_seed and args.trial_seed)
        if key not in self._resolved:
            config = RunConfig.of(args)
            self._resolved[key] = config.setting, self._load(args, config.hparams)[1]
        return self._resolved[key]

    def _load(self, args: TrainArgs, hparams: Hparams) -> tuple[datasets.MultipleDomainDataset | None, Data]:
        own = datasets.get_dataset_class(args.dataset).hparam_space()
        key = repr([args.dataset, hparams["split"], [hparams[name] for name in own]])
        if key not in self._datasets:
            try:
                dataset = setup.load_dataset(args, hparams)[0]
                self._datasets[key] = dataset, fingerprints.data_of(args, dataset)
            except UserError:
                if self._needs_data:
                    raise
                self._datasets[key] = None, Data()
        return self._datasets[key]
