"""DomainBed's tables: one for each dataset and selection rule, and the averages over datasets."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from domainbed_ext import datasets
from domainbed_ext.reporting import load
from domainbed_ext.reporting.load import LeftOut
from domainbed_ext.reporting.tables import cautions, fill_commands, labels, notes, rows, searches
from domainbed_ext.reporting.tables.presentation import Presentation
from domainbed_ext.reporting.tables.table import Cell, Row, Table, with_items
from domainbed_ext.runs.metrics import Metric
from domainbed_ext.runs.run import Run
from domainbed_ext.runs.selection import LEAVE_ONE_OUT, ORACLE, RULES, TRAINING_DOMAIN, Rule


@dataclass
class _OnOneData:
    """The runs of one protocol on one version of a dataset, by row."""

    title: str
    protocol: str
    environments: tuple[str, ...]
    groups: list[list[Run]]
    notes: list[str] = field(default_factory=list)
    # Whether another version has taken its place, so that no launch would add to it.
    outdated: bool = False


def make_tables(
    runs: Sequence[Run],
    recency: Mapping[str, float],
    metric: Metric,
    sweep_dir: Path,
    left_out: list[LeftOut],
    look: Presentation,
) -> list[Table]:
    """`recency` has the time of each folder's latest launch. Repeated runs are added to `left_out`."""
    found = _by_data(runs, recency, left_out)
    tables = []
    for protocol in notes.PROTOCOLS:
        own = [data for data in found if data.protocol == protocol]
        # Only the models that training-domain validation selects are kept.
        for rule in [TRAINING_DOMAIN] if look.rescoring else RULES:
            made = [(data, table) for data in own if (table := _dataset_table(data, rule, metric, sweep_dir, look))]
            tables += [table for _, table in made]
            # Versions of one dataset are not several datasets.
            if filled := [(data.title, table) for data, table in made if table.rows and not data.notes]:
                tables.append(_averages_table(dict(filled)))
        for data in own:
            counts = sorted({count for group in data.groups for run in group for count in run.folds})
            tables += [_folds_table(data, count, metric, sweep_dir, look) for count in counts]
        tables += [table for data in own if (table := _several_targets_table(data, metric, look)).rows]
    return tables


def _by_data(runs: Sequence[Run], recency: Mapping[str, float], left_out: list[LeftOut]) -> list[_OnOneData]:
    by_name = defaultdict(list)
    for run in runs:
        name, names = run.header.args.dataset, load.environments(run)
        if run.header.args.test_envs and all(0 <= env < len(names) for env in run.header.args.test_envs):
            place = datasets.DATASETS.index(name) if name in datasets.DATASETS else len(datasets.DATASETS)
            by_name[run.header.protocol, place, name, names].append(run)
    versions = defaultdict(list)
    for (protocol, place, _, names), same_name in sorted(by_name.items()):
        for same_data in rows.group_by_data(same_name):
            groups = [rows.without_repeats(group, left_out) for group in rows.group_into_rows(same_data)]
            latest = max(same_data, key=lambda run: recency.get(run.folder.name, 0))
            made = _OnOneData(latest.header.title, protocol, names, groups)
            versions[protocol, place, made.title].append((recency.get(latest.folder.name, 0), latest, made))
    found = []
    for key in sorted(versions):
        ordered = sorted(versions[key], key=lambda version: -version[0])
        seen = [f"{notes.data_of(run)}, in {run.header.args.data_dir}" for _, run, _ in ordered]
        for launched, run, made in ordered:
            if len(ordered) > 1:
                newest, newest_run, _ = ordered[0]
                made.outdated = launched < newest and run.header.args.data_dir == newest_run.header.args.data_dir
                made.title += (
                    f" [data {run.header.identity.data}{', the latest' * (launched == newest > ordered[1][0])}]"
                )
                made.notes = [
                    with_items(f"{cautions.WARNING} runs here saw different data, each with its own table:", seen)
                ]
            found.append(made)
    return found


def _dataset_table(data: _OnOneData, rule: Rule, metric: Metric, sweep_dir: Path, look: Presentation) -> Table | None:
    groups = [g for g in data.groups if any(len(run.header.args.test_envs) == 1 and not run.folds for run in g)]
    if not groups:
        return None
    domains, title = len(data.environments), f"Dataset: {data.title}, model selection method: {rule.name}"
    table = Table(title, [*data.environments, "Avg"], [], data.protocol, rule.name, metric)
    if rule is ORACLE and data.protocol == "official":
        table.notes = ["No such table under the official split, where the target's validation images are test images."]
        return table
    if rule is LEAVE_ONE_OUT and not any(len(run.header.args.test_envs) == 2 for group in groups for run in group):
        possible = any(_can_hold_out_pairs(group[0], domains) for group in groups)
        ending = ": launch without --single_test_envs." if possible else ", which would leave too few sources."
        table.notes = [f"This table needs the runs that hold out each pair of domains{ending}"]
        return table

    names, shared = labels.distinguishing_labels(groups)
    table.rows = [rows.make_row(name, group, rule, metric, domains) for name, group in zip(names, groups, strict=True)]
    _finish(table, data, shared, look)
    trial_seeds = {run.header.args.trial_seed for group in groups for run in group}
    for row in table.rows:
        if rule is LEAVE_ONE_OUT and not _can_hold_out_pairs(row.runs[0], domains):
            table.notes.append(
                f"{row.label} cannot fill this table: holding out two domains leaves it too few sources."
            )
            continue
        # A launch does not repeat a finished run, whatever its records lack.
        fillable = not data.outdated and all(run.counts or not run.finished for run in row.runs)
        fillable &= not row.is_derived and searches.name_of(row.runs, groups) in (None, searches.LATEST)
        if fillable and rows.is_incomplete(row, len(trial_seeds)):
            table.commands.append(
                fill_commands.fill_command(row.runs, max(trial_seeds) + 1, sweep_dir, rule is LEAVE_ONE_OUT)
            )
    return table


def _finish(table: Table, data: _OnOneData, shared: Sequence[str], look: Presentation) -> None:
    table.rows = look.compared(table, table.rows, next(rule for rule in RULES if rule.name == table.rule))
    look.arrange(table)
    table.notes = notes.describe(table) + data.notes + [f"All rows: {', '.join(shared)}."] * bool(shared)


def _can_hold_out_pairs(run: Run, domains: int) -> bool:
    return domains - 2 >= (run.header.info.min_sources if run.header.info else 1)


def _averages_table(tables: Mapping[str, Table]) -> Table:
    found: dict[tuple[str, object], list[Cell | None]] = {}
    for column, table in enumerate(tables.values()):
        for row in table.rows:
            # Datasets have their own usual lengths and backbones; what was asked for must be the same.
            setting, args = row.runs[-1].setting, row.runs[-1].header.args
            asked = sorted((name, setting.values[name]) for name in setting.chosen), args.steps, args.holdout_fraction
            cells = found.setdefault((row.label, repr([*asked, row.draws])), [None] * len(tables))
            cells[column] = Cell.of(row.trial_averages.values())
    made = []
    for (label, _), cells in found.items():
        if sum(other == label for other, _ in found) > 1:
            label += f" (as set for {', '.join(title for title, cell in zip(tables, cells, strict=True) if cell)})"
        means = [cell.mean for cell in cells if cell]
        made.append(Row(label, [*cells, Cell(statistics.fmean(means)) if len(means) == len(cells) else None]))
    first = next(iter(tables.values()))
    said = [
        f"Each cell is the mean {first.metric.heading} over the trials that have every domain. Splits, backbones, "
        "steps and trials are as under each dataset's table."
    ]
    if warned := [title for title, table in tables.items() if cautions.has_warning(table)]:
        said.append(f"{cautions.WARNING} the warnings under the table of {' and of '.join(warned)} hold here too.")
    title = f"Averages, model selection method: {first.rule}"
    return Table(title, [*tables, "Avg"], made, first.protocol, first.rule, first.metric, said)


def _folds_table(data: _OnOneData, folds: int, metric: Metric, sweep_dir: Path, look: Presentation) -> Table:
    names, rule = data.environments, TRAINING_DOMAIN
    title = f"Dataset: {data.title}, {folds} folds, model selection method: {rule.name}"
    table = Table(title, [*names, "Avg"], [], data.protocol, rule.name, metric, folds=folds)
    groups = [own for group in data.groups if (own := [run for run in group if folds in run.folds])]
    row_labels, shared = labels.distinguishing_labels(groups)
    for label, group in zip(row_labels, groups, strict=True):
        table.rows.append(rows.make_row(label, group, rule, metric, len(names), folds=folds))
    _finish(table, data, shared, look)
    trials = 1 + max(run.header.args.trial_seed for group in groups for run in group)
    for row in (row for row in table.rows if not row.is_derived and rows.is_incomplete(row, trials)):
        table.commands.append(fill_commands.fill_command(row.runs, trials, sweep_dir, pairs=False, folds=folds))
    return table


def _several_targets_table(data: _OnOneData, metric: Metric, look: Presentation) -> Table:
    """Runs with several targets that are there for their own sake, and not for leave-one-domain-out."""
    names, rule = data.environments, TRAINING_DOMAIN
    title = f"Dataset: {data.title}, several targets at once, model selection method: {rule.name}"
    table = Table(title, [*names, "Avg"], [], data.protocol, rule.name, metric, ranked=False)
    row_labels, shared = labels.distinguishing_labels(data.groups)
    for label, group in zip(row_labels, data.groups, strict=True):
        held_out = sorted({run.header.identity.test_envs for run in group if not run.folds or run.single_source})
        for targets in held_out[::-1] if any(run.single_source for run in group) else held_out:
            asked = any(run.single_source for run in group if run.header.identity.test_envs == targets)
            if len(targets) > 2 or (asked and len(targets) > 1) or all(len(other) > 1 for other in held_out):
                own = labels.with_sources(label, names, targets)
                table.rows.append(rows.make_row(own, group, rule, metric, len(names), targets, together=True))
    _finish(table, data, shared, look)
    return table
