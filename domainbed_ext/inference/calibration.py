"""A model's temperature and its thresholds for abstaining: the mathematics, and the file beside the model."""

import math
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
from scipy import optimize, special

from domainbed_ext.errors import Damaged, UserError
from domainbed_ext.inference.shift import Reference
from domainbed_ext.runs import versions
from domainbed_ext.runs.model_file import digest
from domainbed_ext.runs.outputs import CALIBRATION_SUFFIX

TEMPERATURES = (0.01, 100.0)
_COVERAGE_STEPS = 1000


class Calibration(msgspec.Struct, frozen=True):
    model_sha256: str
    temperature: Annotated[float, msgspec.Meta(gt=0)]
    # Of the calibration images' uncertainty, at 0, 0.1, ... 100%.
    quantiles: Annotated[list[float], msgspec.Meta(min_length=_COVERAGE_STEPS + 1, max_length=_COVERAGE_STEPS + 1)]
    images: int
    fitted_on: str
    reference: Reference | None = None
    # The unlabelled images that the quantiles are of, if not those that it was fitted on.
    thresholds_from: str | None = None

    def threshold(self, coverage: float) -> float:
        """Images that are more uncertain get no answer. At a coverage of 1 all get one."""
        check_coverage(coverage)
        return math.inf if coverage == 1 else self.quantiles[answered(coverage, _COVERAGE_STEPS)]


def check_coverage(coverage: float) -> None:
    if not 0 < coverage <= 1:
        raise UserError(f"--coverage is a share above 0 and at most 1, such as 0.8, not {coverage:g}.")


def answered(coverage: float, images: int) -> int:
    """The fewest images that are at least this share."""
    return max(1, math.ceil(round(coverage * images, 6)))


def quantiles(uncertainty: np.ndarray) -> list[float]:
    """Each lies midway between two images, so that rounding moves neither across it."""
    ordered = np.sort(uncertainty)
    cuts = (ordered + np.append(ordered[1:], ordered[-1])) / 2
    return cuts[[answered(step / _COVERAGE_STEPS, len(cuts)) - 1 for step in range(_COVERAGE_STEPS + 1)]].tolist()


def fit_temperature(scores: np.ndarray, labels: np.ndarray) -> float:
    """The T within TEMPERATURES under which softmax(scores / T) gives the labels the greatest likelihood."""
    margins = scores - scores[np.arange(len(labels)), labels, None]

    def slope(inverse: float) -> float:
        """Of the mean negative log-likelihood, which is convex in 1 / T."""
        return float((special.softmax(inverse * margins, axis=1) * margins).sum(1).mean())

    least, greatest = TEMPERATURES
    if slope(1 / greatest) >= 0:
        return greatest
    return least if slope(1 / least) <= 0 else 1 / optimize.brentq(slope, 1 / greatest, 1 / least, xtol=1e-12)


def path_of(model_file: Path) -> Path:
    return model_file.with_suffix(CALIBRATION_SUFFIX)


def save(calibration: Calibration, model_file: Path, path: Path | None = None) -> None:
    versions.CALIBRATION.write_json(path or path_of(model_file), msgspec.to_builtins(calibration))


def load(model_file: Path, path: Path | None = None) -> Calibration | None:
    """From `path`, or else from beside the model, where there may be none."""
    if path and not path.is_file():
        raise UserError(f"There is no calibration at {path}. calibrate --output writes one.")
    path, remedy = path or path_of(model_file), "Run calibrate again, or delete it."
    if not path.exists():
        return None
    try:
        calibration = msgspec.convert(versions.CALIBRATION.read_json(path), Calibration)
    except (Damaged, msgspec.ValidationError):
        raise Damaged(f"{path} is cut off or damaged, or is no calibration. {remedy}") from None
    if calibration.model_sha256 != digest(model_file):
        raise UserError(f"{path} was fitted to another model than {model_file.name} is now. {remedy}")
    return calibration
