"""The columns that say what a row cost: time, memory, parameters and steps."""

import statistics
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

from domainbed_ext.reporting.tables.table import Row
from domainbed_ext.runs.run import Run

CostName = Literal["time", "memory", "parameters", "steps"]


class CostColumn(NamedTuple):
    """How one cost is worked out and shown. A value of None is one that the records do not give."""

    heading: str
    # The sentence that explains the column under the table.
    meaning: str
    value_of: Callable[[Run], float | None]
    # Gives the row's cost from the values of its ranked runs.
    combine: Callable[[Row, list[float]], float]
    decimals: int = 2

    def of_row(self, row: Row) -> float | None:
        values = [self.value_of(run) for run in row.ranked_runs]
        known = [value for value in values if value is not None]
        return self.combine(row, known) if len(known) == len(values) else None


def _training_minutes(run: Run) -> float | None:
    """Returns the time of all steps, at the rate of those whose timing includes no start-up work on a GPU."""
    step_times, step_counts, previous_step = [], [], -1
    for record in run.records:
        if not isinstance(record.get("step_time"), int | float):
            return None
        if not record.get("includes_startup"):
            step_times.append(record["step_time"])
            step_counts.append(record["step"] - previous_step)
        previous_step = record["step"]
    if not step_times:
        return None
    return statistics.fmean(step_times, step_counts) * (previous_step + 1) / 60


def _peak_memory(run: Run) -> float | None:
    """Returns the greatest value of the most specific measure of memory that the run recorded."""
    for key in ("train_mem_gb", "mem_gb", "host_gb"):
        peak = max((record[key] for record in run.records if isinstance(record.get(key), float)), default=0)
        if peak:
            return peak
    return None


def _million_parameters(run: Run) -> float | None:
    count = run.header.info.trained_parameters
    return count / 1e6 if count else None


def _steps_behind(run: Run) -> float | None:
    """Returns the steps that a run trained or, if it is derived, those of its parents."""
    return run.header.lineage.parent_steps if run.header.lineage else run.steps


def _steps_per_cell(row: Row, steps: Iterable[float]) -> float:
    """Returns the mean steps behind one trial of one cell, including those of the runs that halving stopped."""

    def search_of(run: Run) -> tuple[tuple[int, ...], int]:
        return run.header.identity.test_envs, run.header.args.trial_seed

    searches = {search_of(run) for run in row.ranked_runs}
    stopped_steps = [trained for run, trained in row.stopped.items() if search_of(run) in searches]
    return (sum(steps) + sum(stopped_steps)) / len(searches)


COSTS: dict[CostName, CostColumn] = {
    "time": CostColumn(
        "Training (min)",
        "Time is the mean of a run, without scoring or compiling.",
        _training_minutes,
        lambda row, values: statistics.fmean(values),
    ),
    "memory": CostColumn(
        "Peak memory (GiB)",
        "Memory is the greatest of any run: on the GPU, without the data kept there, or else in the process.",
        _peak_memory,
        lambda row, values: max(values),
    ),
    "parameters": CostColumn(
        "Parameters (M)",
        "Parameters are those that a run trains.",
        _million_parameters,
        lambda row, values: max(values),
    ),
    "steps": CostColumn(
        "Steps per cell",
        "Steps per cell are those of all runs behind one trial of one cell.",
        _steps_behind,
        _steps_per_cell,
        decimals=0,
    ),
}


def cost_columns(rows: Iterable[Row]) -> list[CostColumn]:
    """Returns the columns of cost that some rows have, in the order in which they were asked for."""
    by_heading = {column.heading: column for column in COSTS.values()}
    headings = dict.fromkeys(heading for row in rows for heading in row.costs)
    return [by_heading[heading] for heading in headings]
