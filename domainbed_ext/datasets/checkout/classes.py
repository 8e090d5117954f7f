"""Finds a checkout's dataset classes by name, and builds them as its own `train` does."""

import functools
import inspect
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from domainbed_ext.datasets import folders
from domainbed_ext.datasets.base import data_folder
from domainbed_ext.datasets.checkout.modules import checkout_module, datasets_module, is_available
from domainbed_ext.errors import UserError
from domainbed_ext.hparam import Hparams

# DomainBed's base classes.
FOLDERS, SPAWRIOUS, WILDS = "MultipleEnvironmentImageFolder", "SpawriousBenchmark", "WILDSDataset"
_BASES = {"MultipleDomainDataset", "MultipleEnvironmentMNIST", "Debug", FOLDERS, SPAWRIOUS, WILDS}
_IMAGE_SHAPE = re.compile(r"\(([123]), *(\d+), *(\2),? *\)")


def by_name() -> dict[str, type]:
    """Returns the checkout's datasets. As under DomainBed's own `train`, DATASETS need not list them."""
    if not is_available("datasets"):
        return {}
    return {
        name: member
        for name, member in vars(datasets_module()).items()
        if isinstance(member, type) and name not in _BASES and (descends_from(member, *_BASES) or _domains(member))
    }


def descends_from(their_class: type, *bases: str) -> bool:
    return any(base.__name__ in bases for base in their_class.__mro__)


def _domains(their_class: type) -> list[str]:
    # Forks from DomainBed's first months have the second name.
    names = getattr(their_class, "ENVIRONMENTS", None) or getattr(their_class, "ENVIRONMENT_NAMES", ())
    return list(map(str, names))


def attributes(name: str, their_class: Any) -> dict[str, Any]:
    """Returns the class attributes with which a sweep is planned, without the data."""
    names = _domains(their_class)
    if not names:
        raise UserError(f"The checkout's {name} does not name its domains. Give the class a list ENVIRONMENTS.")
    # Caches, tables and --test_envs know a domain by its name.
    names = [f"{each}_{env}" if names.count(each) > 1 else each for env, each in enumerate(names)]
    lengths = {key: getattr(their_class, key) for key in ("N_STEPS", "CHECKPOINT_FREQ") if hasattr(their_class, key)}
    return {"THEIR_CLASS": their_class, "ENVIRONMENTS": names, "INPUT_SHAPE": _input_shape(their_class), **lengths}


def _input_shape(their_class: type) -> tuple[int, ...]:
    """Returns the shape that chooses the default network. Most classes state it only in their constructor."""
    if getattr(their_class, "INPUT_SHAPE", None):
        return tuple(their_class.INPUT_SHAPE)  # type: ignore[attr-defined]
    for base in their_class.__mro__[:-1]:
        shape = _IMAGE_SHAPE.search(inspect.getsource(base))
        if shape:
            return tuple(map(int, shape.groups()))
    return 3, 224, 224


def data_root(their_class: type, root: str | None) -> Path:
    """Returns the folder that the class is given. Spawrious may also be in a folder of its own, beside the others."""
    folder = data_folder(root, their_class.__name__)
    if descends_from(their_class, SPAWRIOUS) and not (folder / "0").is_dir():
        return next(iter(folders.subfolders_named(folder, ["spawrious224", "spawrious"])), folder)
    return folder


def build(their_class: Any, root: str | None, test_envs: Sequence[int], hparams: Hparams) -> Any:
    """Returns an instance of the checkout's class, or raises UserError if its data is not as it expects."""
    name = their_class.__name__
    if descends_from(their_class, FOLDERS, SPAWRIOUS, WILDS):
        root = str(data_root(their_class, root))
    elif root is not None:
        root = str(Path(root).expanduser())
    # SWAD's family takes the folder alone.
    arguments = [root, list(test_envs), _WithTheirDefaults(name, hparams)]
    try:
        built = their_class(*arguments[: len(inspect.signature(their_class).parameters)])
    except (OSError, ValueError, RuntimeError, TypeError) as error:
        if root is None:
            raise UserError(f"{name} needs --data_dir.") from None
        raise UserError(
            f"The checkout's {name} cannot be read from {root}: {str(error).partition('. ')[0]}. DomainBed's "
            "scripts/download.py shows where to get its datasets."
        ) from None
    domains = _domains(their_class)
    if len(built.datasets) != len(domains):
        raise UserError(
            f"{getattr(built, 'dir', root)} has {len(built.datasets)} domains, and {name} has "
            f"{len(domains)}: {', '.join(domains)}. They are matched by "
            "their order, so none may be missing or added."
        )
    return built


class _WithTheirDefaults(dict[str, Any]):
    """A run's hyperparameters. Any other that a fork's dataset reads has the default of the fork's registry."""

    def __init__(self, dataset: str, hparams: Hparams) -> None:
        super().__init__(hparams)
        self._dataset = dataset

    @functools.cached_property
    def _defaults(self) -> Hparams:
        return checkout_module("hparams_registry").default_hparams("ERM", self._dataset)

    def __missing__(self, name: str) -> Any:
        if name not in self._defaults:
            raise UserError(f'{self._dataset} reads "{name}". Add it to the checkout\'s hparams_registry.py.')
        return self._defaults[name]
