"""Runs to the rows of a table."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace

from domainbed_ext.reporting.load import REPEATED, LeftOut
from domainbed_ext.reporting.tables import controls, searches
from domainbed_ext.reporting.tables.table import Cell, Row
from domainbed_ext.runs import halving, selection
from domainbed_ext.runs.identity import Data
from domainbed_ext.runs.metrics import Metric
from domainbed_ext.runs.run import Run
from domainbed_ext.runs.selection import Choice
from domainbed_ext.runs.states import State
from domainbed_ext.sweeping.jobs import fold_choices

_FIRST = ("ERM", "CORAL")
_LAST = ("CMCL", "VAUE")


def group_by_data(runs: Iterable[Run]) -> list[list[Run]]:
    """Runs that say less of their data join the others only where there is no doubt whom."""
    exact = defaultdict(list)
    for run in runs:
        exact[run.header.identity.data].append(run)
    groups: dict[Data, list[Run]] = {}
    for data in sorted(exact, key=lambda data: (not data.content, not data.sizes, str(data))):
        same = [other for other in groups if other.same(data)]
        groups.setdefault(same[0] if len(same) == 1 else data, []).extend(exact[data])
    return list(groups.values())


def group_into_rows(runs: Iterable[Run]) -> list[list[Run]]:
    """Baselines first, and the two methods last. A run of the defaults is in each search that it belongs to."""
    ordered = sorted(runs, key=lambda run: not run.finished)
    firsts = _clusters([run for run in ordered if not run.header.args.hparams_seed])
    later = _clusters([run for run in ordered if run.header.args.hparams_seed])
    pairs = [(first, rest) for first in firsts for rest in later if first[0].setting.same_row(rest[0].setting)]
    paired = {id(cluster) for pair in pairs for cluster in pair}
    groups = [first + rest for first, rest in pairs] + [c for c in firsts + later if id(c) not in paired]

    def order(group: list[Run]) -> tuple[object, ...]:
        setting = group[0].setting
        place = _FIRST.index(setting.algorithm) if setting.algorithm in _FIRST else 2 + (setting.algorithm in _LAST)
        return place, setting.algorithm, len(group[-1].setting.chosen), repr(sorted(setting.values.items()))

    return [own for group in sorted(groups, key=order) for own in searches.split(group)]


def _clusters(runs: Sequence[Run]) -> list[list[Run]]:
    """A run joins a cluster only if it agrees with every kind of run in it."""
    kinds = defaultdict(list)
    for run in runs:
        setting = run.setting
        fixed = [item for item in setting.values.items() if item[0] not in (setting.drawn or ())]
        kinds[setting.algorithm, repr(fixed), setting.chosen, setting.drawn].append(run)
    clusters: list[list[list[Run]]] = []
    for kind in kinds.values():
        fitting = (c for c in clusters if all(kind[0].setting.same_row(other[0].setting) for other in c))
        if (cluster := next(fitting, None)) is None:
            clusters.append([kind])
        else:
            cluster.append(kind)
    return [[run for kind in cluster for run in kind] for cluster in clusters]


def without_repeats(runs: Sequence[Run], left_out: list[LeftOut]) -> list[Run]:
    """A row has one run for each target, trial and draw. The others are added to `left_out`."""
    places: dict[tuple[object, ...], Run] = {}
    repeats = set()
    for run in sorted((run for run in runs if run.counts), key=lambda run: run.folder.name):
        identity = run.header.identity
        first = places.setdefault((identity.test_envs, identity.trial_seed, identity.hparams_seed), run)
        if first is not run:
            repeats.add(run)
            differing = ", ".join(run.setting.differences(first.setting))
            detail = f"same setting, trial and sample as {first.folder.name}"
            detail += f", but for its {differing}" if differing else "; vary --trial_seed"
            left_out.append(LeftOut(run.folder.name, REPEATED, detail))
    return [run for run in runs if run not in repeats]


def make_row(
    label: str,
    runs: list[Run],
    rule: selection.Rule,
    metric: Metric,
    domains: int,
    targets: Collection[int] | None = None,
    together: bool = False,
    folds: int | None = None,
) -> Row:
    """Each of `targets` (by default all) as the one held-out domain, or held out `together`, or with its fold."""
    held_out = {env: frozenset([env]) for env in (range(domains) if targets is None else targets)}
    if together or folds:
        held_out = {
            env: frozenset(fold_choices(domains, folds)[env % folds] if folds else held_out) for env in held_out
        }
    blank = frozenset(range(domains)) - held_out.keys()
    blank |= {domains} if blank and not together else set()
    stopped = {run: run.records[-1]["step"] + 1 for run in runs if run.state is State.STOPPED and run.records}
    return _ranked(
        Row(label, [], blank=blank, runs=runs, metric=metric, stopped=stopped, held_out=held_out), rule, domains
    )


def _ranked(row: Row, rule: selection.Rule, domains: int) -> Row:
    counted = [run for run in row.runs if run.counts and run not in row.stopped]
    rankings = [
        selection.rank(counted, rule, env, row.metric, row.held_out[env]) if env in row.held_out else {}
        for env in range(domains)
    ]
    return replace(row, cells=_cells(rankings, row.blank, row.metric), rankings=rankings)


def _cells(rankings: Sequence[dict[int, list[Choice]]], blank: frozenset[int], metric: Metric) -> list[Cell | None]:
    cells = [Cell.of([metric.in_tables(choices[0].test) for choices in ranking.values()]) for ranking in rankings]
    means = [cell.mean for cell in cells if cell]
    # An average over some of the domains is not the dataset's.
    return [
        *cells,
        Cell(statistics.fmean(means)) if len(means) == len(cells) - len(blank) and len(cells) not in blank else None,
    ]


def rescored(row: Row, score: Callable[[Choice, int], Choice]) -> Row:
    """With another test score for the run that each cell selected."""
    rankings = [
        {trial: [score(best, target), *rest] for trial, (best, *rest) in ranking.items()}
        for target, ranking in enumerate(row.rankings)
    ]
    return replace(row, cells=_cells(rankings, row.blank, row.metric), rankings=rankings)


def is_incomplete(row: Row, trials: int) -> bool:
    """Whether a cell lacks a trial, or a trial lacks a draw."""
    scored = {column: ranking for column, ranking in enumerate(row.rankings) if column not in row.blank}
    return any(
        len(ranking) < trials
        or any(len(own) + len(row.stopped_in(column, trial)) < row.draws for trial, own in ranking.items())
        for column, ranking in scored.items()
    )


def with_halving_replayed(rows: Sequence[Row], rule: selection.Rule) -> list[Row]:
    """After each row of a whole search, the row that `sweep launch --halving` would have given."""
    found = []
    for row in rows:
        found.append(row)
        cells: dict[object, dict[int, Run | None]] = defaultdict(dict)
        for run in row.runs:
            cells[run.header.identity.test_envs, run.header.args.trial_seed][run.header.args.hparams_seed] = run
        if row.draws < 2 or row.stopped or not row.shown or not (info := row.shown[0].header.info):
            continue
        stopped: dict[Run, int] = {}
        for runs in cells.values():
            rungs = halving.rungs(len(runs), info.steps, info.checkpoint_freq or info.steps)
            diverged = [sample for sample, run in runs.items() if run and run.state is State.DIVERGED]
            dropped = halving.decide(runs, rungs, row.metric, diverged).stopped
            stopped |= {own: step + 1 for sample, step in dropped.items() if (own := runs[sample])}
        found.append(_ranked(replace(row, label=f"{row.label}, halved", stopped=stopped), rule, len(row.rankings)))
    return found


def compare_with_controls(rows: Sequence[Row]) -> None:
    measured = [row for row in rows if row.trial_averages]
    # One that has the method's style too is the closer control.
    erm = [row for row in measured if row.algorithm == "ERM"]
    erm.sort(key=lambda row: row.runs[0].setting.values.get("style", "none") == "none")
    for row in measured:
        matching = (
            other
            for other in erm
            if other.blank == row.blank
            and bool(other.stopped) == bool(row.stopped)
            and controls.matches(row.runs, other.runs)
        )
        if row.algorithm != "ERM" and not row.is_derived and (control := next(matching, None)):
            row.against_control = difference(row, control)
            row.shared_with_control = controls.shared(control.runs[-1].setting)


def difference(row: Row, other: Row) -> controls.Difference | None:
    """Returns the mean difference over the trials that both rows have, with an interval if those are several."""
    return controls.paired_difference(row.trial_averages, other.trial_averages, other.label)
