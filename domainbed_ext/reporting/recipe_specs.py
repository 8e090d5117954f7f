"""Describes a recipe's tables: the runs that its launches asked for, and the paper's figures below them."""

import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from domainbed_ext.reporting import grouping, labels, searches
from domainbed_ext.reporting.fill_commands import launch_command, metric_option
from domainbed_ext.reporting.load import LeftOut, StoredSweep
from domainbed_ext.reporting.tables.note import Note, caveat
from domainbed_ext.reporting.tables.spec import RowSpec, SummarySpec, TableSpec
from domainbed_ext.runs import lineage
from domainbed_ext.runs.metrics import get_metric
from domainbed_ext.runs.run import Run
from domainbed_ext.runs.selection import TRAINING_DOMAIN
from domainbed_ext.runs.settings import INCIDENTAL
from domainbed_ext.runs.storage.states import State
from domainbed_ext.sweeping.jobs import Job
from domainbed_ext.sweeping.planning import grids
from domainbed_ext.sweeping.planning.plans import Plan, PlannedRow, PlannedTable
from domainbed_ext.sweeping.planning.request import Request

# The options of a launch that make a row another method, beside `hparams` and the number of samples.
_ROW_OPTIONS = ("steps", "weights_tag", "holdout_fraction", "halving", "folds", "task", "uda_holdout_fraction")


@dataclass
class _TableLaunch:
    """What one launch of a recipe asked for in one of its tables."""

    plan: Plan
    table: PlannedTable

    def __post_init__(self) -> None:
        self.jobs_by_label = {row.label: [self.plan.jobs[place] for place in row.jobs] for row in self.table.rows}
        self.settings_by_label = {row.label: row.setting for row in self.table.rows if row.setting}
        self.grids_by_label = {row.label: row.grid for row in self.table.rows}
        self.jobs: list[Job] = [job for jobs in self.jobs_by_label.values() for job in jobs]
        held_out = {tuple(job.args.test_envs) for job in self.jobs}
        self.targets = {env for envs in held_out for env in envs}
        # The sets of targets that are held out at once: one, or with --single_source one for each source.
        self.target_sets = [] if self.plan.folds else sorted((envs for envs in held_out if len(envs) > 1), reverse=True)

    @property
    def recipe_title(self) -> str:
        return self.table.wording.recipe_title or self.table.title.partition(": ")[0]

    def differences(self, later: "_TableLaunch") -> list[str]:
        """Lists why a later launch needs a table of its own. Further trials, samples, targets and rows do not."""
        differences = []
        if not self.table.data.same(later.table.data):
            differences.append(f"the data's fingerprint is {self.table.data}, not {later.table.data}")
        if self.target_sets != later.target_sets:
            differences.append("other domains are held out together")
        elif self.table.environments != later.table.environments:
            differences.append("the domains")
        if self.plan.folds != later.plan.folds:
            differences.append(f"the number of folds is {self.plan.folds or 'none'}, not {later.plan.folds or 'none'}")

        for label, jobs in self.jobs_by_label.items():
            setting, later_setting = self.settings_by_label.get(label), later.settings_by_label.get(label)
            grid = self.grids_by_label[label]
            if not grids.covers(later.grids_by_label.get(label, grid), grid):
                differences.append(f"the search of {label}")
            elif setting and later_setting and not setting.same_row(later_setting):
                changes = setting.describe_differences(later_setting, setting.differences(later_setting))
                differences += changes or [f"the row {label} is another method"]
            elif jobs and label not in later.jobs_by_label and later.plan.launched:
                differences.append(f"it has the row {label}")

        # Launches that have no row's settings in common can be compared only by how they depart from the recipe.
        shares_a_row = self.settings_by_label.keys() & later.settings_by_label.keys()
        if not differences and not shares_a_row and self.table.departures != later.table.departures:
            differences.append("its flags")
        return list(dict.fromkeys(differences))


def describe_tables(sweep: StoredSweep, plans: Sequence[Plan]) -> tuple[list[TableSpec], list[LeftOut]]:
    """Returns the descriptions of the tables of some recipes' plans, and the runs that repeat another.

    The plans go from the earliest launch to the latest. If launches of one table disagree, each version of it is a
    table of its own, and the current one is first.
    """
    specs = []
    repeats: list[LeftOut] = []
    current_by_recipe = defaultdict(list)
    for current, *earlier_versions in _table_versions(plans):
        spec = _describe_table(sweep, current, repeats)
        spec.caption = current[0].table.wording.caption
        current_by_recipe[current[0].plan.recipe, current[0].recipe_title].append((current[0], spec))
        commands = _fill_commands(sweep, current, spec)
        for row in spec.rows:
            row.fill_commands = commands
        if earlier_versions:
            spec.title += " (current)"
        specs.append(spec)

        for place, launches in enumerate(earlier_versions):
            spec = _describe_table(sweep, launches, repeats)
            spec.is_current = False
            number = len(earlier_versions) - place
            spec.title += " (an earlier launch)" if len(earlier_versions) == 1 else f" (earlier launch {number})"
            comparisons = (launch.differences(later) for launch in launches for later in current)
            differences = next(filter(None, comparisons))
            spec.notes.append(caveat("This is not the current table. Against that of the latest launch:", differences))
            specs.append(spec)
    for current_tables in current_by_recipe.values():
        _add_summary(current_tables)
    return specs, repeats


def _add_summary(tables: Sequence[tuple[_TableLaunch, TableSpec]]) -> None:
    """Ties a recipe's current tables, each with its latest launch, to a summary if they have several datasets."""
    latest = max((launch for launch, _ in tables), key=lambda launch: launch.plan.launched)
    wording = latest.table.wording
    by_key = {(launch.table.dataset, launch.table.title): spec for launch, spec in tables}
    # A table that the recipe now calls otherwise stays out. With --datasets, each launch may bring further ones.
    named = {dataset for dataset, _ in wording.recipe_tables}
    keys = list(dict.fromkeys([*(key for key in by_key if key[0] not in named), *wording.recipe_tables]))
    table_counts = Counter(dataset for dataset, _ in keys)
    if len(table_counts) == 1 and keys[0] in by_key:
        by_key[keys[0]].caption = by_key[keys[0]].caption.over(wording.recipe_caption)
    if len({dataset for dataset, title in keys if (dataset, title) in by_key}) < 2:
        return

    headings = {}
    for dataset, title in keys:
        own_title = title.removeprefix(f"{latest.recipe_title}: ")
        headings[dataset, title] = f"{dataset} ({own_title})" if table_counts[dataset] > 1 else dataset
    summary = SummarySpec(
        f"{latest.recipe_title}; summary of the datasets",
        (str(latest.plan.recipe),),
        wording.recipe_caption,
        tuple(headings.values()),
        repeats_a_dataset=len(table_counts) < len(keys),
    )
    for key, spec in by_key.items():
        spec.summary, spec.summary_column = summary, headings.get(key)


def _table_versions(plans: Sequence[Plan]) -> list[list[list[_TableLaunch]]]:
    """Returns each table's versions, and each version's launches. In both, the latest is first."""
    versions_by_table: dict[tuple[str, str, str], list[list[_TableLaunch]]] = {}
    for plan in reversed(plans):
        for table in plan.tables:
            launch = _TableLaunch(plan, table)
            if not launch.targets:
                continue
            versions = versions_by_table.setdefault((str(plan.recipe), table.title, table.dataset), [])
            for version in versions:
                if not any(launch.differences(later) for later in version):
                    version.append(launch)
                    break
            else:
                versions.append([launch])
    # The sort is stable, so a recipe's tables keep their order.
    by_recipe = sorted(versions_by_table, key=lambda key: key[0])
    return [versions_by_table[key] for key in by_recipe]


def _describe_table(sweep: StoredSweep, launches: Sequence[_TableLaunch], repeats: list[LeftOut]) -> TableSpec:
    """Describes the table of some launches that agree with each other, the latest first, and adds to `repeats`."""
    latest, planned = launches[0], launches[0].table
    targets = {env for launch in launches for env in launch.targets}
    return TableSpec(
        title=f"{planned.title}; dataset: {latest.jobs[0].title}",
        domains=planned.environments,
        protocol=planned.protocol,
        rule=TRAINING_DOMAIN,
        metric=get_metric(sweep.metrics[planned.dataset]),
        rows=_describe_rows(sweep, launches, targets, repeats),
        quoted=planned.quoted_rows,
        quoted_source="the paper's" if planned.quoted else "published",
        trials=len({job.args.trial_seed for launch in launches for job in launch.jobs}),
        folds=latest.plan.folds,
        ranked=len(latest.target_sets) < 2,
        recommend=planned.recommend,
        notes=_recipe_notes(latest, len(targets), _with_most_trials(launches).table.departures),
    )


def _with_most_trials(launches: Sequence[_TableLaunch]) -> _TableLaunch:
    return max(launches, key=lambda launch: len({job.args.trial_seed for job in launch.plan.jobs}))


def _describe_rows(
    sweep: StoredSweep, launches: Sequence[_TableLaunch], targets: set[int], repeats: list[LeftOut]
) -> list[RowSpec]:
    """Describes each row that was launched. A row whose runs differ in their settings is split into several."""
    domains, target_sets = launches[0].table.environments, launches[0].target_sets
    planned_rows: dict[str, PlannedRow] = {}
    for launch in launches:
        for planned in launch.table.rows:
            planned_rows.setdefault(planned.label, planned)
    rows = []
    for planned in planned_rows.values():
        jobs = [job for launch in launches for job in launch.jobs_by_label.get(planned.label, [])]
        if not jobs:
            continue
        folders = list(dict.fromkeys(job.folder for job in jobs))
        asked, latex = _asked_of(planned.label, launches), _latex_of(planned, launches[0].table)
        samples = searches.planned_samples(planned, jobs, sweep.runs)
        runs = [sweep.runs[name] for name in folders if name in sweep.runs]
        groups = [samples] if samples else grouping.group_into_rows(runs)
        # A row that has no run yet is shown all the same.
        for group in groups or [[]]:
            label = planned.label
            if len(groups) > 1:
                label += f" ({', '.join(labels.notable_settings(group, groups))})"
            runs, row_repeats = grouping.separate_repeats(group, preferred=folders)
            repeats += row_repeats
            for row_targets in target_sets or [tuple(sorted(targets))]:
                row = RowSpec(label, runs, row_targets, together=bool(target_sets), latex=latex, asked=asked)
                if len(target_sets) > 1:
                    row.name_by_sources(domains)
                row.quoted_as, row.varied, row.grid = planned.quoted_as, planned.varied, planned.grid
                row.control_for = planned.control_for
                row.samples = len({planned.sample_of(job) for job in jobs})
                rows.append(row)
    return rows


def _asked_of(label: str, launches: Sequence[_TableLaunch]) -> str:
    """Spells out what the recipe and the latest launch of a row asked of it, apart from what each table sets."""
    launch = next(launch for launch in launches if launch.jobs_by_label.get(label))
    overrides = Request(launch.plan.options).template.overrides
    asked = [
        launch.table.wording.definitions.get(label),
        [launch.plan.options.get(name) or None for name in _ROW_OPTIONS],
        {name: value for name, value in overrides.items() if name not in INCIDENTAL},
        len({job.args.hparams_seed for job in launch.jobs_by_label[label]}),
    ]
    return json.dumps(asked, sort_keys=True)


def _latex_of(row: PlannedRow, table: PlannedTable) -> tuple[str, str] | None:
    """Returns a row's label in the recipe and its `latex_label`, if it has one."""
    label = labels.without_varied(row.label, row.varied)
    return (label, table.wording.latex_labels[label]) if label in table.wording.latex_labels else None


def _recipe_notes(latest: _TableLaunch, target_count: int, departures: Sequence[str]) -> list[Note]:
    """Returns the caveats on what was launched, and the recipe's own remark."""
    planned, notes = latest.table, []
    domain_count = len(planned.environments)
    if target_count < domain_count and not latest.target_sets:
        verb = "was" if target_count == 1 else "were"
        notes.append(f"Only {target_count} of the {domain_count} targets {verb} launched, so there is no average.")
    if departures and planned.quoted:
        notes.append(
            f"Differs from the paper: {'; '.join(departures)}. These figures are no reproduction of the paper's."
        )
    elif departures:
        notes.append(f"Differs from the recipe: {'; '.join(departures)}.")
    if planned.remark:
        notes.append(planned.remark)
    return [caveat(text) for text in notes]


def _fill_commands(sweep: StoredSweep, launches: Sequence[_TableLaunch], table: TableSpec) -> list[str]:
    """Returns the commands that complete a table, if it turns out to be incomplete."""
    commands = []
    planned = {job.folder for launch in launches for job in launch.jobs}
    missing = {folder for folder in planned if _launch_would_run(sweep.runs.get(folder), table)}
    # The launch that trains the most goes first, so that one whose runs it covers needs no command.
    while missing:
        widest = max(launches, key=lambda launch: sum(job.folder in missing for job in launch.jobs))
        commands.append(launch_command(_options_to_fill(sweep, widest, table), sweep.folder))
        missing -= {job.folder for job in widest.jobs}
    if commands:
        return commands

    # A launch does not repeat a finished run, whatever its records lack.
    runs = [sweep.runs[job.folder] for launch in launches for job in launch.jobs]
    if any(run.finished and not run.counts for run in runs):
        return []
    # The launches are done, but asked for different cells. One launch of all rows and targets fills the rest.
    options = _options_to_fill(sweep, _with_most_trials(launches), table)
    return [launch_command(options | {"algorithms": None, "test_envs": None}, sweep.folder)]


def _options_to_fill(sweep: StoredSweep, launch: _TableLaunch, table: TableSpec) -> dict[str, Any]:
    """Returns a launch's options, changed so that halving and the derived runs select as the table does."""
    options = dict(launch.plan.options)
    if options.get("halving") or any(job.parents for job in launch.jobs):
        selecting = [job for job in launch.jobs if job.parents or options.get("halving")]
        runs = [sweep.runs[job.folder] for job in selecting if job.folder in sweep.runs]
        if metric_option(runs, table) or options.get("metric", table.metric.name) != table.metric.name:
            options["metric"] = table.metric.name
    if options.get("test_envs") and any(name.isdigit() for name in table.domains):
        options["test_envs"] = [f"index:{env}" for env in sorted(launch.targets)]
    # An earlier release let these rows be halved.
    if any(job.args.algorithm in (lineage.SOUP, lineage.ENSEMBLE) for job in launch.jobs):
        options.pop("halving", None)
    return options


def _launch_would_run(run: Run | None, table: TableSpec) -> bool:
    """Says whether launching a job again would do any work for a table, given the run that is in its folder."""
    if run is None:
        return True
    if run.finished:
        return run.header.lineage is not None and not run.counts
    if run.state is State.STOPPED:
        return run.header.metric != table.metric.name
    return run.state is not State.DIVERGED
