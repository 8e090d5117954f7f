"""What can be told about new images without their labels, from a reference of labelled ones.

The test of shift is a permutation test of the maximum mean discrepancy (Gretton et al. 2012). The confident share is
average thresholded confidence, with the entropy as its score (Garg et al. 2022).
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Annotated

import msgspec
import numpy as np
from scipy import special

from domainbed_ext.inference.site.projected_features import pack, unpack
from domainbed_ext.runs.metrics import Predictions

# The test of shift takes at most this many reference images, and as many new ones.
MAX_IMAGES = 1000
# With fewer images, a single one moves a share by over 5 points.
MIN_IMAGES = 20
_PERMUTATIONS = 999


class Reference(msgspec.Struct, frozen=True, dict=True):
    """What a calibration keeps of its images. No image can be recovered from it.

    Attributes:
        accuracy: The model's accuracy on the images.
        entropy_threshold: The share of the images whose entropy is at most this equals their accuracy.
        class_shares: The share of the predictions that each class has.
        domains: The names of the images' domains.
        domain_of: For a sample of the images, the number of each one's domain.
        packed_features: For the same sample, each image's projected features in float16.
    """

    accuracy: Annotated[float, msgspec.Meta(ge=0, le=1)]
    entropy_threshold: float
    class_shares: list[float]
    domains: list[str]
    domain_of: list[int]
    packed_features: bytes

    def __post_init__(self) -> None:
        domains_exist = all(0 <= number < len(self.domains) for number in self.domain_of)
        if not self.domain_of or len(self.features) != len(self.domain_of) or not domains_exist:
            raise ValueError("its features and domains do not fit together")

    @cached_property
    def features(self) -> np.ndarray:
        """The sample's features, with a row for each image."""
        return unpack(self.packed_features)


def sample_of(count: int) -> np.ndarray:
    """Returns the positions of those of so many images whose features a calibration keeps."""
    return np.sort(np.random.default_rng(0).permutation(count)[:MAX_IMAGES])


def make_reference(
    predictions: Predictions, features: np.ndarray, domain_of: np.ndarray, domains: Sequence[str]
) -> Reference:
    """Returns the reference for some labelled images. `domain_of` has the number of each image's domain."""
    count = len(predictions.labels)
    correct_count = int(predictions.correct.sum())
    entropies = np.sort(entropy(predictions.probabilities))
    threshold = -1.0
    if correct_count:
        # The threshold lies midway between two images, so that rounding moves neither across it.
        threshold = (entropies[correct_count - 1] + entropies[min(correct_count, count - 1)]) / 2
    sample = sample_of(count)
    return Reference(
        accuracy=correct_count / count,
        entropy_threshold=float(threshold),
        class_shares=(predictions.per_class(predictions.predicted) / count).tolist(),
        domains=list(domains),
        domain_of=domain_of[sample].tolist(),
        packed_features=pack(features[sample]),
    )


def entropy(probabilities: np.ndarray) -> np.ndarray:
    """Returns the entropy of each row of probabilities."""
    return special.entr(probabilities).sum(1)


def confident_share(reference: Reference, entropies: np.ndarray) -> float:
    """Returns the share of the images whose entropy is within the reference's threshold."""
    return float((entropies <= reference.entropy_threshold).mean())


def compare(reference: Reference, features: np.ndarray) -> tuple[float, dict[str, float]]:
    """Returns the p-value of a shift, and the squared discrepancy from each reference domain, the nearest first.

    The images count as shifted only if they differ both from the whole reference and from its nearest domain. So
    further images of one source are no shift. A domain with fewer than two images has no discrepancy.
    """
    # Both sides are rounded alike. Otherwise the rounding would be a difference between them.
    rounded = unpack(pack(features))
    kernel = gaussian_kernel(np.concatenate([rounded, reference.features]))
    new_count = len(features)
    domain_of = np.array(reference.domain_of)
    domain_sizes = np.bincount(domain_of)

    def kernel_with_domain(number: int) -> np.ndarray:
        rows = np.concatenate([np.arange(new_count), new_count + np.flatnonzero(domain_of == number)])
        return kernel[np.ix_(rows, rows)]

    distances = {}
    for number in np.flatnonzero(domain_sizes > 1).tolist():
        distances[number] = discrepancy(kernel_with_domain(number), new_count)
    nearest_first = sorted(distances, key=distances.__getitem__)

    p_value = _permutation_test(kernel, new_count)
    large_domains = [number for number in nearest_first if domain_sizes[number] >= MIN_IMAGES]
    if len(reference.domains) > 1 and large_domains:
        p_value = max(p_value, _permutation_test(kernel_with_domain(large_domains[0]), new_count))
    return p_value, {reference.domains[number]: distances[number] for number in nearest_first}


def gaussian_kernel(points: np.ndarray) -> np.ndarray:
    """Returns the kernel matrix, with a zero diagonal. Its width is the mean squared distance between the points."""
    centred = points - points.mean(0)
    norms = np.square(centred).sum(1)
    squared_distances = norms[:, None] + norms - 2 * centred @ centred.T
    kernel = np.exp(-squared_distances / max(2 * norms.mean(), 1e-12))
    np.fill_diagonal(kernel, 0)
    return kernel


def discrepancy(kernel: np.ndarray, first_count: int) -> float:
    """Returns the unbiased estimate of the squared discrepancy between the first points and the rest."""
    is_first = np.arange(len(kernel)) < first_count
    return float(_discrepancies(kernel, is_first[None])[0])


def _permutation_test(kernel: np.ndarray, first_count: int) -> float:
    """Returns the p-value of the discrepancy between the first points and the rest."""
    is_first = np.arange(len(kernel)) < first_count
    permuted = np.random.default_rng(0).permuted(np.tile(is_first, (_PERMUTATIONS, 1)), axis=1)
    values = _discrepancies(kernel, np.vstack([is_first, permuted]))
    # Values that differ only by rounding count as equal.
    return float((values >= values[0] - 1e-6).mean())


def _discrepancies(kernel: np.ndarray, partitions: np.ndarray) -> np.ndarray:
    """Returns the discrepancy of each partition, which is a row that marks the m points of the first set."""
    m = int(partitions[0].sum())
    n = len(kernel) - m
    members = partitions.astype(kernel.dtype)
    row_sums = kernel.sum(1, dtype=np.float64)
    within_first = ((members @ kernel) * members).sum(1, dtype=np.float64)
    across = members @ row_sums - within_first
    within_rest = row_sums.sum() - within_first - 2 * across
    return within_first / (m * (m - 1)) + within_rest / (n * (n - 1)) - 2 * across / (m * n)
