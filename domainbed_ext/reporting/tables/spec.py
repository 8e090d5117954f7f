"""The description of a table: which runs make each row, and how. It holds no measured figure."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from domainbed_ext.reporting.tables.note import Note
from domainbed_ext.runs.metrics import Metric
from domainbed_ext.runs.run import Run
from domainbed_ext.runs.selection import Rule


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
    # The label of the quoted row that this one is compared with.
    quoted_as: str | None = None
    # The hyperparameter and its value, for a row of a sensitivity study.
    varied: tuple[str, float] | None = None
    # The commands to show if the row lacks a cell, a trial or a sample.
    fill_commands: list[str] = field(default_factory=list)
    # The reason, if no launch could fill the row.
    cannot_fill_because: str | None = None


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
    # Published accuracies by method: one for each domain, and then their average. None is a gap in the paper's table.
    quoted: dict[str, list[float | None]] = field(default_factory=dict)
    # The number of trials that a complete cell has.
    trials: int = 0
    # The number of folds, if the domains are held out in groups.
    folds: int | None = None
    # Whether the rows are alternatives, so that marking the best one means something.
    ranked: bool = True
    # Whether the table ends by recommending a row.
    recommend: bool = False
    # Settings that all rows share, and that their labels therefore leave out.
    shared_settings: list[str] = field(default_factory=list)
    # Notes that cannot be worked out from the rows' runs.
    notes: list[Note] = field(default_factory=list)
    # Tables of one protocol and metric with the same `summary_title` are followed by a table of their averages. Each
    # that has a `summary_column` gives it a column with that heading.
    summary_title: str | None = None
    summary_column: str | None = None
