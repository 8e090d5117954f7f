"""95% confidence intervals for the metrics of one domain."""

from collections.abc import Iterator

import numpy as np

from domainbed_ext.inference.site.sample import Interval, accuracy_interval, effective_count
from domainbed_ext.runs import metrics
from domainbed_ext.runs.metrics import Predictions

_RESAMPLES = 200
_NORMAL_QUANTILE = 1.96


def metric_intervals(predictions: Predictions, groups: np.ndarray | None) -> dict[str, Interval | None]:
    """Returns each metric's interval, or None where the metric has no value.

    The accuracy has an exact interval, and the others come from a bootstrap. Both count groups if there are any,
    because the images of one patient are not independent.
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
        elif name == metrics.ACCURACY:
            count = len(predictions.labels) if groups is None else effective_count(np.bincount(groups))
            intervals[name] = accuracy_interval(value, count)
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
