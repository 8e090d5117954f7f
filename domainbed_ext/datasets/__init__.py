"""The registry of datasets, under DomainBed's names. Importing it does not import torch."""

from collections.abc import Sequence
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
from domainbed_ext.datasets.custom.image_folder import ImageFolder
from domainbed_ext.datasets.custom.manifest import Manifest
from domainbed_ext.datasets.targets import resolve_targets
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
    "DomainNet",
    "ImageDataset",
    "ImageFolder",
    "Manifest",
    "MultipleDomainDataset",
    "OfficeHome",
    "RotatedMNIST",
    "TerraIncognita",
    "get_dataset_class",
    "miniDomainNet",
    "num_environments",
    "register_dataset",
    "resolve_test_envs",
]

_CLASSES: dict[str, type[MultipleDomainDataset]] = {}
DATASETS: list[str] = []

_Class = TypeVar("_Class", bound=type[MultipleDomainDataset])


def register_dataset(dataset_class: _Class) -> _Class:
    """A class decorator that makes a dataset available under its class name.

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
    if dataset_name not in _CLASSES:
        plugins.load_installed()
    return _CLASSES.get(dataset_name)


def get_dataset_class(dataset_name: str) -> type[MultipleDomainDataset]:
    found = find_dataset_class(dataset_name)
    if found is None:
        raise UnknownName("dataset", dataset_name, DATASETS)
    return found


def num_environments(dataset_name: str, data_dir: str | None = None, hparams: Hparams | None = None) -> int:
    """`data_dir` and `hparams` are needed for the user's own data alone, whose domains are on the disk."""
    return len(get_dataset_class(dataset_name).configured(hparams or {}).environments(data_dir))


def resolve_test_envs(
    dataset_name: str, data_dir: str | None, given: Sequence[int | str], hparams: Hparams | None = None
) -> list[int]:
    found = get_dataset_class(dataset_name).configured(hparams or {})
    if len(names := found.domain_names(data_dir)) == 1 and given:
        raise UserError(
            f"{found.title(data_dir)} has one domain, {names[0]}, so none can be held out. "
            f"{found.why_one_domain(data_dir)} To train on it all the same, run train without --test_envs."
        )
    return resolve_targets(given, names, found.environments(data_dir), dataset_name)


def with_implied(dataset_name: str, data_dir: str | None, overrides: Hparams) -> Hparams:
    return get_dataset_class(dataset_name).configured(overrides).implied_hparams(data_dir) | overrides


for _builtin in (Debug28, Debug224, ColoredMNIST, RotatedMNIST, VLCS, PACS, OfficeHome, TerraIncognita):
    register_dataset(_builtin)
for _added in (DomainNet, DigitsDG, miniDomainNet, DemoDigits, ImageFolder, Manifest):
    register_dataset(_added)
