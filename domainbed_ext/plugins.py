"""Imports users' algorithms, datasets, metrics and hooks, and carries them to other processes."""

import functools
import importlib
import importlib.metadata
import pickle
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from domainbed_ext.errors import UserError
from domainbed_ext.utils import plugin_code

ENTRY_POINT_GROUP = "domainbed_ext.plugins"


class _Registration(NamedTuple):
    """A class or function of the user's, and the call that registers it again in another process."""

    definition: Any
    register: Callable[[Any], Any]


# The keys are a kind and a name, such as ("algorithm", "Smoothed").
_registered: dict[tuple[str, str], _Registration] = {}
_KINDS_FOR_EVERY_RUN = ("metric", "hook")


def load(modules: Iterable[str]) -> None:
    """Imports the modules, which register what they define."""
    for module in modules:
        try:
            importlib.import_module(module)
        except ImportError as error:
            raise UserError(
                f"The plugin {module!r} cannot be imported: {error}. Give the name of a module that is "
                "installed, in the current folder or on PYTHONPATH."
            ) from None


@functools.cache
def load_installed() -> None:
    """Imports, once, the modules that installed packages name in the entry-point group."""
    load(entry.module for entry in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP))


def admit(
    kind: str, name: str, definition: Any, existing: Any, register: Callable[[Any], Any], base: type | None = None
) -> None:
    """Checks that a definition may be registered under a name, and notes it if it is the user's.

    Args:
        kind: "algorithm", "dataset", "metric" or "hook".
        name: The name that it asks for.
        definition: The class or function.
        existing: What has the name now, or None. A notebook's cell that runs again may replace its own definition.
        register: The function that registers it.
        base: The class that it must subclass, if any.
    """
    if base is not None and not issubclass(definition, base):
        raise UserError(f"{name} must subclass domainbed_ext.{kind}s.{base.__name__}.")
    if existing is not None and _full_name(existing) != _full_name(definition):
        raise UserError(f"The {kind} {name} is already registered, by {existing.__module__}.")
    if definition.__module__.partition(".")[0] == "domainbed_ext":
        return
    _registered[kind, name] = _Registration(definition, register)
    if isinstance(definition, type):
        # A notebook's source can be read only in this process, so its digest is taken now.
        plugin_code.read(definition)


def modules_for(algorithm: str, dataset: str) -> list[str]:
    """Returns the modules that another process must import for a run of this algorithm on this dataset."""
    definitions = [registration.definition for registration in _needed(algorithm, dataset)]
    return sorted({definition.__module__ for definition in definitions if plugin_code.is_importable(definition)})


def unimportable(algorithm: str, dataset: str) -> list[str]:
    """Returns the names of the run's definitions that no other process could import, such as a notebook's."""
    definitions = [registration.definition for registration in _needed(algorithm, dataset)]
    return [definition.__name__ for definition in definitions if not plugin_code.is_importable(definition)]


def pack(algorithm: str, dataset: str) -> bytes:
    """Pickles the user's definitions that a run needs, for `unpack` in another process.

    An importable one is stored by name. It is included because importing its module need not register it.
    """
    import cloudpickle

    try:
        return cloudpickle.dumps(_needed(algorithm, dataset))
    except (TypeError, pickle.PicklingError) as error:
        names = ", ".join(unimportable(algorithm, dataset))
        raise UserError(f"{names} cannot be sent to another process ({error}). Move it into a module.") from None


def unpack(packed: bytes) -> None:
    """Registers packed definitions. This runs their code, so they must come from the process that started this one."""
    for definition, register in pickle.loads(packed):
        register(definition)


def _needed(algorithm: str, dataset: str) -> list[_Registration]:
    """Returns the user's definitions that a run of this algorithm on this dataset uses."""
    chosen = {"algorithm": algorithm, "dataset": dataset}
    return [
        registration
        for (kind, name), registration in _registered.items()
        if kind in _KINDS_FOR_EVERY_RUN or chosen.get(kind) == name
    ]


def _full_name(definition: Any) -> str:
    return f"{definition.__module__}.{definition.__qualname__}"
