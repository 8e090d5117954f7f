"""From a run's arguments to its algorithm and data, with the quick checks first."""

from dataclasses import dataclass, field
from typing import NoReturn

import torch

from domainbed_ext import algorithms, datasets, hparams_registry, limits, plugins
from domainbed_ext.algorithms import Algorithm
from domainbed_ext.datasets import MultipleDomainDataset, overlap
from domainbed_ext.datasets.splits import Split, split_domain
from domainbed_ext.errors import UserError, is_out_of_memory
from domainbed_ext.hparam import Hparams
from domainbed_ext.log import warn, warn_once
from domainbed_ext.networks import backbones
from domainbed_ext.pipeline.batches import RunData
from domainbed_ext.runs import formats
from domainbed_ext.runs.arguments import TrainArgs
from domainbed_ext.runs.header import RunHeader, RunInfo
from domainbed_ext.training import devices, feature_cache, fingerprints, state
from domainbed_ext.training.speed import optimize
from domainbed_ext.training.speed.configs import SpeedPath
from domainbed_ext.version import __version__


@dataclass
class Parts:
    """What a run is trained with."""

    header: RunHeader
    info: RunInfo
    dataset: MultipleDomainDataset
    data: RunData
    algorithm: Algorithm
    sources: list[int]
    checkpoint_freq: int
    path: SpeedPath = field(default_factory=SpeedPath)
    missing_prefix: feature_cache.Missing | None = None

    def take(self, path: SpeedPath, reason: str) -> None:
        """Moves the algorithm to the device, and sets it up for the path."""
        self.path = path
        optimize.apply(self.algorithm, path, self.data.device)
        self.data.place(path.data_placement)
        self.info.precision, self.info.speed = path.precision, path.as_hparams() | {"reason": reason}

    def give_up(self) -> NoReturn:
        """When memory is short on every path."""
        batch = len(self.sources), self.header.hparams["batch_size"], self.dataset.input_shape
        raise devices.too_little_memory(
            *batch, self.data.device, "streamed data and activation checkpointing"
        ) from None


def resolve(args: TrainArgs) -> tuple[Hparams, int]:
    """The hyperparameters and the step count. Refuses bad arguments without reading any data."""
    plugins.load(args.plugins)
    args.check()
    datasets.resolve_test_envs(args.dataset, args.data_dir, args.test_envs, args.overrides)
    sources = datasets.num_environments(args.dataset, args.data_dir, args.overrides) - len(args.test_envs)
    algorithms.get_algorithm_class(args.algorithm).check_sources(sources)
    return hparams_and_steps(args)


def hparams_and_steps(args: TrainArgs) -> tuple[Hparams, int]:
    overrides = datasets.with_implied(args.dataset, args.data_dir, args.overrides)
    hparams = hparams_registry.resolve(args.algorithm, args.dataset, args.hparams_seed, args.trial_seed, overrides)
    if overrides != args.overrides and args.holdout_fraction != TrainArgs.holdout_fraction:
        raise UserError("--holdout_fraction has no meaning beside the data's own split. Add --split domainbed.")
    steps = args.steps or hparams_registry.default_steps(args.algorithm, args.dataset, hparams)
    limits.check("The number of steps", steps, limits.STEPS)
    frequency = args.checkpoint_freq or datasets.get_dataset_class(args.dataset).CHECKPOINT_FREQ
    limits.check("The number of checkpoints", steps // frequency, limits.CHECKPOINTS, "Raise --checkpoint_freq.")
    if args.steps and "n_outer" in args.overrides:
        warn_once('"n_outer" has no effect beside --steps.')
    return hparams, steps


def load_dataset(args: TrainArgs, hparams: Hparams) -> tuple[MultipleDomainDataset, list[Split]]:
    state.seed_everything(args.seed)  # some datasets are drawn from it
    dataset = datasets.get_dataset_class(args.dataset)(args.data_dir, args.test_envs, hparams)
    return dataset, split_domains(args, hparams, dataset)


def split_domains(args: TrainArgs, hparams: Hparams, dataset: MultipleDomainDataset) -> list[Split]:
    fractions = args.holdout_fraction, args.uda_holdout_fraction
    return [
        split_domain(dataset, env, env in args.test_envs, hparams["split"], args.trial_seed, *fractions)
        for env in range(len(dataset))
    ]


def build_algorithm(args: TrainArgs, hparams: Hparams, dataset: MultipleDomainDataset) -> Algorithm:
    algorithm_class = algorithms.get_algorithm_class(args.algorithm)
    algorithm = algorithm_class(dataset.input_shape, dataset.num_classes, len(dataset) - len(args.test_envs), hparams)
    steps = args.steps or hparams_registry.default_steps(args.algorithm, args.dataset, hparams)
    algorithm.set_length(algorithm.gradient_steps(steps, hparams))
    return algorithm


def open_run(args: TrainArgs, hparams: Hparams, steps: int, device: torch.device, for_timing: bool = False) -> Parts:
    """Nothing large is on the device until the run takes a path.

    A frozen prefix is computed for all images now. `for_timing` it is for a few, which then stand in for the rest.
    """
    if device.type == "cpu":
        optimize.keep_freed_memory()
    dataset, splits = load_dataset(args, hparams)
    names = dataset.configured(hparams).domain_names(args.data_dir)
    sources = [env for env in range(len(dataset)) if env not in args.test_envs]
    devices.check_batch_fits(len(sources), hparams["batch_size"], dataset.input_shape, device)
    try:
        algorithm = build_algorithm(args, hparams, dataset)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        batch = len(sources), hparams["batch_size"], dataset.input_shape
        raise devices.too_little_memory(*batch, torch.device("cpu"), "one image at a time") from None
    data = RunData(dataset, splits, hparams, device)
    _check_splits(args, data.splits, sources, names)
    setting, identity = fingerprints.setting_of(args, hparams, steps), fingerprints.data_of(args, dataset)
    frequency = setting.values["checkpoint_freq"]
    info = RunInfo(
        format_version=formats.RECORDS.version,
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
        backbone=backbones.describe(hparams),
        steps=steps,
        default_steps=hparams_registry.default_steps(args.algorithm, args.dataset, hparams),
        gradient_steps=algorithm.gradient_steps(steps, hparams),
        checkpoint_freq=frequency,
        trained_parameters=sum(parameter.numel() for parameter in algorithm.parameters() if parameter.requires_grad),
        min_sources=algorithm.MIN_SOURCES,
        device=devices.describe(device),
        chosen=sorted(setting.chosen),
        drawn=sorted(setting.drawn or ()),
        plugin_source=fingerprints.plugin_source(args),
        cached_prefix=feature_cache.is_cached(algorithm, dataset, hparams),
        restyled=list(getattr(algorithm, "aligned_stages", [])),
    )
    if isinstance(dataset, datasets.ImageDataset):
        info.grouped = any(domain.groups is not None for domain in dataset.index.domains) or None
        info.copied_counts, info.unseen_classes = overlap.of_targets(dataset.index, data.splits, args.test_envs)
        for env in args.test_envs:
            tested = len(data.splits[env].inner)
            for message in overlap.describe(names[env], tested, info.copied_counts[env], info.unseen_classes[env]):
                warn(message)
    _warn_of_stale_average(hparams, info.gradient_steps)
    parts = Parts(RunHeader(args, hparams, info), info, dataset, data, algorithm, sources, frequency)
    if info.cached_prefix:
        parts.missing_prefix = feature_cache.serve(algorithm, data, sources, for_timing)
    data.release_others()
    return parts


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
