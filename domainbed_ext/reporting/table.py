"""A table's content, apart from any format. Accuracies are in percent."""

import math
import statistics
from collections.abc import Collection
from dataclasses import dataclass, field

from domainbed_ext.reporting.controls import Difference
from domainbed_ext.reporting.runs import LeftOut, Run
from domainbed_ext.reporting.selection import Choice


@dataclass(frozen=True)
class Cell:
    mean: float
    error: float | None = None
    trials: int | None = None

    @classmethod
    def of(cls, accuracies: Collection[float]) -> "Cell | None":
        """DomainBed's formula. One trial has no spread to show, and "+/- 0.0" would claim one."""
        if not accuracies:
            return None
        error = statistics.pstdev(accuracies) / math.sqrt(len(accuracies)) if len(accuracies) > 1 else None
        return cls(statistics.fmean(accuracies), error, len(accuracies))


@dataclass
class Row:
    """`cells` ends with the average. None is a missing figure; columns in `blank` have none to miss."""

    label: str
    cells: list[Cell | None]
    quoted: bool = False
    blank: frozenset[int] = frozenset()
    against_control: Difference | None = None
    against_paper: float | None = None
    varied: tuple[str, float] | None = None
    # All of the row's runs, and for each column each trial's draws from best to worst.
    runs: list[Run] = field(default_factory=list)
    rankings: list[dict[int, list[Choice]]] = field(default_factory=list)

    @property
    def trial_averages(self) -> dict[int, float]:
        """The mean over all targets, for the trials that have them all."""
        scored = [ranking for column, ranking in enumerate(self.rankings) if column not in self.blank]
        whole = sorted(set.intersection(*map(set, scored))) if scored else []
        return {trial: statistics.fmean(100 * ranking[trial][0].test for ranking in scored) for trial in whole}


@dataclass
class Table:
    """A table with no rows is shown as its notes alone."""

    title: str
    columns: list[str]
    rows: list[Row]
    protocol: str
    rule: str
    notes: list[str] = field(default_factory=list)
    # Commands that fill the empty cells.
    commands: list[str] = field(default_factory=list)
    # Whether the rows are alternatives, so that marking the best means something.
    ranked: bool = True


@dataclass
class Report:
    total_records: int
    finished_runs: int
    tables: list[Table]
    left_out: list[LeftOut]
