"""The options that say which jobs a sweep has.

They are declared here once. The command's flags, the function's keywords, a recipe's keys and a stored plan all take
their names and types from this declaration. The module imports no torch.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec

from domainbed_ext.errors import UserError
from domainbed_ext.runs.arguments import TrainArgs
from domainbed_ext.utils import limits
from domainbed_ext.utils.options import MAY_BE_EMPTY, option, options_of_class, values_for


@dataclass(frozen=True)
class Scope:
    """The recipes, datasets and algorithms that a launch covers."""

    recipe: list[str] = option(
        [], "Built-in recipes, TOML files, or `all` for the tables of both papers. The other options override them."
    )
    datasets: list[str] = option(
        [], "The datasets, by default all image benchmarks. With a recipe, this picks its tables."
    )
    algorithms: list[str] = option(
        [], "The algorithms, by default ERM, CORAL, CMCL and VAUE. With a recipe, this picks its rows."
    )
    weights_tag: str | None = option(None, "Other timm weights for each backbone of a recipe, such as a1_in1k.")


@dataclass(frozen=True)
class Search:
    """The trials, hyperparameter samples and held-out domains that each setting is run with."""

    n_trials: int = option(3, "The number of repeats, each with its own split and seeds.")
    n_hparams_from: int = option(0, "The first hyperparameter sample. Sample 0 is the default hyperparameters.")
    n_hparams: int = option(20, "One past the last hyperparameter sample, so 1 runs the defaults alone.")
    single_test_envs: bool = option(False, "Hold out each domain alone, and no pairs of domains.")
    test_envs: Annotated[list[int | str], MAY_BE_EMPTY] | None = option(
        None, "Hold out just these domains, by number or name, in place of each domain in turn."
    )
    single_source: bool = option(False, "Train on each domain alone, and test on all the others.")
    folds: int | None = option(None, "Hold out this many groups of domains, in place of each domain in turn.")
    halving: bool = option(False, "Stop the worse hyperparameter samples early, by their source validation scores.")

    def __post_init__(self) -> None:
        ways_to_hold_out = sum([self.single_source, self.folds is not None, self.test_envs is not None])
        if ways_to_hold_out > 1:
            raise UserError("--single_source, --folds and --test_envs each say what is held out. Give one of them.")
        if self.halving and not (self.single_test_envs or ways_to_hold_out):
            raise UserError(
                "--halving would stop runs that leave-one-domain-out selection needs, and so bias it. Add "
                "--single_test_envs."
            )
        if self.n_trials < 1:
            raise UserError(f"n_trials must be at least 1, not {self.n_trials}.")
        if self.n_hparams_from < 0:
            raise UserError(f"n_hparams_from must be at least 0, not {self.n_hparams_from}.")
        if self.n_hparams <= self.n_hparams_from:
            raise UserError(f"n_hparams ({self.n_hparams}) must exceed n_hparams_from ({self.n_hparams_from}).")
        limits.check("n_trials", self.n_trials, limits.TRIALS)
        limits.check("n_hparams", self.n_hparams, limits.DRAWS)

    @property
    def samples(self) -> range:
        return range(self.n_hparams_from, self.n_hparams)

    @property
    def is_random(self) -> bool:
        """Whether some jobs have sampled hyperparameters."""
        return self.n_hparams > 1


# The options of `train` that a sweep passes on to all its jobs.
_PASSED_ON = (
    "data_dir", "task", "steps", "checkpoint_freq", "hparams", "holdout_fraction", "uda_holdout_fraction",
    "skip_model_save", "keep_models", "device", "metric", "log_to", "plugins",
)  # fmt: skip
OPTIONS = [*options_of_class(Scope), *options_of_class(TrainArgs, only=_PASSED_ON), *options_of_class(Search)]
OPTION_TYPES = {declared.name: declared.type for declared in OPTIONS}
_TypedOptions = msgspec.defstruct("Options", [(name, kind, None) for name, kind in OPTION_TYPES.items()])


def check_types(values: Mapping[str, Any]) -> None:
    """Raises msgspec.ValidationError if a value from a file does not have its option's type."""
    msgspec.convert(values, _TypedOptions)


@dataclass(frozen=True)
class Request:
    """The options that one launch was given. Those that are absent are left to the recipe or the default."""

    options: dict[str, Any]

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> "Request":
        """Returns the request that the values make, with its options in their declared order."""
        options = {}
        for declared in OPTIONS:
            value = values.get(declared.name)
            is_unset = value is None or (value == [] and MAY_BE_EMPTY not in declared.annotations)
            if not is_unset:
                options[declared.name] = value
        return cls(options)

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Request":
        """Returns the request with a recipe's values for the options that it was not given."""
        return Request.of({**defaults, **self.options})

    @property
    def scope(self) -> Scope:
        return Scope(**values_for(Scope, self.options))

    @property
    def search(self) -> Search:
        return Search(**values_for(Search, self.options))

    @property
    def template(self) -> TrainArgs:
        """The arguments that all jobs share."""
        return TrainArgs(**{name: value for name, value in self.options.items() if name in _PASSED_ON})
