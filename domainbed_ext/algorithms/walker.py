"""Walks the objects that an algorithm holds, and puts their contents back in place.

Resuming, the snapshot around scoring and the search for optimisers all use this module, so they agree on what an
object holds. Contents go back into the same object because hooks, optimisers and CUDA graphs keep references to it.
"""

import io
import logging
import random
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from domainbed_ext.networks import frozen

RandomGenerator = torch.Generator | random.Random | np.random.Generator | np.random.RandomState

_NOT_ENTERED = (Tensor, type, types.ModuleType, types.FunctionType, logging.Logger, io.IOBase)
_SCALARS = (bool, int, float, str, type(None))


def walk(root: object, seen: set[int] | None = None) -> Iterator[Any]:
    """Yields each object that `root` holds, however deep, once.

    It enters neither the attributes that a class lists in TRANSIENT nor the wholly frozen parts of a backbone.
    Several walks that share `seen` yield no object twice.
    """
    seen = set() if seen is None else seen
    pending = [root]
    while pending:
        value = pending.pop()
        if isinstance(value, _SCALARS) or id(value) in seen:
            continue
        if isinstance(value, nn.Module) and frozen.is_wholly_frozen(value):
            continue
        seen.add(id(value))
        yield value
        pending += lasting_contents(value).values()


def contents(value: object) -> dict[Any, Any]:
    """Returns what an object holds directly: a dict's items, a sequence's items by position, or its attributes."""
    if isinstance(value, dict):
        return dict(value)
    if isinstance(value, list | tuple | set | deque):
        return dict(enumerate(value))
    return dict(vars(value)) if has_attributes(value) else {}


def lasting_contents(value: object) -> dict[Any, Any]:
    """Returns the contents without the attributes that are listed in TRANSIENT."""
    items = contents(value)
    if has_attributes(value):
        for name in vars(value).get("TRANSIENT", getattr(type(value), "TRANSIENT", ())):
            items.pop(name, None)
    return items


def has_attributes(value: object) -> bool:
    """Says whether an object keeps its state in attributes, as opposed to a tensor, a class or a stream."""
    return hasattr(value, "__dict__") and not isinstance(value, _NOT_ENTERED)


def refill(value: Any, items: dict[Any, Any]) -> None:
    """Makes a container or an object hold these contents. It is not touched if it holds them already."""
    present = contents(value)
    if list(present) == list(items) and all(present[key] is item for key, item in items.items()):
        return
    if isinstance(value, list | deque):
        value.clear()
        value.extend(items.values())
    elif isinstance(value, set):
        value.clear()
        value.update(items.values())
    else:
        mapping = value if isinstance(value, dict) else vars(value)
        mapping.clear()
        # Not `update`, to which a Counter gives another meaning.
        for key, item in items.items():
            mapping[key] = item


def overwrite(tensor: Tensor, values: Tensor) -> None:
    """Gives a tensor these values, in the memory that it has if they fit there."""
    is_expanded = 0 in tensor.stride()
    if tensor.shape == values.shape and tensor.dtype == values.dtype and not is_expanded:
        tensor.data.copy_(values)
    else:
        tensor.data = values.to(tensor.device, copy=True)


def generator_state(generator: RandomGenerator) -> Any:
    """Returns the state of one of Python's, NumPy's or torch's random generators."""
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, random.Random):
        return generator.getstate()
    return generator.get_state()


def set_generator_state(generator: RandomGenerator, state: Any) -> None:
    """Puts back what `generator_state` returned."""
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)
