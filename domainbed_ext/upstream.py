"""Our methods and datasets in an unchanged DomainBed checkout."""

from collections.abc import Callable

from domainbed_ext import algorithms, datasets, hparams_registry
from domainbed_ext.algorithms.from_domainbed import NOT_THEIRS, module, share_backbones
from domainbed_ext.hparam import Hparams

_OUR_ALGORITHMS = ("CMCL", "VAUE")
_OUR_DATASETS = ("DigitsDG", "miniDomainNet")


def register() -> None:
    """Adds our methods and datasets to DomainBed's registries, in this process. Calling it again does nothing."""
    their_algorithms, their_datasets, their_hparams = map(module, ("algorithms", "datasets", "hparams_registry"))
    if _OUR_ALGORITHMS[0] in their_algorithms.ALGORITHMS:
        return
    for name in _OUR_ALGORITHMS:
        setattr(their_algorithms, name, algorithms.get_algorithm_class(name))
        their_algorithms.ALGORITHMS.append(name)
    for name in _OUR_DATASETS:
        setattr(their_datasets, name, datasets.get_dataset_class(name))
        their_datasets.DATASETS.append(name)
    for function in ("default_hparams", "random_hparams"):
        setattr(
            their_hparams,
            function,
            _with_ours(getattr(their_hparams, function), getattr(hparams_registry, function)),
        )
    share_backbones()


def _with_ours(theirs: Callable[..., Hparams], ours: Callable[..., Hparams]) -> Callable[..., Hparams]:
    def hparams(algorithm: str, dataset: str, *seed: int) -> Hparams:
        if algorithm in _OUR_ALGORITHMS:
            return ours(algorithm, dataset, *seed)
        if dataset not in _OUR_DATASETS:
            return theirs(algorithm, dataset, *seed)
        # On our datasets their algorithms get the backbone and preprocessing that ours get.
        shared = ours("ERM", dataset, *seed)
        keep = {*NOT_THEIRS, *datasets.get_dataset_class(dataset).hparam_space()}
        stand_in = "RotatedMNIST" if dataset == "DigitsDG" else dataset
        return theirs(algorithm, stand_in, *seed) | {name: shared[name] for name in keep & set(shared)}

    return hparams
