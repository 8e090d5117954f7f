"""Loads the models that a command is given, and sets them up for scoring."""

from collections.abc import Sequence
from pathlib import Path

import torch

from domainbed_ext.algorithms.derived import class_columns
from domainbed_ext.errors import UserError
from domainbed_ext.inference.model import TrainedModel, load
from domainbed_ext.training.speed import devices, optimize
from domainbed_ext.training.speed.settings import SpeedSettings


def load_models(
    runs: Sequence[Path],
    device_name: str | None = None,
    *,
    in_run_precision: bool = False,
    calibrated: bool = True,
    calibration: Path | None = None,
) -> list[TrainedModel]:
    """Returns the runs' models on the device, and raises unless they have the same classes, in any order.

    They compute in fp32. With `in_run_precision` each computes as its run did, where the device can, so that it gives
    the recorded figures again.
    """
    if not runs:
        raise UserError("Give at least one run as --model.")
    if calibration and len(runs) > 1:
        raise UserError("--calibration takes one model. An ensemble's members use the calibrations beside them.")
    device = devices.choose(device_name)
    models = [load(run, "cpu", calibrated, calibration) for run in runs]
    for run, model in zip(runs, models, strict=True):
        class_columns(model.class_names, models[0].class_names, f"{runs[0]} and {run}")
        run_precision = model.info.speed["precision"]
        available = [*devices.native_precisions(device), model.hparams["precision"]]
        if in_run_precision and run_precision in available:
            model.precision = run_precision
        prepare(model, device)
    return models


def prepare(model: TrainedModel, device: torch.device) -> None:
    """Moves a model to the device, and applies the speed settings for scoring."""
    optimize.apply(model.to(device).algorithm, SpeedSettings(model.precision, fold_bn=device.type == "cpu"), device)


def abstention_threshold(models: Sequence[TrainedModel], coverage: float) -> float:
    """Returns the greatest uncertainty that still gets an answer at this coverage."""
    if len(models) > 1:
        raise UserError("--coverage takes one model: an ensemble's uncertainty is not that of any of its members.")
    if models[0].calibration is None:
        raise UserError(
            "--coverage needs a calibration. Give --calibration, or run: domainbed-ext calibrate --model RUN"
        )
    return models[0].calibration.threshold(coverage)
