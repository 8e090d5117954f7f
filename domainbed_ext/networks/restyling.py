"""What the style parts share: where they act, and when. Shapes: B images, K channels, H x W positions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from domainbed_ext.errors import UserError
from domainbed_ext.networks import draws
from domainbed_ext.networks.featurizer import Featurizer

# ReLU leaves constant channels, whose deviation of 0 has no gradient and cannot divide.
VARIANCE_FLOOR = 1e-6


@dataclass
class Restyling:
    """A forward hook that, in training, restyles the whole batch with probability `tau`."""

    tau: float
    channels_last_shape: bool

    def restyle(self, maps: Tensor, fires: Tensor | bool) -> Tensor:
        """(B, K, H, W) maps, unchanged where the tensor `fires` is false."""
        raise NotImplementedError

    def __call__(self, stage: nn.Module, inputs: Any, maps: Tensor) -> Tensor:
        fires = stage.training and draws.fires(self.tau, maps.device)
        if fires is False:
            return maps
        with torch.autocast("cuda" if maps.is_cuda else "cpu", enabled=False):
            if self.channels_last_shape:
                return self.restyle(maps.movedim(-1, 1), fires).movedim(1, -1)
            return self.restyle(maps, fires)


def full_precision(maps: Tensor) -> torch.dtype:
    return torch.promote_types(maps.dtype, torch.float32)


def style_statistics(maps: Tensor) -> tuple[Tensor, Tensor]:
    """A mean and a deviation of shape (B, K), in full precision."""
    precise = maps.to(full_precision(maps))
    mean = precise.mean((2, 3), keepdim=True)
    variance = (precise - mean).square().mean((2, 3))
    return mean.flatten(1), (variance + VARIANCE_FLOOR).sqrt()


def with_style(maps: Tensor, old: tuple[Tensor, Tensor], new: tuple[Tensor, Tensor], fires: Tensor | bool) -> Tensor:
    """Gives maps whose (mean, deviation) is `old` the `new` ones, in one pass."""
    scale = new[1] / old[1]
    shift = new[0] - old[0] * scale
    if isinstance(fires, Tensor):
        scale, shift = torch.where(fires, scale, 1), torch.where(fires, shift, 0)
    return torch.addcmul(shift[..., None, None], maps, scale[..., None, None]).to(maps.dtype)


def add_restyling(
    featurizer: Featurizer, positions: Sequence[int], min_side: int, make: Callable[[bool], Restyling]
) -> list[str]:
    """After the given stages (from 1), except on maps under `min_side`. Returns the stages' names."""
    network, stages = featurizer.network, featurizer.stage_names()
    shapes = _output_shapes(featurizer, stages)
    if not stages or any(len(shapes.get(stage, ())) != 4 for stage in stages):
        raise UserError(
            f"Restyling needs feature maps, and {featurizer.name} has none. Choose a backbone with stages, such as a "
            'ResNet, or set "style": "none".'
        )
    if any(position > len(stages) for position in positions):
        raise UserError(f"align_after is {list(positions)}, but {featurizer.name} has stages 1 to {len(stages)}.")
    chosen = [stages[position - 1] for position in sorted(set(positions))]
    # Dimension 2 is a side of the map in both layouts.
    restyled = [stage for stage in chosen if shapes[stage][2] >= min_side]
    for stage in restyled:
        network.get_submodule(stage).register_forward_hook(make(getattr(network, "output_fmt", None) == "NHWC"))
    return restyled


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
