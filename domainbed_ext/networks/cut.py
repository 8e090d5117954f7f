"""Cuts a backbone in two: its frozen blocks, and the rest. One image is traced through it to find the cut."""

import itertools
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from domainbed_ext.errors import UserError
from domainbed_ext.networks import frozen
from domainbed_ext.networks.backbones import adapters


@dataclass(frozen=True)
class Cut:
    """Says where a backbone's frozen blocks end.

    Attributes:
        frozen_stages: The number of frozen blocks or stages.
        rest: The outermost modules that run after the frozen blocks, up to the pooling.
        frozen_modules: All modules that do not run after the cut.
        shape: The shape of the frozen blocks' output for one image. It is None if the rest cannot run from that alone.
    """

    frozen_stages: int
    rest: tuple[str, ...]
    frozen_modules: tuple[str, ...]
    shape: tuple[int, ...] | None

    def run(self, network: Any, x: Tensor) -> Tensor:
        """Returns the features of images, or of the frozen blocks' output."""
        if x.shape[1:] != self.shape:
            return network(x)
        return _run_rest(network, self.rest, x) if self.rest else x

    def frozen_output(self, network: nn.Module, x: Tensor) -> Tensor:
        """Returns the frozen blocks' output for images."""
        return _input_of(network, self.rest[0], x) if self.rest else network(x)


class _Call(NamedTuple):
    """One call of a module. Its times count the starts and ends of all calls."""

    name: str
    start: int
    end: int


class _Trace(NamedTuple):
    """One image's way through a network. The calls are in the order of their starts."""

    calls: list[_Call]
    pooling_start: int
    features: Tensor


class _Reached(Exception):
    """Carries the frozen blocks' output, so that the rest is not computed."""


def freeze(network: Any, stages: Sequence[str], trained_stages: int, lora_rank: int, image: Tensor) -> Cut:
    """Freezes all but the last stages and what follows them. With a rank, only adapters on those stages train."""
    network.eval()
    trace = _trace(network, image)
    ends = {call.name: call.end for call in trace.calls}
    for stage in stages:
        if stage not in ends:
            raise UserError(f"This backbone cannot be cut: its stage {stage} is never called as a whole.")

    frozen_stages = len(stages) - trained_stages
    if not trained_stages:
        later_calls = []
    elif frozen_stages:
        later_calls = [call for call in trace.calls if call.start > ends[stages[frozen_stages - 1]]]
    else:
        first_start = min(call.start for call in trace.calls if call.name == stages[0])
        later_calls = [call for call in trace.calls if call.start >= first_start]
    outermost = [call for call in later_calls if not any(other.start < call.start < other.end for other in later_calls)]
    rest = tuple(call.name for call in outermost if call.start < trace.pooling_start)
    after_cut = {module for call in outermost for module in network.get_submodule(call.name).modules()}
    frozen_modules = tuple(name for name, module in network.named_modules() if module not in after_cut)
    shape = _checked_shape(network, rest, image, trace.features) if frozen_stages else None

    network.requires_grad_(False)
    if lora_rank:
        _add_adapters(network, [call for call in later_calls if call.end <= ends[stages[-1]]], lora_rank)
        frozen.mark(network, keep=())
    else:
        for module in after_cut:
            module.requires_grad_(True)
        frozen.mark(network, keep=after_cut)
    return Cut(frozen_stages, rest, frozen_modules, shape)


def _add_adapters(network: nn.Module, calls: Sequence[_Call], rank: int) -> None:
    """Adds adapters to the layers that were called. A block that only reads a layer's weight would skip its adapter."""
    called = dict.fromkeys(call.name for call in calls)
    layers = [name for name in called if adapters.is_adaptable(network.get_submodule(name))]
    if not layers:
        raise UserError('"lora_rank" finds no linear or convolutional layer in the blocks that train.')
    adapters.add(network, layers, rank)


@torch.no_grad()
def _trace(network: Any, image: Tensor) -> _Trace:
    names = {module: name for name, module in network.named_modules() if name}
    clock = itertools.count()
    open_starts: list[int] = []
    calls: list[_Call] = []

    def note_start(*_: object) -> None:
        open_starts.append(next(clock))

    def note_end(module: nn.Module, *_: object) -> None:
        calls.append(_Call(names[module], open_starts.pop(), next(clock)))

    hooks = [module.register_forward_pre_hook(note_start) for module in names]
    hooks += [module.register_forward_hook(note_end) for module in names]
    try:
        maps = network.forward_features(image)
        pooling_start = next(clock)
        features = network.forward_head(maps)
    finally:
        for hook in hooks:
            hook.remove()
    return _Trace(sorted(calls, key=lambda call: call.start), pooling_start, features)


@torch.no_grad()
def _checked_shape(network: Any, rest: Sequence[str], image: Tensor, features: Tensor) -> tuple[int, ...] | None:
    """Returns the shape of the frozen blocks' output, if the rest gives the same features from that alone."""
    if not rest:
        return tuple(features.shape[1:])
    # A block may need more than the output of the one before, as with rotary embeddings.
    with suppress(TypeError, RuntimeError, AttributeError, IndexError, AssertionError):
        output = _input_of(network, rest[0], image)
        if output.shape != image.shape and torch.equal(_run_rest(network, rest, output), features):
            return tuple(output.shape[1:])
    return None


def _run_rest(network: Any, rest: Sequence[str], x: Tensor) -> Tensor:
    for name in rest:
        x = network.get_submodule(name)(x)
    return network.forward_head(x)


def _input_of(network: nn.Module, name: str, x: Tensor) -> Tensor:
    """Runs a network until it calls a submodule, and returns that submodule's input."""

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
