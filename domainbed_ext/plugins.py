"""Imports the users' modules that register algorithms, datasets and launchers."""

import functools
import importlib
import importlib.metadata
from collections.abc import Iterable

from domainbed_ext.errors import UserError

ENTRY_POINT_GROUP = "domainbed_ext.plugins"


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


def modules_of(*classes: type) -> list[str]:
    """What another process must import to find these classes in the registries."""
    for defined in classes:
        if defined.__module__ == "__main__":
            raise UserError(
                f"{defined.__name__} is defined in the running script, where sweep jobs cannot import it. "
                "Move it, with its registration, into a module."
            )
    return sorted({c.__module__ for c in classes if c.__module__.split(".")[0] != "domainbed_ext"})
