"""Every object that an algorithm holds, however deep."""

import io
import logging
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

from torch import Tensor

_NOT_ENTERED = (Tensor, type, types.ModuleType, types.FunctionType, logging.Logger, io.IOBase)
_SCALARS = (bool, int, float, str, type(None))


def reachable(root: object) -> Iterator[Any]:
    """Each once, through attributes and containers. Attributes that a class lists in TRANSIENT are not entered."""
    seen, pending = set(), [root]
    while pending:
        value = pending.pop()
        if isinstance(value, _SCALARS) or id(value) in seen:
            continue
        seen.add(id(value))
        yield value
        if isinstance(value, dict):
            pending += value.values()
        elif isinstance(value, list | tuple | set | deque):
            pending += value
        elif has_attributes(value):
            transient = getattr(type(value), "TRANSIENT", ())
            pending += [item for name, item in vars(value).items() if name not in transient]


def has_attributes(value: object) -> bool:
    return hasattr(value, "__dict__") and not isinstance(value, _NOT_ENTERED)
