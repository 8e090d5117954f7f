"""DSU (Li, Dai, Ge, Liu, Shan and Duan 2022), for B images with K channels."""

import torch
from torch import Tensor

from domainbed_ext.networks.styles import restyling


def perturb_styles(maps: Tensor, noise: Tensor, fires: Tensor | bool = True) -> Tensor:
    """Moves each image's means and deviations by (2, B, K) standard normal noise, times their spread over the batch."""
    mean, deviation = restyling.style_statistics(maps)
    perturbed = _perturb(mean, noise[0]), _perturb(deviation, noise[1])
    return restyling.with_style(maps, (mean, deviation), perturbed, fires)


def _perturb(statistics: Tensor, noise: Tensor) -> Tensor:
    spread = (statistics.var(0, correction=0) + restyling.VARIANCE_FLOOR).sqrt()
    return statistics + noise * spread


class StyleNoise(restyling.Restyling):
    """Applies `perturb_styles` with fresh noise."""

    def restyle(self, maps: Tensor, fires: Tensor | bool) -> Tensor:
        noise = torch.randn(2, *maps.shape[:2], device=maps.device, dtype=restyling.full_precision(maps))
        return perturb_styles(maps, noise, fires)
