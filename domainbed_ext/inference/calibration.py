"""A model's calibration: how its temperature and thresholds are fitted, and the file that stores it."""

import hashlib
import math
import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from scipy import optimize, special
from torch import Tensor

from domainbed_ext.errors import Damaged, UserError
from domainbed_ext.inference.site.familiarity import Familiarity, Neighbours
from domainbed_ext.inference.site.prediction_sets import PredictionSets
from domainbed_ext.inference.site.shift import Reference
from domainbed_ext.runs.formats import versions
from domainbed_ext.runs.storage.model_file import digest
from domainbed_ext.runs.storage.outputs import CALIBRATION_SUFFIX

TEMPERATURE_BOUNDS = (0.01, 100.0)
# The coverages that are reported unless the user asks for others.
USUAL_COVERAGES = (0.9, 0.8)
_COVERAGE_STEPS = 1000
# What a calibration calls the run's own validation images.
SOURCES = "source validation"
# An unfamiliar image has an uncertainty of 1. Every threshold stays below that, also in float32.
_GREATEST_THRESHOLD = 1 - 1e-6

# The uncertainty is either VAUE's uncertainty mass, or one minus the top probability.
UncertaintyMeasure = Literal["mass", "probability"]


class Calibration(msgspec.Struct, frozen=True):
    """What `calibrate` fits to one model.

    Attributes:
        model_sha256: The digest of the model's file.
        temperature: The probabilities are softmax(scores / temperature).
        quantiles: The quantiles of the images' uncertainty, at 0%, 0.1% and so on up to 100%.
        images: The number of images that it was fitted on.
        fitted_on: The name of those images.
        reference: What `inspect_site` compares a new site with, if there is one.
        thresholds_from: The name of the unlabelled images that the quantiles come from, if `inspect_site` set them.
        uncertainty_measure: What the quantiles are of: "mass" for VAUE's, or "probability" for one minus the top one.
        familiarity: What flags unfamiliar images, if there is a flag.
        prediction_sets: What gives each image a set of classes, if an error rate was asked for.
    """

    model_sha256: str
    temperature: Annotated[float, msgspec.Meta(gt=0)]
    quantiles: Annotated[list[float], msgspec.Meta(min_length=_COVERAGE_STEPS + 1, max_length=_COVERAGE_STEPS + 1)]
    images: int
    fitted_on: str
    reference: Reference | None
    thresholds_from: str | None
    uncertainty_measure: UncertaintyMeasure
    familiarity: Familiarity | None = None
    prediction_sets: PredictionSets | None = None

    def threshold(self, coverage: float) -> float:
        """Returns the uncertainty above which an image gets no answer. An unfamiliar image is always above it."""
        if not 0 < coverage <= 1:
            raise UserError(f"--coverage is a share above 0 and at most 1, such as 0.8, not {coverage:g}.")
        threshold = math.inf if coverage == 1 else self.quantiles[count_for_coverage(coverage, _COVERAGE_STEPS)]
        return min(threshold, _GREATEST_THRESHOLD) if self.familiarity else threshold

    def unfamiliarity(self, features: Tensor) -> Tensor:
        """Returns the value by which the flag judges each image. Without a flag it is the distance to the reference."""
        if self.familiarity:
            return self.familiarity.unfamiliarity(features)
        assert self.reference is not None
        return Neighbours(self.reference.packed_features).distance(features)

    def __repr__(self) -> str:
        return f"Calibration(temperature={self.temperature:.3f}, images={self.images}, fitted_on={self.fitted_on!r})"


def count_for_coverage(coverage: float, total: int) -> int:
    """Returns the fewest items that make up at least this share of the total."""
    return max(1, math.ceil(round(coverage * total, 6)))


def uncertainty_quantiles(uncertainty: np.ndarray) -> list[float]:
    """Returns a threshold for each coverage. Each lies midway between two images, so that rounding moves neither."""
    ordered = np.sort(uncertainty)
    midpoints = (ordered + np.append(ordered[1:], ordered[-1])) / 2
    coverages = [step / _COVERAGE_STEPS for step in range(_COVERAGE_STEPS + 1)]
    return [float(midpoints[count_for_coverage(coverage, len(ordered)) - 1]) for coverage in coverages]


def fit_temperature(scores: np.ndarray, labels: np.ndarray) -> float:
    """Returns the T within `TEMPERATURE_BOUNDS` at which softmax(scores / T) makes the labels most likely."""
    margins = scores - scores[np.arange(len(labels)), labels, None]

    def slope(inverse_temperature: float) -> float:
        """Returns the derivative of the mean negative log-likelihood, which is convex in 1 / T."""
        return float((special.softmax(inverse_temperature * margins, axis=1) * margins).sum(1).mean())

    lowest, highest = TEMPERATURE_BOUNDS
    if slope(1 / highest) >= 0:
        return highest
    if slope(1 / lowest) <= 0:
        return lowest
    return 1 / optimize.brentq(slope, 1 / highest, 1 / lowest, xtol=1e-12)


def default_calibration_path(model_file: Path) -> Path:
    """Returns the path of the calibration beside a model."""
    return model_file.with_suffix(CALIBRATION_SUFFIX)


def site_calibration_path(model_file: Path, calibration: Calibration) -> Path:
    """Returns a path beside the model that no other calibration has, even if two sites' sheets share their name."""
    site = re.sub(r"\W+", "_", calibration.fitted_on)[:40]
    fitted = calibration.temperature, calibration.quantiles, calibration.prediction_sets
    content = hashlib.sha256(repr(fitted).encode()).hexdigest()[:6]
    return model_file.with_suffix(f".{site}-{content}{CALIBRATION_SUFFIX}")


def write_calibration(calibration: Calibration, path: Path) -> None:
    """Writes a calibration as JSON."""
    versions.CALIBRATION.write_json(path, msgspec.to_builtins(calibration))


def read_calibration(model_file: Path, path: Path | None, former_measure: UncertaintyMeasure) -> Calibration | None:
    """Returns the calibration at `path`. Without a path it returns the one beside the model, or None.

    `former_measure` is the measure of uncertainty of a calibration that names none.
    """
    if path is None:
        path = default_calibration_path(model_file)
        if not path.exists():
            return None
    elif not path.is_file():
        raise UserError(f"There is no calibration at {path}. calibrate --output writes one.")
    remedy = "Run calibrate again, or delete it."
    try:
        calibration = msgspec.convert(_migrate(versions.CALIBRATION.read_json(path), former_measure), Calibration)
    except (Damaged, msgspec.ValidationError):
        raise Damaged(f"{path} is cut off or damaged, or is no calibration. {remedy}") from None
    if calibration.model_sha256 != digest(model_file):
        raise UserError(f"{path} was fitted to another model than {model_file.name} is now. {remedy}")
    return calibration


def usable_default(model_file: Path, former_measure: UncertaintyMeasure) -> Calibration | None:
    """Returns the calibration beside a model, unless it is missing, damaged or of another model."""
    with suppress(UserError):
        return read_calibration(model_file, None, former_measure)
    return None


def with_flag_of(default: Calibration | None, given: Calibration) -> Calibration:
    """Returns a given calibration with the flag of the model's default one, unless it has the sources' flag itself."""
    if default is None or default.familiarity is None:
        return given
    if given.familiarity:
        is_replaced = given.familiarity.fitted_on != SOURCES and default.familiarity.fitted_on == SOURCES
        return msgspec.structs.replace(given, familiarity=default.familiarity) if is_replaced else given
    # Its own reference may be of features that were not folded, and the flag's are.
    reference = default.reference if default.fitted_on == given.fitted_on else None
    return msgspec.structs.replace(given, familiarity=default.familiarity, reference=reference)


def _migrate(stored: dict[str, Any], former_measure: UncertaintyMeasure) -> dict[str, Any]:
    """Returns a stored calibration in the current format.

    Format 1 has nothing about new sites. Formats 1 and 2 name no measure, and may name images by their whole path.
    """
    current: dict[str, Any] = {
        "reference": None,
        "thresholds_from": None,
        "uncertainty_measure": former_measure,
    } | stored
    for key in ("fitted_on", "thresholds_from"):
        if stored["format_version"] < 3 and isinstance(current.get(key), str):
            current[key] = Path(current[key]).name or current[key]
    return current
