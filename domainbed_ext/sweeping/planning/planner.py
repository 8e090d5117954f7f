"""Turns a request into plans. Every name and value is checked here, no image is decoded, and nothing is written."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import NamedTuple

from domainbed_ext import algorithms, datasets, hparam, plugins
from domainbed_ext.errors import UserError, counted
from domainbed_ext.runs.arguments import TrainArgs
from domainbed_ext.sweeping import jobs
from domainbed_ext.sweeping.jobs import Job
from domainbed_ext.sweeping.planning import derived_jobs, recipes, wording
from domainbed_ext.sweeping.planning.overrides import accepted_by, refuse_unused
from domainbed_ext.sweeping.planning.plans import Plan, PlannedRow, PlannedTable
from domainbed_ext.sweeping.planning.recipes import Recipe, RecipeRow, RecipeTable
from domainbed_ext.sweeping.planning.request import Request, Search
from domainbed_ext.sweeping.planning.row_search import RowSearch
from domainbed_ext.sweeping.planning.table_settings import LengthUnknown, TableSettings
from domainbed_ext.utils import limits


def make_plans(
    request: Request, stored: Sequence[Plan] = (), unreadable: dict[str, UserError] | None = None
) -> tuple[list[Plan], list[str]]:
    """Returns a plan for each recipe, or one for a sweep without recipes, and what the user must be told.

    Args:
        request: The options of the launch.
        stored: The plans of the sweep's earlier launches.
        unreadable: A length in `epochs` cannot be planned without the data. If this is given, such a table is left
            out, and the error of its dataset is put here in place of being raised.
    """
    planner, scope = Planner(request, stored, unreadable), request.scope
    if scope.recipe:
        loaded = [recipes.load(name).with_datasets(scope.datasets) for name in recipes.expand_names(scope.recipe)]
        plans = [planner.from_recipe(recipe) for recipe in loaded]
        given = request.template.overrides
        refuse_unused(given, (run for recipe in loaded for table in recipe.tables for run in recipe.runs(table, given)))
    else:
        plans = [planner.without_recipe()]
    planner.make_jobs()
    plans = [plan for plan in plans if plan.jobs]
    if not (plans or unreadable):
        raise UserError("\n".join(["These options leave no job to run.", *planner.explanation]))
    return plans, planner.explanation


class _RowJobs(NamedTuple):
    """The jobs of one row, which have been counted but not yet made."""

    # Each set of domains that the row holds out together.
    held_out: set[tuple[int, ...]]
    # The positions that the jobs will have in their plan.
    positions: range


class Planner:
    """Makes the plans of one request.

    The plans have no jobs until `make_jobs` is called, so that too many are refused before any is made.
    """

    def __init__(self, request: Request, stored: Sequence[Plan], unreadable: dict[str, UserError] | None) -> None:
        self._remarks: list[str] = []
        # The jobs that would have too few sources, by the algorithm, the sources that it needs, and the data.
        self._left_out: Counter[tuple[str, int, str]] = Counter()
        self._request = request
        self._scope = request.scope
        self._stored = stored
        self._unreadable = unreadable
        self._job_count = 0
        self._unmade: list[tuple[Plan, range, Iterator[Job]]] = []

    @property
    def explanation(self) -> list[str]:
        """Sentences on the jobs that are left out, and on the options that do not apply as they were given."""
        left_out = [
            f"{algorithm} needs {counted(sources, 'source domain')}, so {counted(count, 'job')} on {title} "
            f"{'is' if count == 1 else 'are'} left out."
            for (algorithm, sources, title), count in self._left_out.items()
            if count
        ]
        return [*dict.fromkeys(self._remarks), *left_out]

    def make_jobs(self) -> None:
        """Gives each plan its jobs."""
        for plan, _, row_jobs in self._unmade:
            with _naming(f"Recipe {plan.recipe}") if plan.recipe else nullcontext():
                plan.jobs += row_jobs

    def without_recipe(self) -> Plan:
        """Returns the plan that trains each algorithm on each dataset, with DomainBed's seeds."""
        if self._scope.weights_tag:
            raise UserError('--weights_tag goes with --recipe. Without one, set "backbone" in --hparams.')
        search, overrides = self._request.search, self._request.template.overrides
        dataset_names = dict.fromkeys(self._scope.datasets or _benchmark_names())
        algorithm_names = dict.fromkeys(self._scope.algorithms or algorithms.swept_by_default())
        pairs = [(algorithm, dataset) for dataset in dataset_names for algorithm in algorithm_names]
        refuse_unused(overrides, [(*pair, overrides) for pair in pairs])
        plan = Plan([], self._request.options)
        for algorithm, dataset in pairs:
            template = replace(self._request.template, algorithm=algorithm, dataset=dataset)
            accepted = accepted_by(overrides, algorithm, dataset)
            if accepted != overrides:  # otherwise the text stays as typed, which DomainBed's folder names depend on
                template.hparams = hparam.format_overrides(accepted)
            self._add_trained_row(plan, RowSearch(template, search.samples), search, shared_seeds=False)
        return plan

    def from_recipe(self, recipe: Recipe) -> Plan:
        """Returns the plan of those tables and rows of the recipe that the request picks."""
        # These refuse a misspelt name, which would otherwise just pick nothing.
        for dataset in self._scope.datasets:
            datasets.get_dataset_class(dataset)
        for algorithm in self._scope.algorithms:
            algorithms.get_algorithm_class(algorithm)
        plan = Plan([], self._request.options, recipe.name)
        with _naming(f"Recipe {recipe.name}"):
            search = self._request.with_defaults(recipe.options).search
            if recipe.recommend and (search.single_source or any(row.parents for row in recipe.rows)):
                raise UserError(
                    "`recommend` names one run to train on all domains: not a derived row, nor a single source."
                )
            wording.check_names(recipe)
            shared_seeds = self._shares_seeds(recipe)
            for table in recipe.tables:
                if not self._scope.datasets or table.dataset in self._scope.datasets:
                    self._add_table(plan, recipe, table, search, shared_seeds)
            if len(plan.tables) == len(recipe.tables):
                wording.check_quoted(recipe, [row for table in plan.tables for row in table.quoted_rows])
        return plan

    def _shares_seeds(self, recipe: Recipe) -> bool:
        """Says whether the recipe's rows get one seed. A sweep that was begun with other seeds keeps them."""
        if recipe.shares_seeds and any(plan.recipe == recipe.name and not plan.shares_seeds for plan in self._stored):
            self._remarks.append(
                f"This sweep began {recipe.name} with a seed for each algorithm, and keeps those seeds. In a new "
                "folder, all rows of a trial would share one."
            )
            return False
        return recipe.shares_seeds

    def _add_table(self, plan: Plan, recipe: Recipe, table: RecipeTable, search: Search, shared_seeds: bool) -> None:
        """Adds one table and its jobs to the plan."""
        try:
            settings = TableSettings(recipe, table, self._request)
        except LengthUnknown as error:
            if self._unreadable is None:
                raise
            self._unreadable[table.dataset] = error.cause
            self._remarks.append(f"The jobs on {table.dataset} are not counted, since `epochs` needs its images.")
            return
        title = f"{recipe.title}: {table.title}" if table.title else recipe.title
        rows: list[PlannedRow] = []
        searches: dict[str, RowSearch] = {}
        added: dict[str, _RowJobs] = {}
        for row in recipe.rows:
            for label, varied in row.variants():
                added[label] = _RowJobs(set(), range(0))
                with _naming(f"Row {label}"):
                    if row.parents:
                        samples = derived_jobs.row_search(row, {name: searches[name] for name in row.parents}, search)
                        parents = [row_jobs for name, row_jobs in added.items() if name in row.parents]
                        added[label] = self._add_derived_row(plan, row, samples.config.args, parents, search)
                    else:
                        samples = settings.row_search(row, varied)
                        if not self._scope.algorithms or row.algorithm in self._scope.algorithms:
                            self._explain_what_is_kept(row)
                            added[label] = self._add_trained_row(plan, samples, search, shared_seeds)
                searches[label] = samples
                positions, quoted_as = list(added[label].positions), row.quoted_as or label
                rows.append(
                    PlannedRow(label, positions, samples.setting, quoted_as, varied, samples.grid, row.control_for)
                )
        if recipe.recommend and any(each.grid or each.is_random for each in searches.values()):
            raise UserError("`recommend` names one setting to train, so it cannot join a grid or a random search.")
        if not any(row.jobs for row in rows):
            return
        # All rows have the same domains and split, so the last one stands for the table.
        domains = datasets.list_domains(table.dataset, samples.config.args.data_dir, samples.config.overrides)
        plan.tables.append(
            PlannedTable(
                title,
                table.dataset,
                environments=domains.short_names,
                protocol=samples.setting.values["split"],
                rows=rows,
                quoted=wording.built_in(recipe, table),
                departures=settings.departures(),
                remark=recipe.remark,
                recommend=recipe.recommend,
                wording=wording.of_table(recipe, table, domains),
            )
        )

    def _explain_what_is_kept(self, row: RecipeRow) -> None:
        """Says which of the launch's options do not reach a row."""
        kept = sorted(self._request.template.overrides.keys() & {*row.hparams, *row.vary, *(row.search or ())})
        if kept:
            self._remarks.append(f"{row.label} keeps its own {', '.join(kept)}, which --hparams does not override.")
        if "n_hparams" in self._request.options and (row.search is not None or row.n_hparams):
            self._remarks.append(f"{row.label} keeps its own search, which --n_hparams does not override.")

    def _add_jobs(self, plan: Plan, count: int, row_jobs: Iterator[Job]) -> range:
        """Counts a row's jobs towards the limit, and returns the positions that they will have in the plan."""
        self._job_count += count
        limits.check("The number of jobs", self._job_count, limits.JOBS, "Launch the sweep in parts.")
        first = next((positions.stop for other, positions, _ in reversed(self._unmade) if other is plan), 0)
        positions = range(first, first + count)
        self._unmade.append((plan, positions, row_jobs))
        return positions

    def _add_derived_row(
        self, plan: Plan, row: RecipeRow, template: TrainArgs, parents: Sequence[_RowJobs], search: Search
    ) -> _RowJobs:
        """Adds a job for each trial and choice of held-out domains that all parent rows have."""
        held_out = set.intersection(*(parent.held_out for parent in parents))
        count = search.n_trials * len(held_out)
        if count and search.halving and not row.adapted_from:
            raise UserError(
                "It is made from all samples of a search, and --halving would stop most of them. Launch without "
                "--halving, or take that row out."
            )
        row_jobs = derived_jobs.make_jobs(template, plan.jobs, [parent.positions for parent in parents])
        return _RowJobs(held_out, self._add_jobs(plan, count, row_jobs))

    def _add_trained_row(self, plan: Plan, samples: RowSearch, search: Search, shared_seeds: bool) -> _RowJobs:
        """Adds a job for each trial, choice of held-out domains and hyperparameter sample."""
        config, args = samples.config, samples.config.args
        domains = datasets.list_domains(args.dataset, args.data_dir, config.hparams)
        if samples.why_unsuited:
            self._remarks.append(f"Some jobs on {domains.title} are left out. {samples.why_unsuited}")
            return _RowJobs(set(), range(0))
        choices = _held_out_choices(domains, search)
        min_sources = config.algorithm_class.MIN_SOURCES
        possible = [test_envs for test_envs in choices if len(domains.names) - len(test_envs) >= min_sources]
        per_choice = search.n_trials * len(samples)
        self._left_out[args.algorithm, min_sources, domains.title] += per_choice * (len(choices) - len(possible))
        modules = sorted({*args.plugins, *plugins.modules_for(args.algorithm, args.dataset)})

        def row_jobs() -> Iterator[Job]:
            for trial in range(search.n_trials):
                for test_envs, sample in itertools.product(possible, samples.samples(trial)):
                    job = jobs.make_job(sample.args, domains.title, sample.steps, trial, test_envs, shared_seeds)
                    job.args.plugins, job.point, job.search = modules, sample.point, sample.digest
                    yield job

        return _RowJobs(set(map(tuple, possible)), self._add_jobs(plan, per_choice * len(possible), row_jobs()))


@contextmanager
def _naming(place: str) -> Iterator[None]:
    """Begins the message of a UserError with the place at fault."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{place}: {error}") from None


def _benchmark_names() -> list[str]:
    return [name for name in datasets.DATASETS if issubclass(datasets.get_dataset_class(name), datasets.Benchmark)]


def _held_out_choices(domains: datasets.DomainList, search: Search) -> list[list[int]]:
    """Returns each set of domains that the search holds out together."""
    count = len(domains.names)
    if count == 1:  # this raises, and says why the one domain cannot be held out
        domains.check_targets([0])
    if search.single_source:
        return [[env for env in range(count) if env != source] for source in range(count)]
    if search.folds is not None:
        return jobs.fold_choices(count, search.folds)
    if search.test_envs is not None:
        return [sorted(domains.resolve_targets(search.test_envs))]
    return jobs.domains_and_pairs(count, with_pairs=not search.single_test_envs)
