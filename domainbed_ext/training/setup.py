"""Sets up a run: from its settings and its dataset to its algorithm and its header. Each is built once."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn, Self

import msgspec
import torch

from domainbed_ext.algorithms import Algorithm
from domainbed_ext.datasets import MultipleDomainDataset, seen_images
from domainbed_ext.datasets.checks import overlap
from domainbed_ext.datasets.index import Split
from domainbed_ext.datasets.loader.batches import RunData
from domainbed_ext.datasets.seen_images import SeenImages
from domainbed_ext.errors import UserError, examples, is_out_of_memory, with_other_causes
from domainbed_ext.networks import frozen
from domainbed_ext.runs import selection
from domainbed_ext.runs.arguments import TrainArgs
from domainbed_ext.runs.header import RunHeader, RunInfo
from domainbed_ext.runs.lineage import Lineage
from domainbed_ext.runs.parent import StartingModel
from domainbed_ext.training.speed import devices, feature_cache, optimize
from domainbed_ext.training.speed.settings import SpeedSettings
from domainbed_ext.training.start import run_info, unoptimised, warm_start
from domainbed_ext.training.start.config import RunConfig
from domainbed_ext.training.start.run_dataset import LoadedDataset, domains_of
from domainbed_ext.utils.log import warn

# A run is warned if the initial weights will make up more than this share of its final average.
_STALE_SHARE = 0.25


@dataclass
class RunContext:
    """Everything that a run trains with. `prepare` builds it on the host, and `open` and `take` move it to the device.

    The header is frozen. What becomes known only later, such as the speed settings, enters it through the methods
    here, which replace it.
    """

    config: RunConfig
    header: RunHeader
    dataset: MultipleDomainDataset
    data: RunData
    algorithm: Algorithm
    sources: list[int]
    # The digests of the images that trained or validated the model, with those of the model that it started from.
    seen_images: SeenImages
    # Those of that model alone. The splits rest on them.
    inherited_images: SeenImages
    # That model, if the run is an update of it.
    parent: warm_start.Parent | None = None
    speed: SpeedSettings = field(default_factory=SpeedSettings)
    # After `open(for_timing=True)`, the frozen blocks' features that the cache still lacks.
    missing_features: feature_cache.MissingFeatures | None = None
    # The resume state holds this digest in place of the frozen weights.
    frozen_digest: str | None = None

    @property
    def info(self) -> RunInfo:
        return self.header.info

    @property
    def checkpoint_freq(self) -> int:
        return self.config.checkpoint_freq

    @property
    def domains_per_step(self) -> int:
        return self.config.domains_per_step(len(self.dataset))

    def open(self, for_timing: bool = False) -> Self:
        """Opens the device, and caches the frozen blocks' features of all images, or `for_timing` of only a few."""
        devices.open_device(self.data.device)
        self.data.open()
        if self.info.cached_prefix:
            self.missing_features = feature_cache.serve(self.algorithm, self.data, self.sources, for_timing)
        self.data.release_others()
        return self

    def apply_speed(self, speed: SpeedSettings, reason: str) -> None:
        """Moves the algorithm and the data to the device, and applies the speed settings to them."""
        self.frozen_digest = frozen.digest_of(self.algorithm)
        optimize.apply(self.algorithm, speed, self.data.device)
        self.data.place(speed.data_placement)
        self.record_speed(speed, reason)

    def record_speed(self, speed: SpeedSettings, reason: str) -> None:
        """Makes these the run's speed settings, without applying them."""
        self.speed = speed
        self._replace_info(precision=speed.precision, speed=speed.as_hparams() | {"reason": reason})

    def derive_from(self, parents: Lineage, precision: str) -> None:
        """Records the parents of a derived run, once its algorithm holds their models.

        The run takes their precision if the device has it, so that its scores compare with theirs.
        """
        if self.header.hparams["precision"] == "auto" and precision in devices.native_precisions(self.data.device):
            hparams = self.header.hparams | {"precision": precision}
            self.config = replace(self.config, hparams=hparams)
            self.header = replace(self.header, hparams=hparams)
            self.data.hparams = hparams
        is_cached = feature_cache.is_cached(self.algorithm, self.dataset, self.header.hparams)
        self._replace_info(lineage=parents, cached_prefix=is_cached)

    def update_lineage(self, **changes: Any) -> None:
        """Records what the source domains chose for a derived run, such as the number of `models` in a soup."""
        assert self.info.lineage is not None
        self._replace_info(lineage=msgspec.structs.replace(self.info.lineage, **changes))

    def continue_from(self, earlier: RunHeader) -> None:
        """Carries over what the header of a resumed run says about the steps that it has already taken."""
        before = earlier.info
        precision = before.precision
        if self.info.precision not in precision:
            precision = f"{precision}, then {self.info.precision}"
        # A run that began before its plugin was edited stays marked as a run of the old code.
        self._replace_info(
            precision=precision,
            plugin_source=before.plugin_source,
            plugin_modules=before.plugin_modules,
            lineage=before.lineage,
        )

    def give_up(self, error: BaseException) -> NoReturn:
        """Raises UserError for a run that ran out of memory under all speed settings."""
        attempts = "streamed data and activation checkpointing"
        raise _too_little_memory(self.config, self.dataset, self.data.device, attempts, error) from None

    def _replace_info(self, **changes: Any) -> None:
        self.header = replace(self.header, info=msgspec.structs.replace(self.info, **changes))


def prepare(
    config: RunConfig, device: torch.device, loaded: LoadedDataset | None = None, resumes: bool = False
) -> RunContext:
    """Builds a run on the host. Pass `loaded` if the dataset has just been loaded.

    The device stays unopened, because a GPU in exclusive-process mode must still be free for autotuning.
    """
    args, hparams = config.args, config.hparams
    if device.type == "cpu":
        optimize.keep_freed_memory()
    loaded = loaded or LoadedDataset(config)
    dataset = loaded.dataset
    domains = domains_of(dataset, config.domains or config.list_domains())
    sources = [env for env in range(len(dataset)) if env not in args.test_envs]

    devices.check_batch_fits(config.domains_per_step(len(dataset)), hparams["batch_size"], dataset.input_shape, device)
    parent = loaded.parent
    if parent and not parent.seen_images and hparams["inherit_split"] and not config.older_run:
        parent.check_by_names(args, domains.names, loaded.fingerprints)
    algorithm = _build_algorithm(config, dataset, parent, [domains.names[env] for env in sources])
    data = RunData(dataset, loaded.splits, hparams, device, opened=False, accepted=resumes)
    _check_splits(args, data.splits, sources, domains.names)

    start = None
    if parent:
        seen_targets = parent.seen_targets(data.splits, domains.names, args.test_envs)
        start = StartingModel(parent.sources, seen_targets, config.is_update, loaded.origins)
    header = RunHeader(
        args, hparams, run_info.describe(config, domains, dataset, loaded.identity, data, algorithm, start)
    )
    _warn_of_misleading_scores(header)
    left_out = unoptimised.names(algorithm)
    if left_out:
        warn(f"These parts of {args.algorithm} are in no optimiser, so none trains them: {examples(left_out)}.")
    seen = seen_images.record(dataset, args, hparams, data.splits, loaded.parent_images)
    updated = parent if config.is_update else None
    return RunContext(config, header, dataset, data, algorithm, sources, seen, loaded.parent_images, updated)


def _build_algorithm(
    config: RunConfig, dataset: MultipleDomainDataset, parent: warm_start.Parent | None, sources: Sequence[str]
) -> Algorithm:
    try:
        return parent.build_child(config, dataset, sources) if parent else config.build_algorithm(dataset)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise _too_little_memory(config, dataset, torch.device("cpu"), "one image at a time", error) from None


def _too_little_memory(
    config: RunConfig, dataset: MultipleDomainDataset, device: torch.device, attempts: str, error: BaseException
) -> UserError:
    batch = config.domains_per_step(len(dataset)), config.hparams["batch_size"], dataset.input_shape
    advice = devices.too_little_memory(*batch, device, attempts)
    return UserError(with_other_causes(str(advice), error))


def _check_splits(args: TrainArgs, splits: list[Split], sources: list[int], names: Sequence[str]) -> None:
    """Raises UserError if the splits leave nothing to train on, to test on or to select by."""
    for name, split in zip(names, splits, strict=True):
        if not len(split.inner):
            raise UserError(f"The domain {name} has no readable images outside its validation split.")
    without_validation = [names[env] for env in sources if not len(splits[env].out)]
    if len(without_validation) == len(sources):
        raise UserError("No source domain is large enough to have validation images. Raise --holdout_fraction.")
    if without_validation:
        warn(
            "These domains are too small to have validation images, and are left out of model selection: "
            f"{', '.join(without_validation)}."
        )
    if args.task == "domain_adaptation" and not any(len(split.unlabeled) for split in splits):
        raise UserError("--uda_holdout_fraction is too small to give any unlabeled image.")


def _warn_of_misleading_scores(header: RunHeader) -> None:
    args, hparams, info = header.args, header.hparams, header.info
    if info.copied_counts:
        for env in args.test_envs:
            tested, copied = info.inner_counts[env] or 0, info.copied_counts[env]
            for message in overlap.describe(info.domains[env], tested, copied, info.unseen_classes[env]):
                warn(message)
    if info.init_from:
        parent = args.init_from or hparams["weights"]
        for name in info.init_from.seen_targets:
            warn(f"{parent} was trained on {name}, so this run's score there is not that of an unseen domain.")
    if hparams.get("ema_rate") and not hparams["ema_warmup"]:
        share = (1 - hparams["ema_rate"]) ** info.gradient_steps
        if share > _STALE_SHARE:
            warn(f'The average will end as {share:.0%} initial weights. For a short run set "ema_warmup": true.')
    few_images = selection.few_validation_images(header)
    if few_images:
        warn(few_images)
