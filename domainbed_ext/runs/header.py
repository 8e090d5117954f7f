"""A run's header: the arguments, hyperparameters and facts that each of its records repeats."""

import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import msgspec

from domainbed_ext.errors import Damaged, UserError, counted
from domainbed_ext.hparam import Hparams
from domainbed_ext.runs import metrics
from domainbed_ext.runs.arguments import TrainArgs
from domainbed_ext.runs.formats import foreign, migrate, versions
from domainbed_ext.runs.identity import DataFingerprints, Identity, Setting
from domainbed_ext.runs.lineage import Lineage
from domainbed_ext.runs.parent import StartingModel
from domainbed_ext.utils.plugin_code import PluginCode

_REQUIRED_ARGUMENTS = ("algorithm", "dataset", "test_envs")
# The records hold null where one of these is empty or false.
_NULL_IF_EMPTY = (
    "plugin_modules", "grouped", "split_passed_over", "stand_in_domains", "not_validated", "not_trained",
    "left_out_of_sources", "copied_counts", "unseen_classes",
)  # fmt: skip


class Majority(msgspec.Struct, frozen=True):
    """The commonest class of the training images."""

    name: str
    # Its share of each source's validation images, and of each target's test images.
    shares: list[float]


class RunInfo(msgspec.Struct, frozen=True):
    """The facts about a run that are neither arguments nor hyperparameters. Records hold them under the key `run`.

    An older run, or one of DomainBed's, did not record them all. What is not known is None, an empty list, or the
    text `foreign.UNKNOWN`.
    """

    format_version: int
    package_version: str

    # The data. Each list has an item for each domain.
    title: str
    environments: list[str]
    domains: list[str]
    counts: list[int]
    validation_counts: list[int]
    # The size of the `in` split: the images that a source trains on, or that a target is tested on.
    inner_counts: list[int | None]
    # For a target: the number of its test images that a source has too, and its classes that no source trains on.
    copied_counts: list[int]
    unseen_classes: list[list[str]]
    # The fields of the data's `DataFingerprints`.
    fingerprint: str | None
    size_fingerprint: str | None

    # The validation share of the seeded split that stood in for a missing official one, or 0.
    stand_in_holdout: float | None
    # The sources with such a split, if the others have the official one.
    stand_in_domains: list[str]
    # Whether an older run pooled the split of the user's folders without being asked to.
    split_passed_over: bool
    # Whether the splits kept groups, such as patients, together.
    grouped: bool
    # By source: the classes that lie in too few groups to have a validation image, or a training image.
    not_validated: dict[str, list[str]]
    not_trained: dict[str, list[str]]
    # The number of source images that were not used, because their group or a copy is in a target.
    left_out_of_sources: int
    # This is recorded for the user's own data.
    majority: Majority | None

    # The name of the network and of its weights.
    backbone: str
    trained_parameters: int | None
    # Whether the features of the frozen blocks came from the cache.
    cached_prefix: bool
    # The stages after which the hyperparameter `style` acted.
    restyled: list[str]
    min_sources: int
    steps: int
    default_steps: int
    gradient_steps: int
    checkpoint_freq: int | None
    # The fields of the same names in the run's `Setting`.
    chosen: list[str]
    drawn: list[str] | None
    # The changed defaults that had an effect on this data. See `changed_defaults`.
    acting: list[str]
    # Whether another release began the run, so that it resumes with the defaults of that one.
    older_defaults: bool
    # Whether the sources' classes are so unequal that, without `--metric`, balanced accuracy selects the step.
    balances_selection: bool

    device: str
    # Every precision that the run has had, such as "bf16, then fp32".
    precision: str
    # The latest speed settings as hyperparameters, and the `reason` for them.
    speed: dict[str, Any]

    # The fields of a `PluginCode`. They are empty if no plugin took part.
    plugin_source: str | None
    plugin_modules: dict[str, str]
    # The runs that a derived run was made from, and the model that a run started from, if there are any.
    lineage: Lineage | None
    init_from: StartingModel | None

    def __post_init__(self) -> None:
        lists: list[list[Any]] = [self.environments, self.inner_counts]
        if self.format_version != foreign.FORMAT_VERSION:
            lists += [self.counts, self.validation_counts]
        if self.copied_counts or self.unseen_classes:
            lists += [self.copied_counts, self.unseen_classes]
        if any(len(items) != len(self.domains) for items in lists):
            raise ValueError("its lists differ in their number of domains")


@dataclass(frozen=True)
class RunHeader:
    """What a run was asked to do, and on what. It has one layout, whichever release or fork made the run."""

    args: TrainArgs
    hparams: Hparams
    info: RunInfo
    # The arguments that only a fork of DomainBed has.
    extra_args: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def from_fields(cls, fields: dict[str, Any], source: object) -> "RunHeader":
        """Returns the header in a stored record, or raises Damaged. `source` names the file in messages."""
        stored_args, hparams, stored_info = fields.get("args"), fields.get("hparams"), fields.get("run")
        if not (isinstance(stored_args, dict) and isinstance(hparams, dict)):
            raise Damaged(f"{source} has no args and hparams.")
        if isinstance(stored_info, dict) and "format_version" in stored_info:
            versions.RECORDS.check(stored_info["format_version"], source)
        else:
            stored_info = None
        try:
            if stored_info is None:
                args, extra_args = foreign.arguments(stored_args)
                info = foreign.run_info(fields, args, hparams, extra_args)
            else:
                args, extra_args = msgspec.convert(stored_args, TrainArgs), {}
                hparams = migrate.hyperparameters(args.algorithm, hparams, stored_info["format_version"])
                info = migrate.run_info(stored_info, args, hparams)
            args.overrides  # noqa: B018  (raises if --hparams is not JSON)
            header = cls(args, hparams, msgspec.convert(info, RunInfo), extra_args)
        except (msgspec.ValidationError, UserError) as error:
            raise Damaged(f"{source} is not laid out as DomainBed's or ours: {error}") from None
        for name in _REQUIRED_ARGUMENTS:
            if name not in stored_args:
                raise Damaged(f"{source} is not laid out as DomainBed's or ours: its args lack {name}.")
        return header

    @classmethod
    def of_model(cls, saved: dict[str, Any]) -> "RunHeader":
        """Returns the header in the content of a model file."""
        return cls.from_fields(saved | {"hparams": saved["model_hparams"]}, "The model")

    def as_fields(self) -> dict[str, Any]:
        """Returns the header as records store it. An argument that DomainBed lacks is stored only if it was given."""
        left_out = (foreign.ADDED_ARGUMENTS - self.args.given.keys()) | {"stop_after"}
        args = {name: value for name, value in vars(self.args).items() if name not in left_out}
        info = msgspec.to_builtins(self.info)
        info.update({name: None for name in _NULL_IF_EMPTY if not info[name]})
        return {"args": args, "hparams": self.hparams, "run": info}

    @property
    def is_foreign(self) -> bool:
        """Whether DomainBed, or a fork of it, made the run."""
        return self.info.format_version == foreign.FORMAT_VERSION

    @property
    def own_hparams(self) -> Hparams:
        """The hyperparameters that have this package's meanings. A fork may use the same names for other things."""
        return {} if self.is_foreign else self.hparams

    @property
    def ignored_args(self) -> list[str]:
        """Those of a fork's arguments that tables do not compare, because they name a run or its machine."""
        return foreign.ignored_arguments(self.extra_args)

    @property
    def title(self) -> str:
        return self.info.title

    @property
    def steps(self) -> int:
        return self.info.steps

    @property
    def backbone(self) -> str:
        return self.info.backbone

    @property
    def metric(self) -> str:
        """The name of the metric that selects the run's step."""
        return self.args.metric or (metrics.BALANCED_ACCURACY if self.info.balances_selection else metrics.ACCURACY)

    @property
    def lineage(self) -> Lineage | None:
        return self.info.lineage

    @property
    def sources(self) -> list[int]:
        """The numbers of the domains that are not held out."""
        return [env for env in range(len(self.info.domains)) if env not in self.args.test_envs]

    @property
    def protocol(self) -> str:
        """The split protocol: "official" or "domainbed"."""
        return "official" if self.own_hparams.get("split") == "official" else "domainbed"

    @property
    def plugin_code(self) -> PluginCode:
        return PluginCode(self.info.plugin_source, self.info.plugin_modules)

    @property
    def trained_part(self) -> str | None:
        """A phrase that says which part of the backbone trained, and on which images. It is None if all of it did."""
        if not (self.info.gradient_steps or self.is_foreign):
            return "nothing"
        hparams = self.own_hparams
        blocks, rank, views = hparams.get("train_last_blocks"), hparams.get("lora_rank"), hparams.get("cached_views")
        if blocks is None and not rank:
            return None
        part = {None: "all blocks", 0: "the heads alone", 1: "the last block"}.get(blocks, f"the last {blocks} blocks")
        if rank and blocks != 0:
            part = f"adapters of rank {rank} on {part}"
        if not hparams.get("data_augmentation"):
            images = "no augmentation"
        elif views:
            images = f"{counted(views, 'cached view')} of each image"
        else:
            images = "fresh augmentation"
        cache = "cached features" if self.info.cached_prefix else "no cache"
        return f"{part}, with {cache} and {images}"

    @cached_property
    def identity(self) -> Identity:
        args, info = self.args, self.info
        resolved = {
            "backbone": backbone_identity(info.backbone),
            "steps": info.steps,
            "checkpoint_freq": info.checkpoint_freq,
        }
        hparams = foreign.all_settings(self.hparams, self.extra_args) if self.is_foreign else self.hparams
        drawn = info.drawn if args.hparams_seed else []
        setting = Setting.of(args, hparams, resolved, info.chosen, drawn)
        data = DataFingerprints(info.fingerprint, info.size_fingerprint)
        return Identity.of(args, setting, data, self.is_foreign, info.acting)


def backbone_identity(description: str) -> str:
    """Returns a backbone's description without the name of its weights file, since weights are known by content."""
    return re.sub(r" from .* (\(SHA-256 \w+\))$", r" \1", description)
