"""The arguments of one run, under DomainBed's names."""

import copy
import functools
import re
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from domainbed_ext import hparam
from domainbed_ext.errors import UserError
from domainbed_ext.runs import metrics
from domainbed_ext.utils import extras, limits
from domainbed_ext.utils.options import as_flags, option

Task = Literal["domain_generalization", "domain_adaptation"]
KeptModels = Literal["all", "best", "none"]
# Each logger needs the extra of the same name.
LoggerName = Literal["tensorboard", "wandb"]
TRAIN_MODULE = "domainbed_ext.scripts.train"


@dataclass
class TrainArgs:
    """The options of `train`, as a run's records store them."""

    data_dir: str | None = option(None, "The folder that holds the data, or a manifest of images.")
    dataset: str = option("RotatedMNIST", "The name of the dataset. In Python, a class will also do.")
    algorithm: str = option("ERM", "The name of the algorithm. In Python, a class will also do.")
    task: Task = option(
        "domain_generalization", "Under domain adaptation, training also sees some unlabelled images of the target."
    )
    hparams: str | None = option(
        None, """Hyperparameters that override the defaults, as JSON such as '{"lr": 1e-4}', or in Python as a dict."""
    )
    hparams_seed: int = option(0, "The number of a random-search sample. 0 takes the default hyperparameters.")
    trial_seed: int = option(0, "The seed of the data's split and of the hyperparameter sample.")
    seed: int = option(0, "The seed of everything else, such as the initial weights and the batches.")
    steps: int | None = option(None, "The number of training steps. By default it is the algorithm's on this dataset.")
    checkpoint_freq: int | None = option(
        None, "The number of steps between evaluations. By default it is the dataset's."
    )
    test_envs: list[int] = option([0], "The numbers of the held-out domains.")
    output_dir: str = option("train_output", "The run's folder.")
    holdout_fraction: float = option(0.2, "The share of each domain that is set aside for validation.")
    uda_holdout_fraction: float = option(0, "The share of the target that domain adaptation sees without labels.")
    skip_model_save: bool = option(False, "Save no model. This is the same as setting `keep_models` to none.")
    save_model_every_checkpoint: bool = option(False, "Also save the model of every checkpoint.")
    plugins: list[str] = option([], "Modules to import first, which register algorithms, datasets, metrics or hooks.")
    keep_models: KeptModels = option(
        "all", "Which models to keep: the last and the selected one (all), the selected one (best), or none."
    )
    device: str | None = option(
        None, "Where to compute: cpu, cuda or cuda:N. By default a GPU is used if there is one."
    )
    metric: str | None = option(
        None,
        "The metric that selects the best step, on the source domains. By default it is accuracy, or "
        "balanced_accuracy if your own data is imbalanced.",
    )
    log_to: list[LoggerName] = option([], "Also send each checkpoint's record to TensorBoard or to Weights & Biases.")
    parents: list[str] = option(
        [], "The runs that a soup, an ensemble or T3A is made from, as folders beside this one. A recipe sets this."
    )
    stop_after: int | None = option(None, "Pause the run at the first checkpoint from this step on.")
    init_from: str | None = option(
        None, "Update the selected model of this run, the parent. Its algorithm, settings and sources are kept."
    )
    parent_data: list[str] = option([], "Where the parent's sources are now, if they have moved: folders or sheets.")
    without_parent_data: bool = option(False, "Update without the parent's sources. The model may then forget them.")

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "TrainArgs":
        """Returns the arguments among these values. Raises msgspec.ValidationError if one has the wrong type."""
        known = {name: value for name, value in values.items() if name in cls.__dataclass_fields__}
        msgspec.convert(known, cls)
        # The converted values are not used: DomainBed's job folders hash the text of a number, so 0 must stay 0.
        return cls(**known)

    @property
    def overrides(self) -> hparam.Hparams:
        """The hyperparameters that were given. Their text is parsed once, however often they are asked for."""
        return {name: copy.copy(value) for name, value in _parsed(self.hparams).items()}

    @property
    def models_kept(self) -> KeptModels:
        return "none" if self.skip_model_save else self.keep_models

    @property
    def given(self) -> dict[str, Any]:
        """The arguments that are not at their defaults."""
        return {name: value for name, value in vars(self).items() if value != _DEFAULTS[name]}

    def check(self) -> None:
        """Raises UserError for a value that is out of range, or that contradicts another."""
        for name in ("steps", "checkpoint_freq", "stop_after"):
            value = getattr(self, name)
            if value is None:
                continue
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
        if self.skip_model_save and self.keep_models == "best":
            raise UserError("--skip_model_save contradicts --keep_models best. Give one of them.")
        if self.save_model_every_checkpoint and self.keep_models != "all":
            raise UserError(f"--save_model_every_checkpoint contradicts --keep_models {self.keep_models}.")
        if self.device is not None and not re.fullmatch(r"cpu|cuda(:\d+)?", self.device):
            raise UserError(f"The device {self.device!r} is not supported. Choose cpu, cuda or cuda:N.")
        if self.task == "domain_adaptation" and not (self.uda_holdout_fraction and self.test_envs):
            raise UserError("--task domain_adaptation needs a target domain, and --uda_holdout_fraction above 0.")
        if self.overrides.get("split") == "official" and self.holdout_fraction != TrainArgs.holdout_fraction:
            raise UserError("--holdout_fraction has no meaning under the official split. Give one of them.")
        if self.metric is not None:
            metrics.get_metric(self.metric)
        for name in self.log_to:
            extras.require(name, f"--log_to {name}")

    def command(self, python: str = "python", domains: Iterable[str] = ()) -> str:
        """Returns the shell command that trains with these arguments, on data whose domains have these names."""
        shown = {*self.given, "dataset", "algorithm", "test_envs"}
        values = {name: value for name, value in vars(self).items() if name in shown}
        if any(name.strip().lstrip("+-").isdigit() for name in domains):
            values["test_envs"] = [f"index:{env}" for env in self.test_envs]
        words = as_flags(values)
        return shlex.join([python, "-m", TRAIN_MODULE, *words])


_DEFAULTS = vars(TrainArgs())


@functools.lru_cache(maxsize=256)
def _parsed(text: str | None) -> hparam.Hparams:
    return hparam.parse_overrides(text)
