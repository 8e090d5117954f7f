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
from domainbed_ext.sweeping.planning.overrides import accepted_by, refuse_unused
from domainbed_ext.sweeping.planning.recipes import Recipe, RecipeRow, RecipeTable, Varied
from domainbed_ext.sweeping.planning.request import Request
from domainbed_ext.training.start.config import RunConfig
from domainbed_ext.utils import limits

# The least length that `epochs` can give. With fewer steps, the heads are still near their random start.
_FEWEST_STEPS = 100
# These freeze parts of a pretrained network.
_FREEZING_HPARAMS = {"train_last_blocks", "lora_rank", "cached_views"}


class TableSettings:
    """The settings of one table.

    A row's own hyperparameters come first, then those of the launch, the table and the recipe. The launch's length
    comes first, then the row's and the recipe's.
    """

    def __init__(self, recipe: Recipe, table: RecipeTable, request: Request) -> None:
        self._recipe = recipe
        self._dataset = table.dataset
        self._launch_steps = request.template.steps
        self._launch_hparams = request.template.overrides
        self._recipe_hparams = recipe.hparams | table.hparams
        refuse_unused(self._recipe_hparams, [(row.algorithm, table.dataset) for row in recipe.rows])
        self._shared_hparams = self._merged_hparams(request.scope.weights_tag)
        self._has_added_warmup = False

        merged = request.with_defaults(recipe.options)
        self._search = merged.search
        self._template = replace(merged.template, dataset=table.dataset, steps=self._launch_steps)
        self._recipe_steps = recipe.as_written.template.steps
        if recipe.epochs and not self._launch_steps:
            self._recipe_steps = self._steps_for(recipe.epochs)
        if recipe.checkpoints and self._template.checkpoint_freq is None:
            steps = self._launch_steps or self._recipe_steps or 0
            self._template.checkpoint_freq = max(1, math.ceil(steps / recipe.checkpoints))

    def row_args(self, row: RecipeRow, varied: Varied | None = None) -> TrainArgs:
        """Returns the arguments that all jobs of a trained row share."""
        if row.control_for:
            method = next(other for other in self._recipe.rows if other.label == row.control_for and not other.vary)
            return self._control_for(self.row_args(method))
        overrides = self._row_hparams(row, varied)
        args = replace(
            self._template, algorithm=row.algorithm, hparams=hparam.format_overrides(overrides), steps=self._steps(row)
        )
        args.check()
        if args.steps and (self._recipe.steps_are_gradient_steps or self._recipe.epochs):
            args.steps = self._steps_that_give(args.steps, row.algorithm, overrides)
        if self._needs_warmup(row, args):
            args.hparams = hparam.format_overrides(overrides | {"ema_warmup": True})
            self._has_added_warmup = True
        return args

    def departures(self) -> list[str]:
        """Lists how the launch differs from the recipe. Call it after `row_args` has seen every row."""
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
            departures.append(f"the length is {self._launch_steps:,} steps")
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

    def _row_hparams(self, row: RecipeRow, varied: Varied | None) -> Hparams:
        overrides = accepted_by(self._shared_hparams, row.algorithm, self._dataset) | row.hparams
        if self._needs_mild_search(row, overrides):
            overrides["mild_search"] = True
        if varied:
            name, value = varied
            # At the default value, a varied row is the plain row, and shares its runs.
            if self._search.is_random or self._resolved(row.algorithm, overrides).get(name) != value:
                overrides[name] = value
        return overrides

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
        if issubclass(dataset_class, datasets.ImageDataset):
            sizes = [len(domain) for domain in dataset_class.build_index(root, hparams).domains]
        else:
            sizes = [len(domain) for domain in dataset_class(root, [0], hparams).datasets]
        images_seen = epochs * statistics.fmean(sizes) * (1 - self._template.holdout_fraction)
        steps = max(_FEWEST_STEPS, math.ceil(images_seen / hparams["batch_size"]))
        return min(steps, self._recipe_steps or limits.STEPS)

    def _steps_that_give(self, gradient_steps: int, algorithm: str, overrides: Hparams) -> int:
        """Returns the least length at which the algorithm has moved its features so many times."""
        algorithm_class, hparams = algorithms.get_algorithm_class(algorithm), self._resolved(algorithm, overrides)
        lengths = range(limits.STEPS + 1)
        return bisect.bisect_left(lengths, gradient_steps, key=lambda n: algorithm_class.gradient_steps(n, hparams))

    def _needs_mild_search(self, row: RecipeRow, overrides: Hparams) -> bool:
        """Says whether the row searches the parents of a soup of whole pretrained networks, under Adam or AdamW."""
        has_a_soup = any(other.soup_of == row.label for other in self._recipe.rows)
        if not (self._search.is_random and has_a_soup) or "mild_search" in overrides:
            return False
        hparams = self._resolved(row.algorithm, overrides)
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

    def _control_for(self, method: TrainArgs) -> TrainArgs:
        """Returns ERM with the method's gradient steps, and its value of each shared hyperparameter but the style."""
        if self._search.is_random:
            raise UserError("A matched control copies one setting, so it cannot join a random search. Use n_hparams 1.")
        config = RunConfig.of(method)
        overrides = dict(method.overrides)
        if "style" not in self._shared_hparams:  # a style is part of a method, unless all rows have it
            overrides.pop("style", None)
        overrides = accepted_by(overrides, "ERM", method.dataset)
        # Values are copied one at a time, since one can settle another or bring further hyperparameters.
        for _ in config.hparams:
            control = self._resolved("ERM", overrides)
            shared_names = [name for name in control if name in config.hparams and name != "style"]
            differing = [name for name in shared_names if control[name] != config.hparams[name]]
            if not differing:
                break
            overrides[differing[0]] = config.hparams[differing[0]]
        return replace(method, algorithm="ERM", hparams=hparam.format_overrides(overrides), steps=config.gradient_steps)

    def _resolved(self, algorithm: str, overrides: Hparams) -> Hparams:
        """Returns the algorithm's default hyperparameters under these overrides."""
        return hparams_registry.resolve(algorithm, self._dataset, 0, 0, overrides)
