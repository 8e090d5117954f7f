"""What the styles share: where they act, and when. Shapes: B images, K channels, H x W positions."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from domainbed_ext.errors import UserError
from domainbed_ext.networks.featurizer import Featurizer
from domainbed_ext.networks.styles import draws

# ReLU leaves constant channels, whose deviation of 0 has no gradient and cannot divide.
VARIANCE_FLOOR = 1e-6


@dataclass
class Restyling:
    """A forward hook that, in training, restyles the whole batch with probability `tau`."""

    tau: float
    channels_last_shape: bool
    # A transformer's class and register tokens, which are left alone.
    prefix_tokens: int = field(default=0, kw_only=True)

    def restyle(self, maps: Tensor, fires: Tensor | bool) -> Tensor:
        """(B, K, H, W) maps, unchanged where the tensor `fires` is false."""
        raise NotImplementedError

    def __call__(self, stage: nn.Module, inputs: Any, maps: Tensor) -> Tensor:
        fires = stage.training and draws.fires(self.tau, maps.device)
        if fires is False:
            return maps
        with torch.autocast("cuda" if maps.is_cuda else "cpu", enabled=False):
            if maps.ndim == 3:
                patches = self.restyle(maps[:, self.prefix_tokens :].mT[..., None].contiguous(), fires)
                return torch.cat([maps[:, : self.prefix_tokens], patches[..., 0].mT], dim=1)
            if self.channels_last_shape:
                return self.restyle(maps.movedim(-1, 1), fires).movedim(1, -1)
            return self.restyle(maps, fires)

    def before(self, block: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        """As a hook on the input of the first block that trains, since cached frozen blocks never run."""
        return self(block, None, inputs[0]), *inputs[1:]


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
    """After the given stages (from 1), except on maps under `min_side`. Returns the stages' names.

    A position among the frozen blocks moves to their end.
    """
    network, stages, cut = featurizer.network, featurizer.stage_names(), featurizer.cut
    shapes, prefix_tokens = _output_shapes(featurizer, stages), getattr(network, "num_prefix_tokens", None)
    dimensions = (4,) if prefix_tokens is None else (3, 4)
    if not stages or any(len(shapes.get(stage, ())) not in dimensions for stage in stages):
        raise UserError(
            f"Restyling needs feature maps or patch tokens, and {featurizer.name} has none. Choose a backbone with "
            'stages, such as a ResNet, or set "style": "none".'
        )
    if any(position > len(stages) for position in positions):
        raise UserError(f"align_after is {list(positions)}, but {featurizer.name} has stages 1 to {len(stages)}.")
    if cut and not cut.rest:
        return []
    frozen_stages, restyled = cut.frozen_stages if cut else 0, []
    for position in sorted({max(position, frozen_stages) for position in positions}):
        shape = shapes[stage := stages[position - 1]]
        # Dimension 2 is a side of a map in both layouts.
        if (shape[2] if len(shape) == 4 else math.isqrt(max(0, shape[1] - (prefix_tokens or 0)))) < min_side:
            continue
        restyling = make(getattr(network, "output_fmt", None) == "NHWC")
        restyling.prefix_tokens = prefix_tokens or 0
        if cut and position == frozen_stages:
            network.get_submodule(cut.rest[0]).register_forward_pre_hook(restyling.before)
        else:
            network.get_submodule(stage).register_forward_hook(restyling)
        restyled.append(stage)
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
