"""The table that a launch prints before it asks: by dataset and backbone, the jobs and what they will take.

It needs neither the data nor the pretrained weights, so its disk space is rougher than that of `sweep check`.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from tabulate import tabulate

from domainbed_ext import networks
from domainbed_ext.networks.backbones import build, hub_files
from domainbed_ext.runs import lineage
from domainbed_ext.sweeping.jobs import Job
from domainbed_ext.sweeping.planning.match_runs import RunMatcher
from domainbed_ext.training.start.config import RunConfig
from domainbed_ext.utils.progress import byte_size

MODELS_KEPT = {"all": 2, "best": 1, "none": 0}
# The usual size of one checkpoint's record.
_RECORD_BYTES = 6000
_HEADINGS = ("Dataset", "Backbone", "Settings", "Trials", "Held out", "Jobs", "To run", "Images", "Disk space")
_LEGEND = (
    "A job trains one setting (a method and its hyperparameters) in one trial, with one choice of\n"
    "held-out domains. The images to be trained on, and the rough disk space, are of the jobs to run."
)


class Overview:
    """Adds up a sweep's jobs.

    Args:
        jobs: All jobs, by folder.
        missing: Those that are still to run.
        halved_lengths: The lengths that each job of a halved search may end up with, by its folder.
        matcher: It knows each job's settings and data.
    """

    def __init__(
        self,
        jobs: Mapping[str, Job],
        missing: Sequence[Job],
        halved_lengths: Mapping[str, Sequence[int]],
        matcher: RunMatcher,
    ) -> None:
        self._jobs = jobs
        self._missing = {job.folder for job in missing}
        self._halved_lengths = halved_lengths
        self._matcher = matcher
        self._domain_counts: dict[str, int] = {}
        self._backbone_sizes: dict[tuple[str, int | None], int] = {}

    def __str__(self) -> str:
        groups = defaultdict(list)
        for job in self._jobs.values():
            backbone = self._config(job).hparams["backbone"]
            groups[job.title, Path(backbone).name if hub_files.is_hub(backbone) else backbone].append(job)
        rows = [[*names, *_factors(jobs), *self._totals(jobs)] for names, jobs in sorted(groups.items())]
        if len(rows) > 1:
            rows.append(["Total", "", "", "", "", *self._totals(list(self._jobs.values()))])
        alignment = ["left"] * 2 + ["right"] * 7
        return f"{tabulate(rows, _HEADINGS, 'plain', colalign=alignment, disable_numparse=True)}\n{_LEGEND}"

    def _totals(self, jobs: Sequence[Job]) -> list[str]:
        missing = [job for job in jobs if job.folder in self._missing]
        images, size = sum(map(self._images, missing)), sum(map(self._disk_bytes, missing))
        return [f"{len(jobs):,}", f"{len(missing):,}", f"{images:,.0f}", byte_size(size)]

    def _config(self, job: Job) -> RunConfig:
        """Returns a job's settings, or those of the first trained job that it is made from."""
        return self._config(self._jobs[job.args.parents[0]]) if job.parents else self._matcher.config_of(job)

    def _lengths(self, job: Job) -> Sequence[int]:
        return self._halved_lengths.get(job.folder, [job.steps])

    def _images(self, job: Job) -> float:
        """Returns the number of images in all of a job's training batches."""
        if job.parents:
            return 0
        config, lengths = self._config(job), self._lengths(job)
        if job.title not in self._domain_counts:
            self._domain_counts[job.title] = len(config.list_domains().names)
        sources = self._domain_counts[job.title] - len(job.args.test_envs)
        per_step = min(sources, config.hparams.get("domains_per_batch") or sources) * config.hparams["batch_size"]
        return per_step * sum(lengths) / len(lengths)

    def _disk_bytes(self, job: Job) -> float:
        """Returns the size of a job's records and models. A job that halving stops keeps about as much to resume."""
        config = self._config(job)
        hparams = config.hparams
        copies = 1
        # Frozen weights are stored once, and the rest of such a model is small beside them.
        if networks.context(hparams, hparams.get("image_size", 0)).trains == "all":
            if job.args.algorithm == lineage.ENSEMBLE:
                copies = len(job.args.parents)
            elif not job.parents and hparams.get("averaging", "none") != "none":
                copies = 2
        checkpoints = 1 if job.parents else 1 + job.steps // config.checkpoint_freq
        return MODELS_KEPT[job.args.models_kept] * copies * self._backbone_bytes(config) + checkpoints * _RECORD_BYTES

    def _backbone_bytes(self, config: RunConfig) -> int:
        name, side = key = config.hparams["backbone"], config.hparams.get("image_size")
        if key not in self._backbone_sizes:
            shape = (3, side, side) if side else config.dataset_class.INPUT_SHAPE
            with torch.device("meta"):
                network = build.build(shape, config.hparams | {"backbone": name, "weights": build.RANDOM_WEIGHTS})
            self._backbone_sizes[key] = sum(tensor.nbytes for tensor in network.state_dict().values())
        return self._backbone_sizes[key]


def _factors(jobs: Sequence[Job]) -> list[str]:
    """Counts the settings, the trials and the choices of held-out domains, of which the jobs are combinations."""
    places = defaultdict(list)
    for job in jobs:
        places[job.args.trial_seed, tuple(job.args.test_envs)].append(job)
    trials, held_out = (set(values) for values in zip(*places, strict=True))
    return [f"{count:,}" for count in (max(map(len, places.values())), len(trials), len(held_out))]
