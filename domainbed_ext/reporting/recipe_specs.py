"""Describes a recipe's tables: the runs that its launches asked for, and the paper's figures below them."""

import csv
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from domainbed_ext.reporting import grouping, labels
from domainbed_ext.reporting.fill_commands import launch_command, metric_option
from domainbed_ext.reporting.load import LeftOut, StoredSweep
from domainbed_ext.reporting.tables.note import Note, caveat
from domainbed_ext.reporting.tables.spec import RowSpec, TableSpec
from domainbed_ext.runs import lineage
from domainbed_ext.runs.metrics import get_metric
from domainbed_ext.runs.run import Run
from domainbed_ext.runs.selection import TRAINING_DOMAIN
from domainbed_ext.runs.storage.states import State
from domainbed_ext.sweeping.jobs import Job
from domainbed_ext.sweeping.planning import recipes
from domainbed_ext.sweeping.planning.plans import Plan, PlannedTable


@dataclass
class _TableLaunch:
    """What one launch of a recipe asked for in one of its tables."""

    plan: Plan
    table: PlannedTable

    def __post_init__(self) -> None:
        self.jobs_by_label = {row.label: [self.plan.jobs[place] for place in row.jobs] for row in self.table.rows}
        self.settings_by_label = {row.label: row.setting for row in self.table.rows if row.setting}
        self.jobs: list[Job] = [job for jobs in self.jobs_by_label.values() for job in jobs]
        held_out = {tuple(job.args.test_envs) for job in self.jobs}
        self.targets = {env for envs in held_out for env in envs}
        # The sets of targets that are held out at once: one, or with --single_source one for each source.
        self.target_sets = [] if self.plan.folds else sorted((envs for envs in held_out if len(envs) > 1), reverse=True)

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
            if setting and later_setting and not setting.same_row(later_setting):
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
    for current, *earlier_versions in _table_versions(plans):
        spec = _describe_table(sweep, current, repeats)
        commands = _fill_commands(sweep, current, spec)
        for row in spec.rows:
            row.fill_commands = commands
        if earlier_versions:
            spec.title += " (current)"
        specs.append(spec)

        for place, launches in enumerate(earlier_versions):
            spec = _describe_table(sweep, launches, repeats)
            number = len(earlier_versions) - place
            spec.title += " (an earlier launch)" if len(earlier_versions) == 1 else f" (earlier launch {number})"
            comparisons = (launch.differences(later) for launch in launches for later in current)
            differences = next(filter(None, comparisons))
            spec.notes.append(caveat("This is not the current table. Against that of the latest launch:", differences))
            specs.append(spec)
    return specs, repeats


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
        quoted=_read_quoted(planned.quoted) if planned.quoted else {},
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
    planned_rows = {row.label: row for launch in launches for row in launch.table.rows}
    rows = []
    for planned in planned_rows.values():
        jobs = [job for launch in launches for job in launch.jobs_by_label.get(planned.label, [])]
        if not jobs:
            continue
        folders = list(dict.fromkeys(job.folder for job in jobs))
        groups = grouping.group_into_rows(sweep.runs[name] for name in folders if name in sweep.runs)
        # A row that has no run yet is shown all the same.
        for group in groups or [[]]:
            label = planned.label
            if len(groups) > 1:
                label += f" ({', '.join(labels.notable_settings(group, groups))})"
            runs, row_repeats = grouping.separate_repeats(group, preferred=folders)
            repeats += row_repeats
            for row_targets in target_sets or [tuple(sorted(targets))]:
                row = RowSpec(label, runs, row_targets, together=bool(target_sets))
                if len(target_sets) > 1:
                    row.label = labels.with_sources(label, domains, row_targets)
                row.quoted_as, row.varied = planned.quoted_as, planned.varied
                rows.append(row)
    return rows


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
    unfinished = [
        launch
        for launch in launches
        if any(_launch_would_run(sweep.runs.get(job.folder), table) for job in launch.jobs)
    ]
    if unfinished:
        return [launch_command(_options_to_fill(sweep, launch, table), sweep.folder) for launch in unfinished]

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


def _read_quoted(name: str) -> dict[str, list[float | None]]:
    """Reads a paper's table, which has a line for each method, with a figure for each domain and their average."""
    _, *lines = csv.reader(recipes.quoted_path(name).read_text(encoding="utf-8").splitlines())
    return {method: [float(figure) if figure else None for figure in figures] for method, *figures in lines}
