"""Split-conformal prediction sets, which hold the true class for a promised share of a site's images.

A set has the classes whose score is within a margin of the top score. So it is never empty, and it does not depend on
the temperature, which may therefore be fitted to the same images.
"""

import math
from typing import Annotated

import msgspec
import numpy as np
from torch import Tensor

# Runtimes round the scores differently, and one calibration image lies exactly at the margin.
_ROUNDING = 1e-4


class PredictionSets(msgspec.Struct, frozen=True):
    """The rule that gives each image its set of classes.

    Attributes:
        error_rate: The share of the site's images whose set may lack the true class.
        margin: A class is in the set if its score is at most this far below the top score.
    """

    error_rate: Annotated[float, msgspec.Meta(gt=0, lt=1)]
    margin: Annotated[float, msgspec.Meta(ge=0)]

    def members(self, scores: Tensor) -> Tensor:
        """Marks the classes in each image's set, given the scores before any temperature."""
        return scores >= scores.amax(1, keepdim=True) - (self.margin + _ROUNDING)


def labels_needed(error_rate: float) -> int:
    """Returns the fewest labelled images, or groups, from which this error rate can be promised."""
    return math.ceil(round(1 / error_rate, 9)) - 1


def true_class_margins(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Returns how far the score of each image's true class is below its top score."""
    return scores.max(1) - scores[np.arange(len(labels)), labels]


def conformal_quantile(margins: np.ndarray, groups: np.ndarray, error_rate: float) -> float:
    """Returns the least margin that keeps the promise, which is infinite if none does.

    For n images that are each a group of their own, it is the ceil((n + 1)(1 - error_rate))-th smallest. Otherwise the
    images of a group share one weight, and the promise is for an image of a new group.
    """
    _, group_numbers, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    order = np.argsort(margins)
    weight_so_far = np.cumsum(1 / sizes[group_numbers[order]])
    rank = np.searchsorted(weight_so_far, (len(sizes) + 1) * (1 - error_rate) - 1e-9)
    return float(margins[order[rank]]) if rank < len(margins) else math.inf
