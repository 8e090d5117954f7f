"""Turns flags or a recipe into a plan. Every name and value is checked here; nothing is written."""

from collections.abc import Sequence
from dataclasses import replace

from domainbed_ext import algorithms, datasets, hparam, plugins
from domainbed_ext.errors import UserError, counted
from domainbed_ext.sweeping import jobs
from domainbed_ext.sweeping.jobs import Job, Search
from domainbed_ext.sweeping.plans import Plan, PlannedRow, PlannedTable
from domainbed_ext.sweeping.recipes import Recipe, RecipeTable
from domainbed_ext.sweeping.request import Request, known_to, refuse_unused
from domainbed_ext.sweeping.table_settings import TableSettings
from domainbed_ext.training import setup
from domainbed_ext.training.arguments import Setting, TrainArgs, resolve_test_envs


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
        refuse_unused(overrides, pairs)
        planned = []
        for algorithm, dataset in pairs:
            own = known_to(overrides, algorithm, dataset)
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
        settings = TableSettings(recipe, table, search, self.request)
        rows = []
        for row in recipe.rows:
            if row.algorithm not in (self.request.algorithms or [row.algorithm]):
                continue
            if kept := sorted(set(self.request.template.overrides) & {*row.hparams, *row.vary}):
                self.explanation.append(f"{row.label} keeps its own {', '.join(kept)}, which is what defines the row.")
            for label, varied in row.variants():
                setting, row_jobs = self._jobs(label, settings.row_args(row, varied), search)
                plan.jobs += row_jobs
                rows.append(PlannedRow(label, setting, row.quoted_as or label, varied))
        if rows:
            environments = datasets.get_dataset_class(table.dataset).environments(self.request.template.data_dir)
            title = f"{recipe.title}: {table.title}" if table.title else recipe.title
            plan.tables.append(
                PlannedTable(
                    title, table.dataset, environments, rows, table.quoted, settings.departures(), recipe.remark
                )
            )

    def check_flags_are_used(self, recipes: Sequence[Recipe]) -> None:
        pairs = [(row.algorithm, table.dataset) for recipe in recipes for table in recipe.tables for row in recipe.rows]
        refuse_unused(self.request.template.overrides, pairs)

    def _jobs(self, label: str, template: TrainArgs, search: Search) -> tuple[Setting, list[Job]]:
        template.check()
        algorithm_class = algorithms.get_algorithm_class(template.algorithm)
        dataset_class = datasets.get_dataset_class(template.dataset)
        template.plugins = sorted({*template.plugins, *plugins.modules_of(algorithm_class, dataset_class)})
        setting = template.setting(dataset_class.title(template.data_dir), setup.hparams_and_steps(template)[1])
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
