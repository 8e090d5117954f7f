"""A report made ready for a paper: rows chosen, ordered and renamed, a baseline, and columns of cost."""

import itertools
import re
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from domainbed_ext.errors import UnknownName, UserError
from domainbed_ext.reporting.tables import controls, labels
from domainbed_ext.reporting.tables.rows import compare_with_controls, difference, rescored, with_halving_replayed
from domainbed_ext.reporting.tables.table import Row, Table
from domainbed_ext.runs.header import UNKNOWN
from domainbed_ext.runs.run import Run
from domainbed_ext.runs.selection import TRAINING_DOMAIN, Choice, Rule


def _training_minutes(run: Run) -> float | None:
    """Returns the time of all steps, at the rate of those whose timing includes no start-up work on a GPU."""
    if not all(isinstance(record.get("step_time"), int | float) for record in run.records):
        return None
    ends = [-1, *(record["step"] for record in run.records)]
    spans = zip(run.records, itertools.pairwise(ends), strict=True)
    steady = [
        (record["step_time"], end - start) for record, (start, end) in spans if not record.get("includes_startup")
    ]
    return statistics.fmean(*zip(*steady, strict=True)) * (ends[-1] + 1) / 60 if steady else None


def _peak_memory(run: Run) -> float | None:
    for key in ("train_mem_gb", "mem_gb", "host_gb"):
        if peak := max((record[key] for record in run.records if isinstance(record.get(key), float)), default=0):
            return peak
    return None


def _parameters(run: Run) -> float | None:
    info = run.header.info
    return info.trained_parameters / 1e6 if info and info.trained_parameters else None


def _steps(run: Run) -> float | None:
    return run.header.lineage.parent_steps if run.header.lineage else run.steps


class Cost(NamedTuple):
    heading: str
    value_of: Callable[[Run], float | None]
    # Over a row's runs.
    summed_up: Callable[[list[float]], float]
    meaning: str


COSTS = {
    "time": Cost(
        "Training (min)",
        _training_minutes,
        statistics.fmean,
        "Time is the mean of a run, without scoring or compiling.",
    ),
    "memory": Cost(
        "Peak memory (GiB)",
        _peak_memory,
        max,
        "Memory is the greatest of any run: on the GPU, without the data kept there, or else in the process.",
    ),
    "parameters": Cost("Parameters (M)", _parameters, max, "Parameters are those that a run trains."),
    "steps": Cost("Steps per cell", _steps, sum, "Steps per cell are those of all runs behind one trial of one cell."),
}


class Rescoring(NamedTuple):
    name: str
    # A choice with the score of its model on those images, for a target.
    score: Callable[[Choice, int], Choice]


@dataclass
class Presentation:
    """Rows are named by their labels; a quoted one with " (quoted)" after it."""

    rows: Sequence[str] = ()
    rename: Mapping[str, str] = field(default_factory=dict)
    baseline: str | None = None
    columns: Sequence[str] = ()
    replay_halving: bool = False
    # Scores a row's selected models on other images than their targets'.
    rescoring: Rescoring | None = None

    def __post_init__(self) -> None:
        for name in set(self.columns) - COSTS.keys():
            raise UnknownName("column", name, COSTS)
        self.rows, self.baseline = [_respelled(name) for name in self.rows], self.baseline and _respelled(self.baseline)
        self.rename = {_respelled(name): label for name, label in self.rename.items()}
        self._seen: dict[str, None] = {}

    def compared(self, table: Table, measured: list[Row], rule: Rule) -> list[Row]:
        """The measured rows as the table is to have them, each with its difference from its control."""
        labels.add_draws(measured)
        if self.replay_halving and rule is TRAINING_DOMAIN:
            measured = with_halving_replayed(measured, rule)
        if self.rescoring:
            table.title += f"; tested on {self.rescoring.name}"
            measured = [rescored(row, self.rescoring.score) for row in measured]
        compare_with_controls(measured)
        return measured

    def arrange(self, table: Table) -> None:
        """Before the notes are written, so that they speak of these rows alone, by their new names."""
        by_label = {_name(row): row for row in table.rows}
        self._seen |= dict.fromkeys(by_label)
        baseline = by_label.get(self.baseline or "")
        for row in table.rows:
            if row.against_control:
                control = row.against_control.control
                row.against_control = controls.renamed(row.against_control, self.rename.get(control, control))
            row.label = self.rename.get(_name(row), row.label)
        if self.rows:
            # Quoted rows stay below the measured ones.
            chosen = [by_label[name] for name in dict.fromkeys(self.rows) if name in by_label]
            table.left_out_rows, table.rows = len(table.rows) - len(chosen), sorted(chosen, key=lambda row: row.quoted)
        if len({_name(row) for row in table.rows}) < len(table.rows):
            raise UserError(f"--rename gives two rows of one table the same label: {table.title}")
        for row in table.rows:
            if baseline and row is not baseline and row.blank == baseline.blank:
                row.against_baseline = difference(row, baseline)
            row.costs = {COSTS[name].heading: _cost(row, name) for name in self.columns}

    def check_names(self) -> None:
        """After all tables: each name must be a row of at least one."""
        for name in filter(None, [*self.rows, *self.rename, self.baseline]):
            if name not in self._seen:
                raise UnknownName("row", name, self._seen)
        if self.baseline and self.baseline.endswith(_QUOTED):
            raise UserError("A quoted row has no trials to pair with, so it cannot be the baseline.")


_QUOTED = " (quoted)"


def _respelled(label: str) -> str:
    """Release 0.2 called hyperparameter samples draws."""
    return re.sub(r"(?<=\d) draw(?=s?\]$)", " sample", label)


def _name(row: Row) -> str:
    return row.label + _QUOTED * row.quoted


def _cost(row: Row, name: str) -> str:
    _, value_of, summed_up, _ = COSTS[name]
    values = [value_of(run) for run in row.shown]
    if not values:
        return ""
    if name == "steps":
        cells = {(run.header.identity.test_envs, run.header.args.trial_seed) for run in row.shown}
        early = [n for r, n in row.stopped.items() if (r.header.identity.test_envs, r.header.args.trial_seed) in cells]
        return f"{summed_up([*filter(None, values), *early]) / len(cells):,.0f}"
    return UNKNOWN if None in values else f"{summed_up([value or 0 for value in values]):,.2f}"
