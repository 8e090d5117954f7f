"""A saved run as an `nn.Module`, and the step from class scores to probabilities and uncertainty."""

import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from domainbed_ext.algorithms.derived import Ensemble, class_columns, ensemble_scores, mean_uncertainty_mass
from domainbed_ext.algorithms.evidence import precise
from domainbed_ext.datasets.images import decoding
from domainbed_ext.datasets.images.decoding import Decoded
from domainbed_ext.datasets.images.findings import Findings, check_images
from domainbed_ext.datasets.images.reading import PixelOptions, Reading
from domainbed_ext.datasets.loader.augment import Preprocessor, to_unit_range
from domainbed_ext.errors import UserError
from domainbed_ext.inference.calibration import (
    Calibration,
    UncertaintyMeasure,
    read_calibration,
    usable_default,
    with_flag_of,
)
from domainbed_ext.inference.site import familiarity
from domainbed_ext.inference.site.projected_features import with_projected_features
from domainbed_ext.runs.header import RunHeader
from domainbed_ext.runs.storage.model_file import model_path
from domainbed_ext.training import model_groups
from domainbed_ext.training.checkpoint import torch_files
from domainbed_ext.training.scorer import Output
from domainbed_ext.utils.log import warn_once


class _ProbabilitiesAndUncertainty(NamedTuple):
    probabilities: Tensor
    uncertainty: Tensor


class Prediction(_ProbabilitiesAndUncertainty):
    """A model's answers for some images. It unpacks as `probabilities, uncertainty`.

    Attributes:
        unfamiliar: Whether each image is unlike the sources'. It is None without a calibration that can tell.
        prediction_set: Whether each class is in each image's set. It is None unless an error rate was calibrated.
    """

    unfamiliar: Tensor | None = None
    prediction_set: Tensor | None = None


class TrainedModel(nn.Module):
    """A run's selected model, with its class names and preprocessing. `domainbed_ext.load_model` returns one.

    Args:
        saved: The content of a run's model file.
        calibration: What `calibrate` has fitted to it, if anything.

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
        self.header = RunHeader.of_model(saved)
        self.args, self.info = self.header.args, self.header.info
        self.hparams: dict[str, Any] = self.header.hparams
        self.class_names: list[str] = saved["class_names"]
        self.input_shape = tuple(saved["model_input_shape"])
        self.step: int = saved["step"]
        # What it has trained and validated on, and what the model that it started from had. Older files lack them.
        self.seen_images = {key: values.numpy() for key, values in saved["seen_images"].items()}
        self.inherited_images = {key: values.numpy() for key, values in saved["inherited_images"].items()}
        self.algorithm = torch_files.algorithm_of(saved)
        self._has_mass = self.algorithm.uncertainty_mass(torch.zeros(1, len(self.class_names))) is not None
        self.precision = "fp32"
        # A model that was trained on tensors, and not on image files, has no preprocessing.
        self.preprocessor = None
        if "pixel_mean" in self.hparams:
            mean, std = self.hparams["pixel_mean"], self.hparams["pixel_std"]
            self.preprocessor = Preprocessor(self.input_shape[-1], mean, std)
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
    def uncertainty_measure(self) -> UncertaintyMeasure:
        """It is "mass" for VAUE's uncertainty mass, and "probability" for one minus the top probability."""
        if self.calibration:
            return self.calibration.uncertainty_measure
        return "mass" if self._has_mass else "probability"

    @property
    def flags_unfamiliar(self) -> bool:
        """Whether the model has a calibration that tells unfamiliar images."""
        return self.calibration is not None and self.calibration.familiarity is not None

    @property
    def device(self) -> torch.device:
        """The device that the weights are on."""
        return next(self.parameters()).device

    def read_images(self, paths: Sequence[str | os.PathLike[str]], **options: Any) -> Tensor:
        """Reads, checks and resizes image files as the commands do.

        Args:
            paths: The image files.
            **options: Any of `pixel_range`, `pages`, `alpha_band` and `allow_constant_images`, in place of the run's.

        Returns:
            Floats in [0, 1], of shape (len(paths), *input_shape), on the model's device.

        Raises:
            UserError: If a file cannot be decoded, or may not be read as it was meant.
        """
        self.check_reads_files()
        given, pixels = PixelOptions(**options), []
        findings: dict[str, Findings] = defaultdict(Findings)
        with decoding.truncated_files(allowed=True):
            for path in map(Path, paths):
                site = self.site_of(path) or "these files"
                image = decoding.decode_image(path, self.input_shape[-1], Reading.of(self.hparams, site, given))
                if image.pixels is None:
                    raise UserError(f"{path} cannot be decoded ({image.problem}).")
                note_image(findings[site], path.name, image, self.flags_unfamiliar)
                pixels.append(image.pixels)
        check_images(findings, self.hparams, given)
        return to_unit_range(torch.from_numpy(np.array(pixels)).to(self.device))

    def site_of(self, path: str | os.PathLike[str]) -> str:
        """Returns the first folder in a path that is named like a site with a `pixel_range` of its own, if any."""
        ranges = self.hparams.get("pixel_range")
        if not isinstance(ranges, dict):
            return ""
        return next((folder for folder in Path(path).parent.parts if folder in ranges), "")

    def check_reads_files(self) -> None:
        """Raises UserError if the model was trained on tensors, and so has no way to read image files."""
        if self.preprocessor is None:
            raise UserError(
                f"This model was trained on {self.args.dataset}, which has no image files, so it cannot read any."
            )

    @torch.no_grad()
    def predict(self, images: Tensor) -> Prediction:
        """Classifies images, with the calibration if there is one.

        Args:
            images: Of shape (B, *input_shape): uint8, or floats in [0, 1].

        Returns:
            A pair in float64: the probabilities, of shape (B, classes), and the uncertainty, of shape (B,). The
            uncertainty is VAUE's combined uncertainty mass, for other methods one minus the top probability, and for
            an unfamiliar image 1. The pair also has the boolean attributes `unfamiliar`, of shape (B,), and
            `prediction_set`, of shape (B, classes). Each is None if the calibration does not give it.

        Raises:
            UserError: If the images are far outside [0, 1], or the scores are not finite.
        """
        expects_unit_range = self.preprocessor is not None and images.dtype != torch.uint8
        # The margin allows for a resizing filter's overshoot.
        if expects_unit_range and ((images < -0.5) | (images > 1.5)).any():
            raise UserError(
                f"The images' values run from {images.min():g} to {images.max():g}. The model takes uint8, or "
                "floats in [0, 1], and normalises them itself."
            )
        warn_of_missing_flag(self)
        scores, features = scores_and_features(self, images, self.flags_unfamiliar)
        check_finite(scores)
        return predict_from_scores([self], [precise(scores)], features=features)

    def features(self, images: Tensor) -> Tensor:
        """Computes the features that the classifier reads. They are the averaged model's, where there is one.

        Args:
            images: Of shape (B, *input_shape): uint8, or floats in [0, 1].

        Returns:
            The features, of shape (B, features).
        """
        return self.algorithm.extract_features(self.normalize(images))


def scores_and_features(model: TrainedModel, images: Tensor, with_features: bool) -> Output:
    """Returns the class scores of some images and, if asked, the features by which their familiarity is judged."""
    if not with_features:
        return Output(model(images))
    scores, projected = projecting(model, model, images)
    statistics = familiarity.pixel_statistics(images / 255 if images.dtype == torch.uint8 else images)
    return Output(scores, torch.cat([projected, statistics], dim=1))


def projecting(model: TrainedModel, predict: Callable[[Tensor], Tensor], x: Tensor) -> Output:
    """Returns the scores of `predict`, and the features projected as those in the model's calibration were."""
    return with_projected_features(model, predict, x, fold=model.calibration is None or model.flags_unfamiliar)


def note_image(findings: Findings, name: str, image: Decoded, is_flagged_if_blank: bool) -> None:
    """Adds an image to its site's findings. A blank frame that will be flagged is no sign of misread files."""
    extremes = image.traits.extremes
    if is_flagged_if_blank and extremes is not None and extremes[0] == extremes[1]:
        return
    findings.add(name, image)
    if is_flagged_if_blank:
        # Only a file with more than 8 bits can have become flat by being read in the wrong range.
        findings.flat = len(findings.flat_extremes)


def warn_of_missing_flag(model: TrainedModel) -> None:
    """Says how to get the flag, if the model has a calibration that lacks it."""
    if model.calibration and not model.flags_unfamiliar:
        warn_once(
            "This calibration cannot flag unfamiliar images: it is from an earlier release, or from too few images. "
            "Where the training images are, run: domainbed-ext calibrate --model RUN"
        )


def check_finite(scores: Tensor) -> None:
    """Raises if a score is NaN or infinite. Otherwise every image would be assigned to the first class."""
    if not scores.isfinite().all():
        raise UserError(
            "The model's scores are not all finite numbers. Its file is damaged, or its run diverged. Copy it again, "
            "or train it again into a new folder."
        )


def predict_from_scores(
    models: Sequence[TrainedModel],
    scores: Sequence[Tensor],
    temperatures: Sequence[float] | None = None,
    features: Tensor | None = None,
) -> Prediction:
    """Returns the prediction of one model, or of an ensemble, from each model's class scores.

    The uncertainty is the mean uncertainty mass if every model has one, and otherwise one minus the top probability.
    The temperatures are by default those of the models' calibrations. The classes come in the first model's order.

    `features` has those of each model that flags unfamiliar images, side by side. Without them no image is flagged.
    """
    if temperatures is None:
        temperatures = [model.temperature for model in models]
    scaled = [model_scores / temperature for model_scores, temperature in zip(scores, temperatures, strict=True)]
    if len(models) == 1:
        probabilities = scaled[0].softmax(1)
    else:
        columns = [class_columns(model.class_names, models[0].class_names, "The models") for model in models]
        probabilities = ensemble_scores(scaled, columns).softmax(1)

    if all(model.uncertainty_measure == "mass" for model in models):
        uncertainty = mean_uncertainty_mass([model.algorithm for model in models], scores)
        assert uncertainty is not None
    else:
        # The other classes are summed, because 1 - p rounds to 0 for a confident model.
        uncertainty = probabilities.scatter(1, probabilities.argmax(1, keepdim=True), 0).sum(1)

    flags = [model.calibration.familiarity for model in models if model.calibration and model.calibration.familiarity]
    if features is None or features.ndim < 2 or not flags:
        return Prediction(probabilities, uncertainty)
    unfamiliar, is_empty_frame = familiarity.judge(flags, features)
    prediction = Prediction(probabilities, uncertainty.masked_fill(unfamiliar, 1))
    prediction.unfamiliar = unfamiliar
    calibration = models[0].calibration
    if len(models) == 1 and calibration and calibration.prediction_sets:
        prediction.prediction_set = calibration.prediction_sets.members(scores[0]) | is_empty_frame[:, None]
    return prediction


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
        calibrated: Whether to load a calibration.
        calibration: A file from `calibrate --output`, in place of the one beside the model.

    Returns:
        The model, in evaluation mode.
    """
    model_file = model_path(Path(run))
    model = TrainedModel(model_groups.load_model(model_file))
    if calibrated:
        # An ensemble had no uncertainty mass while calibrations named no measure.
        former_measure = "probability" if isinstance(model.algorithm, Ensemble) else model.uncertainty_measure
        model.calibration = read_calibration(model_file, Path(calibration) if calibration else None, former_measure)
        if calibration and model.calibration:
            model.calibration = with_flag_of(usable_default(model_file, former_measure), model.calibration)
    return model.to(device)
