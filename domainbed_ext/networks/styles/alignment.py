"""VAUE's visual alignment (Eq. 1 to 4), for B images with K channels."""

import math

import torch
from torch import Tensor

from domainbed_ext.networks.styles.restyling import Restyling, full_precision, style_statistics, with_style


def sample_styles(statistics: Tensor, noise: Tensor) -> Tensor:
    """Samples the Gaussian of (B, K) statistics, once for each row of (M, B) standard normal noise (Eq. 2 and 3).

    The covariance is singular when B <= K, so the centred statistics stand in for its Cholesky factor.
    """
    mean = statistics.mean(0)
    return mean + noise @ (statistics - mean) / math.sqrt(max(1, len(statistics) - 1))


def align_styles(maps: Tensor, noise: Tensor, fires: Tensor | bool = True) -> Tensor:
    """Gives each image a mean and a deviation that are sampled from those of the batch (Eq. 4).

    The noise has the shape (2, B, B). If the tensor `fires` is false, the maps come back unchanged.
    """
    mean, deviation = style_statistics(maps)  # Eq. 1
    sampled = sample_styles(mean, noise[0]), sample_styles(deviation, noise[1])
    return with_style(maps, (mean, deviation), sampled, fires)


class VisualAlignment(Restyling):
    """Applies `align_styles` with fresh noise."""

    def restyle(self, maps: Tensor, fires: Tensor | bool) -> Tensor:
        noise = torch.randn(2, len(maps), len(maps), device=maps.device, dtype=full_precision(maps))
        return align_styles(maps, noise, fires)
