"""Imports the modules of a DomainBed checkout."""

import functools
import importlib
import importlib.util
import sys
from types import ModuleType
from typing import Any, NoReturn

from domainbed_ext.datasets.images.decoding import truncated_files
from domainbed_ext.errors import UserError

HOW_TO_GET = (
    "To use DomainBed's algorithms and datasets, run `git clone https://github.com/facebookresearch/DomainBed` "
    "and put that folder on PYTHONPATH."
)
_WILDS_CLASSES = {
    "wilds.datasets.camelyon17_dataset": "Camelyon17Dataset",
    "wilds.datasets.fmow_dataset": "FMoWDataset",
}


def is_available(module: str = "algorithms") -> bool:
    """Says whether there is a checkout with this module."""
    try:
        return importlib.util.find_spec(f"domainbed.{module}") is not None
    except ModuleNotFoundError:
        return False


def checkout_module(name: str) -> ModuleType:
    """Imports one of DomainBed's modules, such as "algorithms"."""
    if not is_available(name):
        raise UserError(f"DomainBed's {name}.py cannot be imported. {HOW_TO_GET}")
    try:
        return importlib.import_module(f"domainbed.{name}")
    except ImportError as error:
        raise UserError(f"DomainBed's {name}.py needs a package that is not installed: {error}") from None
    except (AttributeError, SyntaxError) as error:
        raise UserError(f"DomainBed's {name}.py does not import with the versions installed here: {error}") from None


def datasets_module() -> ModuleType:
    """Imports the module that defines the checkout's datasets. Only the two of WILDS need the package `wilds`."""
    stand_ins = {} if "domainbed.datasets" in sys.modules else _stand_ins_for_wilds()
    sys.modules.update(stand_ins)
    try:
        # The import turns on a global switch of Pillow's, which this block restores.
        with truncated_files(allowed=False):
            found = checkout_module("datasets")
    finally:
        for module in stand_ins:
            del sys.modules[module]
    # SWAD's family has a package of that name.
    return getattr(found, "datasets", found) if hasattr(found, "__path__") else found


def _stand_ins_for_wilds() -> dict[str, ModuleType]:
    """Returns a module for each of those of `wilds` that do not import. Its class raises when it is used."""
    stand_ins = {}
    for module, class_name in _WILDS_CLASSES.items():
        try:
            importlib.import_module(module)
        except ImportError as error:
            stand_ins[module] = ModuleType(module)
            setattr(stand_ins[module], class_name, functools.partial(_refuse, error))
    return stand_ins


def _refuse(error: ImportError, *arguments: Any, **options: Any) -> NoReturn:
    package = (error.name or "wilds").partition(".")[0]
    raise UserError(f"This dataset of WILDS needs the package {package} ({error}). Run: pip install {package}")
