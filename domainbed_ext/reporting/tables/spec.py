"""The description of a table: which runs make each row, and how. It holds no measured figure."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from domainbed_ext.reporting.tables.note import Note
from domainbed_ext.runs.metrics import Metric
from domainbed_ext.runs.run import Run
from domainbed_ext.runs.selection import Rule
from domainbed_ext.sweeping.planning.quoted import QuotedRow
from domainbed_ext.sweeping.planning.wording import Caption


@dataclass
class RowSpec:
    """The description of one row."""

    label: str
    # All of the row's runs, including those that cannot enter its cells.
    runs: list[Run] = field(default_factory=list)
    # The domains that are to have a figure.
    targets: Collection[int] = ()
    # Whether each run holds out all of the targets. Otherwise it holds out one, or one fold of them.
    together: bool = False
    # The number of samples that its launch asked for, if that is known.
    samples: int = 0
    # The values that its grid search tries, by hyperparameter.
    grid: dict[str, list[Any]] = field(default_factory=dict)
    # The label of the quoted row that this one is compared with.
    quoted_as: str | None = None
    # The hyperparameter and its value, for a row of a sensitivity study.
    varied: tuple[str, bool | float | str] | None = None
    # The label of the method that a recipe made this row the control for.
    control_for: str | None = None
    # The start of the label, and the LaTeX that takes its place.
    latex: tuple[str, str] | None = None
    # For a row that trained on one source, its label without that source.
    single_source_method: str | None = None
    # What a recipe and its launch asked of the row, in words that do not depend on the dataset.
    asked: str | None = None
    # The commands to show if the row lacks a cell, a trial or a sample.
    fill_commands: list[str] = field(default_factory=list)
    # The reason, if no launch could fill the row.
    cannot_fill_because: str | None = None

    def name_by_sources(self, domains: Sequence[str]) -> None:
        """Adds the domains that the row trained on to its label. If that is one, it enters its method's average."""
        sources = [name for env, name in enumerate(domains) if env not in self.targets]
        if len(sources) == 1:
            self.single_source_method = self.label
        self.label += f", trained on {', '.join(sources)}"


@dataclass(frozen=True)
class SummarySpec:
    """The description of a table that has a column for the average of each of some other tables."""

    title: str
    # Tells apart two summaries that have the same title.
    key: tuple[str, ...]
    caption: Caption = field(default_factory=Caption)
    # A recipe's summary has these columns, whether or not their tables exist, and a mean only of complete rows.
    recipe_columns: tuple[str, ...] = ()
    # Whether a dataset has several columns, so that a mean would count it several times.
    repeats_a_dataset: bool = False


@dataclass
class TableSpec:
    """The description of one table. One without rows stands for a table that cannot be made, and its notes say why."""

    title: str
    # The headings of the domains' columns.
    domains: Sequence[str]
    protocol: str
    rule: Rule
    metric: Metric
    rows: list[RowSpec] = field(default_factory=list)
    quoted: list[QuotedRow] = field(default_factory=list)
    # What the note on the quoted rows calls their figures.
    quoted_source: str = "published"
    caption: Caption = field(default_factory=Caption)
    # The number of trials that a complete cell has.
    trials: int = 0
    # The number of folds, if the domains are held out in groups.
    folds: int | None = None
    # Whether the rows are alternatives, so that marking the best one means something.
    ranked: bool = True
    # Whether it is the table of the latest launch.
    is_current: bool = True
    # Whether the table ends by recommending a row.
    recommend: bool = False
    # Settings that all rows share, and that their labels therefore leave out.
    shared_settings: list[str] = field(default_factory=list)
    # Notes that cannot be worked out from the rows' runs.
    notes: list[Note] = field(default_factory=list)
    # A summary follows the last table that names it. Each that has a `summary_column` gives it that column.
    summary: SummarySpec | None = None
    summary_column: str | None = None
