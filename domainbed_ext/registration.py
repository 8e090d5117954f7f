"""Adds this package's methods and datasets to an unchanged DomainBed checkout."""

from collections.abc import Callable

from domainbed_ext import algorithms, datasets, hparams_registry
from domainbed_ext.algorithms.forks.hparams import SHARED_HPARAMS
from domainbed_ext.algorithms.from_domainbed import share_backbones
from domainbed_ext.datasets.checkout.modules import checkout_module
from domainbed_ext.errors import UserError
from domainbed_ext.hparam import Hparams

_OUR_ALGORITHMS = ("CMCL", "VAUE")
_OUR_DATASETS = ("DigitsDG", "miniDomainNet")


def register() -> None:
    """Adds our methods and datasets to DomainBed's registries, in this process. Calling it again does nothing."""
    their_algorithms = checkout_module("algorithms")
    if not hasattr(their_algorithms, "ALGORITHMS"):
        raise UserError("The checkout has no algorithms.ALGORITHMS. Our methods run only in a loop like DomainBed's.")
    their_datasets = checkout_module("datasets")
    their_registry = checkout_module("hparams_registry")
    if _OUR_ALGORITHMS[0] in their_algorithms.ALGORITHMS:
        return
    for name in _OUR_ALGORITHMS:
        setattr(their_algorithms, name, algorithms.get_algorithm_class(name))
        their_algorithms.ALGORITHMS.append(name)
    for name in _OUR_DATASETS:
        setattr(their_datasets, name, datasets.get_dataset_class(name))
        their_datasets.DATASETS.append(name)
    for name in ("default_hparams", "random_hparams"):
        combined = _combine(getattr(their_registry, name), getattr(hparams_registry, name))
        setattr(their_registry, name, combined)
    share_backbones()


def _combine(theirs: Callable[..., Hparams], ours: Callable[..., Hparams]) -> Callable[..., Hparams]:
    """Returns a version of DomainBed's `default_hparams` or `random_hparams` that also knows our names."""

    def combined(algorithm: str, dataset: str, *seed: int) -> Hparams:
        if algorithm in _OUR_ALGORITHMS:
            return ours(algorithm, dataset, *seed)
        if dataset not in _OUR_DATASETS:
            return theirs(algorithm, dataset, *seed)
        # DomainBed knows its defaults for small networks only by the names of its own datasets.
        hparams = theirs(algorithm, "RotatedMNIST" if dataset == "DigitsDG" else dataset, *seed)
        # On our datasets, its algorithms get the backbone and the preprocessing that ours get.
        shared = {*SHARED_HPARAMS, *datasets.get_dataset_class(dataset).hparam_space()}
        return hparams | {name: value for name, value in ours("ERM", dataset, *seed).items() if name in shared}

    return combined
