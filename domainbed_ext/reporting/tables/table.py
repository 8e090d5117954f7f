"""The content of a table, in no particular format. Shares are in percent."""

import math
import statistics
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from domainbed_ext.reporting.load import LeftOut, StoredSweep
from domainbed_ext.reporting.tables.note import Note, NoteKind
from domainbed_ext.reporting.tables.spec import RowSpec
from domainbed_ext.runs.equivalence import why_erm
from domainbed_ext.runs.lineage import ADAPTED
from domainbed_ext.runs.metrics import Metric
from domainbed_ext.runs.run import Run
from domainbed_ext.runs.selection import Selection
from domainbed_ext.runs.storage.states import State
from domainbed_ext.sweeping.planning.wording import Caption

AVERAGE = "Avg"
# A table of folds with more sites than this shows only their mean and the worst.
MAX_SITE_COLUMNS = 12

# For each trial, the hyperparameter samples that compete for a cell, from the best to the worst.
CellRanking = dict[int, list[Selection]]


@dataclass(frozen=True)
class Cell:
    """A figure, with its error and its number of trials where it has them."""

    mean: float
    error: float | None = None
    trials: int | None = None

    @classmethod
    def over_trials(cls, scores: Collection[float], is_untrained: bool = False) -> "Cell | None":
        """Returns the mean of the trials' scores with DomainBed's error, or None if there is no trial."""
        if not scores:
            return None
        # One trial has no spread, and "+/- 0.0" would claim that it was measured. Nor has one model that is scored
        # again and again on much the same images.
        has_spread = len(scores) > 1 and not is_untrained
        error = statistics.pstdev(scores) / math.sqrt(len(scores)) if has_spread else None
        return cls(statistics.fmean(scores), error, len(scores))


@dataclass(frozen=True)
class Difference:
    """The mean difference between two rows, in the table's units."""

    mean: float
    # Half of the interval over trials. One trial has none.
    margin: float | None
    # The label of the row that was subtracted.
    control: str


@dataclass(eq=False)
class Row:
    """A row's figures, and the runs that they come from."""

    spec: RowSpec
    label: str
    metric: Metric
    # A figure for each target, and then their average. None is a missing figure, unless the column is `blank`.
    cells: list[Cell | None] = field(default_factory=list)
    # The columns that are not meant to have a figure in this row.
    blank: frozenset[int] = frozenset()
    # For each column but the average.
    rankings: list[CellRanking] = field(default_factory=list)
    # For each target, the domains that its runs hold out.
    held_out: dict[int, frozenset[int]] = field(default_factory=dict)
    # The runs that halving stopped, each with the number of steps that it trained.
    stopped: dict[Run, int] = field(default_factory=dict)
    # The runs of the searches that were halved by another rule or metric, and lack a run that this table needs.
    undecided: set[Run] = field(default_factory=set)
    # Whether the figures are a paper's.
    quoted: bool = False
    # Whether the table recommends this row for its own figures, which makes them optimistic.
    optimistic: bool = False
    # The part of the label that gives the number of samples.
    samples_mark: str = ""
    # The rows that this one is the mean of. Such a row has no runs of its own.
    parts: Sequence["Row"] = ()
    control: "Row | None" = None
    baseline: "Row | None" = None
    against_control: Difference | None = None
    against_baseline: Difference | None = None
    against_paper: float | None = None
    # By the column's heading. None is a cost that the records do not give.
    costs: dict[str, float | None] = field(default_factory=dict)

    @classmethod
    def mean_of(cls, parts: Sequence["Row"], label: str) -> "Row":
        """Returns the row that stands for the mean of some others, as yet without cells."""
        spec = replace(parts[0].spec, runs=[], varied=None, cannot_fill_because=None)
        samples_mark = max((part.samples_mark for part in parts), key=len)
        return cls(spec, label, parts[0].metric, quoted=parts[0].quoted, samples_mark=samples_mark, parts=parts)

    @property
    def runs(self) -> list[Run]:
        return self.spec.runs

    @property
    def name(self) -> str:
        """What options such as `rows` call this row. A measured and a quoted row can have the same label."""
        return f"{self.label} (quoted)" if self.quoted else self.label

    @property
    def unmarked_label(self) -> str:
        """The label without the number of samples, which a row gains only once it has runs."""
        return self.label.replace(self.samples_mark, "")

    @property
    def method_label(self) -> str:
        """The label without the number of samples, and without the single source that the row trained on."""
        return self.unmarked_label.replace(self.spec.label, self.spec.single_source_method or self.spec.label)

    @property
    def algorithm(self) -> str | None:
        return self.runs[0].header.args.algorithm if self.runs else None

    @property
    def is_derived(self) -> bool:
        """Whether its models are made from other runs, as a soup or an ensemble is."""
        return bool(self.runs and self.runs[0].header.args.parents)

    @property
    def is_untrained(self) -> bool:
        """Whether its algorithm trains nothing, as a zero-shot classifier does."""
        return bool(self.runs) and not self.is_derived and self.runs[0].gradient_steps == 0

    @property
    def is_trained(self) -> bool:
        """Whether it has runs that train."""
        return bool(self.runs) and not (self.is_derived or self.is_untrained)

    @property
    def saw_target(self) -> bool:
        """Whether its models adapted to the target's unlabelled test images."""
        return self.algorithm == ADAPTED or any(part.saw_target for part in self.parts)

    @property
    def is_offline(self) -> bool:
        """Whether its models saw all of the target's test images before they classified the first."""
        if self.parts:
            return any(part.is_offline for part in self.parts)
        return self.saw_target and not self.runs[0].header.hparams["t3a_batch_size"]

    @cached_property
    def equals_erm_because(self) -> str | None:
        """The reason why another method's runs all train as ERM does, if they do."""
        if self.parts and all(part.equals_erm_because for part in self.parts):
            return self.parts[0].equals_erm_because
        reasons: dict[str, None] = {}
        for run in self.ranked_runs:
            reason = why_erm(run.header)
            if reason is None:
                return None
            reasons[reason] = None
        return ", or ".join(reasons) or None

    @property
    def worst(self) -> int | None:
        """The target with the worst figure, or None while a target has none."""
        if not (self.runs and self.cells[-1]):
            return None
        means = {target: cell.mean for target, cell in enumerate(self.cells[:-1]) if cell}
        return min(means, key=lambda target: self.metric.merit(means[target]))

    @cached_property
    def sample_count(self) -> int:
        """The number of hyperparameter samples in its search."""
        return max(self.spec.samples, len({run.sample for run in self.runs}))

    @cached_property
    def ranked_runs(self) -> list[Run]:
        """The runs that competed for its cells."""
        choices = (choice for ranking in self.rankings for trial in ranking.values() for choice in trial)
        return list(dict.fromkeys(choice.run for choice in choices))

    @cached_property
    def trial_averages(self) -> dict[int, float]:
        """For each trial that has all of the row's targets, the mean over them."""
        if self.parts:
            return mean_by_trial([part.trial_averages for part in self.parts]) if self.cells[-1:] != [None] else {}
        return mean_by_trial([self.scores(target) for target in self.held_out])

    def scores(self, target: int) -> dict[int, float]:
        """Returns a target's figure in each trial."""
        return {trial: self.metric.in_tables(choices[0].test) for trial, choices in self.rankings[target].items()}

    def winners(self, column: int) -> list[Selection]:
        """Returns what a cell selected in each trial. The column of the average selects nothing."""
        if column >= len(self.rankings):
            return []
        return [choices[0] for choices in self.rankings[column].values()]

    def folders(self, column: int) -> list[Path]:
        """Returns the folder of the run that a cell selected in each trial."""
        return [choice.run.folder for choice in self.winners(column)]

    def samples_tried(self, target: int, trial: int) -> int:
        """Returns the number of samples behind one trial of a cell, including those that halving stopped."""
        return len(self.rankings[target][trial]) + self._count_in_cell(self.stopped, target)[trial]

    def is_complete(self, trials: int) -> bool:
        """Says whether each cell has this many trials, and each trial all of the row's samples.

        A sample that diverged is not missing, since no launch repeats it.
        """
        ended_early = {*self.stopped, *(run for run in self.runs if run.state is State.DIVERGED)} - self.undecided
        for target in self.held_out:
            samples = self._count_in_cell(ended_early, target)
            samples.update({trial: len(choices) for trial, choices in self.rankings[target].items()})
            if len(samples) < trials or any(count < self.sample_count for count in samples.values()):
                return False
        return all(part.is_complete(trials) for part in self.parts)

    def _count_in_cell(self, runs: Iterable[Run], target: int) -> Counter[int]:
        """Counts, by trial, those of the runs that are for a target's cell."""
        held_out = self.held_out[target]
        return Counter(run.header.args.trial_seed for run in runs if held_out == set(run.header.args.test_envs))


def mean_by_trial(scores: Sequence[dict[int, float]]) -> dict[int, float]:
    """Returns the mean of several figures, each given by trial, in each trial that has all of them."""
    trials = set.intersection(*map(set, scores)) if scores else ()
    return {trial: statistics.fmean(each[trial] for each in scores) for trial in sorted(trials)}


class Closing(NamedTuple):
    """A paragraph below a table's notes, and the commands that it leads to."""

    text: str
    commands: list[str]


@dataclass
class Table:
    """A table with its notes. One without rows is shown as its title and its notes."""

    title: str
    # The headings of the figures' columns, of which the last is the average's.
    columns: list[str]
    rows: list[Row]
    protocol: str
    # The name of the selection rule.
    rule: str
    metric: Metric
    notes: list[Note] = field(default_factory=list)
    # The commands that fill the empty cells.
    commands: list[str] = field(default_factory=list)
    verdict: Closing | None = None
    # Whether the best two figures of each column are marked.
    ranked: bool = False
    folds: int | None = None
    # The names of all rows before any was hidden or renamed.
    row_names: list[str] = field(default_factory=list)
    caption: Caption = field(default_factory=Caption)
    # Whether its columns are the averages of other tables.
    is_summary: bool = False

    @property
    def rows_with_figures(self) -> list[Row]:
        """The rows whose runs give the figures shown. A row that is a mean of others stands for those."""
        return list(dict.fromkeys(part for row in self.rows for part in row.parts or [row] if part.ranked_runs))

    @property
    def notes_text(self) -> str:
        """All notes as plain text."""
        return "\n".join(str(note) for note in self.notes if note.kind is not NoteKind.LEGEND)

    @property
    def has_many_sites(self) -> bool:
        return len(self.columns) - 1 > MAX_SITE_COLUMNS

    @property
    def baseline_is_control(self) -> bool:
        """Whether the differences from the baseline are those from the control, so that one column gives both."""
        compared = [row for row in self.rows if row.against_control]
        return bool(compared) and all(row.against_control == row.against_baseline for row in compared)

    @property
    def closings(self) -> list[Closing]:
        """The paragraphs below the notes."""
        closings = []
        if self.commands:
            closings.append(Closing("To fill the missing cells, trials or samples:", self.commands))
        if self.verdict:
            closings.append(self.verdict)
        return closings


@dataclass
class Report:
    """All tables of a sweep, and the runs that are in none of them."""

    sweep: StoredSweep
    tables: list[Table]
    left_out: list[LeftOut]

    @property
    def finished_runs(self) -> int:
        return len(self._counted_runs())

    @property
    def total_records(self) -> int:
        return sum(len(run.records) for run in self._counted_runs())

    def _counted_runs(self) -> list[Run]:
        left_out = {run.folder for run in self.left_out}
        return [run for name, run in self.sweep.runs.items() if name not in left_out]

    def keeping_notes(self, kinds: Collection[NoteKind]) -> "Report":
        """Returns the report with only the notes of some kinds."""
        tables = [replace(table, notes=[note for note in table.notes if note.kind in kinds]) for table in self.tables]
        return replace(self, tables=tables)

    def without_notes(self) -> "Report":
        """Returns the report with nothing under its tables."""
        return replace(self, tables=[replace(table, notes=[], commands=[], verdict=None) for table in self.tables])
