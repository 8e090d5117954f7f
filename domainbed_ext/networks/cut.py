"""A backbone cut in two: its frozen blocks (the prefix), and the rest. One image is traced to find the cut."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from domainbed_ext.errors import UserError
from domainbed_ext.networks import frozen
from domainbed_ext.networks.backbones import adapters


class _Call(NamedTuple):
    """Times count the starts and ends of all modules' calls."""

    name: str
    start: int
    end: int


class _Reached(Exception):
    """Carries the prefix's output, so that the rest is not computed."""


@dataclass(frozen=True)
class Cut:
    frozen_stages: int
    # The outermost modules that follow the prefix, up to the pooling; and all of the prefix's.
    rest: tuple[str, ...]
    prefix_modules: tuple[str, ...]
    # Of the prefix's output for one image. None where the rest cannot be run from that alone.
    shape: tuple[int, ...] | None

    def run(self, network: Any, x: Tensor) -> Tensor:
        """From images, or from the prefix's output."""
        if x.shape[1:] != self.shape:
            return network(x)
        return _finish(network, self.rest, x) if self.rest else x

    def prefix(self, network: nn.Module, x: Tensor) -> Tensor:
        return _input_of(network, self.rest[0], x) if self.rest else network(x)


def make(network: Any, stages: Sequence[str], trained: int, lora_rank: int, image: Tensor) -> Cut:
    """Freezes all but the last `trained` stages and what follows them. With a rank, only adapters on those train."""
    network.eval()
    calls, head_start, features = _trace(network, image)
    if absent := [stage for stage in stages if stage not in {call.name for call in calls}]:
        raise UserError(f"This backbone cannot be cut: its stage {absent[0]} is never called as a whole.")
    ends = {call.name: call.end for call in calls}
    kept = len(stages) - trained
    time = ends[stages[kept - 1]] if kept else min(call.start for call in calls if call.name == stages[0]) - 1
    later = [call for call in calls if trained and call.start > time]
    outermost = [call for call in later if not any(o.start < call.start < o.end for o in later)]
    rest = tuple(call.name for call in outermost if call.start < head_start)
    after_cut = {module for call in outermost for module in network.get_submodule(call.name).modules()}
    prefix = [name for name, module in network.named_modules() if module not in after_cut]
    shape = _checked_shape(network, rest, image, features) if kept else None
    network.requires_grad_(False)
    if lora_rank:
        # Only layers that are called: some blocks read a layer's weight, and would pass its adapter by.
        called = dict.fromkeys(call.name for call in later if call.end <= ends[stages[-1]])
        if not (targets := [name for name in called if adapters.can_take_one(network.get_submodule(name))]):
            raise UserError('"lora_rank" finds no linear or convolutional layer in the blocks that train.')
        adapters.add(network, targets, lora_rank)
    else:
        for module in after_cut:
            module.requires_grad_(True)
    frozen.mark(network, keep=set() if lora_rank else after_cut)
    return Cut(kept, rest, tuple(prefix), shape)


@torch.no_grad()
def _trace(network: Any, image: Tensor) -> tuple[list[_Call], int, Tensor]:
    """The calls in the order of their starts, the time at which the pooling starts, and the features."""
    names = {module: name for name, module in network.named_modules() if name}
    clock, open_calls, calls = iter(range(10**9)), [], []
    hooks = [module.register_forward_pre_hook(lambda *_: open_calls.append(next(clock))) for module in names]

    def ended(module: nn.Module, *_: object) -> None:
        calls.append(_Call(names[module], open_calls.pop(), next(clock)))

    hooks += [module.register_forward_hook(ended) for module in names]
    try:
        maps = network.forward_features(image)
        head_start, features = next(clock), network.forward_head(maps)
    finally:
        for hook in hooks:
            hook.remove()
    return sorted(calls, key=lambda call: call.start), head_start, features


@torch.no_grad()
def _checked_shape(network: Any, rest: Sequence[str], image: Tensor, features: Tensor) -> tuple[int, ...] | None:
    if not rest:
        return tuple(features.shape[1:])
    # A block may need more than the output of the one before, as with rotary embeddings.
    with suppress(TypeError, RuntimeError, AttributeError, IndexError, AssertionError):
        reached = _input_of(network, rest[0], image)
        if reached.shape != image.shape and torch.equal(_finish(network, rest, reached), features):
            return tuple(reached.shape[1:])
    return None


def _finish(network: Any, rest: Sequence[str], x: Tensor) -> Tensor:
    for name in rest:
        x = network.get_submodule(name)(x)
    return network.forward_head(x)


def _input_of(network: nn.Module, name: str, x: Tensor) -> Tensor:
    def stop(module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        raise _Reached(inputs[0])

    hook = network.get_submodule(name).register_forward_pre_hook(stop, prepend=True)
    try:
        network(x)
    except _Reached as reached:
        return reached.args[0]
    finally:
        hook.remove()
    raise RuntimeError(f"{name} was never called.")
