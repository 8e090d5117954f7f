"""Saves what an algorithm or a hook keeps outside a state dict, as data that loads with `weights_only=True`.

Optimisers, counters and running averages in helper objects are found by walking the attributes, so a new algorithm
resumes with no code of its own. A value that changes and cannot be restored is refused by name.

A value is stored as a node, which is a pair of its kind and its content. A path, such as `.history[0]`, says where a
value is held. A container, tensor or array also has an identity: the first path at which the constructor put it, or
a new name if it was made later. On resuming, the content goes into the object of that identity. So a list that a
forward hook fills is still the algorithm's list, and a list that the algorithm has replaced is left alone.
"""

import copy
import enum
import hashlib
import io
import logging
import pickle
import types
from collections import deque
from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from domainbed_ext import hparam
from domainbed_ext.algorithms import walker
from domainbed_ext.algorithms.addons.schedule import FULL_RATE
from domainbed_ext.algorithms.state import hidden, unregistered
from domainbed_ext.algorithms.state.user_code import is_users
from domainbed_ext.algorithms.traits import AlgorithmTraits
from domainbed_ext.errors import UserError
from domainbed_ext.networks import frozen

Node = tuple[str, Any]

MODULE_INTERNALS = {*vars(nn.Module()), "hparams", "class_names", "run_length"}
# The constructor or the state dict provides these.
_NOT_SAVED = (nn.Module, nn.Parameter, type, types.ModuleType, logging.Logger, io.IOBase)
# The node of a value that stays as the constructor made it.
_KEPT: Node = ("kept", None)
_SEQUENCES = {"list": list, "tuple": tuple, "deque": deque}


class ObjectState:
    """Captures and restores the attributes of one object. Make it before the object takes its first step."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner
        self._frozen_modules = frozen.mark_wholly_frozen(owner) if isinstance(owner, nn.Module) else set()
        self._is_algorithm = isinstance(owner, AlgorithmTraits)
        self._places = hidden.places(owner) if self._is_algorithm else {}
        self._first_parts = self._unsaved_parts()
        self._initial = _Encoder(None)
        self._initial.encode_owner(owner, self._frozen_modules)
        self._initial_hidden = self._encode_places(self._initial)

    def capture(self) -> dict[str, Any]:
        """Returns the present state. Raises UserError if part of it could not be restored."""
        present, initial = _Encoder(self._initial), self._initial
        present.encode_owner(self._owner, self._frozen_modules)
        changed_places = _changed(self._encode_places(present), self._initial_hidden)
        for path, digest in present.unsavable.items():
            if digest is None or digest != initial.unsavable.get(path):
                self._refuse(path, "is of a type that cannot be saved. Use numbers, tensors and plain containers")
        late_paths = present.constructed - initial.constructed
        late_paths |= {path for path, part in self._unsaved_parts().items() if part is not self._first_parts.get(path)}
        if late_paths:
            self._refuse(
                min(late_paths), "was made after the constructor, so there would be nothing to restore it into"
            )

        # A backbone has thousands of constants, so a submodule's attribute is saved only if it has changed.
        submodules = {}
        for name, nodes in present.submodules.items():
            changed = _changed(nodes, initial.submodules.get(name, {}))
            if changed:
                submodules[name] = ("attributes", changed)
        return {
            "attributes": present.root,
            "submodules": submodules,
            "hidden": changed_places,
            "identities": present.identities,
        }

    def restore(self, saved: dict[str, Any], device: torch.device) -> None:
        """Gives the object a state that `capture` returned."""
        decoder = _Decoder(self._initial.objects, saved["identities"], device)
        for name, place in self._places.items():
            if name in saved.get("hidden", ()):
                value = decoder.decode(saved["hidden"][name], place.get(), f" ({name})")
                if place.put:
                    place.put(value)
        decoder.decode(saved["attributes"], self._owner, "")
        for name, node in saved["submodules"].items():
            decoder.decode(node, self._owner.get_submodule(name), f".{name}" if name else "")

    def outlives_run(self) -> bool:
        """Says whether the object may have changed a global or a class variable, which a later run would find."""
        encoder = _Encoder(self._initial)
        shared = {name: place for name, place in self._places.items() if place.outlives_run}
        present = {name: encoder.encode(place.get(), f" ({name})") for name, place in shared.items()}
        return bool(_changed(present, self._initial_hidden))

    def _unsaved_parts(self) -> dict[str, object]:
        """Returns an algorithm's hooks, frozen copies and unregistered modules, which only its constructor may make."""
        if not self._is_algorithm:
            return {}
        parts: dict[str, object] = {f"'s hook {name}": True for name in hidden.own_hooks(self._owner)}
        modules: dict[str, object] = dict(unregistered.frozen_copies(self._owner))
        for members in unregistered.find(self._owner).values():
            modules |= members
        parts |= {f"'s module {name}": module for name, module in modules.items()}
        return parts

    def _encode_places(self, encoder: "_Encoder") -> dict[str, Node]:
        return {name: encoder.encode(place.get(), f" ({name})") for name, place in self._places.items()}

    def _refuse(self, path: str, problem: str) -> NoReturn:
        raise UserError(
            f"{type(self._owner).__name__}{path} would be lost on resuming: it {problem}. If it holds no state of the "
            "run, keep it in an attribute or a global variable that the class lists in TRANSIENT."
        )


def encode(values: dict[str, Any]) -> dict[str, Node]:
    """Returns the nodes of those of some values that are data, and not modules or functions."""
    nodes = {name: _Encoder(None).encode(value, name) for name, value in values.items()}
    return {name: node for name, node in nodes.items() if node is not _KEPT}


def decode(node: Node, current: Any) -> Any:
    """Returns the value of a node from `encode`, on the CPU. The parts that are no data come from `current`."""
    return _Decoder({}, {}, torch.device("cpu")).decode(node, current, "")


class _Encoder:
    """Turns values into nodes.

    Attributes:
        root: The node of the owner's attributes.
        submodules: The nodes of each submodule's attributes, by the submodule's name.
        unsavable: A digest of each value that cannot be saved, by path. It is None if the value has no digest either.
        constructed: The paths of the objects that only a constructor can make.
        objects: Each container, tensor and array, by its identity.
        identities: The identity at each path, where it is not the path itself.
    """

    def __init__(self, initial: "_Encoder | None") -> None:
        self.root: Node = _KEPT
        self.submodules: dict[str, dict[str, Node]] = {}
        self.unsavable: dict[str, str | None] = {}
        self.constructed: set[str] = set()
        self.objects: dict[str, Any] = {}
        self.identities: dict[str, str] = {}
        self._identity_by_id: dict[int, str] = dict(initial._identity_by_id) if initial else {}
        self._new_prefix = "new" if initial else ""
        # The objects that are being encoded, to which a cycle would lead back.
        self._ancestors: set[int] = set()

    def encode_owner(self, owner: Any, frozen_modules: set[nn.Module]) -> None:
        self._ancestors.add(id(owner))
        self.root = "attributes", self._encode_attributes(owner, "")
        if not isinstance(owner, nn.Module):
            return
        if "hparams" in vars(owner):
            # Like a submodule's constants, they are saved only if the algorithm has changed them.
            self.submodules[""] = {"hparams": self.encode(owner.hparams, ".hparams")}
        transient = getattr(owner, "TRANSIENT", ())
        for name, module in owner.named_modules(memo=set(frozen_modules)):
            if name and name.partition(".")[0] not in transient:
                self.constructed.add(f".{name}")
                self.submodules[name] = self._encode_attributes(module, f".{name}")

    def encode(self, value: Any, path: str) -> Node:
        value = hparam.plain(value)
        if value is None or type(value) in (bool, int, float, str, torch.dtype):
            return "value", value
        if isinstance(value, torch.device):
            return "device", value.type
        if isinstance(value, types.FunctionType | types.MethodType) and is_users(value):
            # A function cannot be saved, so it must be the one that the constructor puts here.
            self.unsavable[path] = value.__qualname__
        if isinstance(value, _NOT_SAVED) or id(value) in self._ancestors or _is_function(value):
            return _KEPT
        if isinstance(value, Tensor | np.ndarray | dict | list | set | deque):
            self._identify(value, path)
        if isinstance(value, Tensor):
            return "tensor", value.detach()
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            return "array", torch.tensor(value)
        if isinstance(value, torch.optim.Optimizer):
            self.constructed.add(path)
            return "optimizer", self._encode_optimizer(value, path)
        if isinstance(value, walker.RandomGenerator):
            self.constructed.add(path)
            state = walker.generator_state(value)
            if isinstance(value, np.random.Generator):
                state = _numbers_as_text(state)
            return "generator", _Encoder(None).encode(state, "")
        self._ancestors.add(id(value))
        node = self._encode_composite(value, path)
        self._ancestors.remove(id(value))
        return node

    def _identify(self, value: object, path: str) -> None:
        identity = self._identity_by_id.setdefault(id(value), self._new_prefix + path)
        self.objects[identity] = value
        if identity != path:
            self.identities[path] = identity

    def _encode_attributes(self, value: Any, path: str) -> dict[str, Node]:
        left_out = MODULE_INTERNALS if isinstance(value, nn.Module) else {"hparams"}
        nodes = {
            name: self.encode(item, f"{path}.{name}")
            for name, item in walker.lasting_contents(value).items()
            if name not in left_out
        }
        return {name: node for name, node in nodes.items() if node is not _KEPT}

    def _encode_items(self, container: Any, path: str) -> dict[Any, Node]:
        return {key: self.encode(item, f"{path}[{key!r}]") for key, item in walker.contents(container).items()}

    def _encode_optimizer(self, optimizer: torch.optim.Optimizer, path: str) -> dict[str, Any]:
        state = optimizer.state_dict()
        # A wrapper, such as SAM, leaves its inner optimiser's moments out of its own state.
        inner = {
            name: self.encode(item, path)
            for name, item in walker.contents(optimizer).items()
            if isinstance(item, torch.optim.Optimizer)
        }
        return state | {"inner": inner} if inner else state

    def _encode_composite(self, value: Any, path: str) -> Node:
        if isinstance(value, set) and all(map(_is_plain_key, value)):
            return "set", sorted(value, key=repr)
        if isinstance(value, dict) and all(map(_is_plain_key, value)):
            return "dict", self._encode_items(value, path)
        for kind, sequence_type in _SEQUENCES.items():
            if isinstance(value, sequence_type):
                nodes = self._encode_items(value, path)
                if nodes and all(node is _KEPT for node in nodes.values()):
                    return _KEPT
                return kind, ((nodes, value.maxlen) if isinstance(value, deque) else nodes)
        if walker.has_attributes(value) and not isinstance(value, enum.Enum | dict | set):
            self.constructed.add(path)
            return "attributes", self._encode_attributes(value, path)
        try:
            self.unsavable[path] = hashlib.sha256(pickle.dumps(value)).hexdigest()
        except (TypeError, AttributeError, pickle.PicklingError):
            # An iterator holds a position, whereas a lock holds nothing of the run.
            if isinstance(value, Iterator):
                self.unsavable[path] = None
        return _KEPT


class _Decoder:
    """Turns nodes back into values, inside the objects that the constructor made wherever the run still held them."""

    def __init__(self, initial_objects: dict[str, Any], identities: dict[str, str], device: torch.device) -> None:
        self._objects, self._identities, self._device = dict(initial_objects), identities, device

    def decode(self, node: Node, current: Any, path: str) -> Any:
        """Returns the value that belongs at `path`, where `current` is now."""
        kind, content = node
        if kind == "kept":
            return current
        if kind == "value":
            return content
        if kind == "device":
            # The run may have moved to another device.
            if isinstance(current, torch.device):
                return current
            return torch.device("cpu") if content == "cpu" else self._device
        if kind == "tuple":
            items = self._decode_items(content, current, path).values()
            return getattr(type(current), "_make", tuple)(items)  # a named tuple stays one
        if kind in ("generator", "optimizer", "attributes"):
            # The state of an object that the constructor does not make has nowhere to go.
            if current is not None:
                self._restore_object(kind, content, current, path)
            return current

        identity = self._identities.get(path, path)
        target = self._objects.get(identity)
        value: Any
        if kind == "tensor":
            value = self._decode_tensor(content, target, current)
        elif kind == "array":
            value = _decode_array(content.numpy(), target)
        else:
            if kind == "dict" and path not in self._identities:
                # Before identities were stored, a dict that was held twice was saved under both paths.
                target = current
            value = self._decode_container(kind, content, target, current, path)
        self._objects[identity] = value
        return value

    def _decode_tensor(self, values: Tensor, target: Any, current: Any) -> Tensor:
        if isinstance(target, Tensor):
            walker.overwrite(target, values)
            return target
        return values.to(current.device if isinstance(current, Tensor) else self._device)

    def _decode_container(self, kind: str, content: Any, target: Any, current: Any, path: str) -> Any:
        empty: Any
        if kind == "set":
            empty, items = set(), dict(enumerate(content))
        elif kind == "deque":
            nodes, maxlen = content
            empty, items = deque(maxlen=maxlen), self._decode_items(nodes, current, path)
        else:
            empty, items = {} if kind == "dict" else [], self._decode_items(content, current, path)
        if not isinstance(target, type(empty)):
            # A copy keeps a defaultdict's factory.
            target = copy.copy(current) if kind == "dict" and isinstance(current, dict) else empty
        walker.refill(target, items)
        return target

    def _decode_items(self, nodes: dict[Any, Node], current: Any, path: str) -> dict[Any, Any]:
        present = walker.contents(current)
        return {key: self.decode(node, present.get(key), f"{path}[{key!r}]") for key, node in nodes.items()}

    def _restore_object(self, kind: str, content: Any, current: Any, path: str) -> None:
        if kind == "optimizer":
            _restore_optimizer(current, content)
        elif kind == "generator":
            walker.set_generator_state(current, _text_as_numbers(decode(content, None)))
        else:
            attributes = walker.contents(current)
            for name, node in content.items():
                value = self.decode(node, attributes.get(name), f"{path}.{name}")
                # An attribute that is missing and stays None must not hide one of the class.
                if value is not None or name in attributes or node[0] == "value":
                    attributes[name] = value
            walker.refill(current, attributes)


def _decode_array(values: np.ndarray, target: Any) -> np.ndarray:
    if not isinstance(target, np.ndarray) or (target.shape, target.dtype) != (values.shape, values.dtype):
        return values
    if not target.flags.writeable:
        return values
    np.copyto(target, values)
    return target


def _restore_optimizer(optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> None:
    for saved_group, group in zip(state["param_groups"], optimizer.param_groups, strict=True):
        # How an optimiser runs is this process's choice, and may differ from that of the process that saved it.
        saved_group.update({name: group[name] for name in ("fused", "capturable") if name in group})
        if FULL_RATE in group:
            saved_group.setdefault(FULL_RATE, group[FULL_RATE])
    inner = {name: getattr(optimizer, name) for name in state.get("inner", ())}
    sharing_groups = [wrapped for wrapped in inner.values() if wrapped.param_groups is optimizer.param_groups]
    optimizer.load_state_dict({key: value for key, value in state.items() if key != "inner"})
    for name, wrapped in inner.items():
        _, inner_state = state["inner"][name]
        _restore_optimizer(wrapped, inner_state)
    for wrapped in sharing_groups:
        wrapped.param_groups = optimizer.param_groups


def _is_function(value: Any) -> bool:
    """Says whether a value is a function. An instance of a class that defines `__call__` is not: it may hold state."""
    return callable(value) and not isinstance(type(value).__call__, types.FunctionType)


def _is_plain_key(key: Any) -> bool:
    if type(key) is tuple:
        return all(map(_is_plain_key, key))
    return key is None or type(key) in (bool, int, float, str)


def _changed(present: dict[str, Node], initial: dict[str, Node]) -> dict[str, Node]:
    return {name: node for name, node in present.items() if not _is_unchanged(node, initial.get(name))}


def _is_unchanged(present: Any, initial: Any) -> bool:
    """Compares two nodes. One that holds a tensor counts as changed, since the tensor may have changed in place."""
    if isinstance(present, Tensor) or type(present) is not type(initial):
        return False
    if isinstance(present, dict):
        return present.keys() == initial.keys() and all(_is_unchanged(present[key], initial[key]) for key in present)
    if isinstance(present, list | tuple):
        return len(present) == len(initial) and all(map(_is_unchanged, present, initial))
    return present == initial


def _numbers_as_text(state: Any) -> Any:
    """Writes the 128-bit numbers of a NumPy generator's state as text, which a checkpoint can hold."""
    if isinstance(state, dict):
        return {key: _numbers_as_text(item) for key, item in state.items()}
    return f"#{state}" if type(state) is int else state


def _text_as_numbers(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _text_as_numbers(item) for key, item in state.items()}
    return int(state[1:]) if isinstance(state, str) and state.startswith("#") else state
