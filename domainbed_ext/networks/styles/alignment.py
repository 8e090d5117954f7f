"""VAUE's visual alignment (Eq. 1 to 4). Shapes: B images, K channels."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from domainbed_ext.networks.featurizer import Featurizer
from domainbed_ext.networks.styles import restyling
from domainbed_ext.networks.styles.restyling import VARIANCE_FLOOR, style_statistics

__all__ = [
    "VARIANCE_FLOOR",
    "VisualAlignment",
    "add_visual_alignment",
    "align_styles",
    "sample_styles",
    "style_statistics",
]


def sample_styles(statistics: Tensor, noise: Tensor) -> Tensor:
    """Eq. 2 and 3: one draw from the Gaussian of (B, K) statistics per row of (M, B) standard normal noise.

    The covariance is singular when B <= K, so the centred statistics stand in for its Cholesky factor.
    """
    mean = statistics.mean(0)
    return mean + noise @ (statistics - mean) / math.sqrt(max(1, len(statistics) - 1))


def align_styles(maps: Tensor, noise: Tensor, fires: Tensor | bool = True) -> Tensor:
    """Eq. 4, with noise of shape (2, B, B). Where the tensor `fires` is false the maps come back unchanged."""
    mean, deviation = style_statistics(maps)
    sampled = sample_styles(mean, noise[0]), sample_styles(deviation, noise[1])
    return restyling.with_style(maps, (mean, deviation), sampled, fires)


class VisualAlignment(restyling.Restyling):
    def restyle(self, maps: Tensor, fires: Tensor | bool) -> Tensor:
        noise = torch.randn(2, len(maps), len(maps), device=maps.device, dtype=restyling.full_precision(maps))
        return align_styles(maps, noise, fires)


def add_visual_alignment(featurizer: Featurizer, positions: Sequence[int], tau: float, min_side: int) -> list[str]:
    """Align after the given stages (from 1), except on maps under `min_side`. Returns the stages' names."""
    return restyling.add_restyling(featurizer, positions, min_side, partial(VisualAlignment, tau))
