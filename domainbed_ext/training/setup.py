"""From a run's settings to its algorithm and data."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NoReturn, Self

import numpy as np
import torch

from domainbed_ext import datasets
from domainbed_ext.algorithms import Algorithm
from domainbed_ext.datasets import MultipleDomainDataset, groups
from domainbed_ext.datasets.checks import overlap
from domainbed_ext.datasets.loader.batches import RunData
from domainbed_ext.datasets.splits import Split, split_domain
from domainbed_ext.errors import UserError, is_out_of_memory, with_other_causes
from domainbed_ext.hparam import Hparams
from domainbed_ext.networks import frozen
from domainbed_ext.runs import selection, versions
from domainbed_ext.runs.arguments import TrainArgs
from domainbed_ext.runs.header import RunHeader, RunInfo
from domainbed_ext.training import fingerprints, warm_start
from domainbed_ext.training.checkpoint import random_state
from domainbed_ext.training.config import RunConfig
from domainbed_ext.training.speed import devices, feature_cache, optimize
from domainbed_ext.training.speed.configs import SpeedPath
from domainbed_ext.utils.log import warn
from domainbed_ext.version import __version__


@dataclass
class RunContext:
    """What a run is trained with. `prepare` makes it on the host, and `open` and `take` move it to the device."""

    header: RunHeader
    info: RunInfo
    dataset: MultipleDomainDataset
    data: RunData
    algorithm: Algorithm
    sources: list[int]
    checkpoint_freq: int
    path: SpeedPath = field(default_factory=SpeedPath)
    missing_prefix: feature_cache.Missing | None = None
    # As `overlap.seen_images` gives them, with those of the model that it started from.
    seen_images: dict[str, np.ndarray] = field(default_factory=dict)
    # The resume state holds this in place of the frozen weights.
    frozen_digest: str | None = None

    @cached_property
    def config(self) -> RunConfig:
        return RunConfig.of(self.header.args, self.header.hparams, self.header.steps)

    @property
    def domains_per_step(self) -> int:
        return self.config.domains_per_step(len(self.dataset))

    def open(self, for_timing: bool = False) -> Self:
        """The first use of the device. Frozen blocks' features are computed for all images, or `for_timing` a few."""
        devices.open_device(self.data.device)
        self.data.open()
        if self.info.cached_prefix:
            self.missing_prefix = feature_cache.serve(self.algorithm, self.data, self.sources, for_timing)
        self.data.release_others()
        return self

    def take(self, path: SpeedPath, reason: str) -> None:
        """Moves the algorithm to the device, and sets it up for the path."""
        self.path, self.frozen_digest = path, frozen.digest_of(self.algorithm)
        optimize.apply(self.algorithm, path, self.data.device)
        self.data.place(path.data_placement)
        self.info.precision, self.info.speed = path.precision, path.as_hparams() | {"reason": reason}

    def give_up(self, error: BaseException) -> NoReturn:
        """Ends a run for which memory is short on every path."""
        batch = self.domains_per_step, self.header.hparams["batch_size"], self.dataset.input_shape
        advice = devices.too_little_memory(*batch, self.data.device, "streamed data and activation checkpointing")
        raise UserError(with_other_causes(str(advice), error)) from None


def load_dataset(args: TrainArgs, hparams: Hparams) -> tuple[MultipleDomainDataset, list[Split]]:
    random_state.seed_everything(args.seed)  # some datasets are drawn from it
    dataset = datasets.get_dataset_class(args.dataset)(args.data_dir, args.test_envs, hparams)
    return dataset, split_domains(args, hparams, dataset)


def split_domains(args: TrainArgs, hparams: Hparams, dataset: MultipleDomainDataset) -> list[Split]:
    fractions = args.holdout_fraction, args.uda_holdout_fraction
    splits = [
        split_domain(dataset, env, env in args.test_envs, hparams["split"], args.trial_seed, *fractions)
        for env in range(len(dataset))
    ]
    if isinstance(dataset, datasets.ImageDataset):
        return groups.kept_whole(dataset.index, splits, args.test_envs)
    return splits


def prepare(config: RunConfig, device: torch.device) -> RunContext:
    """Leaves the device unopened, since a GPU in exclusive-process mode must still be free for autotuning."""
    args, hparams = config.args, config.hparams
    if device.type == "cpu":
        optimize.keep_freed_memory()
    dataset, splits = load_dataset(args, hparams)
    names = dataset.configured(hparams).domain_names(args.data_dir)
    sources = [env for env in range(len(dataset)) if env not in args.test_envs]
    batch = config.domains_per_step(len(dataset)), hparams["batch_size"], dataset.input_shape
    devices.check_batch_fits(*batch, device)
    parent = warm_start.parent_of(config)
    try:
        algorithm = parent.continued(config, dataset) if parent else config.build_algorithm(dataset)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        advice = devices.too_little_memory(*batch, torch.device("cpu"), "one image at a time")
        raise UserError(with_other_causes(str(advice), error)) from None
    data = RunData(dataset, splits, hparams, device, opened=False)
    _check_splits(args, data.splits, sources, names)
    setting, identity, source = (
        config.setting,
        fingerprints.data_of(args, dataset),
        fingerprints.imported_source(config),
    )
    info = RunInfo(
        format_version=versions.RECORDS.version,
        package_version=__version__,
        title=dataset.title(args.data_dir),
        environments=dataset.configured(hparams).environments(args.data_dir),
        domains=names,
        counts=data.counts,
        validation_counts=[len(split.out) for split in data.splits],
        inner_counts=[len(split.inner) for split in data.splits],
        stand_in_holdout=max(split.stand_in_holdout for split in data.splits),
        fingerprint=identity.content,
        size_fingerprint=identity.sizes,
        backbone=config.backbone,
        steps=config.steps,
        default_steps=config.default_steps,
        gradient_steps=config.gradient_steps,
        checkpoint_freq=config.checkpoint_freq,
        trained_parameters=sum(parameter.numel() for parameter in algorithm.parameters() if parameter.requires_grad),
        min_sources=algorithm.MIN_SOURCES,
        device=devices.describe(device),
        chosen=sorted(setting.chosen),
        drawn=sorted(setting.drawn or ()),
        plugin_source=source.digest,
        plugin_modules=source.modules or None,
        cached_prefix=not args.parents and feature_cache.is_cached(algorithm, dataset, hparams),
        restyled=list(getattr(algorithm, "aligned_stages", [])),
    )
    seen = _describe_images(info, dataset, data.splits, args.test_envs)
    if parent:
        info.init_from, seen = parent.described(dataset, data.splits, info, args.test_envs), parent.with_own(seen)
    _warn_of_stale_average(hparams, info.gradient_steps)
    header = RunHeader(args, hparams, info)
    context = RunContext(header, info, dataset, data, algorithm, sources, config.checkpoint_freq, seen_images=seen)
    context.config = config
    if caution := selection.few_validation_images(context.header):
        warn(caution)
    return context


def _describe_images(
    info: RunInfo, dataset: MultipleDomainDataset, splits: list[Split], targets: list[int]
) -> dict[str, np.ndarray]:
    """Records what the run's figures rest on. Returns the digests of its source images."""
    if not isinstance(dataset, datasets.ImageDataset):
        return {}
    index = dataset.index
    info.grouped = any(domain.groups is not None for domain in index.domains) or None
    info.split_passed_over = index.split_passed_over or None
    sources = {
        name: split for env, (name, split) in enumerate(zip(info.domains, splits, strict=True)) if env not in targets
    }
    if 0 < len(seeded := [name for name, split in sources.items() if split.stand_in_holdout]) < len(sources):
        info.stand_in_domains = seeded
    info.not_validated = {name: list(own.not_validated) for name, own in sources.items() if own.not_validated} or None
    info.not_trained = {name: list(own.not_trained) for name, own in sources.items() if own.not_trained} or None
    info.left_out_of_sources = sum(split.left_out for split in splits) or None
    info.copied_counts, info.unseen_classes = overlap.of_targets(index, splits, targets)
    for env in targets:
        tested = len(splits[env].inner)
        for message in overlap.describe(info.domains[env], tested, info.copied_counts[env], info.unseen_classes[env]):
            warn(message)
    return overlap.seen_images(index, splits, targets)


def _check_splits(args: TrainArgs, splits: list[Split], sources: list[int], names: list[str]) -> None:
    for name, split in zip(names, splits, strict=True):
        if not len(split.inner):
            raise UserError(f"The domain {name} has no readable images outside its validation split.")
    without_validation = [names[env] for env in sources if not len(splits[env].out)]
    if len(without_validation) == len(sources):
        raise UserError("No source domain is large enough to have validation images. Raise --holdout_fraction.")
    if without_validation:
        warn(f"Too small to have validation images, so left out of model selection: {', '.join(without_validation)}.")
    if args.task == "domain_adaptation" and not any(len(split.unlabeled) for split in splits):
        raise UserError("--uda_holdout_fraction is too small to give any unlabeled image.")


def _warn_of_stale_average(hparams: Hparams, updates: int) -> None:
    if hparams.get("ema_rate") and not hparams["ema_warmup"]:
        remaining = (1 - hparams["ema_rate"]) ** updates
        if remaining > 0.25:
            warn(f'The average will end as {remaining:.0%} initial weights. For a short run set "ema_warmup": true.')
