"""Lays a table out as the text of its headings and entries, which each format then marks up."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from domainbed_ext.errors import counted
from domainbed_ext.reporting.render.escape import readable
from domainbed_ext.reporting.tables.costs import CostColumn, cost_columns
from domainbed_ext.reporting.tables.table import Cell, Difference, Row, Table
from domainbed_ext.runs.formats.foreign import UNKNOWN
from domainbed_ext.sweeping.planning import quoted


class GridEntry(NamedTuple):
    """What stands in one cell."""

    # It holds no text of the user's, so a format may set its "+/-" and "-" as signs.
    figure: str = ""
    # Text that follows the figure, with its leading space.
    remark: str = ""
    # 1 for the best figure of its column, and 2 for the second best.
    rank: int | None = None
    # The folder of the run that was selected in each trial.
    folders: Sequence[Path] = ()


class GridRow(NamedTuple):
    label: str
    entries: list[GridEntry]
    # A rule stands between rows of different sections.
    section: object
    # The start of the label, and the LaTeX that takes its place.
    latex: tuple[str, str] | None


class Grid(NamedTuple):
    # The first is that of the labels.
    headings: list[str]
    rows: list[GridRow]


def lay_out(table: Table) -> Grid:
    """Returns a table's figures as text, followed by those further columns in which any row has an entry."""
    digits = 1 if table.metric.percent else 3
    shown_columns = list(range(len(table.columns)))
    if table.folds and table.has_many_sites:
        shown_columns = shown_columns[-1:]
    columns = [(readable(table.columns[column]), _figure_column(table, column, digits)) for column in shown_columns]

    further = {}
    if table.folds:
        further["Worst site"] = [_worst_site(table, row, digits) for row in table.rows]
    if not table.baseline_is_control:
        further["vs. control"] = [_difference(row.against_control, digits) for row in table.rows]
    further["vs. baseline"] = [_difference(row.against_baseline, digits) for row in table.rows]
    further["vs. paper"] = [_against_paper(row) for row in table.rows]
    for cost in cost_columns(table.rows):
        further[cost.heading] = [_cost(row, cost) for row in table.rows]
    columns += [(heading, entries) for heading, entries in further.items() if any(entry.figure for entry in entries)]

    rows = []
    for place, row in enumerate(table.rows):
        section = row.quoted, bool(row.parts)
        rows.append(GridRow(_label(row), [entries[place] for _, entries in columns], section, row.spec.latex))
    return Grid(["Algorithm", *(heading for heading, _ in columns)], rows)


def _label(row: Row) -> str:
    """Returns a row's label, with a mark if its figures do not compare with the others'."""
    name = readable(row.name)
    if row.is_offline:
        return f"{name} (offline; saw the target's images)"
    if row.saw_target:
        return f"{name} (saw the target's images)"
    if row.equals_erm_because:
        return f"{name} (equals ERM)"
    return name


def _figure_column(table: Table, column: int, digits: int) -> list[GridEntry]:
    """Returns the entries of a target's column, or of the average's."""
    # Quoted rows had other weights and code, so they do not compete.
    measured = [row for row in table.rows if not row.quoted]
    most_trials = max((cell.trials or 0 for row in measured for cell in row.cells if cell), default=0)
    means = {round(cell.mean, digits) for cell in (row.cells[column] for row in measured) if cell}
    best_first = sorted(means, key=table.metric.merit, reverse=True) if table.ranked else []
    ranks = dict(zip(best_first, (1, 2), strict=False))

    entries = []
    for row in table.rows:
        cell = row.cells[column]
        if cell is None:
            entries.append(GridEntry("n/a" if column in row.blank else "X"))
        elif row.quoted:
            entries.append(GridEntry(_quoted_figure(cell, row)))
        else:
            figure, remark = _figure(cell, digits), ""
            if row.optimistic and column == len(row.cells) - 1:
                remark += " (optimistic)"
            if cell.trials and cell.trials < most_trials:
                remark += f" ({counted(cell.trials, 'trial')})"
            entries.append(GridEntry(figure, remark, ranks.get(round(cell.mean, digits)), row.folders(column)))
    return entries


def _figure(cell: Cell, digits: int) -> str:
    mean = f"{cell.mean:.{digits}f}"
    return mean if cell.error is None else f"{mean} +/- {cell.error:.{digits}f}"


def _quoted_figure(cell: Cell, row: Row) -> str:
    """Returns a figure with as many decimals as its row was published with. Rows may come from different papers."""
    cells = [each for each in row.cells if each]
    mean = f"{cell.mean:.{quoted.decimals([each.mean for each in cells])}f}"
    error_digits = quoted.decimals([each.error or 0 for each in cells])
    return mean if cell.error is None else f"{mean} +/- {cell.error:.{error_digits}f}"


def _worst_site(table: Table, row: Row, digits: int) -> GridEntry:
    site = row.worst
    cell = None if site is None else row.cells[site]
    if site is None or cell is None:
        return GridEntry()
    return GridEntry(f"{cell.mean:.{digits}f}", f" ({readable(table.columns[site])})")


def _difference(difference: Difference | None, digits: int) -> GridEntry:
    if difference is None:
        return GridEntry()
    mean, margin = difference.mean, difference.margin
    if margin is None:
        return GridEntry(f"{mean:+.{digits}f}", " (one trial)")
    return GridEntry(f"{mean:+.{digits}f} ({mean - margin:+.{digits}f} to {mean + margin:+.{digits}f})")


def _against_paper(row: Row) -> GridEntry:
    return GridEntry() if row.against_paper is None else GridEntry(f"{row.against_paper:+.1f}")


def _cost(row: Row, cost: CostColumn) -> GridEntry:
    if cost.heading not in row.costs:
        return GridEntry()
    value = row.costs[cost.heading]
    return GridEntry(UNKNOWN if value is None else f"{value:,.{cost.decimals}f}")
