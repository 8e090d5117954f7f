"""Runs to the rows of a table."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence

from domainbed_ext.reporting import controls, selection
from domainbed_ext.reporting.runs import RowKey, Run
from domainbed_ext.reporting.table import Cell, Row

_FIRST = ("ERM", "CORAL")
_LAST = ("CMCL", "VAUE")


def group_into_rows(runs: Iterable[Run]) -> list[list[Run]]:
    """Baselines first, and the two methods last."""
    groups: dict[RowKey, list[Run]] = defaultdict(list)
    for run in runs:
        groups[run.row_key].append(run)

    def order(key: RowKey) -> tuple[object, ...]:
        name = key.setting.algorithm
        return (
            _FIRST.index(name) if name in _FIRST else 2 + (name in _LAST),
            name,
            len(key.setting.overrides),
            repr(key),
        )

    return [groups[key] for key in sorted(groups, key=order)]


def make_row(
    label: str, runs: list[Run], rule: selection.Rule, domains: int, held_out: frozenset[int] | None = None
) -> Row:
    """Each domain as the one target, or with `held_out` the targets of runs that hold out just those."""
    blank = frozenset(range(domains)) - held_out if held_out else frozenset()
    rankings = [{} if target in blank else selection.rank(runs, rule, target, held_out) for target in range(domains)]
    cells = [Cell.of([100 * choices[0].test for choices in ranking.values()]) for ranking in rankings]
    means = [cell.mean for cell in cells if cell]
    # An average over some of the domains is not the dataset's.
    average = Cell(statistics.fmean(means)) if len(means) == domains - len(blank) else None
    return Row(label, [*cells, average], blank=blank, runs=runs, rankings=rankings)


def is_incomplete(row: Row, trials: int) -> bool:
    """Whether a cell lacks a trial, or a trial lacks a draw."""
    draws = len({run.header.args.hparams_seed for run in row.runs})
    scored = [ranking for column, ranking in enumerate(row.rankings) if column not in row.blank]
    return any(len(r) < trials or any(len(choices) < draws for choices in r.values()) for r in scored)


def compare_with_controls(rows: Sequence[Row]) -> None:
    measured = [row for row in rows if row.runs and row.cells[-1]]
    erm = [(row, _signatures(row)) for row in measured if row.runs[0].header.args.algorithm == "ERM"]
    for row in measured:
        if row.runs[0].header.args.algorithm == "ERM":
            continue
        own = _signatures(row)
        for control, theirs in erm:
            trials = own.keys() & theirs.keys()
            if trials and control.blank == row.blank and all(own[trial] == theirs[trial] for trial in trials):
                row.against_control = controls.paired_difference(
                    row.trial_averages, control.trial_averages, control.label
                )
                break


def _signatures(row: Row) -> dict[int, dict[int, object]]:
    """By trial and draw: a control must have had the same search, too."""
    found: dict[int, dict[int, object]] = defaultdict(dict)
    for run in row.runs:
        args = run.header.args
        if run.problem is None and args.hparams_seed not in found[args.trial_seed]:
            found[args.trial_seed][args.hparams_seed] = (run.row_key.backbone, controls.training_signature(run.header))
    return found
