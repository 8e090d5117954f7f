"""A table's content, apart from any format. Shares are in percent."""

import math
import statistics
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from domainbed_ext.reporting.load import LeftOut
from domainbed_ext.reporting.tables.controls import Difference
from domainbed_ext.runs.lineage import ADAPTED
from domainbed_ext.runs.metrics import ACCURACY, METRICS, Metric
from domainbed_ext.runs.run import Run
from domainbed_ext.runs.selection import Choice

# With folds and more sites than this, a table shows their mean and the worst alone.
SITES_SHOWN = 12


def with_items(note: str, items: Iterable[str]) -> str:
    """A note that ends in a list. Each format lays out the lines after its first as items."""
    return "\n".join(" ".join(line.splitlines()) for line in (note, *items))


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
    shared_with_control: str = ""
    against_baseline: Difference | None = None
    # By heading.
    costs: dict[str, str] = field(default_factory=dict)
    against_paper: float | None = None
    varied: tuple[str, float] | None = None
    # All of the row's runs, and for each column each trial's draws from best to worst.
    runs: list[Run] = field(default_factory=list)
    rankings: list[dict[int, list[Choice]]] = field(default_factory=list)
    metric: Metric = METRICS[ACCURACY]
    # Whether the table's own figures chose it.
    optimistic: bool = False
    # The runs that halving stopped, each with the steps that it trained.
    stopped: dict[Run, int] = field(default_factory=dict)
    # By target: the domains that its runs hold out.
    held_out: dict[int, frozenset[int]] = field(default_factory=dict)

    @property
    def worst(self) -> int | None:
        """The target with the worst figure, once all have one."""
        means = {env: cell.mean for env, cell in enumerate(self.cells[:-1]) if cell}
        return min(means, key=lambda env: self.metric.merit(means[env])) if self.cells[-1] and self.runs else None

    @property
    def is_derived(self) -> bool:
        return bool(self.runs and self.runs[0].header.args.parents)

    @property
    def saw_target(self) -> bool:
        return bool(self.runs) and self.algorithm == ADAPTED

    @property
    def is_offline(self) -> bool:
        """Whether it saw all of the target's test images before it classified the first."""
        return self.saw_target and not self.runs[0].header.hparams["t3a_batch_size"]

    def folders(self, column: int) -> list[Path]:
        """Of the run that a target's cell selected in each trial."""
        return (
            [choices[0].run.folder for choices in self.rankings[column].values()] if column < len(self.rankings) else []
        )

    def stopped_in(self, target: int, trial: int) -> list[Run]:
        """Those that would have competed for this cell."""
        held_out = {tuple(sorted(self.held_out[target]))}
        return [
            r for r in self.stopped if r.header.args.trial_seed == trial and r.header.identity.test_envs in held_out
        ]

    @property
    def algorithm(self) -> str:
        return self.runs[0].header.args.algorithm

    @cached_property
    def draws(self) -> int:
        return len({run.header.args.hparams_seed for run in self.runs})

    @cached_property
    def shown(self) -> list[Run]:
        """The runs that its cells were chosen from."""
        trials = [choices for ranking in self.rankings for choices in ranking.values()]
        return list(dict.fromkeys(choice.run for choices in trials for choice in choices))

    @property
    def trial_averages(self) -> dict[int, float]:
        """The mean over the row's targets, for the trials that have them all."""
        scored = [ranking for column, ranking in enumerate(self.rankings) if column not in self.blank]
        whole = sorted(set.intersection(*map(set, scored))) if scored else []
        return {
            trial: statistics.fmean(self.metric.in_tables(ranking[trial][0].test) for ranking in scored)
            for trial in whole
        }


class Closing(NamedTuple):
    """A paragraph below a table's notes, and the commands that it leads to."""

    text: str
    commands: list[str]


@dataclass
class Table:
    """A table with no rows is shown as its notes alone."""

    title: str
    columns: list[str]
    rows: list[Row]
    protocol: str
    rule: str
    metric: Metric
    notes: list[str] = field(default_factory=list)
    # Commands that fill the empty cells.
    commands: list[str] = field(default_factory=list)
    # Whether the rows are alternatives, so that marking the best means something.
    ranked: bool = True
    # How many rows --rows passed over.
    left_out_rows: int = 0
    verdict: Closing | None = None
    # Whether it is to be written without its notes.
    bare: bool = False
    # If its runs hold out groups of domains, how many.
    folds: int | None = None

    @property
    def notes_text(self) -> str:
        return "\n".join(self.notes)

    @property
    def baseline_is_control(self) -> bool:
        """Then one column serves for both."""
        compared = [row for row in self.rows if row.against_control]
        return bool(compared) and all(row.against_control == row.against_baseline for row in compared)

    @property
    def closings(self) -> list[Closing]:
        filling = Closing("To fill the missing cells, trials or samples:", self.commands)
        return [] if self.bare else [filling] * bool(self.commands) + ([self.verdict] if self.verdict else [])


@dataclass
class Report:
    total_records: int
    finished_runs: int
    tables: list[Table]
    left_out: list[LeftOut]
