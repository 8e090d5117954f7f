"""The metrics: registered functions of one split's predictions. Shapes are in N images and C classes."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from domainbed_ext import plugins
from domainbed_ext.errors import UnknownName

ACCURACY = "accuracy"
BALANCED_ACCURACY = "balanced_accuracy"
CALIBRATION_BINS = 15


@dataclass(frozen=True)
class Predictions:
    """One split's N `labels`, and a model's `probabilities` of its C classes, as NumPy arrays."""

    labels: np.ndarray  # (N,)
    probabilities: np.ndarray  # (N, C), float64

    @functools.cached_property
    def predicted(self) -> np.ndarray:
        return self.probabilities.argmax(1)

    @property
    def correct(self) -> np.ndarray:
        return self.predicted == self.labels

    def per_class(self, classes: np.ndarray) -> np.ndarray:
        """Returns how often each of the C classes occurs in an array of class numbers."""
        return np.bincount(classes, minlength=self.probabilities.shape[1])

    @property
    def recalls(self) -> np.ndarray:
        """The recall of each class that has images in the split."""
        totals = self.per_class(self.labels)
        hits = self.per_class(self.labels[self.correct])
        return hits[totals > 0] / totals[totals > 0]


Function = Callable[[Predictions], float]


class Metric(NamedTuple):
    name: str
    function: Function
    title: str
    higher_is_better: bool
    # Whether it is a share from 0 to 1, which tables show in percent.
    percent: bool

    def merit(self, value: float) -> float:
        """Returns a number that is greater for the better value."""
        return value if self.higher_is_better else -value

    def in_tables(self, value: float) -> float:
        return 100 * value if self.percent else value

    def text(self, value: float) -> str:
        return f"{value:.1%}" if self.percent else f"{value:.4g}"

    @property
    def heading(self) -> str:
        return f"{self.title} (%)" if self.percent else self.title


METRICS: dict[str, Metric] = {}


def register_metric(
    function: Function | None = None, *, title: str | None = None, higher_is_better: bool = True, percent: bool = True
) -> Any:
    """Registers a function as a metric, which every run then records under the function's name.

    Use it as a decorator, with or without options.

    Args:
        function: It takes one split's `Predictions`, and returns a number.
        title: The metric's name in tables.
        higher_is_better: Whether model selection prefers the higher value.
        percent: Whether it is a share from 0 to 1, which tables show in percent.

    Returns:
        The same function.

    Examples:
        >>> import numpy as np
        >>> @register_metric(title="mean confidence")
        ... def confidence(predictions):
        ...     return predictions.probabilities.max(1).mean()
        >>> score(Predictions(np.array([0]), np.array([[0.75, 0.25]])))["confidence"]
        0.75
    """
    register = functools.partial(register_metric, title=title, higher_is_better=higher_is_better, percent=percent)
    if function is None:
        return register
    name = function.__name__
    plugins.admit("metric", name, function, METRICS[name].function if name in METRICS else None, register)
    METRICS[name] = Metric(name, function, title or name.replace("_", " "), higher_is_better, percent)
    return function


def get_metric(name: str) -> Metric:
    """Returns the metric of this name, or raises UnknownName."""
    if name not in METRICS:
        plugins.load_installed()
    if name not in METRICS:
        raise UnknownName("metric", name, METRICS, "A plugin's metric needs --plugins.")
    return METRICS[name]


def score(predictions: Predictions) -> dict[str, float | None]:
    """Returns the value of every metric. It is None if there is no image or no value, and NaN if a prediction is."""
    if not len(predictions.labels):
        return dict.fromkeys(METRICS)
    if np.isnan(predictions.probabilities).any():
        return dict.fromkeys(METRICS, float("nan"))
    scores: dict[str, float | None] = {}
    for name, metric in METRICS.items():
        value = metric.function(predictions)
        scores[name] = float(value) if value is not None and np.isfinite(value) else None
    return scores


@register_metric
def accuracy(predictions: Predictions) -> float:
    return predictions.correct.mean()


@register_metric
def balanced_accuracy(predictions: Predictions) -> float:
    return predictions.recalls.mean()


@register_metric(title="macro F1")
def macro_f1(predictions: Predictions) -> float:
    """Returns the mean F1 score over the classes that are among the labels or the predictions, as in scikit-learn."""
    hits = predictions.per_class(predictions.labels[predictions.correct])
    mentions = predictions.per_class(predictions.labels) + predictions.per_class(predictions.predicted)
    return (2 * hits[mentions > 0] / mentions[mentions > 0]).mean()


@register_metric(title="worst-class accuracy")
def worst_class_accuracy(predictions: Predictions) -> float:
    return predictions.recalls.min()


@register_metric(higher_is_better=False)
def calibration_error(predictions: Predictions) -> float:
    """Returns the expected calibration error, over equal-width bins of the top probability."""
    confidence = predictions.probabilities.max(1)
    bins = np.clip(np.ceil(confidence * CALIBRATION_BINS).astype(int) - 1, 0, CALIBRATION_BINS - 1)
    return np.abs(np.bincount(bins, weights=predictions.correct - confidence)).sum() / len(confidence)
