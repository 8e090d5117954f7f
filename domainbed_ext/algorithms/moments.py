"""Gaps between the domains' feature moments: CORAL's penalty, and CMCL's Eq. 12 to 15."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def moment_gaps(features: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Eq. 14 and 15 for one (B, d) tensor per domain.

    The squared gaps of the means and of the covariances, each averaged over its entries and over the
    unordered pairs of domains. Both are 0 for one domain.
    """
    count, width = len(features), features[0].shape[1]
    if count == 1:
        return features[0].new_zeros(()), features[0].new_zeros(())
    # The mean squared gap over all pairs is twice the variance over the domains, so no pair is formed.
    means = [z.mean(0) for z in features]
    mean_gap = 2 * torch.stack(means).var(0).mean()

    roots = [(z - mean) / math.sqrt(len(z) - 1) for z, mean in zip(features, means, strict=True)]
    spread = torch.stack([_squared_norm(root) for root in roots]).sum() - _squared_norm(torch.cat(roots)) / count
    return mean_gap, 2 * spread / ((count - 1) * width**2)


def _squared_norm(root: Tensor) -> Tensor:
    """Of the covariance root.T @ root, which root @ root.T shares, so the smaller of the two is computed."""
    return (root @ root.T if len(root) < root.shape[1] else root.T @ root).square().sum()
