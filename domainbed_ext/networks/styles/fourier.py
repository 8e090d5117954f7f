"""The amplitude mixing of FACT (Xu, Zhang, Zhang, Wang and Tian 2021)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from domainbed_ext.networks.styles import draws


def mix_amplitudes(images: Tensor, partners: Tensor, shares: Tensor) -> Tensor:
    """Each of (B, C, H, W) images keeps its phases, and takes its (B,) share of its partner's amplitudes."""
    spectrum = torch.fft.rfft2(images)
    amplitude = spectrum.abs()
    mixed = amplitude.lerp(amplitude[partners], shares[:, None, None, None])
    return torch.fft.irfft2(torch.polar(mixed, spectrum.angle()), images.shape[-2:])


class FourierMix(nn.Module):
    """For a featurizer's input in training. Amplitudes are those of the pixels, so it undoes their normalisation."""

    mean: Tensor
    std: Tensor

    def __init__(self, strength: float, mean: Sequence[float] | None, std: Sequence[float] | None) -> None:
        super().__init__()
        self.strength, self.has_range = strength, mean is not None
        self.register_buffer("mean", torch.tensor(mean or [0]).float().view(-1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(std or [1]).float().view(-1, 1, 1), persistent=False)

    def before(self, featurizer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        return self(*inputs) if featurizer.training else inputs[0]

    def forward(self, x: Tensor) -> Tensor:
        shares = self.strength * torch.rand(len(x), device=x.device, dtype=x.dtype)
        pixels = mix_amplitudes(x * self.std + self.mean, draws.partners(len(x), x.device), shares)
        return ((pixels.clamp(0, 1) if self.has_range else pixels) - self.mean) / self.std
