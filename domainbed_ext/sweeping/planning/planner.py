"""Turns flags or recipes into plans. Every name and value is checked here; no image is read, and nothing written."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from domainbed_ext import algorithms, datasets, hparam, plugins
from domainbed_ext.errors import UserError, counted
from domainbed_ext.runs.arguments import TrainArgs
from domainbed_ext.sweeping import jobs
from domainbed_ext.sweeping.jobs import Job, Search
from domainbed_ext.sweeping.planning import derived_jobs, recipes
from domainbed_ext.sweeping.planning.plans import Plan, PlannedRow, PlannedTable
from domainbed_ext.sweeping.planning.recipes import Recipe, RecipeTable
from domainbed_ext.sweeping.planning.request import Request, known_to, refuse_unused
from domainbed_ext.sweeping.planning.table_settings import TableSettings
from domainbed_ext.training.config import RunConfig
from domainbed_ext.utils import limits


def make_plans(request: Request, stored: Sequence[Plan] = ()) -> tuple[list[Plan], list[str]]:
    """Returns the plans, and the lines that explain their size. `stored` are those of the sweep's earlier launches."""
    planner = Planner(request, stored)
    if request.recipe:
        loaded = [recipes.load(name).on(request.datasets) for name in recipes.expand_names(request.recipe)]
        made = [planner.from_recipe(recipe) for recipe in loaded]
        pairs = [(row.algorithm, table.dataset) for recipe in loaded for table in recipe.tables for row in recipe.rows]
        refuse_unused(request.template.overrides, pairs)
    else:
        made = [planner.from_flags()]
    if not any(plan.jobs for plan in made):
        raise UserError("\n".join(["These flags leave no job to run.", *planner.explanation]))
    return [plan for plan in made if plan.jobs], planner.explanation


class Planner:
    """`explanation` says, line by line, how the number of jobs comes about."""

    def __init__(self, request: Request, stored: Sequence[Plan] = ()) -> None:
        self.request, self._stored = request, stored
        self.explanation: list[str] = []
        self._job_count = 0

    def from_flags(self) -> Plan:
        request = self.request
        if request.weights_tag:
            raise UserError('--weights_tag goes with --recipe. Without one, set "backbone" in --hparams.')
        search = Search(**request.search)
        benchmarks = [
            name for name in datasets.DATASETS if issubclass(datasets.get_dataset_class(name), datasets.Benchmark)
        ]
        names = list(dict.fromkeys(request.algorithms or algorithms.swept_by_default()))
        pairs = [(algorithm, data) for data in dict.fromkeys(request.datasets or benchmarks) for algorithm in names]
        overrides = request.template.overrides
        refuse_unused(overrides, pairs)
        planned = []
        for algorithm, dataset in pairs:
            own = known_to(overrides, algorithm, dataset)
            template = replace(request.template, algorithm=algorithm, dataset=dataset)
            if own != overrides:
                template.hparams = hparam.format_overrides(own)
            planned += self._jobs(algorithm, template, search)
        return Plan(planned, request.flags)

    def from_recipe(self, recipe: Recipe) -> Plan:
        request = self.request
        for dataset in request.datasets or []:
            datasets.get_dataset_class(dataset)
        for algorithm in request.algorithms or []:
            algorithms.get_algorithm_class(algorithm)
        own: dict[str, Any] = {"n_trials": recipe.n_trials, "n_hparams": recipe.n_hparams, "single_test_envs": True}
        plan = Plan([], request.flags, recipe.name)
        try:
            search = Search(**own | request.search, shared_seeds=self._shares_seeds(recipe))
            for table in recipe.tables:
                if table.dataset in (request.datasets or [table.dataset]):
                    self._add_table(plan, recipe, table, search)
        except UserError as error:
            raise UserError(f"Recipe {recipe.name}: {error}") from None
        return plan

    def _shares_seeds(self, recipe: Recipe) -> bool:
        """Says whether the recipe's rows get one seed. A sweep that was begun with other seeds keeps them."""
        if recipe.shares_seeds and any(plan.recipe == recipe.name and not plan.shares_seeds for plan in self._stored):
            self.explanation.append(
                f"This sweep began {recipe.name} with a seed for each algorithm, and keeps those seeds. In a new "
                "--output_dir, all rows of a trial share one."
            )
            return False
        return recipe.shares_seeds

    def _add_table(self, plan: Plan, recipe: Recipe, table: RecipeTable, search: Search) -> None:
        if recipe.recommend and (search.single_source or any(row.parents for row in recipe.rows)):
            raise UserError(
                "`recommend` names one run to train on all domains: not a derived row, nor a single source."
            )
        if recipe.recommend and search.n_hparams > 1:
            raise UserError("`recommend` names one setting to train, so it cannot join a random search.")
        settings = TableSettings(recipe, table, search, self.request)
        title = f"{recipe.title}: {table.title}" if table.title else recipe.title
        self.explanation.append(f"{title}:")
        rows: list[PlannedRow] = []
        templates: dict[str, TrainArgs] = {}
        for row in recipe.rows:
            wanted = row.algorithm in (self.request.algorithms or [row.algorithm])
            if wanted and (kept := sorted(set(self.request.template.overrides) & {*row.hparams, *row.vary})):
                self.explanation.append(f"{row.label} keeps its own {', '.join(kept)}, which is what defines the row.")
            for label, varied in row.variants():
                first = len(plan.jobs)
                if row.parents:
                    template = derived_jobs.template(row, {name: templates[name] for name in row.parents}, search)
                    plan.jobs += derived_jobs.make_jobs(
                        template, plan.jobs, [r.jobs for r in rows if r.label in row.parents]
                    )
                    made = counted(len(plan.jobs) - first, "job")
                    self.explanation.append(
                        f"{label}: {made}, one for each target and trial of {' and '.join(row.parents)}"
                    )
                else:
                    template = settings.row_args(row, varied)
                    plan.jobs += self._jobs(label, template, search) if wanted else []
                templates[label] = template
                setting = RunConfig.of(template).setting
                rows.append(PlannedRow(label, [*range(first, len(plan.jobs))], setting, row.quoted_as or label, varied))
        if table.quoted:
            quoted = counted(len(recipes.quoted_path(table.quoted).read_text(encoding="utf-8").splitlines()) - 1, "row")
            self.explanation.append(f"The paper's {quoted}, its rivals among them, are only quoted: no job runs them.")
        if any(row.jobs for row in rows):
            dataset_class = datasets.get_dataset_class(table.dataset).configured(template.overrides)
            environments = dataset_class.environments(template.data_dir)
            protocol, departures = setting.values["split"], settings.departures()
            planned = PlannedTable(title, table.dataset, environments, protocol, rows, table.quoted, departures)
            planned.remark, planned.recommend = recipe.remark, recipe.recommend
            plan.tables.append(planned)

    def _jobs(self, label: str, template: TrainArgs, search: Search) -> list[Job]:
        template.check()
        config = RunConfig.of(template)
        algorithm_class, hparams, steps = config.algorithm_class, config.hparams, config.steps
        title = config.dataset_class.title(template.data_dir)
        template.plugins = sorted({*template.plugins, *plugins.modules_for(template.algorithm, template.dataset)})
        domains = datasets.num_environments(template.dataset, template.data_dir, hparams)
        if domains == 1:  # says why none can be held out
            datasets.resolve_test_envs(template.dataset, template.data_dir, [0], hparams)
        if search.single_source:
            choices = [[env for env in range(domains) if env != source] for source in range(domains)]
        elif search.folds is not None:
            choices = jobs.fold_choices(domains, search.folds)
        elif search.test_envs is None:
            choices = jobs.held_out_choices(domains, search.single_test_envs)
        else:
            choices = [
                sorted(datasets.resolve_test_envs(template.dataset, template.data_dir, search.test_envs, hparams))
            ]
        possible = [envs for envs in choices if domains - len(envs) >= algorithm_class.MIN_SOURCES]
        count = search.n_trials * len(search.draws) * len(possible)
        self._job_count += count
        limits.check("The number of jobs", self._job_count, limits.JOBS, "Launch the sweep in parts.")
        line = (
            f"{title}, {hparams['backbone']}, {label}: {counted(search.n_trials, 'trial')} x "
            f"{counted(len(search.draws), 'sample')} x {counted(len(possible), 'choice')} of held-out domains = "
            f"{counted(count, 'job')} of {counted(steps, 'step')}"
        )
        if len(possible) < len(choices):
            needs = counted(algorithm_class.MIN_SOURCES, "source domain")
            line += f" ({counted(len(choices) - len(possible), 'choice')} left out: {template.algorithm} needs {needs})"
        self.explanation.append(line)
        made = jobs.make_jobs(template, title, steps, possible, search)
        for job in made:
            job.search = config.search_digest if job.args.hparams_seed else None
        return made
