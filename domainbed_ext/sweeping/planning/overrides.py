"""Decides which algorithms the hyperparameters of a whole sweep reach."""

from collections.abc import Collection, Iterable

from domainbed_ext import datasets, hparams_registry
from domainbed_ext.errors import UnknownName
from domainbed_ext.hparam import Hparams


def accepted_by(overrides: Hparams, algorithm: str, dataset: str) -> Hparams:
    """Returns those of the overrides that the algorithm has on this dataset."""
    datasets.get_dataset_class(dataset)  # refuses an unknown name
    accepted = hparams_registry.accepted_names(algorithm, dataset, overrides)
    return {name: value for name, value in overrides.items() if name in accepted}


def refuse_unused(
    names: Collection[str], runs: Iterable[tuple[str, str, Hparams]], kind: str = "hyperparameter"
) -> None:
    """Raises UnknownName for a name that none of the runs has, each given by its algorithm, dataset and overrides."""
    known: set[str] = set()
    for algorithm, dataset, overrides in runs:
        datasets.get_dataset_class(dataset)  # refuses an unknown name
        known |= hparams_registry.accepted_names(algorithm, dataset, overrides)
        if known.issuperset(names):
            return
    raise UnknownName(kind, next(name for name in names if name not in known), sorted(known))
