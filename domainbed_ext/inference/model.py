"""A saved run as an `nn.Module`."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from domainbed_ext.algorithms.evidence import precise
from domainbed_ext.datasets.images import decoding
from domainbed_ext.datasets.loader.augment import Preprocessor, to_unit_range
from domainbed_ext.errors import UserError
from domainbed_ext.inference import calibration as calibrations
from domainbed_ext.inference.calibration import Calibration
from domainbed_ext.runs import versions
from domainbed_ext.runs.header import RunHeader
from domainbed_ext.runs.model_file import model_path
from domainbed_ext.training.checkpoint import torch_files
from domainbed_ext.training.speed import configs, devices, optimize


class Prediction(NamedTuple):
    """In float64, so that small uncertainties keep their digits."""

    probabilities: Tensor
    uncertainty: Tensor


class TrainedModel(nn.Module):
    """A run's selected model, with its class names and preprocessing. `domainbed_ext.load_model` returns one.

    Args:
        saved: The content of a run's model file.
        calibration: Its temperature and thresholds for abstaining, if it was calibrated.

    Attributes:
        class_names: The name of each column of the scores.
        input_shape: The channels, height and width of one image.
        step: The training step whose weights these are.

    Examples:
        >>> import torch, domainbed_ext
        >>> model = domainbed_ext.load_model("runs/erm")
        >>> probabilities, uncertainty = model.predict(torch.rand(2, *model.input_shape))
        >>> probabilities.shape, model.class_names[:3]
        (torch.Size([2, 10]), ['0', '1', '2'])
    """

    def __init__(self, saved: dict[str, Any], calibration: Calibration | None = None) -> None:
        super().__init__()
        self.calibration = calibration
        self.header = RunHeader.from_fields(saved | {"hparams": saved["model_hparams"]}, "The model")
        self.args = self.header.args
        self.hparams: dict[str, Any] = saved["model_hparams"]
        self.info: dict[str, Any] = saved["run"]
        self.class_names: list[str] = saved["class_names"]
        self.input_shape = tuple(saved["model_input_shape"])
        self.step: int = saved["step"]
        # As `overlap.seen_images` gives them. Earlier releases did not store them.
        self.seen_images = {use: digests.numpy() for use, digests in saved.get("seen_images", {}).items()}
        self.algorithm = torch_files.algorithm_of(saved)
        self.precision = "fp32"
        self.preprocessor = None
        if "pixel_mean" in self.hparams:
            self.preprocessor = Preprocessor(
                self.input_shape[-1], self.hparams["pixel_mean"], self.hparams["pixel_std"]
            )
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        """Computes the class scores, before any temperature.

        Args:
            images: Of shape (B, *input_shape): uint8, or floats in [0, 1].

        Returns:
            The scores, of shape (B, classes).
        """
        return self.algorithm.predict(self.normalize(images))

    def normalize(self, images: Tensor) -> Tensor:
        """Normalises images as in training. The other methods do this themselves.

        Args:
            images: Of shape (B, *input_shape): uint8, or floats in [0, 1].

        Returns:
            The backbone's input, of the same shape.
        """
        if images.dtype == torch.uint8:
            images = images / 255
        return images if self.preprocessor is None else self.preprocessor.normalize(images)

    @property
    def temperature(self) -> float:
        """The probabilities are softmax(scores / temperature). It is 1 without a calibration."""
        return self.calibration.temperature if self.calibration else 1.0

    @property
    def device(self) -> torch.device:
        """The device that the weights are on."""
        return next(self.parameters()).device

    def read_images(self, paths: Sequence[str | os.PathLike[str]]) -> Tensor:
        """Reads and resizes image files as the run's evaluation did.

        Args:
            paths: The image files.

        Returns:
            Floats in [0, 1], of shape (len(paths), *input_shape), on the model's device.
        """
        self.check_reads_files()
        with decoding.truncated_files(allowed=True):
            resized = [
                decoding.open_rgb(Path(p), self.hparams.get("pixel_range")).resize(
                    self.input_shape[1:], Image.Resampling.BILINEAR
                )
                for p in paths
            ]
        return to_unit_range(torch.from_numpy(np.array(resized)).to(self.device))

    def check_reads_files(self) -> None:
        """Raises UserError if the model was trained on tensors, and so has no way to read image files."""
        if self.preprocessor is None:
            raise UserError(
                f"This model was trained on {self.args.dataset}, which has no image files to take as a pattern."
            )

    def predict(self, images: Tensor) -> Prediction:
        """Classifies images, with the calibration if there is one.

        Args:
            images: Of shape (B, *input_shape): uint8, or floats in [0, 1].

        Returns:
            The probabilities, of shape (B, classes), and the uncertainty, of shape (B,), both in float64. The
            uncertainty is VAUE's combined uncertainty mass, and for other methods one minus the top probability.

        Raises:
            UserError: If the images are far outside [0, 1], or the scores are not finite.
        """
        # The slack is for a resizing filter's overshoot.
        if self.preprocessor is not None and images.dtype != torch.uint8 and (images.sub(0.5).abs() > 1).any():
            raise UserError(
                f"The images' values run from {images.min():g} to {images.max():g}. The model takes uint8, or "
                "floats in [0, 1], and normalises them itself."
            )
        return predict_together([self], [images])

    def features(self, images: Tensor) -> Tensor:
        """Computes the features that the classifier reads. They are the averaged model's, where there is one.

        Args:
            images: Of shape (B, *input_shape): uint8, or floats in [0, 1].

        Returns:
            The features, of shape (B, features).
        """
        return self.algorithm.extract_features(self.normalize(images))


@torch.no_grad()
def predict_together(models: Sequence[TrainedModel], inputs: Sequence[Tensor]) -> Prediction:
    """An ensemble: the mean of the probabilities, and of the uncertainty masses if every model has one."""
    return combine(models, [precise(finite(model(images))) for model, images in zip(models, inputs, strict=True)])


def finite(scores: Tensor) -> Tensor:
    """Or every image would pass for one of the first class."""
    if not scores.isfinite().all():
        raise UserError(
            "The model's scores are not all finite numbers. Its file is damaged, or its run diverged. Copy it again, "
            "or train it again into a new folder."
        )
    return scores


def combine(
    models: Sequence[TrainedModel], scores: Sequence[Tensor], temperatures: Sequence[float] | None = None
) -> Prediction:
    """From each model's class scores, in float64. The temperatures are by default the models' own."""
    temperatures = temperatures or [model.temperature for model in models]
    probabilities = torch.stack([(s / t).softmax(1) for s, t in zip(scores, temperatures, strict=True)]).mean(0)
    masses = [
        mass
        for m, score in zip(models, scores, strict=True)
        if (mass := m.algorithm.uncertainty_mass(score)) is not None
    ]
    if len(masses) == len(models):
        return Prediction(probabilities, torch.stack(masses).mean(0))
    # The sum of the others, since 1 - p rounds to 0 for a confident model.
    return Prediction(probabilities, probabilities.scatter(1, probabilities.argmax(1, keepdim=True), 0).sum(1))


def thresholds(models: Sequence[TrainedModel], coverages: Sequence[float]) -> dict[float, float]:
    """For each coverage, the greatest uncertainty that still gets an answer."""
    if not coverages:
        return {}
    if len(models) > 1:
        raise UserError("--coverage takes one model: an ensemble's uncertainty is not that of any of its members.")
    if models[0].calibration is None:
        raise UserError("--coverage needs a calibrated model. First run: domainbed-ext calibrate --model RUN")
    return {coverage: models[0].calibration.threshold(coverage) for coverage in coverages}


def load(
    run: str | os.PathLike[str],
    device: str = "cpu",
    calibrated: bool = True,
    calibration: str | os.PathLike[str] | None = None,
) -> TrainedModel:
    """Loads a run's selected model. It needs neither the network nor the training data.

    Args:
        run: A run's folder, or a model file.
        device: Where to put the model, such as "cuda".
        calibrated: Whether to use the calibration that lies beside the model, if there is one.
        calibration: A file from `calibrate --output`, to use in place of that.

    Returns:
        The model, in evaluation mode.
    """
    path = model_path(Path(run))
    saved = torch_files.load(path, versions.MODEL)
    fitted = calibrations.load(path, Path(calibration) if calibration else None) if calibrated or calibration else None
    return TrainedModel(saved, fitted).to(device)


def load_tuned(
    runs: Sequence[Path],
    device_name: str | None,
    as_trained: bool = False,
    calibrated: bool = True,
    calibration: Path | None = None,
) -> list[TrainedModel]:
    """Models with the same classes, set up to be fast. With `as_trained`, in the precision that scored their run."""
    device = devices.choose(device_name)
    if calibration and len(runs) > 1:
        raise UserError("--calibration takes one model. An ensemble's members use the calibrations beside them.")
    models = [load(run, str(device), calibrated, calibration) for run in runs]
    for run, model in zip(runs, models, strict=True):
        if model.class_names != models[0].class_names:
            raise UserError(f"{runs[0]} and {run} have different classes, so they cannot be used together.")
        trained_in = (model.info.get("speed") or model.info)["precision"]
        repeats = as_trained and trained_in in (*devices.native_precisions(device), model.hparams["precision"])
        path = configs.SpeedPath(trained_in if repeats else "fp32", fold_bn=device.type == "cpu")
        optimize.apply(model.algorithm, path, device)
        model.precision = path.precision
    return models


def files_of(runs: Sequence[Path], models: Sequence[TrainedModel], calibration: Path | None = None) -> Iterator[Path]:
    """What no output may replace: the runs, their calibrations, and the sheets and weights that trained them."""
    for run, model in zip(runs, models, strict=True):
        yield from (run, model_path(run).parent, calibrations.path_of(model_path(run)))
        yield from (Path(path).expanduser() for path in (model.args.data_dir, model.hparams.get("weights")) if path)
    yield from filter(None, [calibration])
