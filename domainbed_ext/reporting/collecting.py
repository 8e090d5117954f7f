"""A sweep's folder to a report: the recipes' tables, and DomainBed's tables for all other runs."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from domainbed_ext import datasets
from domainbed_ext.errors import UnknownName, UserError
from domainbed_ext.reporting import notes, recipe_tables, rows, selection
from domainbed_ext.reporting.runs import Run, load_runs
from domainbed_ext.reporting.selection import LEAVE_ONE_OUT, ORACLE, TRAINING_DOMAIN, Rule
from domainbed_ext.reporting.table import Cell, Report, Row, Table
from domainbed_ext.sweeping import plans


def collect(sweep_dir: Path, recipe: str | None = None, plain: bool = False) -> Report:
    """`recipe` keeps one recipe's tables; `plain` tabulates all runs as if no recipe had launched them."""
    runs, left_out = load_runs(sweep_dir)
    launched = [] if plain else [plan for plan in plans.load_all(sweep_dir) if plan.recipe]
    if recipe is not None:
        names = [str(plan.recipe) for plan in launched]
        if Path(recipe).stem not in names:
            raise UnknownName(f"recipe in {sweep_dir}", recipe, names)
        launched = [plan for plan in launched if plan.recipe == Path(recipe).stem]
    if not (runs or left_out or launched):
        raise UserError(f"{sweep_dir} holds no runs: none of its folders has a results.jsonl.")
    tables = [recipe_tables.make_table(plan, table, runs, sweep_dir) for plan in launched for table in plan.tables]
    if recipe is None:
        shown = {run.folder for table in tables for row in table.rows for run in row.runs}
        tables += _plain_tables([run for run in runs if run.folder not in shown], sweep_dir)
    if not (tables or left_out):
        raise UserError(f"The runs in {sweep_dir} hold out no domain, so there is no test accuracy to tabulate.")
    finished = [run for run in runs if run.problem is None]
    return Report(sum(len(run.records) for run in finished), len(finished), tables, left_out)


def _plain_tables(runs: Sequence[Run], sweep_dir: Path) -> list[Table]:
    by_data = defaultdict(list)
    for run in runs:
        if run.header.args.test_envs:
            name = run.header.args.dataset
            place = datasets.DATASETS.index(name) if name in datasets.DATASETS else len(datasets.DATASETS)
            by_data[run.protocol, place, run.header.title, run.environments].append(run)
    tables = []
    for protocol in ("domainbed", "official"):
        grouped = [rows.group_into_rows(by_data[key]) for key in sorted(by_data) if key[0] == protocol]
        one_target = [
            [group for group in groups if any(len(run.header.args.test_envs) == 1 for run in group)]
            for groups in grouped
        ]
        for rule in selection.RULES:
            per_dataset = [_dataset_table(groups, rule, sweep_dir) for groups in one_target if groups]
            tables += per_dataset
            if filled := [table for table in per_dataset if table.rows]:
                tables.append(_averages_table(filled))
        tables += [table for groups in grouped if (table := _several_targets_table(groups)).rows]
    return tables


def _dataset_table(groups: list[list[Run]], rule: Rule, sweep_dir: Path) -> Table:
    example = groups[0][0]
    domains = len(example.environments)
    title = f"Dataset: {example.header.title}, model selection method: {rule.name}"
    table = Table(title, [*example.environments, "Avg"], [], example.protocol, rule.name)
    if rule is ORACLE and example.protocol == "official":
        table.notes.append(
            "No such table under the official split, where the target's validation images are test images."
        )
        return table
    labels, shared = notes.distinguishing_labels(groups)
    made = [rows.make_row(label, group, rule, domains) for label, group in zip(labels, groups, strict=True)]
    if rule is LEAVE_ONE_OUT and not any(len(run.header.args.test_envs) == 2 for group in groups for run in group):
        needs = "This table needs the runs that hold out each pair of domains"
        possible = any(_can_hold_out_pairs(row, domains) for row in made)
        table.notes.append(
            f"{needs}: launch without --single_test_envs."
            if possible
            else f"{needs}, which would leave too few sources."
        )
        return table

    table.rows = made
    rows.compare_with_controls(made)
    table.notes = notes.describe(table)
    if shared:
        table.notes.append(f"All rows: {', '.join(shared)}.")
    trial_seeds = {run.header.args.trial_seed for group in groups for run in group}
    for row in made:
        if rule is LEAVE_ONE_OUT and not _can_hold_out_pairs(row, domains):
            table.notes.append(
                f"{row.label} cannot fill this table: holding out two domains leaves it too few sources."
            )
        elif rows.is_incomplete(row, len(trial_seeds)):
            table.commands.append(notes.fill_command(row.runs, max(trial_seeds) + 1, sweep_dir, rule is LEAVE_ONE_OUT))
    return table


def _can_hold_out_pairs(row: Row, domains: int) -> bool:
    return domains - 2 >= row.runs[0].header.info.get("min_sources", 1)


def _averages_table(tables: Sequence[Table]) -> Table:
    found: dict[tuple[str, object], list[Cell | None]] = {}
    for column, table in enumerate(tables):
        for row in table.rows:
            header = row.runs[0].header
            # Datasets have their own usual lengths and backbones; what was asked for must be the same.
            asked = row.runs[0].row_key.setting._replace(title="", steps=header.args.steps or 0)
            found.setdefault((row.label, asked), [None] * len(tables))[column] = Cell.of(row.trial_averages.values())
    titles = [table.rows[0].runs[0].header.title for table in tables]
    made = []
    for (label, _), cells in found.items():
        if sum(other == label for other, _ in found) > 1:
            label += f" (as set for {', '.join(title for title, cell in zip(titles, cells, strict=True) if cell)})"
        means = [cell.mean for cell in cells if cell]
        made.append(Row(label, [*cells, Cell(statistics.fmean(means)) if len(means) == len(cells) else None]))
    first = tables[0]
    note = (
        f"Protocol: {notes.PROTOCOLS[first.protocol]}. Each cell is over the trials that have every domain; "
        "backbones, steps and trials are as under each dataset's table."
    )
    said = [note]
    if warned := [title for title, table in zip(titles, tables, strict=True) if notes.has_warning(table)]:
        said.append(f"{notes.WARNING} the warnings under the table of {' and of '.join(warned)} hold here too.")
    title = f"Averages, model selection method: {first.rule}"
    return Table(title, [*titles, "Avg"], made, first.protocol, first.rule, said)


def _several_targets_table(groups: list[list[Run]]) -> Table:
    """Runs with several targets that are there for their own sake, and not for leave-one-domain-out."""
    example = groups[0][0]
    names = example.environments
    title = f"Dataset: {example.header.title}, several targets at once, model selection method: {TRAINING_DOMAIN.name}"
    table = Table(title, [*names, "Avg"], [], example.protocol, TRAINING_DOMAIN.name, ranked=False)
    for label, group in zip(notes.distinguishing_labels(groups)[0], groups, strict=True):
        held_out = sorted({tuple(sorted(run.header.args.test_envs)) for run in group})
        for targets in held_out:
            if len(targets) > 2 or all(len(other) > 1 for other in held_out):
                sources = ", ".join(name for env, name in enumerate(names) if env not in targets)
                table.rows.append(
                    rows.make_row(
                        f"{label}, trained on {sources}", group, TRAINING_DOMAIN, len(names), frozenset(targets)
                    )
                )
    rows.compare_with_controls(table.rows)
    table.notes = notes.describe(table)
    return table
