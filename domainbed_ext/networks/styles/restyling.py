"""What all styles share: where they act, and when. Feature maps have B images, K channels and H x W positions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from domainbed_ext.errors import UserError
from domainbed_ext.networks.featurizer import Featurizer
from domainbed_ext.networks.styles import draws

# ReLU leaves some channels constant. Their deviation of 0 would have no gradient, and could not be divided by.
VARIANCE_FLOOR = 1e-6


@dataclass
class Restyling:
    """Restyles a stage's output for the whole batch with probability `tau`, as a forward hook that acts in training."""

    tau: float
    # The maps have the shape (B, H, W, K), as Swin's do.
    channels_last_shape: bool = False
    # The number of a transformer's class and register tokens, which are left alone.
    prefix_tokens: int = field(default=0, kw_only=True)

    def restyle(self, maps: Tensor, fires: Tensor | bool) -> Tensor:
        """Returns the (B, K, H, W) maps in another style, or unchanged if the tensor `fires` is false."""
        raise NotImplementedError

    def __call__(self, stage: nn.Module, inputs: Any, maps: Tensor) -> Tensor:
        fires = stage.training and draws.fires(self.tau, maps.device)
        if fires is False:
            return maps
        with torch.autocast("cuda" if maps.is_cuda else "cpu", enabled=False):
            if maps.ndim == 3:
                return self._restyle_tokens(maps, fires)
            if self.channels_last_shape:
                return self.restyle(maps.movedim(-1, 1), fires).movedim(1, -1)
            return self.restyle(maps, fires)

    def _restyle_tokens(self, tokens: Tensor, fires: Tensor | bool) -> Tensor:
        """Restyles the patch tokens of a (B, tokens, K) tensor, as maps that are one position wide."""
        maps = tokens[:, self.prefix_tokens :].mT[..., None].contiguous()
        patches = self.restyle(maps, fires)[..., 0].mT
        return torch.cat([tokens[:, : self.prefix_tokens], patches], dim=1)

    def before(self, block: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        """Restyles a block's input, as its forward pre-hook."""
        return self(block, None, inputs[0]), *inputs[1:]


def full_precision(maps: Tensor) -> torch.dtype:
    """Returns float32, or float64 for maps that have it."""
    return torch.promote_types(maps.dtype, torch.float32)


def style_statistics(maps: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the mean and the deviation of each channel of each image, of shape (B, K) and in full precision."""
    precise = maps.to(full_precision(maps))
    mean = precise.mean((2, 3), keepdim=True)
    variance = (precise - mean).square().mean((2, 3))
    return mean.flatten(1), (variance + VARIANCE_FLOOR).sqrt()


def with_style(maps: Tensor, old: tuple[Tensor, Tensor], new: tuple[Tensor, Tensor], fires: Tensor | bool) -> Tensor:
    """Changes the maps' mean and deviation from the `old` pair to the `new` pair, in one pass over them."""
    (old_mean, old_deviation), (new_mean, new_deviation) = old, new
    scale = new_deviation / old_deviation
    shift = new_mean - old_mean * scale
    if isinstance(fires, Tensor):
        scale, shift = torch.where(fires, scale, 1), torch.where(fires, shift, 0)
    return torch.addcmul(shift[..., None, None], maps, scale[..., None, None]).to(maps.dtype)


def add_restyling(featurizer: Featurizer, style: Restyling, positions: Sequence[int], min_side: int) -> list[str]:
    """Hooks a copy of the style onto some of the featurizer's stages, and returns the names of those.

    Args:
        featurizer: Its backbone gets the hooks.
        style: What is done to the feature maps.
        positions: The stages after which it acts, from 1. A position among frozen blocks moves to their end.
        min_side: Maps with a shorter side than this are left alone.
    """
    network, stages, cut = featurizer.network, featurizer.stage_names(), featurizer.cut
    shapes = _output_shapes(featurizer, stages)
    _check_stages(featurizer, stages, shapes, positions)
    if cut and not cut.rest:  # every block is frozen
        return []
    frozen_stages = cut.frozen_stages if cut else 0
    prefix_tokens = getattr(network, "num_prefix_tokens", None) or 0
    channels_last_shape = getattr(network, "output_fmt", None) == "NHWC"
    restyled = []
    for position in sorted({max(position, frozen_stages) for position in positions}):
        stage = stages[position - 1]
        if _side(shapes[stage], prefix_tokens) < min_side:
            continue
        hook = replace(style, channels_last_shape=channels_last_shape, prefix_tokens=prefix_tokens)
        if cut and position == frozen_stages:
            # Frozen blocks do not run when their output is cached, so the hook goes before the next block.
            network.get_submodule(cut.rest[0]).register_forward_pre_hook(hook.before)
        else:
            network.get_submodule(stage).register_forward_hook(hook)
        restyled.append(stage)
    return restyled


def _check_stages(
    featurizer: Featurizer, stages: list[str], shapes: dict[str, tuple[int, ...]], positions: Sequence[int]
) -> None:
    """Raises unless every stage gives feature maps or patch tokens, and each position is a stage."""
    has_tokens = getattr(featurizer.network, "num_prefix_tokens", None) is not None
    dimensions = (3, 4) if has_tokens else (4,)
    if not stages or any(len(shapes.get(stage, ())) not in dimensions for stage in stages):
        raise UserError(
            f"Restyling needs feature maps or patch tokens, and {featurizer.name} has none. Choose a backbone with "
            'stages, such as a ResNet, or set "style": "none".'
        )
    if any(position > len(stages) for position in positions):
        raise UserError(f"align_after is {list(positions)}, but {featurizer.name} has stages 1 to {len(stages)}.")


def _side(shape: tuple[int, ...], prefix_tokens: int) -> int:
    """Returns the side of a stage's feature map, or of its square of patch tokens."""
    if len(shape) == 4:
        return shape[2]  # a side both in (B, K, H, W) and in (B, H, W, K)
    return math.isqrt(max(0, shape[1] - prefix_tokens))


def _output_shapes(featurizer: Featurizer, stages: list[str]) -> dict[str, tuple[int, ...]]:
    """Returns the shape of each stage's output for one image."""
    names = {featurizer.network.get_submodule(stage): stage for stage in stages}
    shapes = {}

    def note_shape(module: nn.Module, inputs: Any, output: Any) -> None:
        shapes[names[module]] = tuple(getattr(output, "shape", ()))

    hooks = [module.register_forward_hook(note_shape) for module in names]
    featurizer.probe()
    for hook in hooks:
        hook.remove()
    return shapes
