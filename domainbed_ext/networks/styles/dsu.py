"""DSU (Li, Dai, Ge, Liu, Shan and Duan 2022): each statistic is drawn around its own value. B images, K channels."""

import torch
from torch import Tensor

from domainbed_ext.networks.styles import restyling


def perturb_styles(maps: Tensor, noise: Tensor, fires: Tensor | bool = True) -> Tensor:
    """With (2, B, K) standard normal noise, scaled by the spread of each statistic over the batch."""
    old = restyling.style_statistics(maps)
    mean, deviation = (
        own + draw * (own.var(0, correction=0) + restyling.VARIANCE_FLOOR).sqrt()
        for own, draw in zip(old, noise, strict=True)
    )
    return restyling.with_style(maps, old, (mean, deviation), fires)


class DSU(restyling.Restyling):
    def restyle(self, maps: Tensor, fires: Tensor | bool) -> Tensor:
        noise = torch.randn(2, *maps.shape[:2], device=maps.device, dtype=restyling.full_precision(maps))
        return perturb_styles(maps, noise, fires)
