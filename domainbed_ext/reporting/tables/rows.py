"""Works out a row's figures from its runs."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from domainbed_ext.reporting.tables.spec import RowSpec, TableSpec
from domainbed_ext.reporting.tables.table import Cell, CellRanking, Row, mean_by_trial
from domainbed_ext.runs import halving, selection
from domainbed_ext.runs.metrics import Metric
from domainbed_ext.runs.run import Run
from domainbed_ext.runs.selection import Selection
from domainbed_ext.runs.storage.states import State
from domainbed_ext.sweeping.jobs import fold_choices
from domainbed_ext.sweeping.planning.quoted import QuotedRow


def measured_row(spec: RowSpec, table: TableSpec) -> Row:
    """Returns the row in which the table's selection rule has chosen a model for each target and trial."""
    domain_count = len(table.domains)
    blank = set(range(domain_count)).difference(spec.targets)
    # An average over some of the dataset's targets would be mistaken for the dataset's.
    if blank and not spec.together:
        blank.add(domain_count)
    held_out = {target: _held_out_with(target, spec, table) for target in sorted(spec.targets)}
    row = Row(spec, spec.label, table.metric, blank=frozenset(blank), held_out=held_out)
    if any(run.state is State.STOPPED for run in spec.runs):
        _apply_halving(row, table)
    return _select(row, table)


def quoted_row(quoted: QuotedRow, metric: Metric) -> Row:
    """Returns a row of a paper's figures."""
    cells = [Cell(*figure) if figure else None for figure in quoted.figures]
    blank = frozenset(column for column, cell in enumerate(cells) if cell is None)
    spec = RowSpec(quoted.label, latex=(quoted.label, quoted.latex_label) if quoted.latex_label else None)
    return Row(spec, quoted.label, metric, cells, blank, quoted=True)


def with_source_averages(rows: Sequence[Row]) -> list[Row]:
    """Returns the rows, followed by the average of each method that has rows for several single sources."""
    by_method = defaultdict(list)
    for row in rows:
        if row.spec.single_source_method:
            by_method[row.method_label].append(row)
    return [*rows, *(_source_average(parts) for parts in by_method.values() if len(parts) > 1)]


def _source_average(parts: Sequence[Row]) -> Row:
    """Returns the row that has each target's mean over all other domains as the source."""
    average = Row.mean_of(parts, f"{parts[0].method_label}, average over sources")
    average.label += average.samples_mark
    domain_count = len(parts[0].rankings)
    for target in range(domain_count):
        scores = [part.scores(target) for part in parts if target in part.held_out]
        has_every_source = len(scores) == domain_count - 1
        means_by_trial = mean_by_trial(scores).values() if has_every_source else ()
        average.cells.append(Cell.over_trials(means_by_trial, parts[0].is_untrained))
    means = [cell.mean for cell in average.cells if cell]
    average.cells.append(Cell(statistics.fmean(means)) if len(means) == domain_count else None)
    return average


def replay_halving(row: Row, table: TableSpec) -> Row | None:
    """Returns the row that `sweep launch --halving` would have given, or None unless this is a whole search of ours."""
    if row.sample_count < 2 or row.stopped or not row.ranked_runs or row.ranked_runs[0].header.is_foreign:
        return None
    stopped = {run: steps for search in _searches(row.runs) for run, steps in _halve(search, row.metric).items()}
    return _select(replace(row, label=f"{row.label}, halved", stopped=stopped), table)


def rescore(row: Row, score: Callable[[Selection, int], Selection]) -> Row:
    """Returns the row with a new test score for the model that each cell selected."""
    rankings = []
    for target, ranking in enumerate(row.rankings):
        rankings.append({trial: [score(best, target), *rest] for trial, (best, *rest) in ranking.items()})
    return _with_rankings(row, rankings)


def _searches(runs: Sequence[Run]) -> list[dict[int, Run]]:
    """Returns the runs of each target and trial, by their sample."""
    searches: dict[object, dict[int, Run]] = defaultdict(dict)
    for run in runs:
        identity = run.header.identity
        searches[identity.test_envs, identity.trial_seed][run.sample] = run
    return list(searches.values())


def _halve(search: dict[int, Run], metric: Metric) -> dict[Run, int]:
    """Returns the runs of a search that halving by this metric drops, each with the steps that it trains."""
    info = next(iter(search.values())).header.info
    rungs = halving.rungs(len(search), info.steps, info.checkpoint_freq or info.steps)
    diverged = [sample for sample, run in search.items() if run.state is State.DIVERGED]
    decision = halving.decide(search, rungs, metric, diverged)
    return {search[sample]: step + 1 for sample, step in decision.stopped.items()}


def _apply_halving(row: Row, table: TableSpec) -> None:
    """Marks the runs that halving stopped, and the searches in which it stopped a run that this table needs."""
    for search in _searches(row.runs):
        runs = search.values()
        stopped = {run: run.records[-1]["step"] + 1 for run in runs if run.state is State.STOPPED and run.records}
        if not stopped:
            continue
        is_decided = table.rule is selection.TRAINING_DOMAIN and all(run.has(row.metric.name) for run in runs)
        if is_decided and any(run.header.metric != row.metric.name for run in runs):
            dropped = _halve(search, row.metric)
            is_decided = all(run in dropped or run.state in (State.DONE, State.DIVERGED) for run in runs)
            stopped = dropped if is_decided else stopped
        row.stopped |= stopped
        if not is_decided:
            row.undecided.update(runs)


def _held_out_with(target: int, spec: RowSpec, table: TableSpec) -> frozenset[int]:
    """Returns the domains that a run must hold out to give a target's figure."""
    if table.folds:
        return next(frozenset(fold) for fold in fold_choices(len(table.domains), table.folds) if target in fold)
    return frozenset(spec.targets if spec.together else [target])


def _select(row: Row, table: TableSpec) -> Row:
    """Returns the row with its runs ranked for each target."""
    competing = [run for run in row.runs if run.counts and run not in row.stopped and run not in row.undecided]
    rankings: list[CellRanking] = [{} for _ in table.domains]
    for target, held_out in row.held_out.items():
        rankings[target] = selection.rank(competing, table.rule, target, row.metric, held_out)
    return _with_rankings(row, rankings)


def _with_rankings(row: Row, rankings: list[CellRanking]) -> Row:
    """Returns the row with these rankings, and with the cells that their winners give."""
    cells = []
    for ranking in rankings:
        scores = [row.metric.in_tables(choices[0].test) for choices in ranking.values()]
        cells.append(Cell.over_trials(scores, row.is_untrained))
    means = [cell.mean for cell in cells if cell]
    has_average = len(means) == len(row.held_out) and len(cells) not in row.blank
    cells.append(Cell(statistics.fmean(means)) if has_average else None)
    return replace(row, cells=cells, rankings=rankings)
