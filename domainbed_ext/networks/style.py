"""VAUE's visual alignment (Eq. 1 to 4). Shapes: B images, K channels, H x W positions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from domainbed_ext.errors import UserError
from domainbed_ext.networks import draws
from domainbed_ext.networks.featurizer import Featurizer

# ReLU leaves constant channels, whose deviation of 0 has no gradient and cannot divide.
VARIANCE_FLOOR = 1e-6


def style_statistics(maps: Tensor) -> tuple[Tensor, Tensor]:
    """Eq. 1: (B, K, H, W) to a mean and a deviation of shape (B, K), in full precision."""
    precise = maps.to(torch.promote_types(maps.dtype, torch.float32))
    mean = precise.mean((2, 3), keepdim=True)
    variance = (precise - mean).square().mean((2, 3))
    return mean.flatten(1), (variance + VARIANCE_FLOOR).sqrt()


def sample_styles(statistics: Tensor, noise: Tensor) -> Tensor:
    """Eq. 2 and 3: one draw from the Gaussian of (B, K) statistics per row of (M, B) standard normal noise.

    The covariance is singular when B <= K, so the centred statistics stand in for its Cholesky factor.
    """
    mean = statistics.mean(0)
    return mean + noise @ (statistics - mean) / math.sqrt(len(statistics) - 1)


def align_styles(maps: Tensor, noise: Tensor, fires: Tensor | bool = True) -> Tensor:
    """Eq. 4, with noise of shape (2, B, B). Where the tensor `fires` is false the maps come back unchanged."""
    mean, deviation = style_statistics(maps)
    scale = sample_styles(deviation, noise[1]) / deviation
    shift = sample_styles(mean, noise[0]) - mean * scale
    if isinstance(fires, Tensor):
        scale, shift = torch.where(fires, scale, 1), torch.where(fires, shift, 0)
    return torch.addcmul(shift[..., None, None], maps, scale[..., None, None]).to(maps.dtype)


@dataclass
class VisualAlignment:
    """A forward hook that, in training, restyles the whole batch with probability `tau`."""

    tau: float
    channels_last_shape: bool

    def __call__(self, stage: nn.Module, inputs: Any, maps: Tensor) -> Tensor:
        if not stage.training:
            return maps
        fires = draws.fires(self.tau, maps.device)
        if fires is False:
            return maps
        dtype = torch.promote_types(maps.dtype, torch.float32)
        noise = torch.randn(2, len(maps), len(maps), device=maps.device, dtype=dtype)
        with torch.autocast("cuda" if maps.is_cuda else "cpu", enabled=False):
            if self.channels_last_shape:
                return align_styles(maps.movedim(-1, 1), noise, fires).movedim(1, -1)
            return align_styles(maps, noise, fires)


def add_visual_alignment(featurizer: Featurizer, positions: Sequence[int], tau: float, min_side: int) -> list[str]:
    """Align after the given stages (from 1), except on maps under `min_side`. Returns the stages' names."""
    network = featurizer.network
    stages = featurizer.stage_names()
    shapes = _output_shapes(featurizer, stages)
    if not stages or any(len(shapes.get(stage, ())) != 4 for stage in stages):
        raise UserError(
            f"VAUE's visual alignment needs feature maps, and {featurizer.name} has none. "
            'Choose a backbone with stages, such as a ResNet, or set "visual_alignment": false.'
        )
    if any(position > len(stages) for position in positions):
        raise UserError(f"align_after is {list(positions)}, but {featurizer.name} has stages 1 to {len(stages)}.")
    channels_last_shape = getattr(network, "output_fmt", None) == "NHWC"
    chosen = [stages[position - 1] for position in sorted(set(positions))]
    # Dimension 2 is a side of the map in both layouts.
    aligned = [stage for stage in chosen if shapes[stage][2] >= min_side]
    for stage in aligned:
        network.get_submodule(stage).register_forward_hook(VisualAlignment(tau, channels_last_shape))
    return aligned


def _output_shapes(featurizer: Featurizer, stages: list[str]) -> dict[str, tuple[int, ...]]:
    names = {featurizer.network.get_submodule(stage): stage for stage in stages}
    shapes = {}

    def note_shape(module: nn.Module, inputs: Any, output: Any) -> None:
        shapes[names[module]] = tuple(getattr(output, "shape", ()))

    hooks = [module.register_forward_hook(note_shape) for module in names]
    featurizer.probe()
    for hook in hooks:
        hook.remove()
    return shapes
