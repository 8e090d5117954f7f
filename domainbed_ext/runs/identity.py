"""Decides whether two runs are the same: in the resolved settings that change the result, the seeds, and the data.

Launching, resuming, collecting and the matching of controls all use this one identity.
"""

import hashlib
import json
from collections.abc import Collection
from functools import cached_property
from typing import Any

import msgspec

from domainbed_ext.hparam import Hparams
from domainbed_ext.runs import lineage, metrics
from domainbed_ext.runs.arguments import TrainArgs
from domainbed_ext.runs.formats import changed_defaults
from domainbed_ext.runs.settings import INCIDENTAL

# The arguments that change a result, beside the seeds and the names of the algorithm, the dataset and the targets.
ARGUMENTS = ("steps", "checkpoint_freq", "holdout_fraction", "task", "uda_holdout_fraction")
# These are other ways to name a backbone. A setting holds only the backbone that they led to.
_BACKBONE_SPELLINGS = ("resnet18", "resnet50_augmix", "weights")
_LEFT_OUT = INCIDENTAL.union(_BACKBONE_SPELLINGS)


class DataFingerprints(msgspec.Struct, frozen=True):
    """The fingerprints of a run's data. Either is None if the run did not record it.

    `content` covers the files' bytes, classes and splits. `sizes` covers only their classes and sizes.
    """

    content: str | None = None
    sizes: str | None = None

    def same(self, other: "DataFingerprints") -> bool:
        """Returns whether the best fingerprint that both have is equal. Without one, the data counts as the same."""
        if self.content and other.content:
            return self.content == other.content
        if self.sizes and other.sizes:
            return self.sizes == other.sizes
        return True

    def __str__(self) -> str:
        return self.content or self.sizes or "unknown"


class Setting(msgspec.Struct, frozen=True, dict=True):
    """Every value that changes a run's result, apart from its seeds, targets and data."""

    algorithm: str
    dataset: str
    values: dict[str, Any]
    # The names that the user has moved from their default, or has kept out of a random search.
    chosen: frozenset[str] = frozenset()
    # The names that a random search drew, or None if the records do not say.
    drawn: frozenset[str] | None = frozenset()

    @classmethod
    def of(
        cls,
        args: TrainArgs,
        hparams: Hparams,
        resolved: dict[str, Any],
        chosen: Collection[str],
        drawn: Collection[str] | None,
    ) -> "Setting":
        """Returns a run's setting. `resolved` holds the backbone and the lengths, each None if it is not known."""
        values = hparams | {name: getattr(args, name) for name in ARGUMENTS} | resolved
        unknown = [name for name, value in resolved.items() if value is None]
        for name in (*_LEFT_OUT, *unknown, *changed_defaults.switched_off(hparams)):
            values.pop(name, None)
        if "cache_size" in values and values["cache_size"] is None:
            values["cache_size"] = values.get("image_size")
        names = {"backbone" if name in _BACKBONE_SPELLINGS else name for name in chosen} & values.keys()
        # Records hold every metric, but a derived run is made of the models that one metric has selected.
        if args.algorithm in lineage.ALGORITHMS and args.metric not in (None, metrics.ACCURACY):
            values["metric"] = args.metric
            names.add("metric")
        return cls(args.algorithm, args.dataset, values, frozenset(names), None if drawn is None else frozenset(drawn))

    @cached_property
    def canonical_text(self) -> str:
        """The values as a text that is the same for equal values, such as 1 and 1.0. Stored digests rest on it."""
        values = changed_defaults.as_formerly_written(self.values, self.chosen)
        values = {name: float(value) if type(value) is int else value for name, value in values.items()}
        return json.dumps(values, sort_keys=True)

    def differences(self, other: "Setting") -> list[str]:
        """Returns the names whose values differ.

        A name that only one setting has differs only if it is not at its default. So a new hyperparameter does not
        turn the stored runs into other runs. The same holds for a default whose effect depends on the data, which
        `Identity` compares by that effect.
        """
        ours, theirs = self.values, other.values
        if ours == theirs:
            return []
        moved = self.chosen.union(other.chosen, self.drawn or (), other.drawn or ())
        unequal = {name for name in ours.keys() & theirs.keys() if ours[name] != theirs[name]}
        only_if_moved = (ours.keys() ^ theirs.keys()) | (unequal & changed_defaults.DECIDED_BY_DATA)
        return sorted((unequal - only_if_moved) | (only_if_moved & moved))

    def same_row(self, other: "Setting") -> bool:
        """Returns whether the two are the same except for what a search drew."""
        drawn = frozenset().union(self.drawn or (), other.drawn or ())
        if self.algorithm != other.algorithm or drawn & (self.chosen | other.chosen):
            return False
        return drawn.issuperset(self.differences(other))

    def describe_differences(self, other: "Setting", names: Collection[str]) -> list[str]:
        """Returns a phrase such as "lr is 0.01, not 0.02" for each of these names."""
        return [f"{name} is {as_text(self.values.get(name))}, not {as_text(other.values.get(name))}" for name in names]


class Identity(msgspec.Struct, frozen=True):
    """Everything that makes a run the run that it is."""

    setting: Setting
    data: DataFingerprints
    test_envs: tuple[int, ...]
    trial_seed: int
    hparams_seed: int
    seed: int
    # DomainBed's own train has other defaults, so its runs are compared only in what was asked for.
    foreign: bool = False
    # The changed defaults that have an effect on this run's data, or None if that is not known.
    acting: frozenset[str] | None = None

    @classmethod
    def of(
        cls,
        args: TrainArgs,
        setting: Setting,
        data: DataFingerprints,
        foreign: bool = False,
        acting: Collection[str] | None = None,
    ) -> "Identity":
        seeds = args.trial_seed, args.hparams_seed, args.seed
        names = None if acting is None else frozenset(acting)
        return cls(setting, data, tuple(sorted(args.test_envs)), *seeds, foreign, names)

    @property
    def place(self) -> tuple[object, ...]:
        """A key that is equal for the same runs, and quick to look up. Runs that differ may share it."""
        setting = self.setting
        return setting.algorithm, setting.dataset, self.test_envs, self.trial_seed, self.hparams_seed, self.seed

    @property
    def digest(self) -> str:
        """A short text that stands for the identity of a job which has written no header yet."""
        described = f"{self.place}{self.data.content}{self.setting.canonical_text}"
        return hashlib.sha256(described.encode()).hexdigest()[:12]

    def differences(self, earlier: "Identity") -> list[str]:
        """Returns a phrase for each way in which this run differs from an earlier one."""
        is_same_data = self.data == earlier.data and self.acting == earlier.acting
        if is_same_data and self.place == earlier.place and self.setting.values == earlier.setting.values:
            return []
        names = ("algorithm", "dataset", "test_envs", "trial_seed", "hparams_seed", "seed")
        places = zip(names, self.place, earlier.place, strict=True)
        phrases = [f"{name} is {as_text(now)}, not {as_text(before)}" for name, now, before in places if now != before]
        if not self.data.same(earlier.data):
            phrases.append(f"the data has changed (fingerprint {self.data}, not {earlier.data})")
        differing = self.setting.differences(earlier.setting)
        if self.foreign or earlier.foreign:
            asked = self.setting.chosen.union(earlier.setting.chosen, ARGUMENTS)
            differing = [name for name in differing if name in asked]
        if self.acting is not None and earlier.acting is not None:
            phrases += changed_defaults.describe_effects(self.acting - set(differing), earlier.acting - set(differing))
        return phrases + self.setting.describe_differences(earlier.setting, differing)


def as_text(value: object) -> str:
    """Returns a value as messages and labels show it: text as it is, and anything else as JSON."""
    return value if isinstance(value, str) else json.dumps(value)
