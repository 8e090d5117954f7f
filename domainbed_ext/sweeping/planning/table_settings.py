"""Works out the settings of a recipe's rows in one of its tables, once a launch's options have overridden them."""

import bisect
import json
import math
import statistics
from dataclasses import replace

from domainbed_ext import algorithms, datasets, hparam, hparams_registry, networks
from domainbed_ext.algorithms.base import uses_sgd
from domainbed_ext.errors import UserError, counted
from domainbed_ext.hparam import Hparams
from domainbed_ext.networks.backbones.build import RANDOM_WEIGHTS, SMALL_NETWORKS
from domainbed_ext.networks.backbones.hub_files import is_hub
from domainbed_ext.runs.arguments import TrainArgs
from domainbed_ext.runs.settings import INCIDENTAL
from domainbed_ext.sweeping.planning import grids
from domainbed_ext.sweeping.planning.grids import Grid
from domainbed_ext.sweeping.planning.overrides import accepted_by, refuse_unused
from domainbed_ext.sweeping.planning.recipes import Recipe, RecipeRow, RecipeTable, Varied
from domainbed_ext.sweeping.planning.request import Request
from domainbed_ext.sweeping.planning.row_search import GridSearch, RowSearch
from domainbed_ext.training.start.config import RunConfig
from domainbed_ext.utils import limits

# The least length that `epochs` can give. With fewer steps, the heads are still near their random start.
_FEWEST_STEPS = 100
# These freeze parts of a pretrained network.
_FREEZING_HPARAMS = {"train_last_blocks", "lora_rank", "cached_views"}


class LengthUnknown(UserError):
    """A length in `epochs` needs data that cannot be read."""

    def __init__(self, cause: UserError) -> None:
        super().__init__(str(cause))
        self.cause = cause


class TableSettings:
    """The settings of one table.

    A row's own hyperparameters and search come first, then those of the launch, the table and the recipe. The launch's
    length comes first, then the row's and the recipe's.
    """

    def __init__(self, recipe: Recipe, table: RecipeTable, request: Request) -> None:
        self._recipe = recipe
        self._dataset = table.dataset
        self._launch_steps = request.template.steps
        self._launch_hparams = request.template.overrides
        self._table_hparams = table.hparams
        self._recipe_hparams = recipe.hparams | table.hparams
        refuse_unused(self._recipe_hparams, recipe.runs(table, {}))
        self._shared_hparams = self._merged_hparams(request.scope.weights_tag)
        self._has_added_warmup = False

        merged = request.with_defaults(recipe.options)
        self._search = merged.search
        self._check_search(table)
        self._template = replace(merged.template, dataset=table.dataset, steps=self._launch_steps)
        self._recipe_steps = recipe.as_written.template.steps
        if recipe.epochs and not self._launch_steps:
            self._recipe_steps = self._steps_for(recipe.epochs)
        if recipe.checkpoints and self._template.checkpoint_freq is None:
            steps = self._launch_steps or self._recipe_steps or 0
            self._template.checkpoint_freq = max(1, math.ceil(steps / recipe.checkpoints))

    def row_search(self, row: RecipeRow, varied: Varied | None = None) -> RowSearch:
        """Returns the samples of a trained row."""
        if row.control_for:
            return self._control_for(row.control_for)
        own = dict([varied]) if varied else {}
        grid, seeds = self._grid(row, own), self._seeds(row)
        if grid:
            return GridSearch(grid, lambda point: self._args(row, own | point))
        is_random = seeds.stop > 1
        # At the default value, a varied row is the plain row, and shares its runs.
        if own and not is_random and self._hparams(row, own) == self._hparams(row, {}):
            own = {}
        if is_random and self._needs_mild_search(row):
            own = {"mild_search": True} | own
        return RowSearch(self._args(row, own), seeds)

    def departures(self) -> list[str]:
        """Lists how the launch differs from the recipe. Call it after `row_search` has seen every row."""
        departures = []
        for name, value in self._shared_hparams.items():
            if name in INCIDENTAL or self._recipe_hparams.get(name) == value:
                continue
            departure = f"{name} is {json.dumps(value)}"
            if name in self._recipe_hparams:
                departure += f", not {json.dumps(self._recipe_hparams[name])}"
            departures.append(departure)

        written = self._recipe.as_written
        if self._launch_steps and (self._recipe.epochs or self._launch_steps != written.template.steps):
            departures.append(f"the length is {counted(self._launch_steps, 'step')}")
        if self._has_added_warmup:
            departures.append("the shortened runs' averages have a warm-up")
        for name in ("holdout_fraction", "task"):
            if getattr(self._template, name) != getattr(written.template, name):
                departures.append(f"{name} is {getattr(self._template, name)}")
        if self._search.n_trials != written.search.n_trials:
            departures.append(f"{counted(self._search.n_trials, 'trial')}, not {written.search.n_trials}")
        return departures

    def _merged_hparams(self, weights_tag: str | None) -> Hparams:
        """Returns the recipe's hyperparameters with the launch's laid over them."""
        merged = self._recipe_hparams | self._launch_hparams
        if weights_tag:
            backbone = self._resolved("ERM", accepted_by(merged, "ERM", self._dataset))["backbone"]
            if backbone not in SMALL_NETWORKS and not is_hub(backbone):
                merged["backbone"] = f"{backbone.split('.')[0]}.{weights_tag}"
        starts_from_scratch = merged.get("backbone") in SMALL_NETWORKS or merged.get("weights") == RANDOM_WEIGHTS
        if starts_from_scratch and {"backbone", "weights"} & self._launch_hparams.keys():
            # The recipe froze pretrained weights, and the launch has put random ones in their place.
            for name in _FREEZING_HPARAMS - self._launch_hparams.keys():
                merged.pop(name, None)
        return merged

    def _check_search(self, table: RecipeTable) -> None:
        """Raises if no row has a hyperparameter of the recipe's grid, or if the launch contradicts that grid."""
        grid = self._recipe.search
        refuse_unused(grid, self._recipe.runs(table, self._launch_hparams), "hyperparameter in `search`")
        for name in grid.keys() & self._launch_hparams.keys():
            raise UserError(f"--hparams sets {name}, which the recipe's `search` chooses. Take it out of one of them.")
        if grid and self._search.is_random:
            raise UserError("--n_hparams draws random samples, and the recipe's `search` is a grid. Give one of them.")

    def _grid(self, row: RecipeRow, own: Hparams) -> Grid:
        """Returns a row's grid, with that part of the recipe's which neither the row nor the table overrides."""
        if not self._recipe.search or row.search == {} or row.n_hparams:
            return row.search or {}
        given = self._overrides(row, own) | grids.first_point(row.search or {})
        accepted = accepted_by(grids.first_point(self._recipe.search) | given, row.algorithm, self._dataset)
        names = accepted.keys() - {*self._table_hparams, *row.hparams, *own}
        if not self._trains(row):
            names &= {"prompt"}
        return {name: values for name, values in self._recipe.search.items() if name in names} | (row.search or {})

    def _seeds(self, row: RecipeRow) -> range:
        """Returns the numbers of the random samples of a row that has no grid."""
        if row.n_hparams is None:
            return self._search.samples if row.search is None else range(1)
        if row.n_hparams > 1 and not self._trains(row):
            raise UserError(f"{row.algorithm} trains nothing, so it takes no `n_hparams`.")
        return range(row.n_hparams)

    def _trains(self, row: RecipeRow) -> bool:
        """Says whether a row's algorithm takes any gradient step."""
        algorithm_class = algorithms.get_algorithm_class(row.algorithm)
        hparams = hparam.defaults(hparams_registry.space(row.algorithm, self._dataset, self._shared_hparams))
        return algorithm_class.gradient_steps(limits.STEPS, hparams) > 0

    def _args(self, row: RecipeRow, own: Hparams) -> TrainArgs:
        """Returns the arguments of a trained row. `own` holds a varied value, or a point of its grid."""
        overrides = self._overrides(row, own)
        args = replace(
            self._template, algorithm=row.algorithm, hparams=hparam.format_overrides(overrides), steps=self._steps(row)
        )
        args.check()
        if args.steps and (self._recipe.steps_are_gradient_steps or self._recipe.epochs) and self._trains(row):
            args.steps = self._steps_that_give(args.steps, row.algorithm, overrides)
        if "ema_warmup" not in own and self._needs_warmup(row, args):
            args.hparams = hparam.format_overrides(overrides | {"ema_warmup": True})
            self._has_added_warmup = True
        return args

    def _overrides(self, row: RecipeRow, own: Hparams) -> Hparams:
        """Returns the given hyperparameters that a row has. Its own values may bring further names."""
        return accepted_by(self._shared_hparams | row.hparams | own, row.algorithm, self._dataset) | row.hparams | own

    def _hparams(self, row: RecipeRow, own: Hparams) -> Hparams:
        return self._resolved(row.algorithm, self._overrides(row, own))

    def _steps(self, row: RecipeRow) -> int | None:
        for steps in (self._launch_steps, row.steps):
            if steps is not None:
                return steps
        return self._recipe_steps

    def _steps_for(self, epochs: float) -> int:
        """Returns the steps for so many passes over a domain of the mean size, so that all targets share a length."""
        overrides = hparam.format_overrides(accepted_by(self._shared_hparams, "ERM", self._dataset))
        hparams = RunConfig.of(replace(self._template, hparams=overrides)).hparams
        dataset_class, root = datasets.get_dataset_class(self._dataset), self._template.data_dir
        try:
            if issubclass(dataset_class, datasets.ImageDataset):
                sizes = [len(domain) for domain in dataset_class.build_index(root, hparams).domains]
            else:
                sizes = [len(domain) for domain in dataset_class(root, [0], hparams).datasets]
        except UserError as error:
            raise LengthUnknown(error) from None
        images_seen = epochs * statistics.fmean(sizes) * (1 - self._template.holdout_fraction)
        steps = max(_FEWEST_STEPS, math.ceil(images_seen / hparams["batch_size"]))
        return min(steps, self._recipe_steps or limits.STEPS)

    def _steps_that_give(self, gradient_steps: int, algorithm: str, overrides: Hparams) -> int:
        """Returns the least length at which the algorithm has moved its features so many times."""
        algorithm_class, hparams = algorithms.get_algorithm_class(algorithm), self._resolved(algorithm, overrides)
        lengths = range(limits.STEPS + 1)
        return bisect.bisect_left(lengths, gradient_steps, key=lambda n: algorithm_class.gradient_steps(n, hparams))

    def _needs_mild_search(self, row: RecipeRow) -> bool:
        """Says whether the row holds the parents of a soup of whole pretrained networks, under Adam or AdamW."""
        has_a_soup = any(other.soup_of == row.label for other in self._recipe.rows)
        if not has_a_soup or "mild_search" in self._overrides(row, {}):
            return False
        hparams = self._hparams(row, {})
        context = networks.context(hparams, hparams.get("image_size", 0))
        is_pretrained = not context.small and hparams["weights"] != RANDOM_WEIGHTS
        return "mild_search" in hparams and is_pretrained and context.as_in_papers and not uses_sgd(hparams)

    def _needs_warmup(self, row: RecipeRow, args: TrainArgs) -> bool:
        """Says whether the launch has shortened a row whose moving average the recipe runs without a warm-up.

        Without a warm-up, the average of a short run is mostly the initial weights.
        """
        if self._recipe_hparams.get("ema_warmup", True) or "ema_warmup" in self._launch_hparams | row.hparams:
            return False
        launched = RunConfig.of(args)
        if not launched.hparams.get("ema_rate"):
            return False
        overrides = accepted_by(self._recipe_hparams, row.algorithm, self._dataset) | row.hparams
        hparams = self._resolved(row.algorithm, overrides)
        default_steps = hparams_registry.default_steps(row.algorithm, self._dataset, hparams)
        return launched.steps < (row.steps or self._recipe_steps or default_steps)

    def _control_for(self, label: str) -> RowSearch:
        """Returns the control of the row with this label. If that row only varies, it is matched without the values."""
        rows = [row for row in self._recipe.rows if row.label == label and not (row.control_for or row.parents)]
        method_row = min(rows, key=lambda row: bool(row.vary))
        if not self._trains(method_row):
            raise UserError(f"`control_for` names {label}, which trains nothing, so ERM cannot be matched to it.")
        method = self.row_search(method_row)
        # A style is part of a method, unless all rows have it.
        control = method.control(keeps_style="style" in self._shared_hparams | self._recipe.search)
        control.why_unsuited = method.why_unsuited
        return control

    def _resolved(self, algorithm: str, overrides: Hparams) -> Hparams:
        """Returns the algorithm's default hyperparameters under these overrides."""
        return hparams_registry.resolve(algorithm, self._dataset, 0, 0, overrides)
