"""The arguments of one run, under DomainBed's names."""

import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec

from domainbed_ext import extras, hparam, limits
from domainbed_ext.errors import UnknownName, UserError
from domainbed_ext.runs import metrics

TASKS = ("domain_generalization", "domain_adaptation")
KEEP_MODELS = ("all", "best", "none")
# Each is also the name of its extra.
LOGGERS = ("tensorboard", "wandb")
TRAIN_MODULE = "domainbed_ext.scripts.train"


@dataclass
class TrainArgs:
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
    metric: str = metrics.ACCURACY
    log_to: list[str] = field(default_factory=list)
    # For a derived run: the names of the folders beside its own that it is made from.
    parents: list[str] = field(default_factory=list)
    stop_after: int | None = None
    init_from: str | None = None

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "TrainArgs":
        """Other names, such as a fork's own, are passed over. Raises msgspec.ValidationError for a wrong type."""
        known = {name: value for name, value in values.items() if name in cls.__dataclass_fields__}
        msgspec.convert(known, cls)
        # As given: DomainBed's job folders hash the text of a number, and converting would turn 0 into 0.0.
        return cls(**known)

    @property
    def overrides(self) -> hparam.Hparams:
        return hparam.parse_overrides(self.hparams) if self.hparams else {}

    @property
    def models_kept(self) -> str:
        return "none" if self.skip_model_save else self.keep_models

    @property
    def given(self) -> dict[str, Any]:
        """The arguments that are not at their defaults."""
        return {name: value for name, value in vars(self).items() if value != _DEFAULTS[name]}

    def check(self) -> None:
        for name in ("steps", "checkpoint_freq", "stop_after"):
            if (value := getattr(self, name)) is not None:
                if value < 1:
                    raise UserError(f"--{name} must be at least 1, not {value}.")
                limits.check(f"--{name}", value, limits.STEPS)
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
        metrics.get_metric(self.metric)
        for name in self.log_to:
            if name not in LOGGERS:
                raise UnknownName("value of --log_to", name, LOGGERS)
            extras.require(name, f"--log_to {name}")

    def command(self, python: str = "python") -> str:
        """A shell command that runs this."""
        shown = {*self.given, "dataset", "algorithm", "test_envs"}
        words = [word for name, value in vars(self).items() if name in shown for word in flag(name, value)]
        return shlex.join([python, "-m", TRAIN_MODULE, *words])


_DEFAULTS = vars(TrainArgs())


def flag(name: str, value: Any) -> list[str]:
    if value is True:
        return [f"--{name}"]
    if isinstance(value, list):
        return [f"--{name}", *map(str, value)]
    # A value that starts with a dash would be read as a flag.
    return [f"--{name}={value}"] if str(value).startswith("-") else [f"--{name}", str(value)]
