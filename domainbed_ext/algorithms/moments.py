"""The gaps between the domains' feature moments, which are CORAL's penalty and CMCL's Eq. 12 to 15."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class MomentGaps(NamedTuple):
    """The squared gaps of the means (Eq. 14) and of the covariances (Eq. 15)."""

    mean: Tensor
    covariance: Tensor


def moment_gaps(features: Sequence[Tensor]) -> MomentGaps:
    """Returns the gaps between the domains, given one (images, d) tensor of features for each.

    Each gap is averaged over its entries and over the unordered pairs of domains. With one domain, both are 0.
    """
    domains, width = len(features), features[0].shape[1]
    if domains == 1:
        return MomentGaps(features[0].new_zeros(()), features[0].new_zeros(()))
    # The mean squared gap over all pairs is twice the variance over the domains, so no pair needs to be formed.
    means = [z.mean(0) for z in features]
    mean_gap = 2 * torch.stack(means).var(0).mean()

    # A domain's covariance is root.T @ root, and the sum of all covariances is that of the stacked roots.
    roots = [(z - mean) / math.sqrt(len(z) - 1) for z, mean in zip(features, means, strict=True)]
    sum_of_norms = torch.stack([_squared_norm(root) for root in roots]).sum()
    spread = sum_of_norms - _squared_norm(torch.cat(roots)) / domains
    return MomentGaps(mean_gap, 2 * spread / ((domains - 1) * width**2))


def _squared_norm(root: Tensor) -> Tensor:
    """Returns the squared Frobenius norm of root.T @ root, by way of root @ root.T where that is smaller."""
    product = root @ root.T if len(root) < root.shape[1] else root.T @ root
    return product.square().sum()
