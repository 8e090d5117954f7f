"""Gives a report's figures as a DataFrame or as CSV, with a line for each cell."""

import os
from typing import Any

import pandas as pd

from domainbed_ext.reporting.labels import backbone_of
from domainbed_ext.reporting.render import escape
from domainbed_ext.reporting.tables.table import Report, Row, Table


def as_frame(report: Report) -> pd.DataFrame:
    """Returns a line for each cell. Its figure is in the column named after the metric, and is NaN if it is missing."""
    lines = []
    for table in report.tables:
        for row in table.rows:
            lines += [_line(table, row, column) for column in range(len(row.cells)) if column not in row.blank]
    return pd.DataFrame([{name: escape.readable(value) for name, value in line.items()} for line in lines])


def as_csv(report: Report) -> str:
    """Returns the lines of `as_frame` as CSV, in which no name can run as a spreadsheet's formula."""
    cells = as_frame(report).map(escape.spreadsheet).convert_dtypes()
    return cells.to_csv(index=False, float_format="%.4f", lineterminator="\n")


def _line(table: Table, row: Row, column: int) -> dict[str, Any]:
    """Returns a cell's line. What holds for a whole row is on its last line, and the notes are on the first row's."""
    cell, run = row.cells[column], row.runs[0] if row.runs else None
    is_last = all(later in row.blank for later in range(column + 1, len(row.cells)))
    line = {
        "table": table.title,
        "protocol": table.protocol,
        "selection": table.rule,
        "row": row.label,
        "source": "quoted" if row.quoted else "measured",
        "backbone": run and backbone_of(run),
        "steps": run and run.steps,
        "column": table.columns[column],
        table.metric.name: cell and cell.mean,
        "error": cell and cell.error,
        "trials": cell and cell.trials,
        "vs_control": None,
        "vs_control_margin": None,
        "vs_paper": None,
    }
    if is_last:
        line |= _whole_row_values(row)
    if table.caption.text:
        line["caption"] = table.caption.text
    if table.folds:
        line["worst_site"] = column == row.worst
    line["folders"] = os.pathsep.join(map(str, row.folders(column))) or None
    line["notes"] = _notes(table) if is_last and row is table.rows[0] else None
    return line


def _whole_row_values(row: Row) -> dict[str, Any]:
    values: dict[str, Any] = {"vs_paper": row.against_paper, **row.costs}
    marks = {"optimistic": row.optimistic, "saw_target": row.saw_target, "offline": row.is_offline}
    marks["equals_erm"] = bool(row.equals_erm_because)
    values |= {name: True for name, applies in marks.items() if applies}
    for name, difference in (("vs_control", row.against_control), ("vs_baseline", row.against_baseline)):
        if difference:
            values |= {name: difference.mean, f"{name}_margin": difference.margin}
    return values


def _notes(table: Table) -> str:
    """Returns a table's notes and its verdict on one line."""
    lines = [line.strip() for line in table.notes_text.splitlines()]
    if table.verdict:
        lines += [table.verdict.text, *table.verdict.commands]
    return " ".join(lines)
