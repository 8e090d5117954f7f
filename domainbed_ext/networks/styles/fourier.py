"""The amplitude mixing of FACT (Xu, Zhang, Zhang, Wang and Tian 2021)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from domainbed_ext.networks.styles import draws


def mix_amplitudes(images: Tensor, partners: Tensor, shares: Tensor) -> Tensor:
    """Gives each of (B, C, H, W) images its (B,) share of its partner's amplitudes. It keeps its own phases."""
    spectrum = torch.fft.rfft2(images)
    amplitude = spectrum.abs()
    mixed = amplitude.lerp(amplitude[partners], shares[:, None, None, None])
    return torch.fft.irfft2(torch.polar(mixed, spectrum.angle()), images.shape[-2:])


class FourierMix(nn.Module):
    """Mixes the amplitudes of normalised images. It undoes the normalisation first, and applies it again after."""

    mean: Tensor
    std: Tensor

    def __init__(self, strength: float, mean: Sequence[float] | None, std: Sequence[float] | None) -> None:
        super().__init__()
        self.strength = strength
        # Only images with a known normalisation have pixels that are known to lie in [0, 1].
        self.has_range = mean is not None
        self.register_buffer("mean", torch.tensor(mean or [0]).float().view(-1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(std or [1]).float().view(-1, 1, 1), persistent=False)

    def before(self, featurizer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        """Mixes a featurizer's input in training, as its forward pre-hook."""
        (x,) = inputs
        return self(x) if featurizer.training else x

    def forward(self, x: Tensor) -> Tensor:
        shares = self.strength * torch.rand(len(x), device=x.device, dtype=x.dtype)
        pixels = mix_amplitudes(x * self.std + self.mean, draws.partners(len(x), x.device), shares)
        if self.has_range:
            pixels = pixels.clamp(0, 1)
        return (pixels - self.mean) / self.std
