"""When two runs are the same: in the resolved settings that change the result, the seeds, and the data.

Launching, resuming, collecting and the matching of controls all ask here.
"""

import hashlib
import json
from collections.abc import Collection
from functools import cached_property
from typing import Any

import msgspec

from domainbed_ext.hparam import Hparams
from domainbed_ext.runs.arguments import TrainArgs
from domainbed_ext.runs.settings import INCIDENTAL

ARGUMENTS = ("steps", "checkpoint_freq", "holdout_fraction", "task", "uda_holdout_fraction")
# Ways to name a backbone. A setting holds the one that they led to.
_BACKBONE_SPELLINGS = ("resnet18", "resnet50_augmix", "weights")
_LEFT_OUT = INCIDENTAL.union(_BACKBONE_SPELLINGS)


class Data(msgspec.Struct, frozen=True):
    """Fingerprints. `content` covers the files' bytes, classes and splits; format 1 had `sizes` alone."""

    content: str | None = None
    sizes: str | None = None

    def same(self, other: "Data") -> bool:
        """What neither can show is taken to be the same."""
        if self.content and other.content:
            return self.content == other.content
        return not (self.sizes and other.sizes) or self.sizes == other.sizes

    def __str__(self) -> str:
        return self.content or self.sizes or "unknown"


class Setting(msgspec.Struct, frozen=True, dict=True):
    algorithm: str
    dataset: str
    values: dict[str, Any]
    # Names that the user has moved from their default, or has kept out of a random search.
    chosen: frozenset[str] = frozenset()
    # Names that a random search drew. None where the records do not say.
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
        """`resolved` holds the backbone and the lengths, each None if it is not known."""
        values = hparams | {name: getattr(args, name) for name in ARGUMENTS} | resolved
        for name in (*_LEFT_OUT, *(name for name, value in resolved.items() if value is None)):
            values.pop(name, None)
        if values.get("cache_size", 0) is None:
            values["cache_size"] = values.get("image_size")
        names = {"backbone" if name in _BACKBONE_SPELLINGS else name for name in chosen} & values.keys()
        return cls(args.algorithm, args.dataset, values, frozenset(names), None if drawn is None else frozenset(drawn))

    @cached_property
    def spelled(self) -> str:
        """The same for equal values."""
        return json.dumps({name: float(v) if type(v) is int else v for name, v in self.values.items()}, sort_keys=True)

    def differences(self, other: "Setting") -> list[str]:
        """A name that only one has counts where it is not at its default, so a new one makes no old run another."""
        ours, theirs = self.values, other.values
        if ours == theirs:
            return []
        moved = self.chosen.union(other.chosen, self.drawn or (), other.drawn or ())
        return sorted(
            name
            for name in ours.keys() | theirs.keys()
            if (ours[name] != theirs[name] if name in ours and name in theirs else name in moved)
        )

    def same_row(self, other: "Setting") -> bool:
        """Whether the two are the same but for what a search drew."""
        drawn = frozenset().union(self.drawn or (), other.drawn or ())
        if self.algorithm != other.algorithm or drawn & (self.chosen | other.chosen):
            return False
        return drawn.issuperset(self.differences(other))

    def is_matched_by(self, control: "Setting") -> bool:
        """On all that the two share but the steps, of which only those that move the features count."""
        own = self.values.keys() - control.values.keys()
        if control.values.get("style", "none") == "none":  # a style is what a method adds to ERM
            own.add("style")
        return own.union(["steps"]).issuperset(self.differences(control))

    def described(self, other: "Setting", names: Collection[str]) -> list[str]:
        return [f"{name} is {shown(self.values.get(name))}, not {shown(other.values.get(name))}" for name in names]


class Identity(msgspec.Struct, frozen=True):
    setting: Setting
    data: Data
    test_envs: tuple[int, ...]
    trial_seed: int
    hparams_seed: int
    seed: int
    # DomainBed's own train has other defaults, so its runs are known by what was asked of it.
    foreign: bool = False

    @classmethod
    def of(cls, args: TrainArgs, setting: Setting, data: Data, foreign: bool = False) -> "Identity":
        return cls(setting, data, tuple(sorted(args.test_envs)), args.trial_seed, args.hparams_seed, args.seed, foreign)

    @property
    def place(self) -> tuple[object, ...]:
        """Equal for the same runs, and quick to look up."""
        setting = self.setting
        return setting.algorithm, setting.dataset, self.test_envs, self.trial_seed, self.hparams_seed, self.seed

    @property
    def digest(self) -> str:
        """Stands for a job that has written no header yet."""
        described = f"{self.place}{self.data.content}{self.setting.spelled}"
        return hashlib.sha256(described.encode()).hexdigest()[:12]

    def differences(self, earlier: "Identity") -> list[str]:
        """In words; none for the same run."""
        if self.place == earlier.place and self.data == earlier.data and self.setting.values == earlier.setting.values:
            return []
        names = ("algorithm", "dataset", "test_envs", "trial_seed", "hparams_seed", "seed")
        places = zip(names, self.place, earlier.place, strict=True)
        found = [f"{name} is {shown(now)}, not {shown(before)}" for name, now, before in places if now != before]
        if not self.data.same(earlier.data):
            found.append(f"the data has changed (fingerprint {self.data}, not {earlier.data})")
        differing = self.setting.differences(earlier.setting)
        if self.foreign or earlier.foreign:
            asked = self.setting.chosen.union(earlier.setting.chosen, ARGUMENTS)
            differing = [name for name in differing if name in asked]
        return found + self.setting.described(earlier.setting, differing)


def shown(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)
