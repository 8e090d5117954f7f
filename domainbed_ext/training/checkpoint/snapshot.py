"""Keeps scoring from changing a run, as a `predict` that adapts to its input, or draws random numbers, would."""

import random
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from domainbed_ext.algorithms import Algorithm
from domainbed_ext.algorithms.addons.reachable import has_attributes, reachable
from domainbed_ext.networks import frozen
from domainbed_ext.training.checkpoint import random_state


class Snapshot:
    """All is put back in place, since CUDA graphs and optimisers hold on to the tensors."""

    def __init__(self, algorithm: Algorithm, device: torch.device) -> None:
        self._undo: list[Callable[[], object]] = [
            partial(random_state.restore_random_state, random_state.capture_random_state(device), device)
        ]
        if not algorithm.predict_is_pure():
            fixed = set(map(id, frozen.tensors(algorithm)))
            self._undo += [
                undo for value in reachable(algorithm) if id(value) not in fixed and (undo := _undoer(value))
            ]

    def restore(self) -> None:
        for undo in self._undo:
            undo()


def _undoer(value: Any) -> Callable[[], object] | None:
    if isinstance(value, Tensor):
        kept = value.data, value.detach().clone(), value.requires_grad, value.grad if value.is_leaf else None
        return partial(_restore_tensor, value, *kept)
    if isinstance(value, np.ndarray):
        return partial(np.copyto, value, value.copy()) if value.flags.writeable else None
    if isinstance(value, torch.Generator | np.random.RandomState):
        return partial(value.set_state, value.get_state())  # type: ignore[arg-type]
    if isinstance(value, np.random.Generator):
        return partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    if isinstance(value, random.Random):
        return partial(value.setstate, value.getstate())
    if isinstance(value, dict | list | set | deque):
        return partial(_refill, value, list(value.items() if isinstance(value, dict) else value))
    return partial(_refill, vars(value), list(vars(value).items())) if has_attributes(value) else None


def _restore_tensor(tensor: Tensor, memory: Tensor, content: Tensor, requires_grad: bool, grad: Tensor | None) -> None:
    tensor.data = memory
    if 0 not in memory.stride():  # an expanded view cannot be written to
        memory.copy_(content)
    if tensor.is_leaf:
        tensor.requires_grad, tensor.grad = requires_grad, grad


def _refill(container: Any, items: list[Any]) -> None:
    is_mapping = isinstance(container, dict)
    now = [part for item in container.items() for part in item] if is_mapping else container
    before = [part for item in items for part in item] if is_mapping else items
    if list(map(id, now)) == list(map(id, before)):  # it may be one that refuses any change
        return
    container.clear()
    if is_mapping:
        for key, item in items:
            container[key] = item
    else:
        (container.update if isinstance(container, set) else container.extend)(items)
