"""What every record of a run repeats."""

import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import PurePath
from typing import Any

import msgspec

from domainbed_ext.errors import Damaged, UserError, counted
from domainbed_ext.hparam import Hparams
from domainbed_ext.runs import settings, versions
from domainbed_ext.runs.arguments import TrainArgs
from domainbed_ext.runs.identity import Data, Identity, Setting
from domainbed_ext.runs.lineage import Lineage
from domainbed_ext.utils.plugin_code import PluginCode

UNKNOWN = "unknown"
# The length of DomainBed's runs on all its datasets, unless --steps is given.
DOMAINBED_STEPS = 5001
_ADDED_ARGUMENTS = {"plugins", "keep_models", "device", "metric", "log_to", "parents", "stop_after", "init_from"}
_DOMAINBED_ARGUMENTS = TrainArgs.__dataclass_fields__.keys() - _ADDED_ARGUMENTS
# What DomainBed's train does, and has no hyperparameter for.
_DOMAINBED_IMPLIED = {"optimizer": "adam", "ema_rate": 0.0, "freeze_bn": True}
_DOMAINBED_SMALL_IMAGES = ("Debug28", "RotatedMNIST", "ColoredMNIST")
NAMES_A_NETWORK = re.compile(r"(^|_)(arch|architecture|backbone|model|net|network|encoder|featurizer)(_?name|_?type)?$")


class StartingModel(msgspec.Struct):
    """The model that `--init_from` named. The run's `backbone` has its digest."""

    # The domains that trained it, or a model that it started from.
    sources: list[str]
    # By name, the targets of this run that are among those or share images with them, and the number of such images.
    seen_targets: dict[str, int]


class RunInfo(msgspec.Struct):
    """The `run` key of our own records. A list has an item per domain; None is what format 1 did not record."""

    format_version: int
    package_version: str
    title: str
    environments: list[str]
    domains: list[str]
    counts: list[int]
    validation_counts: list[int]
    fingerprint: str | None
    backbone: str
    steps: int
    default_steps: int
    gradient_steps: int
    min_sources: int
    device: str
    precision: str = "fp32"
    # The path's hyperparameters, and the `reason` for it.
    speed: dict[str, Any] | None = None
    size_fingerprint: str | None = None
    checkpoint_freq: int | None = None
    chosen: list[str] | None = None
    drawn: list[str] | None = None
    # The fields of a `PluginCode`.
    plugin_source: str | None = None
    plugin_modules: dict[str, str] | None = None
    trained_parameters: int | None = None
    # Whether the frozen blocks' features came from the cache, and the stages after which a style acted.
    cached_prefix: bool | None = None
    restyled: list[str] | None = None
    # Images of the `in` split: those trained on, or for a target those tested on.
    inner_counts: list[int] | None = None
    # The share of the seeded split that stood in for a missing official one, or 0.
    stand_in_holdout: float | None = None
    # Whether the splits kept groups, such as patients, together.
    grouped: bool | None = None
    # For each target: its test images that a source has too, and its classes that no source trains on.
    copied_counts: list[int] | None = None
    unseen_classes: list[list[str]] | None = None
    lineage: Lineage | None = None
    # The sources with a seeded split, where the others have the official one.
    stand_in_domains: list[str] | None = None
    # Whether the user's folders have a split of their own, which was pooled and split anew.
    split_passed_over: bool | None = None
    # By source: the classes that lie in too few groups to have a validation image, or a training image.
    not_validated: dict[str, list[str]] | None = None
    not_trained: dict[str, list[str]] | None = None
    # Source images that were not used, since their group is in a target too.
    left_out_of_sources: int | None = None
    init_from: StartingModel | None = None

    def __post_init__(self) -> None:
        lists = self.environments, self.counts, self.validation_counts, self.inner_counts, self.copied_counts
        if any(len(items) != len(self.domains) for items in (*lists, self.unseen_classes) if items is not None):
            raise ValueError("its lists differ in their number of domains")


@dataclass
class RunHeader:
    """`info` is None for a run that DomainBed, or a fork of it, made."""

    args: TrainArgs
    hparams: Hparams
    info: RunInfo | None
    # Arguments that only a fork has.
    extra_args: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def from_fields(cls, fields: dict[str, Any], source: object) -> "RunHeader":
        args, hparams, info = fields.get("args"), fields.get("hparams"), fields.get("run")
        if not (isinstance(args, dict) and isinstance(hparams, dict)):
            raise Damaged(f"{source} has no args and hparams.")
        ours = isinstance(info, dict) and "format_version" in info
        if isinstance(info, dict) and ours:
            versions.RECORDS.check(info["format_version"], source)
        # A fork may use the names that we have added for something else.
        extra = {} if ours else {name: value for name, value in args.items() if name not in _DOMAINBED_ARGUMENTS}
        try:
            typed = msgspec.convert({n: args[n] for n in args.keys() - extra.keys()} if extra else args, TrainArgs)
            typed.overrides  # noqa: B018
            hparams = settings.migrated(typed.algorithm, hparams) if ours else hparams
            header = cls(typed, hparams, msgspec.convert(info, RunInfo) if ours else None, extra)
        except (msgspec.ValidationError, UserError) as error:
            raise Damaged(f"{source} is not laid out as DomainBed's or ours: {error}") from None
        if absent := {"dataset", "algorithm", "test_envs"} - args.keys():
            raise Damaged(f"{source} is not laid out as DomainBed's or ours: its args lack {min(absent)}.")
        return header

    def as_fields(self) -> dict[str, Any]:
        """Of the arguments that DomainBed lacks, only those that were given."""
        added = _ADDED_ARGUMENTS - self.args.given.keys() | {"stop_after"}
        args = {name: value for name, value in vars(self.args).items() if name not in added}
        return {"args": args, "hparams": self.hparams, "run": msgspec.to_builtins(self.info)}

    @property
    def is_foreign(self) -> bool:
        return self.info is None

    @property
    def title(self) -> str:
        return self.info.title if self.info else self.args.dataset

    @property
    def steps(self) -> int:
        return self.info.steps if self.info else self.args.steps or DOMAINBED_STEPS

    @property
    def protocol(self) -> str:
        # DomainBed's own train always makes its own split.
        return "official" if self.info and self.hparams.get("split") == "official" else "domainbed"

    @property
    def lineage(self) -> Lineage | None:
        return self.info.lineage if self.info else None

    @property
    def plugin_code(self) -> PluginCode:
        return PluginCode(self.info.plugin_source, self.info.plugin_modules or {}) if self.info else PluginCode()

    @property
    def trained_part(self) -> str | None:
        """What of the backbone trained, and on which images. None where all of it did."""
        blocks, rank = self.hparams.get("train_last_blocks"), self.hparams.get("lora_rank")
        if self.info is None or (blocks is None and not rank):
            return None
        part = "all blocks" if blocks is None else "the last block" if blocks == 1 else f"the last {blocks} blocks"
        part = "the heads alone" if blocks == 0 else f"adapters of rank {rank} on {part}" if rank else part
        views = self.hparams.get("cached_views")
        images = f"{counted(views, 'cached view')} of each image" if views else "fresh augmentation"
        prefix = "cached features" if self.info.cached_prefix else "no cache"
        return f"{part}, with {prefix} and {images if self.hparams.get('data_augmentation') else 'no augmentation'}"

    @cached_property
    def backbone(self) -> str:
        """With its weights."""
        return self.info.backbone if self.info else self._foreign_backbone()

    @cached_property
    def identity(self) -> Identity:
        args, info = self.args, self.info
        resolved = {
            "backbone": backbone_identity(self.backbone),
            "steps": self.steps,
            "checkpoint_freq": (info and info.checkpoint_freq) or args.checkpoint_freq,
        }
        typed = [*args.overrides, *self.extra_args, "checkpoint_freq"]  # the last has a value only if it was typed
        chosen = info.chosen if info and info.chosen is not None else typed
        drawn = (info.drawn if info else None) if args.hparams_seed else []
        hparams = self.hparams if info else _DOMAINBED_IMPLIED | self.hparams | self.extra_args | {"split": "domainbed"}
        return Identity.of(args, Setting.of(args, hparams, resolved, chosen, drawn), self._data(), foreign=not info)

    def _data(self) -> Data:
        if self.info is None:
            return Data()
        if self.info.format_version == 1:
            return Data(sizes=self.info.fingerprint)
        return Data(self.info.fingerprint, self.info.size_fingerprint)

    def _foreign_backbone(self) -> str:
        hparams, dataset = self.hparams, self.args.dataset
        if hparams.get("weights") and "backbone" in hparams:
            return f"{hparams['backbone']} from {PurePath(str(hparams['weights'])).name}"
        if hparams.get("backbone", "auto") != "auto":
            return str(hparams["backbone"])
        naming = {name: v for name, v in (hparams | self.extra_args).items() if NAMES_A_NETWORK.search(name)}
        if naming := {name: value for name, value in naming.items() if isinstance(value, str) and name != "backbone"}:
            return f"{UNKNOWN} ({', '.join(f'{name}={value}' for name, value in naming.items())})"
        # DomainBed records this switch in every run.
        if "resnet18" not in hparams:
            return UNKNOWN
        if dataset in _DOMAINBED_SMALL_IMAGES or dataset == "DigitsDG":
            return "convnet" if dataset == "DigitsDG" else "mnist_cnn"
        if hparams.get("vit"):
            return "dinov2"
        if hparams.get("resnet50_augmix"):  # in DomainBed it wins over resnet18
            return "resnet50.ram_in1k"
        return "resnet18.tv_in1k" if hparams["resnet18"] else "resnet50.tv_in1k"


def backbone_identity(description: str) -> str:
    """Weights are known by their content, whatever their file is called."""
    return re.sub(r" from .* (\(SHA-256 \w+\))$", r" \1", description)
