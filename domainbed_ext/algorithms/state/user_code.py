"""Follows a plugin's code from its classes to the functions and the global variables that it uses."""

import dis
import functools
import inspect
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from domainbed_ext.algorithms import walker

# The code of these packages keeps nothing of a run in a closure, a class or a global variable.
_LIBRARIES = {"domainbed_ext", "torch", "torchvision", "timm", "transformers", "peft", *sys.stdlib_module_names}
_DATA = (
    *(type(None), int, float, str, dict, list, tuple, set, deque, Iterator, types.SimpleNamespace),
    *(Tensor, np.ndarray, np.generic, nn.Module, torch.optim.Optimizer, walker.RandomGenerator),
)


def is_users(code: object) -> bool:
    """Says whether a function or a class comes from a plugin or a fork, as opposed to a library."""
    return _package(getattr(code, "__module__", None)) not in _LIBRARIES


def users_classes(modules: Iterable[nn.Module]) -> set[type]:
    """Returns those of the modules' classes that a plugin or a fork defines, or that descend from such a class."""
    return {kind for kind in set(map(type, modules)) if any(map(is_users, kind.__mro__))}


def _package(module: str | None) -> str:
    return (module or "builtins").partition(".")[0]


class UserCode:
    """The code of an algorithm's own packages, and of any module that is not installed."""

    def __init__(self, algorithm: Any) -> None:
        self._packages = {_package(base.__module__) for base in type(algorithm).__mro__ if is_users(base)}
        self._transient = algorithm.TRANSIENT

    def has(self, module: str | None) -> bool:
        """Says whether a module is part of this code."""
        if _package(module) in _LIBRARIES:
            return False
        folders = Path(getattr(sys.modules.get(str(module)), "__file__", None) or "").parts
        return _package(module) in self._packages or {"site-packages", "dist-packages"}.isdisjoint(folders)

    def variables(self, namespace: Any, names: set[str] | None = None) -> dict[str, Any]:
        """Returns the data among a class's or a module's variables. A library's object, such as a logger, is none."""
        transient = (*self._transient, *namespace.get("TRANSIENT", ()))
        return {
            name: value
            for name, value in namespace.items()
            if (names is None or name in names)
            and not (name.startswith(("__", "_abc_")) or name in transient)
            and (isinstance(value, _DATA) or (self.has(type(value).__module__) and not isinstance(value, type)))
        }

    def used_globals(self, function: types.FunctionType) -> Iterator[tuple[dict[str, Any], set[str]]]:
        """Yields each namespace that a function uses, with the names in it: its own, and those of imported modules."""
        if not self.has(function.__globals__.get("__name__")):
            return
        global_names, other_names = _names_in(function.__code__)
        seen: set[str] = set()
        pending = [(function.__globals__, global_names)]
        # A function may import a module itself.
        pending += [(vars(sys.modules[name]), other_names) for name in sorted(other_names) if self._is_module(name)]
        for namespace, names in pending:
            yield namespace, names
            for name in sorted(names - seen):
                value = namespace.get(name)
                if isinstance(value, types.ModuleType) and self._is_module(value.__name__):
                    seen.add(name)
                    pending.append((vars(value), other_names))

    def _is_module(self, name: str) -> bool:
        return name in sys.modules and self.has(name)

    def reached_from(self, value: Any) -> list[Any]:
        """Returns the classes, the functions and the variables to which an object or a piece of code leads."""
        if isinstance(value, types.FunctionType):
            reached: list[Any] = []
            for namespace, names in self.used_globals(value):
                reached += self.variables(namespace, names).values()
                reached += [namespace[name] for name in sorted(names) if _is_code(namespace.get(name))]
            return reached
        if isinstance(value, types.MethodType | classmethod | staticmethod):
            return [value.__func__]
        if isinstance(value, property):
            return [value.fget, value.fset]
        if not isinstance(value, type):
            return [base for base in type(value).__mro__ if self.has(base.__module__)]
        if not self.has(value.__module__):
            return []
        return [*value.__bases__, *filter(_is_code, vars(value).values()), *self.variables(vars(value)).values()]


def names_used_by(methods: set[str], classes: set[type]) -> set[str]:
    """Returns the names in these methods of a plugin's classes, and in the methods and functions that those name."""
    namespaces = [vars(base) for kind in classes for base in kind.__mro__ if is_users(base)]
    names: set[str] = set()
    seen: set[types.CodeType] = set()
    pending = [namespace.get(name) for namespace in namespaces for name in methods]
    while pending:
        member = pending.pop()
        function = member.fget if isinstance(member, property) else member
        function = inspect.unwrap(function) if callable(function) else getattr(function, "__func__", None)
        if isinstance(function, types.FunctionType) and is_users(function) and function.__code__ not in seen:
            seen.add(function.__code__)
            used = _names_in(function.__code__)[1]
            names |= used
            pending += [namespace.get(name) for namespace in (*namespaces, function.__globals__) for name in used]
    return names


def _is_code(value: Any) -> bool:
    kinds = type, types.FunctionType, classmethod, staticmethod, property, functools.cached_property, functools.partial
    return isinstance(value, kinds)


def _names_in(code: types.CodeType) -> tuple[set[str], set[str]]:
    """Returns the global variables that some code names, and the attributes and modules, with those of inner code."""
    global_names = {step.argval for step in dis.get_instructions(code) if step.opname.endswith("_GLOBAL")}
    other_names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            inner_globals, inner_others = _names_in(constant)
            global_names |= inner_globals
            other_names |= inner_others
    return global_names, other_names
