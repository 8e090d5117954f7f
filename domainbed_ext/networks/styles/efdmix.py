"""EFDMix (Zhang, Li, Li, Jia and Zhang 2022): MixStyle on each channel's sorted values, in place of two statistics."""

import torch
from torch import Tensor

from domainbed_ext.networks.styles.mixstyle import StyleMixing


def mix_distributions(maps: Tensor, partners: Tensor, shares: Tensor, fires: Tensor | bool = True) -> Tensor:
    """Moves each value towards the partner's value of the same rank. The value keeps its whole gradient."""
    values = maps.flatten(2).to(shares.dtype)
    ranked, order = values.sort(stable=True)
    moves = (1 - shares[:, None, None]) * fires * (ranked[partners] - ranked.detach())
    return values.scatter_add(2, order, moves).view(maps.shape).to(maps.dtype)


class DistributionMixing(StyleMixing):
    """Applies `mix_distributions` with MixStyle's partners and shares."""

    def restyle(self, maps: Tensor, fires: Tensor | bool) -> Tensor:
        partners, shares = self.draw(maps)
        mixed = mix_distributions(maps, partners, shares, fires)
        return mixed if maps.is_contiguous() else mixed.contiguous(memory_format=torch.channels_last)
