"""The matched ERM control: what must be equal, and the difference from it."""

import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass

from domainbed_ext.run_folder import RunHeader

COPIED_TO_CONTROL = ("optimizer", "lr", "weight_decay", "batch_size", "ema_rate")
# With the values that DomainBed's runs have where their records lack the name.
_MATCHED = {
    "optimizer": "adam", "lr": None, "weight_decay": None, "batch_size": None, "ema_rate": 0.0, "momentum": 0.9,
    "data_augmentation": True, "class_balanced": False, "resnet_dropout": 0.0, "nonlinear_classifier": False,
    "validation": "mean",
}  # fmt: skip
_MATCHED_OVERRIDES = ("image_size", "cache_size", "pixel_mean", "pixel_std", "augment_validation", "precision")


def training_signature(header: RunHeader) -> list[object]:
    """Equal for a run of a method and the run of ERM that is its control, given one backbone."""
    hparams, overrides = header.hparams, header.args.overrides
    return [
        *(hparams.get(name, default) for name, default in _MATCHED.items()),
        *(overrides.get(name) for name in _MATCHED_OVERRIDES),
        bool(hparams.get("ema_rate")) and hparams.get("ema_warmup"),
        header.info.get("gradient_steps", header.steps),
        header.args.holdout_fraction,
        header.args.uda_holdout_fraction,
    ]


@dataclass(frozen=True)
class Difference:
    """In points of accuracy. `margin` is half the 95% interval, and None with too few trials."""

    mean: float
    margin: float | None
    control: str


def paired_difference(method: Mapping[int, float], control: Mapping[int, float], label: str) -> Difference | None:
    """Student's t interval over the trials that both have. A trial's runs share their split, so they pair."""
    differences = [method[trial] - control[trial] for trial in method if trial in control]
    if not differences:
        return None
    if len(differences) == 1:
        return Difference(differences[0], None, label)
    from scipy.special import stdtrit

    error = statistics.stdev(differences) / math.sqrt(len(differences))
    return Difference(statistics.fmean(differences), float(stdtrit(len(differences) - 1, 0.975)) * error, label)
