"""The arguments of one run, under DomainBed's names. Importing this does not import torch."""

import functools
import json
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple

from domainbed_ext import datasets, hparam
from domainbed_ext.datasets.index import name_key
from domainbed_ext.errors import UnknownName, UserError

TASKS = ("domain_generalization", "domain_adaptation")
KEEP_MODELS = ("all", "best", "none")
TRAIN_MODULE = "domainbed_ext.scripts.train"


class Setting(NamedTuple):
    """What runs must have in common to share a row of a table."""

    title: str
    algorithm: str
    overrides: str
    steps: int
    checkpoint_freq: int | None
    holdout_fraction: float
    task: str
    uda_holdout_fraction: float


@dataclass
class TrainArgs:
    # Hyperparameters that change how a run is carried out, and not what it is.
    INCIDENTAL_HPARAMS = (
        "compile", "cuda_graphs", "fold_bn", "activation_checkpointing", "data_placement", "score_train_splits",
        "split_dir",
    )  # fmt: skip

    data_dir: str | None = None
    dataset: str = "RotatedMNIST"
    algorithm: str = "ERM"
    task: str = TASKS[0]
    hparams: str | None = None
    hparams_seed: int = 0
    trial_seed: int = 0
    seed: int = 0
    steps: int | None = None
    checkpoint_freq: int | None = None
    test_envs: list[int] = field(default_factory=lambda: [0])
    output_dir: str = "train_output"
    holdout_fraction: float = 0.2
    uda_holdout_fraction: float = 0
    skip_model_save: bool = False
    save_model_every_checkpoint: bool = False
    plugins: list[str] = field(default_factory=list)
    keep_models: str = KEEP_MODELS[0]
    device: str | None = None

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "TrainArgs":
        """Arguments that only some fork of DomainBed has are passed over."""
        return cls(**{name: value for name, value in values.items() if name in cls.__dataclass_fields__})

    @property
    def overrides(self) -> hparam.Hparams:
        return hparam.parse_overrides(self.hparams)

    @property
    def models_kept(self) -> str:
        return "none" if self.skip_model_save else self.keep_models

    def check(self) -> None:
        for name in ("steps", "checkpoint_freq"):
            if getattr(self, name) is not None and getattr(self, name) < 1:
                raise UserError(f"--{name} must be at least 1, not {getattr(self, name)}.")
        for name in ("seed", "trial_seed", "hparams_seed"):
            if not 0 <= getattr(self, name) < 2**32:
                raise UserError(f"--{name} must be from 0 to 2**32 - 1, not {getattr(self, name)}.")
        if not 0 < self.holdout_fraction < 1:
            raise UserError(f"--holdout_fraction must lie between 0 and 1, not {self.holdout_fraction}.")
        if not 0 <= self.uda_holdout_fraction < 1:
            raise UserError(f"--uda_holdout_fraction must be at least 0 and under 1, not {self.uda_holdout_fraction}.")
        if self.keep_models not in KEEP_MODELS:
            raise UnknownName("value of --keep_models", self.keep_models, KEEP_MODELS)
        if self.skip_model_save and self.keep_models == "best":
            raise UserError("--skip_model_save contradicts --keep_models best. Give one of them.")
        if self.save_model_every_checkpoint and self.keep_models != "all":
            raise UserError(f"--save_model_every_checkpoint contradicts --keep_models {self.keep_models}.")
        if self.device is not None and not re.fullmatch(r"cpu|cuda(:\d+)?", self.device):
            raise UserError(f"The device {self.device!r} is not supported. Choose cpu, cuda or cuda:N.")
        if self.task not in TASKS:
            raise UnknownName("task", self.task, TASKS)
        if self.task == "domain_adaptation" and not (self.uda_holdout_fraction and self.test_envs):
            raise UserError("--task domain_adaptation needs a target domain, and --uda_holdout_fraction above 0.")
        if self.overrides.get("split") == "official" and self.holdout_fraction != TrainArgs.holdout_fraction:
            raise UserError("--holdout_fraction has no meaning under the official split. Give one of them.")

    def setting(self, title: str, steps: int) -> Setting:
        """The same however `--hparams` was spaced or ordered, and whether 10 was written as 10.0."""
        overrides = {
            name: int(value) if isinstance(value, float) and value.is_integer() else value
            for name, value in self.overrides.items()
            if name not in self.INCIDENTAL_HPARAMS
        }
        if overrides.get("split") == "domainbed":
            del overrides["split"]
        return Setting(
            title,
            self.algorithm,
            json.dumps(overrides, sort_keys=True),
            steps,
            self.checkpoint_freq,
            self.holdout_fraction,
            self.task,
            self.uda_holdout_fraction,
        )

    def job_key(self, setting: Setting) -> tuple[Any, ...]:
        """Equal for runs that fill the same place in a sweep. Only an ImageFolder is known by its path."""
        folder = _resolved(self.data_dir or "", os.getcwd()) if self.dataset == "ImageFolder" else ""
        return (setting, folder, tuple(sorted(self.test_envs)), self.hparams_seed, self.trial_seed)

    def command(self, python: str = "python") -> str:
        """A shell command that runs this."""
        defaults = vars(TrainArgs())
        words = [python, "-m", TRAIN_MODULE]
        for name in (f.name for f in fields(self)):
            value = getattr(self, name)
            if value != defaults[name] or name in ("dataset", "algorithm", "test_envs"):
                words += flag(name, value)
        return shlex.join(words)


@functools.cache
def _resolved(path: str, working_dir: str) -> str:
    return str(Path(working_dir, Path(path).expanduser()).resolve())


def flag(name: str, value: Any) -> list[str]:
    if value is True:
        return [f"--{name}"]
    if isinstance(value, list):
        return [f"--{name}", *map(str, value)]
    # A value that starts with a dash would be read as a flag.
    return [f"--{name}={value}"] if str(value).startswith("-") else [f"--{name}", str(value)]


def resolve_test_envs(dataset: str, data_dir: str | None, given: Sequence[int | str]) -> list[int]:
    """Domains by number, or by full or short name. At least one must be left to train on."""
    dataset_class = datasets.get_dataset_class(dataset)
    names, short_names = dataset_class.domain_names(data_dir), dataset_class.environments(data_dir)
    by_name = {name_key(name): env for spelled in (short_names, names) for env, name in enumerate(spelled)}
    listing = ", ".join(f"{env} ({name})" for env, name in enumerate(names))
    envs = []
    for item in map(str, given):
        if item.lstrip("-").isdecimal():
            if not 0 <= int(item) < len(names):
                raise UserError(f"{dataset} has no domain {item}. Its domains are {listing}.")
            envs.append(int(item))
        elif name_key(item) in by_name:
            envs.append(by_name[name_key(item)])
        else:
            raise UnknownName(f"domain of {dataset}", item, names)
    if len(set(envs)) < len(envs):
        raise UserError(f"--test_envs names a domain twice: {' '.join(map(str, given))}.")
    if len(envs) == len(names):
        raise UserError(f"--test_envs holds out all of {dataset}'s domains, and leaves none to train on.")
    return envs
