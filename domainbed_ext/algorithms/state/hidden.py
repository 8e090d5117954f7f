"""Finds the state that an algorithm keeps neither in its state dict nor in its attributes, so that it can resume.

That is what its closures, hooks, classes, global variables and optimisers hold, the tensors that a state dict leaves
out, and gradients.
"""

import functools
import types
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from domainbed_ext.algorithms import walker
from domainbed_ext.algorithms.state.user_code import UserCode, is_users

_HOOK_DICTS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
# An optimiser's state dict has the first three, and the loop saves the last.
_SAVED_WITH_OPTIMIZERS = ("defaults", "state", "param_groups", "loss_scaler")


class Place(NamedTuple):
    """A place that holds a value. Without `put`, the value can only change in place."""

    name: str
    get: Callable[[], Any]
    put: Callable[[Any], object] | None = None
    # Whether it belongs to a module, a class or a function, where the process's next run would find it.
    outlives_run: bool = False


def places(algorithm: Any) -> dict[str, Place]:
    """Returns the places of an algorithm's hidden state, under names that are the same in every process."""
    by_name: dict[str, Place] = {}
    repeats: Counter[str] = Counter()

    def add(place: Place) -> None:
        repeats[place.name] += 1
        by_name[place.name if repeats[place.name] == 1 else f"{place.name} ({repeats[place.name]})"] = place

    registered = set(map(id, algorithm.state_dict(keep_vars=True).values()))
    code = UserCode(algorithm)
    seen: set[int] = set()
    pending = [algorithm]
    while pending:
        for value in walker.walk(pending.pop(), seen):
            for place in _places_in(value, registered):
                add(place)
                if callable(value) and not isinstance(value, nn.Module):
                    pending.append(place.get())
            for place in _variables_of(value, code):
                add(place)
            pending += code.reached_from(value)
    # A replayable step does the same every time, so it neither accumulates gradients nor freezes anything.
    if not algorithm.step_is_replayable():
        for name, parameter in algorithm.named_parameters():
            by_name[f"{name}.requires_grad"] = _attribute(f"{name}.requires_grad", parameter, "requires_grad")
            get = functools.partial(getattr, parameter, "grad")
            by_name[f"{name}.grad"] = Place(f"{name}.grad", get, functools.partial(_set_gradient, parameter))
    return by_name


def own_hooks(algorithm: nn.Module) -> set[str]:
    """Returns the names of the hooks on an algorithm's modules that its own class or its modules' classes define."""
    modules = list(algorithm.modules())
    classes = {base.__name__ for kind in set(map(type, modules)) for base in kind.__mro__ if is_users(base)}
    names = {getattr(hook, "__qualname__", "") for module in modules for hook in _hooks(module)}
    return {name for name in names if not classes.isdisjoint(name.split("."))}


def _hooks(module: nn.Module) -> list[Any]:
    return [hook for name in _HOOK_DICTS for hook in getattr(module, name).values()]


def _places_in(value: Any, registered: set[int]) -> Iterator[Place]:
    if isinstance(value, nn.Module):
        yield from _places_in_module(value, registered)
    elif isinstance(value, nn.Parameter) and id(value) not in registered:
        yield Place("an unregistered parameter", value.detach, functools.partial(walker.overwrite, value))
    elif isinstance(value, torch.optim.Optimizer):
        get = functools.partial(_optimizer_attributes, value)
        yield Place(f"the attributes of {type(value).__name__}", get, vars(value).update)
    elif isinstance(value, types.MethodType) and is_users(value):
        yield _constant(f"the object of {value.__qualname__}", value.__self__)
    elif isinstance(value, functools.partial) and is_users(value.func):
        yield _constant("the arguments of a partial function", (value.func, value.args, value.keywords))
    elif isinstance(value, types.FunctionType) and is_users(value):
        name = value.__qualname__
        defaults = value.__defaults__, value.__kwdefaults__, vars(value)
        yield Place(f"the defaults and attributes of {name}", lambda: defaults, outlives_run=True)
        for variable, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            yield Place(f"{variable} in {name}", functools.partial(_in_cell, cell), _setter(cell, "cell_contents"))


def _places_in_module(module: nn.Module, registered: set[int]) -> Iterator[Place]:
    kind = type(module)
    for hook in _hooks(module):
        if walker.has_attributes(hook) and is_users(type(hook)):
            yield _constant(f"the hook {type(hook).__name__}", hook)
    for name, buffer in module._buffers.items():
        # A library's buffer that is not persistent is a constant, such as a table of positions.
        is_constant = not is_users(kind) and (buffer is None or name in module._non_persistent_buffers_set)
        if id(buffer) not in registered and not is_constant:
            yield _attribute(f"the buffer {name} of {kind.__name__}", module, name)


def _variables_of(value: Any, code: UserCode) -> Iterator[Place]:
    """Yields the attributes of a class, or the global variables that a function uses."""
    if isinstance(value, type) and code.has(value.__module__):
        get = functools.partial(code.variables, vars(value))
        yield _variables(f"the class attributes of {value.__name__}", get, functools.partial(setattr, value))
    elif isinstance(value, types.FunctionType):
        for namespace, names in code.used_globals(value):
            get = functools.partial(code.variables, namespace, names)
            name = f"the global variables of {namespace['__name__']} in {value.__qualname__}"
            yield _variables(name, get, namespace.__setitem__)


def _variables(name: str, get: Callable[[], dict[str, Any]], assign: Callable[[str, Any], None]) -> Place:
    """Returns the place of several variables, which may gain more as the run goes on."""

    def put(values: dict[str, Any]) -> None:
        present = get()
        for variable, value in values.items():
            if value is not present.get(variable):
                assign(variable, value)

    return Place(name, get, put, outlives_run=True)


def _constant(name: str, value: Any) -> Place:
    return Place(name, lambda: value)


def _attribute(name: str, holder: Any, attribute: str) -> Place:
    return Place(name, functools.partial(getattr, holder, attribute), _setter(holder, attribute))


def _setter(holder: Any, attribute: str) -> Callable[[Any], None]:
    return functools.partial(setattr, holder, attribute)


def _in_cell(cell: types.CellType) -> Any:
    with suppress(ValueError):  # the variable has no value yet
        return cell.cell_contents


def _optimizer_attributes(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """Returns what an optimiser keeps beside its state dict. A closure that each step sets anew is no state."""
    return {
        name: value
        for name, value in walker.lasting_contents(optimizer).items()
        if name not in _SAVED_WITH_OPTIMIZERS
        and not name.startswith("_optimizer_")
        and not (callable(value) or isinstance(value, torch.optim.Optimizer))
    }


def _set_gradient(parameter: nn.Parameter, gradient: Tensor | None) -> None:
    parameter.grad = None if gradient is None else torch.empty_like(parameter).copy_(gradient)
