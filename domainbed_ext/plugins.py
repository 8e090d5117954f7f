"""Users' algorithms, datasets, metrics and hooks: importing them, and getting them into another process."""

import functools
import importlib
import importlib.metadata
import pickle
from collections.abc import Callable, Iterable
from typing import Any

from domainbed_ext.errors import UserError
from domainbed_ext.utils import plugin_code
from domainbed_ext.utils.plugin_code import is_importable

ENTRY_POINT_GROUP = "domainbed_ext.plugins"

# By kind and name: each registered object of a user's, and the call that registers it again.
_registered: dict[tuple[str, str], tuple[Any, Callable[[Any], Any]]] = {}
_FOR_EVERY_RUN = ("metric", "hook")


def load(modules: Iterable[str]) -> None:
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
    load(entry.module for entry in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP))


def admit(
    kind: str, name: str, new: Any, holder: Any, register: Callable[[Any], Any], base: type | None = None
) -> None:
    """`holder` is what has the name now, if anything. A notebook's cell that runs again may replace its own."""
    if base is not None and not issubclass(new, base):
        raise UserError(f"{name} must subclass domainbed_ext.{kind}s.{base.__name__}.")
    if holder is not None and (holder.__module__, holder.__qualname__) != (new.__module__, new.__qualname__):
        raise UserError(f"The {kind} {name} is already registered, by {holder.__module__}.")
    if _is_users(new):
        _registered[kind, name] = new, register
        if isinstance(new, type):
            plugin_code.read(new)  # here, where a notebook's source can still be read


def modules_for(algorithm: str, dataset: str) -> list[str]:
    """What another process must import for a run of this algorithm on this dataset."""
    return sorted({own.__module__ for own, _ in _needed(algorithm, dataset) if is_importable(own)})


def unimportable(algorithm: str, dataset: str) -> list[str]:
    return [own.__name__ for own, _ in _needed(algorithm, dataset) if not is_importable(own)]


def pack(algorithm: str, dataset: str) -> bytes:
    """The definitions that no other process could import: those of a notebook, a script or a function."""
    import cloudpickle

    try:
        return cloudpickle.dumps([entry for entry in _needed(algorithm, dataset) if not is_importable(entry[0])])
    except (TypeError, pickle.PicklingError) as error:
        names = ", ".join(unimportable(algorithm, dataset))
        raise UserError(f"{names} cannot be sent to another process ({error}). Move it into a module.") from None


def unpack(packed: bytes) -> None:
    """Only for what `pack` gave in the process that started this one."""
    for definition, register in pickle.loads(packed):
        register(definition)


def _needed(algorithm: str, dataset: str) -> list[tuple[Any, Callable[[Any], Any]]]:
    wanted = (("algorithm", algorithm), ("dataset", dataset))
    return [entry for key, entry in _registered.items() if key in wanted or key[0] in _FOR_EVERY_RUN]


def _is_users(definition: Any) -> bool:
    return definition.__module__.partition(".")[0] != "domainbed_ext"
