"""The settings of a recipe's rows in one of its tables, once a launch's flags have overridden them."""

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
from domainbed_ext.sweeping.jobs import Search
from domainbed_ext.sweeping.planning.recipes import Recipe, RecipeRow, RecipeTable
from domainbed_ext.sweeping.planning.request import Request, known_to, refuse_unused
from domainbed_ext.training.config import RunConfig
from domainbed_ext.utils import limits

# Of a length that is fitted to the data. With fewer steps, the heads are still near their random start.
_SHORTEST = 100


class TableSettings:
    def __init__(self, recipe: Recipe, table: RecipeTable, search: Search, request: Request) -> None:
        self._recipe, self._dataset, self._search = recipe, table.dataset, search
        self._as_written = recipe.hparams | table.hparams
        refuse_unused(self._as_written, [(row.algorithm, table.dataset) for row in recipe.rows])
        self._given = request.template.overrides
        self._shared = self._as_written | self._given
        self._warms_up = False
        if request.weights_tag:
            backbone = self._resolved("ERM", known_to(self._shared, "ERM", table.dataset))["backbone"]
            if backbone not in SMALL_NETWORKS and not is_hub(backbone):
                self._shared["backbone"] = f"{backbone.split('.')[0]}.{request.weights_tag}"
        from_scratch = self._shared.get("backbone") in SMALL_NETWORKS or self._shared.get("weights") == RANDOM_WEIGHTS
        if from_scratch and {"backbone", "weights"} & self._given.keys():
            # The recipe froze pretrained weights, and the launch has put random ones in their place.
            for name in {"train_last_blocks", "lora_rank", "cached_views"} - self._given.keys():
                self._shared.pop(name, None)
        own = {"checkpoint_freq": recipe.checkpoint_freq, "holdout_fraction": recipe.holdout_fraction}
        self._base = TrainArgs.from_dict(own | request.train | {"dataset": table.dataset})
        self._length = self._fitted_length(recipe.epochs) if recipe.epochs and not self._base.steps else recipe.steps
        if recipe.checkpoints and self._base.checkpoint_freq is None:
            self._base.checkpoint_freq = max(1, math.ceil((self._base.steps or self._length or 0) / recipe.checkpoints))

    def _fitted_length(self, epochs: float) -> int:
        """Passes over a domain of the mean size, so that all targets share one length."""
        overrides = hparam.format_overrides(known_to(self._shared, "ERM", self._dataset))
        hparams = RunConfig.of(replace(self._base, hparams=overrides)).hparams
        dataset_class, root = datasets.get_dataset_class(self._dataset), self._base.data_dir
        if issubclass(dataset_class, datasets.ImageDataset):
            sizes = [len(domain) for domain in dataset_class.build_index(root, hparams).domains]
        else:
            sizes = [len(domain) for domain in dataset_class(root, [0], hparams).datasets]
        steps = math.ceil(epochs * statistics.fmean(sizes) * (1 - self._base.holdout_fraction) / hparams["batch_size"])
        return min(max(_SHORTEST, steps), self._recipe.steps or limits.STEPS)

    def row_args(self, row: RecipeRow, varied: tuple[str, float] | None = None) -> TrainArgs:
        """What all jobs of the row share."""
        if row.control_for:
            method = next(other for other in self._recipe.rows if other.label == row.control_for and not other.vary)
            return self._control(self.row_args(method))
        overrides = known_to(self._shared, row.algorithm, self._dataset) | row.hparams
        if self._needs_mild_search(row, overrides):
            overrides["mild_search"] = True
        if varied:
            name, value = varied
            # At the default, a varied row is the plain one, and shares its runs.
            if self._search.n_hparams > 1 or self._resolved(row.algorithm, overrides).get(name) != value:
                overrides[name] = value
        steps = next((given for given in (self._base.steps, row.steps, self._length) if given is not None), None)
        args = replace(self._base, algorithm=row.algorithm, hparams=hparam.format_overrides(overrides), steps=steps)
        if steps and (self._recipe.steps_are_gradient_steps or self._recipe.epochs):
            args.check()
            hparams, moved = (
                self._resolved(row.algorithm, overrides),
                algorithms.get_algorithm_class(row.algorithm).gradient_steps,
            )
            args.steps = bisect.bisect_left(range(limits.STEPS + 1), steps, key=lambda length: moved(length, hparams))
        if self._needs_warmup(row, args):
            args.hparams = hparam.format_overrides(overrides | {"ema_warmup": True})
            self._warms_up = True
        return args

    def _needs_mild_search(self, row: RecipeRow, overrides: Hparams) -> bool:
        """Says whether the row searches the parents of a soup of whole pretrained networks, under Adam or AdamW."""
        is_searched_for_a_soup = self._search.n_hparams > 1 and any(r.soup_of == row.label for r in self._recipe.rows)
        if not is_searched_for_a_soup or "mild_search" in overrides:
            return False
        hparams = self._resolved(row.algorithm, overrides)
        context = networks.context(hparams, hparams.get("image_size", 0))
        is_pretrained = not context.small and hparams["weights"] != RANDOM_WEIGHTS
        return "mild_search" in hparams and is_pretrained and context.as_in_papers and not uses_sgd(hparams)

    def _needs_warmup(self, row: RecipeRow, args: TrainArgs) -> bool:
        """Says whether the launch has shortened a row whose average, as the papers' do, needs the recipe's length.

        Without a warm-up, the average of a short run is mostly the initial weights.
        """
        if self._as_written.get("ema_warmup", True) or "ema_warmup" in self._given | row.hparams:
            return False
        args.check()
        launched = RunConfig.of(args)
        written = known_to(self._as_written, row.algorithm, self._dataset) | row.hparams
        usual_steps = hparams_registry.default_steps(
            row.algorithm, self._dataset, self._resolved(row.algorithm, written)
        )
        return bool(launched.hparams.get("ema_rate")) and launched.steps < (row.steps or self._length or usual_steps)

    def departures(self) -> list[str]:
        """How the launch differs from the recipe."""
        recipe, written = self._recipe, self._as_written
        departures = [
            f"{name} is {json.dumps(value)}" + (f", not {json.dumps(written[name])}" if name in written else "")
            for name, value in self._shared.items()
            if written.get(name) != value and name not in INCIDENTAL
        ]
        if self._base.steps not in (None, None if recipe.epochs else recipe.steps):
            departures.append(f"the length is {self._base.steps:,} steps")
        if self._warms_up:
            departures.append("the shortened runs' averages have a warm-up")
        for name, usual in (("holdout_fraction", recipe.holdout_fraction), ("task", TrainArgs.task)):
            if getattr(self._base, name) != usual:
                departures.append(f"{name} is {getattr(self._base, name)}")
        if self._search.n_trials != recipe.n_trials:
            departures.append(f"{counted(self._search.n_trials, 'trial')}, not {recipe.n_trials}")
        return departures

    def _control(self, method: TrainArgs) -> TrainArgs:
        """ERM with the method's gradient steps, and its value of all that the two share but a style."""
        if self._search.n_hparams > 1:
            raise UserError("A matched control copies one setting, so it cannot join a random search. Use n_hparams 1.")
        config = RunConfig.of(method)
        hparams = config.hparams
        # A style is what a method does, unless all rows have it.
        asked = {name: value for name, value in method.overrides.items() if name != "style" or name in self._shared}
        overrides = known_to(asked, "ERM", method.dataset)
        # One at a time, since a value can settle another, or bring further hyperparameters.
        for _ in hparams:
            usual = self._resolved("ERM", overrides)
            differing = [name for name in usual if name != "style" and hparams.get(name, usual[name]) != usual[name]]
            if not differing:
                break
            overrides[differing[0]] = hparams[differing[0]]
        return replace(method, algorithm="ERM", hparams=hparam.format_overrides(overrides), steps=config.gradient_steps)

    def _resolved(self, algorithm: str, overrides: Hparams) -> Hparams:
        return hparams_registry.resolve(algorithm, self._dataset, 0, 0, overrides)
