"""Turns flags or a recipe into a plan. Every name and value is checked here; nothing is written."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from domainbed_ext import algorithms, datasets, hparam, hparams_registry, plugins
from domainbed_ext.errors import UnknownName, UserError, counted
from domainbed_ext.hparam import Hparams
from domainbed_ext.networks.backbones import SMALL_NETWORKS
from domainbed_ext.reporting.controls import COPIED_TO_CONTROL
from domainbed_ext.sweeping import jobs
from domainbed_ext.sweeping.jobs import Job, Search
from domainbed_ext.sweeping.plans import Plan, PlannedRow, PlannedTable
from domainbed_ext.sweeping.recipes import Recipe, RecipeRow, RecipeTable
from domainbed_ext.training.arguments import Setting, TrainArgs, resolve_test_envs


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


class Planner:
    """`explanation` says, line by line, how the number of jobs comes about."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.explanation: list[str] = []

    def from_flags(self) -> Plan:
        request = self.request
        if request.weights_tag:
            raise UserError('--weights_tag goes with --recipe. Without one, set "backbone" in --hparams.')
        search = Search(**request.search)  # type: ignore[arg-type]
        benchmarks = [
            name for name in datasets.DATASETS if issubclass(datasets.get_dataset_class(name), datasets.Benchmark)
        ]
        names = list(dict.fromkeys(request.algorithms or algorithms.ALGORITHMS))
        pairs = [(algorithm, data) for data in dict.fromkeys(request.datasets or benchmarks) for algorithm in names]
        overrides = request.template.overrides
        _refuse_unused(overrides, pairs)
        planned = []
        for algorithm, dataset in pairs:
            own = _known(overrides, algorithm, dataset)
            template = replace(request.template, algorithm=algorithm, dataset=dataset)
            if own != overrides:
                template.hparams = hparam.format_overrides(own)
            planned += self._jobs(algorithm, template, search)[1]
        return Plan(planned, request.flags)

    def from_recipe(self, recipe: Recipe) -> Plan:
        request = self.request
        for dataset in request.datasets or []:
            datasets.get_dataset_class(dataset)
        for algorithm in request.algorithms or []:
            algorithms.get_algorithm_class(algorithm)
        own = {"n_trials": recipe.n_trials, "n_hparams": recipe.n_hparams, "single_test_envs": True}
        plan = Plan([], request.flags, recipe.name)
        try:
            search = Search(**own | request.search)  # type: ignore[arg-type]
            for table in recipe.tables:
                if table.dataset in (request.datasets or [table.dataset]):
                    self._add_table(plan, recipe, table, search)
        except UserError as error:
            raise UserError(f"Recipe {recipe.name}: {error}") from None
        return plan

    def _add_table(self, plan: Plan, recipe: Recipe, table: RecipeTable, search: Search) -> None:
        request = self.request
        as_written = recipe.hparams | table.hparams
        _refuse_unused(as_written, [(row.algorithm, table.dataset) for row in recipe.rows])
        shared = as_written | request.template.overrides
        if request.weights_tag:
            backbone = hparams_registry.resolve("ERM", table.dataset, 0, 0, _known(shared, "ERM", table.dataset))[
                "backbone"
            ]
            if backbone not in SMALL_NETWORKS:
                shared["backbone"] = f"{backbone.split('.')[0]}.{request.weights_tag}"
        own = {"checkpoint_freq": recipe.checkpoint_freq, "holdout_fraction": recipe.holdout_fraction}
        base = TrainArgs.from_dict(own | request.train | {"dataset": table.dataset})

        def template(row: RecipeRow, varied: Hparams) -> TrainArgs:
            overrides = _known(shared, row.algorithm, table.dataset) | row.hparams
            default = hparams_registry.resolve(row.algorithm, table.dataset, 0, 0, overrides)
            # At the default, a varied row is the plain one, and shares its runs.
            overrides |= {k: v for k, v in varied.items() if default.get(k) != v or search.n_hparams > 1}
            steps = next((given for given in (base.steps, row.steps, recipe.steps) if given is not None), None)
            return replace(base, algorithm=row.algorithm, hparams=hparam.format_overrides(overrides), steps=steps)

        rows = []
        for row in recipe.rows:
            if row.algorithm not in (request.algorithms or [row.algorithm]):
                continue
            if kept := sorted(set(request.template.overrides) & {*row.hparams, *row.vary}):
                self.explanation.append(f"{row.label} keeps its own {', '.join(kept)}, which is what defines the row.")
            grid: Sequence[tuple[str, float] | None] = [
                (k, value) for k, values in row.vary.items() for value in values
            ]
            for varied in grid or [None]:
                if row.control_for:
                    method = next(other for other in recipe.rows if other.label == row.control_for and not other.vary)
                    args = _control(template(method, {}), search)
                else:
                    args = template(row, dict([varied] if varied else []))
                label = f"{row.label}, {varied[0]} = {varied[1]:g}" if varied else row.label
                setting, row_jobs = self._jobs(label, args, search)
                plan.jobs += row_jobs
                rows.append(PlannedRow(label, setting, row.quoted_as or label, varied))
        if rows:
            environments = datasets.get_dataset_class(table.dataset).environments(base.data_dir)
            title = f"{recipe.title}: {table.title}" if table.title else recipe.title
            departures = self._departures(recipe, as_written, shared, search)
            plan.tables.append(
                PlannedTable(title, table.dataset, environments, rows, table.quoted, departures, recipe.remark)
            )

    def check_flags_are_used(self, recipes: Sequence[Recipe]) -> None:
        pairs = [(row.algorithm, table.dataset) for recipe in recipes for table in recipe.tables for row in recipe.rows]
        _refuse_unused(self.request.template.overrides, pairs)

    def _departures(self, recipe: Recipe, as_written: Hparams, shared: Hparams, search: Search) -> list[str]:
        changed = {name: value for name, value in shared.items() if as_written.get(name) != value}
        departures = [
            f"{name} is {json.dumps(value)}" + (f", not {json.dumps(as_written[name])}" if name in as_written else "")
            for name, value in changed.items()
            if name not in TrainArgs.INCIDENTAL_HPARAMS
        ]
        train = self.request.train
        if train.get("steps") not in (None, recipe.steps):
            departures.append(f"the length is {train['steps']:,} steps")
        for name, written in (("holdout_fraction", recipe.holdout_fraction), ("task", TrainArgs.task)):
            if train.get(name, written) != written:
                departures.append(f"{name} is {train[name]}")
        if search.n_trials != recipe.n_trials:
            departures.append(f"{counted(search.n_trials, 'trial')}, not {recipe.n_trials}")
        return departures

    def _jobs(self, label: str, template: TrainArgs, search: Search) -> tuple[Setting, list[Job]]:
        template.check()
        algorithm_class = algorithms.get_algorithm_class(template.algorithm)
        dataset_class = datasets.get_dataset_class(template.dataset)
        template.plugins = sorted({*template.plugins, *plugins.modules_of(algorithm_class, dataset_class)})
        setting = template.setting(dataset_class.title(template.data_dir), _hparams_and_steps(template)[1])
        domains = datasets.num_environments(template.dataset, template.data_dir)
        choices = jobs.held_out_choices(domains, search.single_test_envs)
        if search.test_envs is not None:
            choices = [sorted(resolve_test_envs(template.dataset, template.data_dir, search.test_envs))]
        possible = [envs for envs in choices if domains - len(envs) >= algorithm_class.MIN_SOURCES]
        planned = jobs.make_jobs(template, setting, possible, search)
        line = (
            f"{setting.title}, {label}: {counted(search.n_trials, 'trial')} x {counted(len(search.draws), 'draw')} x "
            f"{counted(len(possible), 'choice')} of held-out domains = {counted(len(planned), 'job')} of "
            f"{counted(setting.steps, 'step')}"
        )
        if len(possible) < len(choices):
            needs = counted(algorithm_class.MIN_SOURCES, "source domain")
            line += f" ({counted(len(choices) - len(possible), 'choice')} left out: {template.algorithm} needs {needs})"
        self.explanation.append(line)
        return setting, planned


def _hparams_and_steps(args: TrainArgs) -> tuple[Hparams, int]:
    hparams = hparams_registry.resolve(args.algorithm, args.dataset, 0, 0, args.overrides)
    return hparams, args.steps or hparams_registry.default_steps(args.algorithm, args.dataset, hparams)


def _control(method: TrainArgs, search: Search) -> TrainArgs:
    """ERM with the method's optimiser, batch, gradient steps and averaging."""
    if search.n_hparams > 1:
        raise UserError("A matched control copies one setting, so it cannot join a random search. Use n_hparams 1.")
    hparams, steps = _hparams_and_steps(method)
    overrides = _known(method.overrides, "ERM", method.dataset) | {
        k: hparams[k] for k in COPIED_TO_CONTROL if k in hparams
    }
    steps = algorithms.get_algorithm_class(method.algorithm).gradient_steps(steps, hparams)
    return replace(method, algorithm="ERM", hparams=hparam.format_overrides(overrides), steps=steps)


def _known(overrides: Hparams, algorithm: str, dataset: str) -> Hparams:
    """Overrides for a whole sweep reach the algorithms that have them."""
    datasets.get_dataset_class(dataset)
    space = hparams_registry.space(algorithm, dataset, overrides)
    return {name: value for name, value in overrides.items() if name in space}


def _refuse_unused(overrides: Hparams, pairs: Sequence[tuple[str, str]]) -> None:
    for _, dataset in pairs:
        datasets.get_dataset_class(dataset)
    known = {
        name for algorithm, dataset in set(pairs) for name in hparams_registry.space(algorithm, dataset, overrides)
    }
    for name in overrides:
        if name not in known:
            raise UnknownName("hyperparameter", name, sorted(known))
