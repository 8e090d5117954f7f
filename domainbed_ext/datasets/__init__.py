"""The registry of datasets, under DomainBed's names. Importing it does not import torch."""

from contextlib import suppress
from typing import TypeVar

from domainbed_ext import plugins
from domainbed_ext.datasets.base import ImageDataset, MultipleDomainDataset
from domainbed_ext.datasets.benchmarks.base import Benchmark
from domainbed_ext.datasets.benchmarks.demo import DemoDigits
from domainbed_ext.datasets.benchmarks.in_memory import ColoredMNIST, Debug28, Debug224, RotatedMNIST
from domainbed_ext.datasets.benchmarks.published import (
    PACS,
    VLCS,
    DigitsDG,
    DomainNet,
    OfficeHome,
    TerraIncognita,
    miniDomainNet,
)
from domainbed_ext.datasets.checkout import classes, modules
from domainbed_ext.datasets.custom.image_folder import ImageFolder
from domainbed_ext.datasets.custom.manifest import Manifest
from domainbed_ext.datasets.targets import DomainList
from domainbed_ext.errors import UnknownName, UserError
from domainbed_ext.hparam import Hparams

__all__ = [
    "DATASETS",
    "PACS",
    "VLCS",
    "Benchmark",
    "ColoredMNIST",
    "Debug28",
    "Debug224",
    "DemoDigits",
    "DigitsDG",
    "DomainList",
    "DomainNet",
    "ImageDataset",
    "ImageFolder",
    "Manifest",
    "MultipleDomainDataset",
    "OfficeHome",
    "RotatedMNIST",
    "TerraIncognita",
    "get_dataset_class",
    "list_domains",
    "miniDomainNet",
    "num_environments",
    "register_dataset",
]

_CLASSES: dict[str, type[MultipleDomainDataset]] = {}
DATASETS: list[str] = []

_Class = TypeVar("_Class", bound=type[MultipleDomainDataset])


def register_dataset(dataset_class: _Class) -> _Class:
    """Makes a dataset available under its class name. Use it as a class decorator.

    Args:
        dataset_class: A subclass of `MultipleDomainDataset`, such as a `Benchmark`.

    Returns:
        The same class.

    Examples:
        >>> @register_dataset
        ... class Cameras(ImageFolder):
        ...     N_STEPS = 2001
        >>> get_dataset_class("Cameras") is Cameras
        True
    """
    name = dataset_class.__name__
    plugins.admit("dataset", name, dataset_class, _CLASSES.get(name), register_dataset, MultipleDomainDataset)
    if name not in _CLASSES:
        DATASETS.append(name)
    _CLASSES[name] = dataset_class
    return dataset_class


def find_dataset_class(dataset_name: str) -> type[MultipleDomainDataset] | None:
    """Returns the dataset of this name: ours, an installed plugin's, or else a DomainBed checkout's. Or None."""
    if dataset_name not in _CLASSES:
        plugins.load_installed()
    with suppress(UserError):
        return _CLASSES.get(dataset_name) or _from_checkout(dataset_name)
    return None


def get_dataset_class(dataset_name: str) -> type[MultipleDomainDataset]:
    """Returns the dataset of this name, and raises UnknownName if there is none."""
    # The second search raises if the checkout is at fault.
    dataset_class = find_dataset_class(dataset_name) or _from_checkout(dataset_name)
    if dataset_class is None:
        advice = "" if modules.is_available("datasets") else modules.HOW_TO_GET
        raise UnknownName("dataset", dataset_name, dict.fromkeys([*DATASETS, *classes.by_name()]), advice)
    return dataset_class


def _from_checkout(dataset_name: str) -> type[MultipleDomainDataset] | None:
    their_class = classes.by_name().get(dataset_name)
    if their_class is None:
        return None
    from domainbed_ext.datasets.checkout.adapt import adapted  # imports torch

    return adapted(dataset_name, their_class)


def list_domains(dataset_name: str, data_dir: str | None = None, hparams: Hparams | None = None) -> DomainList:
    """Returns a dataset's domains without indexing its images.

    `data_dir` and `hparams` are needed only for the user's own data, whose domains are found on the disk.
    """
    dataset_class = get_dataset_class(dataset_name).configured(hparams or {})
    short_names = dataset_class.environments(data_dir)
    names = dataset_class.domain_names(data_dir) if issubclass(dataset_class, Benchmark) else short_names
    why_one_domain = dataset_class.why_one_domain(data_dir) if len(names) == 1 else ""
    return DomainList(dataset_class.title(data_dir), names, short_names, why_one_domain)


def num_environments(dataset_name: str, data_dir: str | None = None, hparams: Hparams | None = None) -> int:
    """Returns the number of a dataset's domains, as DomainBed's function of this name does."""
    return len(list_domains(dataset_name, data_dir, hparams).names)


def with_implied_hparams(dataset_name: str, data_dir: str | None, overrides: Hparams) -> Hparams:
    """Returns the overrides, together with the defaults that follow from the data itself."""
    return get_dataset_class(dataset_name).configured(overrides).implied_hparams(data_dir) | overrides


for _builtin in (Debug28, Debug224, ColoredMNIST, RotatedMNIST, VLCS, PACS, OfficeHome, TerraIncognita):
    register_dataset(_builtin)
for _added in (DomainNet, DigitsDG, miniDomainNet, DemoDigits, ImageFolder, Manifest):
    register_dataset(_added)
