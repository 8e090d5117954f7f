"""The flags of a launch, and which algorithms its hyperparameters reach."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from domainbed_ext import datasets, hparams_registry
from domainbed_ext.errors import UnknownName
from domainbed_ext.hparam import Hparams
from domainbed_ext.runs.arguments import TrainArgs, flag
from domainbed_ext.sweeping.jobs import Search

_CHOOSING = ("recipe", "datasets", "algorithms", "weights_tag")
_TRAIN = (
    "data_dir", "task", "steps", "checkpoint_freq", "hparams", "holdout_fraction", "uda_holdout_fraction",
    "skip_model_save", "keep_models", "device", "metric", "log_to", "plugins",
)  # fmt: skip
_SEARCH = tuple(name for name in Search.__dataclass_fields__ if name != "shared_seeds")
FLAGS = (*_CHOOSING, *_TRAIN, *_SEARCH)
# They act on one launch, and are no part of the command that fills a table.
ACTIONS = ("retrain_edited", "resubmit")


@dataclass
class Request:
    """The flags of a launch. None, or an absent key, leaves the choice to the recipe or the default."""

    flags: list[str]
    datasets: list[str] | None = None
    algorithms: list[str] | None = None
    weights_tag: str | None = None
    train: dict[str, Any] = field(default_factory=dict)  # fields of TrainArgs
    search: dict[str, Any] = field(default_factory=dict)  # fields of Search
    recipe: list[str] | None = None
    retrain_edited: bool | None = None
    resubmit: bool | None = None

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Request":
        return cls(
            flags=[word for name in FLAGS if name in given for word in flag(name, given[name])],
            train={name: given[name] for name in _TRAIN if name in given},
            search={name: given[name] for name in _SEARCH if name in given},
            **{name: given.get(name) for name in (*_CHOOSING, *ACTIONS)},
        )

    @property
    def template(self) -> TrainArgs:
        return TrainArgs.from_dict(self.train)


def known_to(overrides: Hparams, algorithm: str, dataset: str) -> Hparams:
    """Overrides for a whole sweep reach the algorithms that have them."""
    datasets.get_dataset_class(dataset)
    accepted = hparams_registry.accepted_names(algorithm, dataset, overrides)
    return {name: value for name, value in overrides.items() if name in accepted}


def refuse_unused(overrides: Hparams, pairs: Sequence[tuple[str, str]]) -> None:
    """Each override must reach at least one (algorithm, dataset)."""
    reached = {name for pair in set(pairs) for name in known_to(overrides, *pair)}
    for name in overrides.keys() - reached:
        known = {name for pair in set(pairs) for name in hparams_registry.space(*pair, overrides)}
        raise UnknownName("hyperparameter", name, sorted(known))
