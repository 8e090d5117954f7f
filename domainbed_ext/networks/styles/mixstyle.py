"""MixStyle (Zhou, Yang, Qiao and Xiang 2021), for a batch of B images."""

from dataclasses import dataclass

import torch
from torch import Tensor

from domainbed_ext.networks.styles import draws, restyling


def mix_styles(maps: Tensor, partners: Tensor, shares: Tensor, fires: Tensor | bool = True) -> Tensor:
    """Mixes each image's means and deviations with its partner's. It keeps its (B,) share of its own.

    As in the paper, no gradient flows through the statistics.
    """
    mean, deviation = restyling.style_statistics(maps.detach())
    mixed_mean = mean[partners].lerp(mean, shares[:, None])
    mixed_deviation = deviation[partners].lerp(deviation, shares[:, None])
    return restyling.with_style(maps, (mean, deviation), (mixed_mean, mixed_deviation), fires)


@dataclass
class StyleMixing(restyling.Restyling):
    """Applies `mix_styles` with random partners and shares."""

    alpha: float = 0.1
    # With two or more domains, each partner comes from another domain.
    domains: int = 1
    image_domains: draws.ImageDomains | None = None

    def restyle(self, maps: Tensor, fires: Tensor | bool) -> Tensor:
        partners, shares = self.draw(maps)
        return mix_styles(maps, partners, shares, fires)

    def draw(self, maps: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each image's partner, and its share from Beta(alpha, alpha)."""
        concentration = torch.full((len(maps), 2), self.alpha, dtype=restyling.full_precision(maps), device=maps.device)
        shares = torch.distributions.Dirichlet(concentration, validate_args=False).sample()[:, 0]
        image_domains = self.image_domains.of_copies(len(maps)) if self.image_domains else None
        return draws.partners(len(maps), maps.device, self.domains, image_domains), shares
