"""Decides which algorithms the hyperparameters of a whole sweep reach."""

from collections.abc import Sequence

from domainbed_ext import datasets, hparams_registry
from domainbed_ext.errors import UnknownName
from domainbed_ext.hparam import Hparams


def accepted_by(overrides: Hparams, algorithm: str, dataset: str) -> Hparams:
    """Returns those of the overrides that the algorithm has on this dataset."""
    datasets.get_dataset_class(dataset)  # refuses an unknown name
    accepted = hparams_registry.accepted_names(algorithm, dataset, overrides)
    return {name: value for name, value in overrides.items() if name in accepted}


def refuse_unused(overrides: Hparams, pairs: Sequence[tuple[str, str]]) -> None:
    """Raises UnknownName for an override that none of the (algorithm, dataset) pairs has."""
    used = {name for pair in set(pairs) for name in accepted_by(overrides, *pair)}
    unused = [name for name in overrides if name not in used]
    if unused:
        known = {name for pair in set(pairs) for name in hparams_registry.space(*pair, overrides)}
        raise UnknownName("hyperparameter", unused[0], sorted(known))
