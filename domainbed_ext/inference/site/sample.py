"""Draws a random sample of a site's images, and measures the accuracy on it. An image with no group is its own."""

import hashlib
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

# Further images of one group cost labels, and hardly narrow the interval.
MAX_IMAGES_PER_GROUP = 20
# What chance does more rarely than this is not put down to chance.
_NO_CHANCE = 1e-4


class Interval(NamedTuple):
    """A value, and the ends of its 95% interval."""

    value: float
    low: float
    high: float


def random_order(names: Sequence[str], groups: np.ndarray, seed: int) -> list[list[int]]:
    """Returns the positions of each group's images, with both the groups and their images in a random order.

    The order comes from hashes of the names, so it does not depend on how the images were listed.
    """

    def key(position: int) -> list[bytes]:
        return [hashlib.sha256(ascii([seed, str(name[position])]).encode()).digest() for name in (groups, names)]

    by_group = itertools.groupby(sorted(range(len(names)), key=key), groups.__getitem__)
    return [list(members)[:MAX_IMAGES_PER_GROUP] for _, members in by_group]


def draw(order: Sequence[list[int]], size: int) -> list[int]:
    """Returns the images of as many of the first groups as it takes to have `size` images."""
    positions: list[int] = []
    for members in order:
        if len(positions) >= size:
            break
        positions += members
    return positions


def was_drawn(order: Sequence[list[int]], is_labelled: np.ndarray) -> bool:
    """Says whether the labelled groups come so early in this order that they must have been drawn from it."""
    done = [number for number, members in enumerate(order) if is_labelled[members].any()]
    return bool(done and stats.hypergeom.pmf(len(done), len(order), done[-1] + 1, len(done)) < _NO_CHANCE)


def due_labels(order: Sequence[list[int]], is_listed: np.ndarray, is_labelled: np.ndarray) -> np.ndarray:
    """Returns a mask of the images that a sheet has to have labels for, so that it is a fair sample.

    These are its rows. If it was drawn from this order, they are also the rows that were deleted from it, but not
    those at its end which the user has not got to yet.
    """
    if not was_drawn(order, is_labelled):
        return is_listed
    drawn = np.concatenate(order)
    is_reached = is_labelled.copy()
    is_reached[drawn[: np.flatnonzero(is_labelled[drawn]).max(initial=0)]] = True
    # A user who skips many rows may have skipped the last few too.
    has_stopped = (is_listed & ~is_reached).sum() > (is_reached & ~is_labelled).sum()
    return is_reached if has_stopped else is_reached | is_listed


def is_picked_by(values: np.ndarray, in_sample: np.ndarray, groups: np.ndarray) -> bool:
    """Says whether the sampled groups' values are too high or too low for a random sample, by a rank test."""
    group_of = np.unique(groups, return_inverse=True)[1]
    means = np.bincount(group_of, values) / np.bincount(group_of)
    is_sampled = np.bincount(group_of, in_sample) > 0
    return not is_sampled.all() and bool(stats.mannwhitneyu(means[is_sampled], means[~is_sampled]).pvalue < _NO_CHANCE)


def measure(is_right: np.ndarray, is_skipped: np.ndarray, in_sample: np.ndarray, groups: np.ndarray) -> Interval:
    """Returns the accuracy on a site's images. Each argument has a value for each of them.

    A skipped image counts as an error, except at the interval's upper end.
    """
    _, group_of, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    sampled = np.bincount(group_of, in_sample)
    weights = in_sample.astype(float)
    if (sampled >= sizes.clip(max=MAX_IMAGES_PER_GROUP))[sampled > 0].all():
        # The sample is one of groups, in which the images of a large group stand for all of it.
        weights *= (sizes / sampled.clip(min=1))[group_of]
    accuracy = float(np.average(is_right, weights=weights))

    # A sample may have too few of the large groups, which hold much of a site. So for the interval, groups of about one
    # size weigh what they do at the site, and those of a size that the sample lacks may be all right or all wrong.
    stratum = np.log2(sizes).astype(int)[group_of]
    sampled_weight = np.bincount(stratum, weights)[stratum]
    weights *= np.bincount(stratum)[stratum] / sampled_weight.clip(min=1)
    covered = float((sampled_weight > 0).mean())
    count = effective_count(np.bincount(group_of, weights))
    low = accuracy_interval(np.average(is_right, weights=weights), count).low
    high = accuracy_interval(np.average(is_right | is_skipped, weights=weights), count).high
    return Interval(accuracy, min(accuracy, covered * low), max(accuracy, 1 - covered * (1 - high)))


def effective_count(group_sizes: np.ndarray) -> float:
    """Returns how many independent images the groups are worth, if a group's images are right or wrong together."""
    return float(group_sizes.sum() ** 2 / np.square(group_sizes).sum())


def accuracy_interval(accuracy: float, count: float) -> Interval:
    """Returns Clopper and Pearson's exact interval for an accuracy on `count` independent images."""
    right, wrong = accuracy * count, (1 - accuracy) * count
    low = stats.beta.ppf(0.025, right, wrong + 1) if right > 0 else 0
    high = stats.beta.ppf(0.975, right + 1, wrong) if wrong > 0 else 1
    return Interval(accuracy, float(low), float(high))
