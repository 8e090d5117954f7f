"""A recipe's table: the measured rows, then the paper's, marked as quoted."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from domainbed_ext.reporting import notes, rows, selection
from domainbed_ext.reporting.runs import Run
from domainbed_ext.reporting.table import Cell, Row, Table
from domainbed_ext.sweeping import recipes
from domainbed_ext.sweeping.plans import Plan, PlannedTable
from domainbed_ext.training.arguments import TrainArgs


def make_table(plan: Plan, planned: PlannedTable, runs: Sequence[Run], sweep_dir: Path) -> Table:
    rule = selection.TRAINING_DOMAIN
    quoted = read_quoted(planned.quoted) if planned.quoted else []
    paper_averages = {row.label: row.cells[-1] for row in quoted}
    held_out = {frozenset(job.args.test_envs) for job in plan.jobs}
    fixed = next(iter(held_out)) if len(held_out) == 1 else None
    measured = []
    for wanted in planned.rows:
        own = [
            run
            for run in runs
            if run.row_key.setting == wanted.setting and list(run.environments) == planned.environments
        ]
        groups = rows.group_into_rows(own) or [[]]
        for group in groups:
            label = f"{wanted.label} ({group[0].row_key.backbone})" if len(groups) > 1 else wanted.label
            row = rows.make_row(label, group, rule, len(planned.environments), fixed)
            row.varied = wanted.varied
            ours, paper = row.cells[-1], paper_averages.get(wanted.quoted_as or "")
            if ours and paper and not row.blank:
                row.against_paper = ours.mean - paper.mean
            measured.append(row)
    rows.compare_with_controls(measured)

    first = planned.rows[0].setting
    protocol = TrainArgs(hparams=first.overrides).overrides.get("split", "domainbed")
    table = Table(
        f"{planned.title}; dataset: {first.title}",
        [*planned.environments, "Avg"],
        measured + quoted,
        protocol,
        rule.name,
    )
    table.notes = notes.describe(table)
    if planned.departures:
        source = "the paper" if planned.quoted else "the recipe"
        verdict = " These figures are no reproduction of the paper's." if planned.quoted else ""
        table.notes.append(f"Differs from {source}: {'; '.join(planned.departures)}.{verdict}")
    if quoted:
        table.notes.append(_quotation_note(planned))
    if planned.remark:
        table.notes.append(planned.remark)
    trials = len({job.args.trial_seed for job in plan.jobs})
    if any(rows.is_incomplete(row, trials) for row in measured):
        table.commands.append(notes.launch_command(plan.flags, sweep_dir))
    return table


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
    renamed = [f" {row.label} is compared with {row.quoted_as}." for row in planned.rows if row.quoted_as != row.label]
    return (
        "Rows marked (quoted) are the paper's figures, and were not run here. vs. paper: our average minus the quoted "
        f"one.{''.join(renamed)}"
    )
