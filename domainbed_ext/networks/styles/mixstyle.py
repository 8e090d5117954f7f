"""MixStyle (Zhou, Yang, Qiao and Xiang 2021). Shapes: B images, K channels."""

from dataclasses import dataclass

import torch
from torch import Tensor

from domainbed_ext.networks.styles import draws, restyling


def mix_styles(maps: Tensor, partners: Tensor, shares: Tensor, fires: Tensor | bool = True) -> Tensor:
    """Each image keeps its (B,) share of its own statistics, and takes the rest from its partner.

    As in the paper, no gradient flows through the statistics.
    """
    mean, deviation = restyling.style_statistics(maps.detach())
    mixed_mean, mixed_deviation = (own[partners].lerp(own, shares[:, None]) for own in (mean, deviation))
    return restyling.with_style(maps, (mean, deviation), (mixed_mean, mixed_deviation), fires)


@dataclass
class MixStyle(restyling.Restyling):
    alpha: float = 0.1
    # With two or more, each partner is of another domain.
    domains: int = 1
    image_domains: draws.ImageDomains | None = None

    def restyle(self, maps: Tensor, fires: Tensor | bool) -> Tensor:
        return mix_styles(maps, *self.draw(maps), fires)

    def draw(self, maps: Tensor) -> tuple[Tensor, Tensor]:
        """The partners, and shares from Beta(alpha, alpha)."""
        concentration = torch.full((len(maps), 2), self.alpha, dtype=restyling.full_precision(maps), device=maps.device)
        shares = torch.distributions.Dirichlet(concentration, validate_args=False).sample()[:, 0]
        of_images = self.image_domains.of_copies(len(maps)) if self.image_domains else None
        return draws.partners(len(maps), maps.device, self.domains, of_images), shares
