"""A recipe's tables: the runs that its launches asked for, then the paper's rows, marked as quoted."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from domainbed_ext.reporting.tables import fill_commands, labels, notes, rows, verdict
from domainbed_ext.reporting.tables.presentation import Presentation
from domainbed_ext.reporting.tables.table import Cell, Row, Table, with_items
from domainbed_ext.runs import selection
from domainbed_ext.runs.identity import Data, Setting
from domainbed_ext.runs.metrics import ACCURACY, Metric
from domainbed_ext.runs.run import Run
from domainbed_ext.runs.states import State
from domainbed_ext.sweeping.jobs import Job
from domainbed_ext.sweeping.planning import recipes
from domainbed_ext.sweeping.planning.plans import Plan, PlannedTable


@dataclass
class _Launch:
    """One launch's part in one table."""

    plan: Plan
    table: PlannedTable
    # By the rows' labels.
    jobs: dict[str, list[Job]]
    settings: dict[str, Setting]
    data: Data

    @classmethod
    def of(cls, plan: Plan, table: PlannedTable, runs: Mapping[str, Run]) -> "_Launch":
        jobs = {row.label: [plan.jobs[place] for place in row.jobs] for row in table.rows}
        # Format 1 planned no settings and no data, so there the runs tell.
        ran = {label: runs[job.folder] for label, own in jobs.items() for job in own[::-1] if job.folder in runs}
        settings = {label: run.setting for label, run in ran.items()}
        settings |= {row.label: row.setting for row in table.rows if row.setting}
        data = next((run.header.identity.data for run in ran.values()), Data()) if table.data == Data() else table.data
        return cls(plan, table, jobs, settings, data)

    @property
    def name(self) -> tuple[object, ...]:
        return self.plan.recipe, self.table.title, self.table.dataset

    @property
    def held_out(self) -> set[tuple[int, ...]]:
        return {tuple(job.args.test_envs) for jobs in self.jobs.values() for job in jobs}

    @property
    def together(self) -> list[tuple[int, ...]]:
        """The sets of targets that are held out at once: one, or with --single_source one for each source."""
        return sorted((envs for envs in self.held_out if len(envs) > 1 and not self.plan.folds), reverse=True)

    def differences(self, later: "_Launch") -> list[str]:
        """None where the later launch only adds trials, draws, targets or rows to this one's table."""
        found = [] if self.data.same(later.data) else [f"the data's fingerprint is {self.data}, not {later.data}"]
        if (self.together, self.table.environments) != (later.together, later.table.environments):
            found.append("other domains are held out together" if self.together != later.together else "the domains")
        if self.plan.folds != later.plan.folds:
            found.append(f"the number of folds is {self.plan.folds or 'none'}, not {later.plan.folds or 'none'}")
        for label, jobs in self.jobs.items():
            ours, theirs = self.settings.get(label), later.settings.get(label)
            if ours and theirs and not ours.same_row(theirs):
                found += ours.described(theirs, ours.differences(theirs)) or [f"the row {label} is another method"]
            elif jobs and label not in later.jobs and later.plan.launched:
                found.append(f"it has the row {label}")
        # Rows of format 1 that have no label in common show their settings in the departures alone.
        if (
            not (found or self.settings.keys() & later.settings.keys())
            and self.table.departures != later.table.departures
        ):
            found.append("its flags")
        return list(dict.fromkeys(found))


def make_tables(
    plans: Sequence[Plan], runs: Sequence[Run], metric: Metric, sweep_dir: Path, look: Presentation
) -> list[Table]:
    """`plans` go from the earliest to the latest. Of tables with one title, that of the latest launch is first."""
    by_folder = {run.folder.name: run for run in runs}
    versions: dict[tuple[object, ...], list[list[_Launch]]] = {}
    for plan in reversed(plans):
        for launch in (_Launch.of(plan, table, by_folder) for table in plan.tables):
            if any(launch.held_out):
                known = versions.setdefault(launch.name, [])
                same = next((v for v in known if not any(launch.differences(later) for later in v)), None)
                known.append([launch]) if same is None else same.append(launch)
    tables = []
    for known in sorted(versions.values(), key=lambda known: str(known[0][0].plan.recipe)):
        for place, launches in enumerate(known):
            table = _make_table(launches, by_folder, metric, sweep_dir, look)
            if place:
                differences = next(filter(None, (a.differences(b) for a in launches for b in known[0])))
                table.title += " (an earlier launch)" if len(known) == 2 else f" (earlier launch {len(known) - place})"
                table.notes.append(
                    with_items("This is not the current table. Against that of the latest launch:", differences)
                )
                table.commands = []
            elif len(known) > 1:
                table.title += " (current)"
            tables.append(table)
    return tables


def _make_table(
    launches: Sequence[_Launch], runs: Mapping[str, Run], metric: Metric, sweep_dir: Path, look: Presentation
) -> Table:
    latest, rule = launches[0], selection.TRAINING_DOMAIN
    planned, domains, folds = latest.table, len(latest.table.environments), latest.plan.folds
    quoted = (
        read_quoted(planned.quoted)
        if planned.quoted and metric.name == ACCURACY and not (look.rescoring or folds)
        else []
    )
    paper_averages = {row.label: row.cells[-1] for row in quoted}
    targets = {env for launch in launches for envs in launch.held_out for env in envs}
    wanted_rows = {row.label: row for launch in launches for row in launch.table.rows}
    measured = []
    for label, wanted in wanted_rows.items():
        folders = dict.fromkeys(job.folder for launch in launches for job in launch.jobs.get(label, []))
        groups = rows.group_into_rows(runs[name] for name in folders if name in runs)
        for group in groups or [[]] * bool(folders):
            own = f"{label} ({', '.join(labels.details_of(group, groups))})" if len(groups) > 1 else label
            for held_out in latest.together or [tuple(targets)]:
                named = labels.with_sources(own, planned.environments, held_out) if len(latest.together) > 1 else own
                measured.append(
                    rows.make_row(named, group, rule, metric, domains, held_out, bool(latest.together), folds)
                )
                measured[-1].varied = wanted.varied
                ours, paper = measured[-1].cells[-1], paper_averages.get(wanted.quoted_as or "")
                if ours and paper and not measured[-1].blank:
                    measured[-1].against_paper = ours.mean - paper.mean

    jobs = [job for launch in launches for own in launch.jobs.values() for job in own]
    title = f"{planned.title}; dataset: {jobs[0].title}"
    table = Table(title, [*planned.environments, "Avg"], [], planned.protocol, rule.name, metric, folds=folds)
    measured = look.compared(table, measured, rule)
    table.rows, table.ranked = measured + quoted, len(latest.together) < 2
    compared = measured  # --rows hides some, and must not narrow what the choice was made from
    look.arrange(table)
    measured, quoted = ([row for row in table.rows if row.quoted == kind] for kind in (False, True))
    table.notes = notes.describe(table)
    if len(targets) < domains and not latest.together:
        were = "was" if len(targets) == 1 else "were"
        table.notes.append(f"Only {len(targets)} of the {domains} targets {were} launched, so there is no average.")
    widest = max(launches, key=lambda launch: len({job.args.trial_seed for job in launch.plan.jobs}))
    if departures := widest.table.departures:
        source = "the paper" if planned.quoted else "the recipe"
        caution = " These figures are no reproduction of the paper's." if planned.quoted else ""
        table.notes.append(f"Differs from {source}: {'; '.join(departures)}.{caution}")
    table.notes += [_quotation_note(planned)] * bool(quoted) + [planned.remark or ""] * bool(planned.remark)
    trials = len({job.args.trial_seed for job in jobs})
    if any(rows.is_incomplete(row, trials) for row in measured):
        table.commands = _fill_commands(launches, widest, runs, sweep_dir)
    if planned.recommend and not look.rescoring:
        table.verdict = verdict.recommend(compared, not any(rows.is_incomplete(r, trials) for r in compared), sweep_dir)
    return table


def _fill_commands(launches: Sequence[_Launch], widest: _Launch, runs: Mapping[str, Run], sweep_dir: Path) -> list[str]:
    """The unfinished launches. If there is none they asked for different cells, and one launch of all is needed."""
    unfinished = [
        launch.plan.flags
        for launch in launches
        if any(
            job.folder not in runs or not _is_through(runs[job.folder]) for jobs in launch.jobs.values() for job in jobs
        )
    ]
    if not unfinished and any(not run.counts for run in runs.values() if run.finished):
        return []  # a launch does not repeat a finished run, whatever its records lack
    flags = unfinished or [fill_commands.without(widest.plan.flags, "algorithms", "test_envs")]
    return list(dict.fromkeys(fill_commands.launch_command(words, sweep_dir) for words in flags))


def _is_through(run: Run) -> bool:
    """Whether a launch would leave it alone."""
    return run.state is State.STOPPED or (run.finished and (run.counts or not run.header.lineage))


def read_quoted(name: str) -> list[Row]:
    figures = pd.read_csv(recipes.quoted_path(name), index_col="method")
    return [
        Row(
            str(method),
            [None if pd.isna(value) else Cell(float(value)) for value in values],
            quoted=True,
            blank=frozenset(column for column, value in enumerate(values) if pd.isna(value)),
        )
        for method, values in figures.iterrows()
    ]


def _quotation_note(planned: PlannedTable) -> str:
    renamed = [f" {r.label} is compared with {r.quoted_as}." for r in planned.rows if r.jobs and r.quoted_as != r.label]
    return (
        "Rows marked (quoted) are the paper's figures, and were not run here. vs. paper: our average minus the quoted "
        f"one.{''.join(renamed)}"
    )
