"""Gaps between the domains' feature moments: CORAL's penalty, and CMCL's Eq. 12 to 15."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor


def moment_gaps(features: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Eq. 14 and 15 for one (B, d) tensor per domain.

    The squared gaps of the means and of the covariances, each averaged over its entries and over the
    unordered pairs of domains. Both are 0 for one domain.
    """
    pairs = list(itertools.combinations(range(len(features)), 2))
    if not pairs:
        return features[0].new_zeros(()), features[0].new_zeros(())
    means = [z.mean(0) for z in features]
    mean_gap = torch.stack([(means[i] - means[j]).square().mean() for i, j in pairs]).mean()

    # A covariance is root.T @ root, so <C_i, C_j> = |root_i @ root_j.T|^2: B x B in place of d x d.
    roots = [(z - mean) / math.sqrt(len(z) - 1) for z, mean in zip(features, means, strict=True)]
    norms = [(root @ root.T).square().sum() for root in roots]
    gaps = [norms[i] + norms[j] - 2 * (roots[i] @ roots[j].T).square().sum() for i, j in pairs]
    return mean_gap, torch.stack(gaps).mean() / features[0].shape[1] ** 2
