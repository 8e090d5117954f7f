"""What an algorithm or a hook keeps outside a state dict, as data that loads with `weights_only=True`.

Optimisers, counters and running averages in helper objects are found by walking the attributes, so a new algorithm
resumes with no code of its own. What changes and cannot be restored is refused by name.
"""

import enum
import hashlib
import io
import logging
import pickle
import random
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from domainbed_ext import hparam
from domainbed_ext.algorithms.addons.schedule import FULL_RATE
from domainbed_ext.errors import UserError

# A (kind, content) pair.
Node = tuple[str, Any]

_MODULE_INTERNALS = {*vars(nn.Module()), "hparams", "class_names", "run_length"}
# The constructor or the state dict gives these.
_GIVEN = (nn.Module, nn.Parameter, type, types.ModuleType, logging.Logger, io.IOBase)
_KEPT: Node = ("kept", None)
_SEQUENCES = {"list": list, "tuple": tuple, "deque": deque}


class Attributes:
    """Made right after `owner`, so that it knows what the constructor gives."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner
        self._name = type(owner).__name__
        self._first = _Walk(owner)

    def capture(self) -> dict[str, Any]:
        now, first = _Walk(self._owner), self._first
        changed = [path for path, digest in now.opaque.items() if digest is None or digest != first.opaque.get(path)]
        if changed:
            self._refuse(changed[0], "is of a type that cannot be saved. Use numbers, tensors and plain containers")
        if late := sorted(now.built - first.built):
            self._refuse(late[0], "was made after the constructor, so there would be nothing to restore it into")
        # A backbone's thousands of constants are left out.
        submodules = {
            path: ("attributes", moved)
            for path, own in now.submodules.items()
            if (moved := {n: v for n, v in own.items() if not _equal(v, first.submodules.get(path, {}).get(n))})
        }
        return {"attributes": now.root, "submodules": submodules}

    def restore(self, saved: dict[str, Any], device: torch.device) -> None:
        _restore(self._owner, saved["attributes"], device)
        for path, node in saved.get("submodules", {}).items():
            _restore(self._owner.get_submodule(path), node, device)

    def _refuse(self, path: str, problem: str) -> None:
        raise UserError(
            f"{self._name}{path} would be lost on resuming: it {problem}. If it holds no state of the run, list its "
            "name in the class's TRANSIENT."
        )


class _Walk:
    def __init__(self, owner: Any) -> None:
        # By path: a digest of each value that cannot be saved (None if even that fails).
        self.opaque: dict[str, str | None] = {}
        # The paths of what only a constructor can make.
        self.built: set[str] = set()
        self.submodules: dict[str, dict[str, Node]] = {}
        self._open = {id(owner)}
        self.root: Node = "attributes", self._attributes(owner, "")
        if isinstance(owner, nn.Module) and "hparams" in vars(owner):
            # Like a submodule's constants, saved only where the algorithm has changed them.
            self.submodules[""] = {"hparams": self._node(owner.hparams, ".hparams")}
        transient = getattr(owner, "TRANSIENT", ())
        for path, module in owner.named_modules() if isinstance(owner, nn.Module) else ():
            if path and path.partition(".")[0] not in transient:
                self.built.add(f".{path}")
                self.submodules[path] = self._attributes(module, f".{path}")

    def _attributes(self, owner: Any, path: str) -> dict[str, Node]:
        internals = _MODULE_INTERNALS if isinstance(owner, nn.Module) else {"hparams"}
        left_out = internals.union(getattr(owner, "TRANSIENT", ()))
        nodes = {name: self._node(v, f"{path}.{name}") for name, v in vars(owner).items() if name not in left_out}
        return {name: node for name, node in nodes.items() if node is not _KEPT}

    def _node(self, value: Any, path: str) -> Node:
        value = hparam.plain(value)
        if value is None or type(value) in (bool, int, float, str, torch.dtype):
            return "value", value
        if isinstance(value, torch.device):
            return "device", value.type
        if isinstance(value, _GIVEN) or id(value) in self._open or _is_function(value):
            return _KEPT
        if isinstance(value, Tensor):
            return "tensor", value.detach()
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            return "array", torch.tensor(value)
        if isinstance(value, torch.optim.Optimizer):
            self.built.add(path)
            # A wrapper, such as SAM, leaves its inner optimiser's moments out of its own state.
            inner = {n: self._node(v, path) for n, v in vars(value).items() if isinstance(v, torch.optim.Optimizer)}
            return "optimizer", value.state_dict() | ({"inner": inner} if inner else {})
        if isinstance(value, torch.Generator | random.Random | np.random.Generator | np.random.RandomState):
            self.built.add(path)
            return "generator", self._node(_generator_state(value), path)
        self._open.add(id(value))
        try:
            return self._composite(value, path)
        finally:
            self._open.remove(id(value))

    def _composite(self, value: Any, path: str) -> Node:
        if isinstance(value, set) and all(map(_is_plain, value)):
            return "set", sorted(value, key=repr)
        if isinstance(value, dict) and all(map(_is_plain, value)):
            return "dict", {key: self._node(item, f"{path}[{key!r}]") for key, item in value.items()}
        for kind, container in _SEQUENCES.items():
            if isinstance(value, container):
                items = {place: self._node(item, f"{path}[{place}]") for place, item in enumerate(value)}
                if items and all(item is _KEPT for item in items.values()):
                    return _KEPT
                return kind, (items, value.maxlen) if isinstance(value, deque) else items
        if hasattr(value, "__dict__") and not isinstance(value, enum.Enum | dict | set):
            self.built.add(path)
            return "attributes", self._attributes(value, path)
        try:
            self.opaque[path] = hashlib.sha256(pickle.dumps(value)).hexdigest()
        except (TypeError, AttributeError, pickle.PicklingError):
            # An iterator holds its place. A lock or a stream holds nothing of the run's.
            if isinstance(value, Iterator):
                self.opaque[path] = None
        return _KEPT


def _is_function(value: Any) -> bool:
    """An object with a `__call__` of its own may hold state, as a running average does."""
    return callable(value) and not isinstance(getattr(type(value), "__call__", None), types.FunctionType)  # noqa: B004


def _is_plain(key: Any) -> bool:
    return all(map(_is_plain, key)) if type(key) is tuple else key is None or type(key) in (bool, int, float, str)


def _equal(first: Any, second: Any) -> bool:
    """Never where there is a tensor, which may have changed in place."""
    if isinstance(first, Tensor) or type(first) is not type(second):
        return False
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(_equal(item, second[key]) for key, item in first.items())
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(_equal, first, second))
    return first == second


def _generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        # Its 128-bit numbers as text, which is what a checkpoint can hold.
        return _numbers_as_text(generator.bit_generator.state)
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _numbers_as_text(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _numbers_as_text(item) for key, item in state.items()}
    return f"#{state}" if type(state) is int else state


def _text_as_numbers(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _text_as_numbers(item) for key, item in state.items()}
    return int(state[1:]) if isinstance(state, str) and state.startswith("#") else state


def _restore(current: Any, saved: Node, device: torch.device) -> Any:
    kind, content = saved
    if kind == "kept":
        return current
    if kind == "value":
        return content
    if kind == "tensor":
        return content.to(current.device if isinstance(current, Tensor) else device)
    if kind == "device":  # the run may have moved to another
        return current if isinstance(current, torch.device) else torch.device("cpu") if content == "cpu" else device
    if kind == "array":
        return content.numpy()
    if kind == "set":
        return set(content)
    if kind == "dict" or kind in _SEQUENCES:
        return _restore_container(current, kind, content, device)
    if current is None:  # format 1 saved what a step makes anew
        return None
    if kind == "generator":
        state = _restore(None, content, torch.device("cpu"))
        if isinstance(current, np.random.Generator):
            current.bit_generator.state = _text_as_numbers(state)
        else:
            (current.setstate if isinstance(current, random.Random) else current.set_state)(state)
    elif kind == "optimizer":
        # How an optimiser runs is this process's choice, and may differ from the killed one's.
        for saved_group, group in zip(content["param_groups"], current.param_groups, strict=True):
            saved_group.update({name: group[name] for name in ("fused", "capturable") if name in group})
            if FULL_RATE in group:  # format 2 did not save it
                saved_group.setdefault(FULL_RATE, group[FULL_RATE])
        inner = {name: getattr(current, name) for name in content.get("inner", ())}
        sharing = [optimizer for optimizer in inner.values() if optimizer.param_groups is current.param_groups]
        current.load_state_dict({key: value for key, value in content.items() if key != "inner"})
        for name, optimizer in inner.items():
            _restore(optimizer, content["inner"][name], device)
        for optimizer in sharing:
            optimizer.param_groups = current.param_groups
    else:
        for name, item in content.items():
            before = getattr(current, name, None)
            restored = _restore(before, item, device)
            if not (restored is before or _equal(restored, before)):  # a frozen dataclass never changes
                setattr(current, name, restored)
    return current


def _restore_container(current: Any, kind: str, content: Any, device: torch.device) -> Any:
    content, longest = content if kind == "deque" else (content, None)
    existing = dict(enumerate(current)) if isinstance(current, list | tuple | deque) else current
    items = {
        key: _restore(existing.get(key) if isinstance(existing, dict) else None, item, device)
        for key, item in content.items()
    }
    if kind == "deque":
        return deque(items.values(), longest)
    if kind == "tuple":
        return getattr(type(current), "_make", tuple)(items.values())  # keeps a named tuple
    if kind == "list":
        return list(items.values())
    if not isinstance(current, dict):
        return items
    current.clear()  # keeps a defaultdict's factory
    for key, item in items.items():
        current[key] = item
    return current
