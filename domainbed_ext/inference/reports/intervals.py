"""95% confidence intervals for the metrics of one domain."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import stats

from domainbed_ext.runs import metrics
from domainbed_ext.runs.metrics import Predictions

_RESAMPLES = 200
_NORMAL_QUANTILE = 1.96


class Interval(NamedTuple):
    """A metric's value, and the ends of its interval."""

    value: float
    low: float
    high: float


def metric_intervals(predictions: Predictions, groups: np.ndarray | None) -> dict[str, Interval | None]:
    """Returns each metric's interval, or None where the metric has no value.

    The intervals come from a bootstrap. It resamples whole groups if there are any, because the images of one patient
    are not independent. Without groups, the accuracy has Wilson's interval.
    """
    resampled = []
    for positions in _resample(len(predictions.labels), groups):
        resampled.append(
            metrics.score(Predictions(predictions.labels[positions], predictions.probabilities[positions]))
        )

    intervals: dict[str, Interval | None] = {}
    for name, value in metrics.score(predictions).items():
        values = [figures[name] for figures in resampled if figures[name] is not None]
        if value is None or not values:
            intervals[name] = None
        elif name == metrics.ACCURACY and groups is None:
            test = stats.binomtest(int(predictions.correct.sum()), len(predictions.labels))
            intervals[name] = Interval(value, *test.proportion_ci(method="wilson"))
        else:
            # The interval is centred on the value. Percentiles would be biased for a minimum or a calibration error.
            margin = _NORMAL_QUANTILE * float(np.std(np.array(values)))
            intervals[name] = Interval(value, value - margin, value + margin)
    return intervals


def _resample(count: int, groups: np.ndarray | None) -> Iterator[np.ndarray]:
    """Yields the positions of the images in each bootstrap sample. Without groups, each image is a group."""
    random = np.random.default_rng(0)
    positions = np.arange(count)
    names, group_of = np.unique(positions if groups is None else groups, return_inverse=True)
    for _ in range(_RESAMPLES):
        times_drawn = np.bincount(random.integers(len(names), size=len(names)), minlength=len(names))
        yield np.repeat(positions, times_drawn[group_of])
