"""What can be told about new images without their labels, from a reference of labelled ones.

The test of shift is a permutation test of the maximum mean discrepancy (Gretton et al. 2012). Familiarity is the
distance to the nearest reference images (Sun et al. 2022). Accuracy is estimated by average thresholded confidence,
with the entropy as its score (Garg et al. 2022).
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Annotated

import msgspec
import numpy as np
from scipy import special
from scipy.spatial import distance

DIMENSIONS = 64
# Of the reference, and of the new images, in a test.
MOST_IMAGES = 1000
# With fewer, one image moves a share by over 5 points.
MIN_IMAGES = 20
PERMUTATIONS = 999
_NEIGHBOURS = 5
_STORED_AS = np.dtype("<f2")


class Reference(msgspec.Struct, frozen=True, dict=True):
    """What a calibration keeps of its images. No image can be recovered from it."""

    accuracy: Annotated[float, msgspec.Meta(ge=0, le=1)]
    # The share of the images with an entropy up to this is their accuracy.
    entropy_threshold: float
    # Of the predictions.
    class_shares: list[float]
    domains: list[str]
    # For a sample of the images: the number of each one's domain, and DIMENSIONS numbers for its features.
    domain_of: list[int]
    packed_features: bytes

    def __post_init__(self) -> None:
        whole = len(self.packed_features) == len(self.domain_of) * DIMENSIONS * _STORED_AS.itemsize
        if not (whole and self.domain_of and set(self.domain_of) <= set(range(len(self.domains)))):
            raise ValueError("its features and domains do not fit together")

    @cached_property
    def features(self) -> np.ndarray:
        return np.frombuffer(self.packed_features, _STORED_AS).reshape(-1, DIMENSIONS).astype(np.float32)


def reference_of(
    probabilities: np.ndarray, labels: np.ndarray, features: np.ndarray, domain_of: np.ndarray, domains: Sequence[str]
) -> Reference:
    predicted, kept = probabilities.argmax(1), sample(len(labels))
    right = int((predicted == labels).sum())
    ordered = np.sort(entropy(probabilities))
    # Midway between two images, so that rounding moves neither across it.
    threshold = (ordered[right - 1] + ordered[min(right, len(labels) - 1)]) / 2 if right else -1.0
    shares = np.bincount(predicted, minlength=probabilities.shape[1]) / len(labels)
    packed = features[kept].astype(_STORED_AS).tobytes()
    return Reference(
        right / len(labels), float(threshold), shares.tolist(), list(domains), domain_of[kept].tolist(), packed
    )


def sample(count: int) -> np.ndarray:
    """The positions of up to MOST_IMAGES of so many images, at random."""
    return np.sort(np.random.default_rng(0).permutation(count)[:MOST_IMAGES])


def entropy(probabilities: np.ndarray) -> np.ndarray:
    return special.entr(probabilities).sum(1)


def estimated_accuracy(reference: Reference, entropies: np.ndarray) -> float:
    return float((entropies <= reference.entropy_threshold).mean())


def unfamiliarity(reference: Reference, features: np.ndarray, skipped: int = 0) -> np.ndarray:
    """The mean distance to the nearest reference images, after the `skipped` very nearest."""
    return np.sort(distance.cdist(features, reference.features), axis=1)[:, skipped : skipped + _NEIGHBOURS].mean(1)


def compare(reference: Reference, features: np.ndarray) -> tuple[float, dict[str, float]]:
    """The p-value, and the squared discrepancy from each domain that has two images, the nearest first.

    The images count as shifted only if they differ from the whole reference and from its nearest domain too. So
    further images of one source are no shift.
    """
    # Both sides are rounded alike, or the rounding would be a difference.
    pooled = np.concatenate([features.astype(_STORED_AS).astype(np.float32), reference.features])
    kernel, new, domain_of = gaussian_kernel(pooled), len(features), np.array(reference.domain_of)

    def with_domain(number: int) -> np.ndarray:
        members = np.r_[:new, new + np.flatnonzero(domain_of == number)]
        return kernel[np.ix_(members, members)]

    sizes = np.bincount(domain_of)
    found = {n: discrepancy(with_domain(n), new) for n in np.flatnonzero(sizes > 1).tolist()}
    nearest = sorted(found, key=found.__getitem__)
    p_values = [p_value(kernel, new)]
    if len(reference.domains) > 1 and (large := [n for n in nearest if sizes[n] >= MIN_IMAGES]):
        p_values.append(p_value(with_domain(large[0]), new))
    return max(p_values), {reference.domains[number]: found[number] for number in nearest}


def gaussian_kernel(points: np.ndarray) -> np.ndarray:
    """Its width is the mean squared distance, which no permutation changes. The diagonal is 0."""
    centred = points - points.mean(0)
    norms = np.square(centred).sum(1)
    squared = norms[:, None] + norms - 2 * centred @ centred.T
    kernel = np.exp(-squared / max(2 * norms.mean(), 1e-12))
    np.fill_diagonal(kernel, 0)
    return kernel


def discrepancy(kernel: np.ndarray, first: int) -> float:
    """The unbiased estimate, between the `first` points and the rest."""
    return float(_discrepancies(kernel, (np.arange(len(kernel)) < first)[None])[0])


def p_value(kernel: np.ndarray, first: int) -> float:
    observed = np.arange(len(kernel)) < first
    shuffled = np.random.default_rng(0).permuted(np.tile(observed, (PERMUTATIONS, 1)), axis=1)
    values = _discrepancies(kernel, np.vstack([observed, shuffled]))
    # Equal but for rounding is equal.
    return float((values >= values[0] - 1e-6).mean())


def _discrepancies(kernel: np.ndarray, is_first: np.ndarray) -> np.ndarray:
    """For each row of memberships."""
    members, m = is_first.astype(kernel.dtype), int(is_first[0].sum())
    n, totals = len(kernel) - m, kernel.sum(1, dtype=np.float64)
    within = ((members @ kernel) * members).sum(1, dtype=np.float64)
    across = members @ totals - within
    rest = totals.sum() - within - 2 * across
    return within / (m * (m - 1)) + rest / (n * (n - 1)) - 2 * across / (m * n)
