"""Keeps scoring from changing a run, as a `predict` that adapts to its input or draws random numbers would."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from domainbed_ext.algorithms import Algorithm, walker
from domainbed_ext.networks import frozen
from domainbed_ext.training.checkpoint.random_state import capture_random_state, restore_random_state


class Snapshot:
    """A copy in memory of the global random state and, unless its `predict` is pure, of all that an algorithm holds."""

    def __init__(self, algorithm: Algorithm, device: torch.device) -> None:
        self._restorers: list[Callable[[], object]] = [
            partial(restore_random_state, capture_random_state(device), device)
        ]
        if algorithm.predict_is_pure():
            return
        frozen_ids = {id(tensor) for tensor in frozen.tensors(algorithm)}
        for value in walker.walk(algorithm):
            is_read_only = isinstance(value, np.ndarray) and not value.flags.writeable
            if id(value) not in frozen_ids and not is_read_only:
                self._restorers.append(_restorer(value))

    def restore(self) -> None:
        """Puts everything back in place. It can be called any number of times."""
        for restorer in self._restorers:
            restorer()


def _restorer(value: Any) -> Callable[[], object]:
    """Returns a function that gives one object its present contents again."""
    if isinstance(value, Tensor):
        gradient = value.grad if value.is_leaf else None
        return partial(_restore_tensor, value, value.data, value.detach().clone(), value.requires_grad, gradient)
    if isinstance(value, np.ndarray):
        return partial(np.copyto, value, value.copy())
    if isinstance(value, walker.RandomGenerator):
        return partial(walker.set_generator_state, value, walker.generator_state(value))
    return partial(walker.refill, value, walker.contents(value))


def _restore_tensor(
    tensor: Tensor, memory: Tensor, values: Tensor, requires_grad: bool, gradient: Tensor | None
) -> None:
    tensor.data = memory
    walker.overwrite(tensor, values)
    if tensor.is_leaf:
        tensor.requires_grad, tensor.grad = requires_grad, gradient
