"""Loads the models that a command is given, and sets them up for scoring."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from domainbed_ext.errors import UserError
from domainbed_ext.inference.calibration import default_calibration_path
from domainbed_ext.inference.model import TrainedModel, load
from domainbed_ext.runs.storage.model_file import model_path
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
    """Returns the runs' models on the device, and raises unless they have the same classes.

    They compute in fp32. With `in_run_precision` each computes as its run did, where the device can, so that it gives
    the recorded figures again.
    """
    if not runs:
        raise UserError("Give at least one run as --model.")
    if calibration and len(runs) > 1:
        raise UserError("--calibration takes one model. An ensemble's members use the calibrations beside them.")
    device = devices.choose(device_name)
    models = [load(run, str(device), calibrated, calibration) for run in runs]
    for run, model in zip(runs, models, strict=True):
        if model.class_names != models[0].class_names:
            raise UserError(f"{runs[0]} and {run} have different classes, so they cannot be used together.")
        run_precision = model.info.speed["precision"]
        available = [*devices.native_precisions(device), model.hparams["precision"]]
        if in_run_precision and run_precision in available:
            model.precision = run_precision
        optimize.apply(model.algorithm, SpeedSettings(model.precision, fold_bn=device.type == "cpu"), device)
    return models


def abstention_threshold(models: Sequence[TrainedModel], coverage: float) -> float:
    """Returns the greatest uncertainty that still gets an answer at this coverage."""
    if len(models) > 1:
        raise UserError("--coverage takes one model: an ensemble's uncertainty is not that of any of its members.")
    if models[0].calibration is None:
        raise UserError("--coverage needs a calibrated model. First run: domainbed-ext calibrate --model RUN")
    return models[0].calibration.threshold(coverage)


def protected_files(
    runs: Sequence[Path], models: Sequence[TrainedModel], calibration: Path | None = None
) -> Iterator[Path]:
    """Yields what no output may replace: the runs, their calibrations, and the sheets and weights that trained them."""
    for run, model in zip(runs, models, strict=True):
        model_file = model_path(run)
        yield from (run, model_file.parent, default_calibration_path(model_file))
        for training_input in (model.args.data_dir, model.hparams.get("weights")):
            if training_input:
                yield Path(training_input).expanduser()
    if calibration:
        yield calibration
