"""The flags of a launch, and which algorithms its hyperparameters reach."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from domainbed_ext import datasets, hparams_registry
from domainbed_ext.errors import UnknownName
from domainbed_ext.hparam import Hparams
from domainbed_ext.training.arguments import TrainArgs


@dataclass
class Request:
    """The flags of a launch. None, or an absent key, leaves the choice to the recipe or the default."""

    flags: list[str]
    datasets: list[str] | None = None
    algorithms: list[str] | None = None
    weights_tag: str | None = None
    train: dict[str, object] = field(default_factory=dict)  # fields of TrainArgs
    search: dict[str, object] = field(default_factory=dict)  # fields of Search

    @property
    def template(self) -> TrainArgs:
        return TrainArgs.from_dict(self.train)


def known_to(overrides: Hparams, algorithm: str, dataset: str) -> Hparams:
    """Overrides for a whole sweep reach the algorithms that have them."""
    datasets.get_dataset_class(dataset)
    space = hparams_registry.space(algorithm, dataset, overrides)
    return {name: value for name, value in overrides.items() if name in space}


def refuse_unused(overrides: Hparams, pairs: Sequence[tuple[str, str]]) -> None:
    """Each override must reach at least one (algorithm, dataset)."""
    for _, dataset in pairs:
        datasets.get_dataset_class(dataset)
    known = {
        name for algorithm, dataset in set(pairs) for name in hparams_registry.space(algorithm, dataset, overrides)
    }
    for name in overrides:
        if name not in known:
            raise UnknownName("hyperparameter", name, sorted(known))
