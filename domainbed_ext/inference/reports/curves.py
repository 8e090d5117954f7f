"""Curves of a model's reliability and coverage."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from domainbed_ext.inference.calibration import Calibration
from domainbed_ext.inference.scoring import ScoredDomain
from domainbed_ext.reporting.render.figures import literal, new_figure

_MAX_BINS = 10
# Fewer images in a bin make a wild curve.
_IMAGES_PER_BIN = 20


def reliability_and_coverage(domains: dict[str, ScoredDomain]) -> Figure:
    """Returns a figure of each domain's accuracy against the answers' probability, and against the coverage."""
    figure, ((reliability_axes, coverage_axes),) = new_figure(1, 2, width=5, height=3.8)
    _draw_diagonal(reliability_axes)
    for name, domain in domains.items():
        confidence = domain.predictions.probabilities.max(1)
        correct = domain.predictions.correct
        bins = np.array_split(np.argsort(confidence), np.clip(len(correct) // _IMAGES_PER_BIN, 1, _MAX_BINS))
        mean_confidences = [100 * confidence[members].mean() for members in bins]
        accuracies = [100 * correct[members].mean() for members in bins]
        reliability_axes.plot(mean_confidences, accuracies, "o-", markersize=3)
        draw_coverage(coverage_axes, domain.uncertainty, correct, literal(name))
    reliability_axes.set(xlabel="Probability of the answer (%)", ylabel="Accuracy (%)")
    coverage_axes.legend(frameon=False, fontsize=8)
    return figure


def coverage_at_site(calibration: Calibration, uncertainty: np.ndarray) -> Figure:
    """Returns a figure of the share of a site's images that is answered, against the coverage that is asked."""
    coverages = np.arange(1, 100) / 100
    thresholds = [calibration.threshold(coverage) for coverage in coverages]
    answered = np.searchsorted(np.sort(uncertainty), thresholds, "right") / len(uncertainty)
    figure, ((axes,),) = new_figure(1, 1, width=5)
    _draw_diagonal(axes)
    axes.plot(100 * coverages, 100 * answered)
    axes.set(xlabel="Coverage asked of the model's thresholds (%)", ylabel="Images answered here (%)")
    return figure


def draw_coverage(axes: Axes, uncertainty: np.ndarray, correct: np.ndarray, label: str) -> None:
    """Draws the accuracy of the least uncertain images against their share of all images."""
    # Tied images are kept together. They are in the order of their classes, which must not decide between them.
    _, level_of, counts = np.unique(uncertainty, return_inverse=True, return_counts=True)
    kept = counts.cumsum()
    accuracy = np.bincount(level_of, correct).cumsum() / kept
    axes.plot(100 * kept / len(correct), 100 * accuracy, marker="o", markersize=3, markevery=[-1], label=label)
    axes.set(xlabel="Coverage: least uncertain images kept (%)", ylabel="Accuracy of those kept (%)")


def _draw_diagonal(axes: Axes) -> None:
    axes.plot([0, 100], [0, 100], ":", color="grey")
