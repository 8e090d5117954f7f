"""A report as text, Markdown, a DataFrame or CSV."""

import os
import textwrap
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import pandas as pd
from tabulate import tabulate

from domainbed_ext.errors import counted, examples
from domainbed_ext.reporting.load import DAMAGED, DIVERGED, OUTDATED, UNFINISHED, UNREADABLE, WITHOUT_METRIC
from domainbed_ext.reporting.render import escape as escaping
from domainbed_ext.reporting.tables import labels
from domainbed_ext.reporting.tables.controls import Difference, with_interval
from domainbed_ext.reporting.tables.table import SITES_SHOWN, Report, Row, Table
from domainbed_ext.runs.header import UNKNOWN

_NAMED_PER_PROBLEM = 50
_REMEDIES = {
    UNFINISHED: " Launching again resumes those of domainbed_ext.",
    OUTDATED: " A launch makes them again.",
    DIVERGED: " A launch does not repeat them.",
    DAMAGED: " Delete their folders, and a launch trains them anew.",
    UNREADABLE: " If they were cut off, copy them again. They may not be domainbed_ext's, so no launch replaces them.",
    WITHOUT_METRIC: " They were trained without it: train them again into a new folder.",
}


class Style(NamedTuple):
    escape: Callable[[str], str] = str
    plus_minus: str = "+/-"
    minus: str = "-"
    best: str = "{}"
    second: str = "{}"
    # A cell's text, as a link to the folders of its runs.
    linked: Callable[[str, list[Path]], str] = lambda text, folders: text


MARKDOWN = Style(escaping.markdown, "±", best="**{}**", second="<u>{}</u>")


def frame(table: Table, style: Style) -> pd.DataFrame:
    """The table's cells as text in a style."""
    measured = [row for row in table.rows if not row.quoted]
    trials = max((cell.trials or 0 for row in measured for cell in row.cells if cell), default=0)
    digits = 1 if table.metric.percent else 3
    # Quoted rows had other weights and code, so they do not compete.
    ranks = [
        sorted({round(c.mean, digits) for row in measured if (c := row.cells[column])}, key=table.metric.merit)[::-1]
        if table.ranked and len(measured) > 1
        else []
        for column in range(len(table.columns))
    ]
    content = [
        [
            style.escape(_marked_label(row)),
            *(
                style.linked(_cell(row, column, ranks[column], trials, digits, style), row.folders(column))
                for column in range(len(table.columns))
            ),
        ]
        for row in table.rows
    ]
    cells = pd.DataFrame(
        content, columns=["Algorithm", *(style.escape(escaping.readable(name)) for name in table.columns)]
    )
    if table.folds and len(table.columns) - 1 > SITES_SHOWN:
        cells = cells.iloc[:, [0, -1]]
    differences = {
        "Worst site": [_worst_site(table, row, digits, style) for row in table.rows],
        "vs. control": [_difference(row.against_control, digits).replace("-", style.minus) for row in table.rows],
        "vs. baseline": [_difference(row.against_baseline, digits).replace("-", style.minus) for row in table.rows],
        "vs. paper": [
            "" if row.against_paper is None else f"{row.against_paper:+.1f}".replace("-", style.minus)
            for row in table.rows
        ],
    }
    if table.baseline_is_control:
        del differences["vs. control"]
    headings = dict.fromkeys(heading for row in table.rows for heading in row.costs)
    differences |= {heading: [row.costs.get(heading, "") for row in table.rows] for heading in headings}
    for name, column in differences.items():
        if any(column):
            cells.insert(len(cells.columns), name, column, allow_duplicates=True)
    return cells


def _marked_label(row: Row) -> str:
    label = escaping.readable(row.label)
    if row.is_offline:
        return f"{label} (offline; saw the target's images)"
    if row.saw_target:
        return f"{label} (saw the target's images)"
    return f"{label} (quoted)" if row.quoted else label


def _cell(row: Row, column: int, ranks: list[float], trials: int, digits: int, style: Style) -> str:
    cell = row.cells[column]
    if cell is None:
        return "n/a" if column in row.blank else "X"
    if row.quoted:
        return f"{cell.mean:.2f}"
    text = f"{cell.mean:.{digits}f}" + ("" if cell.error is None else f" {style.plus_minus} {cell.error:.{digits}f}")
    for mark, value in zip((style.best, style.second), ranks, strict=False):
        if round(cell.mean, digits) == value:
            text = mark.format(text)
    text += " (optimistic)" * (row.optimistic and column == len(row.cells) - 1)
    return text + (f" ({counted(cell.trials, 'trial')})" if cell.trials and cell.trials < trials else "")


def _worst_site(table: Table, row: Row, digits: int, style: Style) -> str:
    if not table.folds or row.worst is None or not (cell := row.cells[row.worst]):
        return ""
    return f"{cell.mean:.{digits}f} ({style.escape(escaping.readable(table.columns[row.worst]))})"


def _difference(difference: Difference | None, digits: int) -> str:
    if difference is None:
        return ""
    if difference.margin is not None:
        return with_interval(difference.mean, difference.margin, digits)
    return f"{difference.mean:+.{digits}f} (one trial)"


def marked_notes(table: Table) -> list[str]:
    """The notes, for a format that marks the best figures."""
    marks = not table.bare and table.ranked and sum(not row.quoted for row in table.rows) > 1
    return table.notes + (["Of the measured rows the best is bold, and the second underlined."] if marks else [])


def left_out_lines(report: Report) -> list[str]:
    by_problem = defaultdict(list)
    for run in report.left_out:
        by_problem[run.problem].append(f"{run.folder} ({textwrap.shorten(run.detail, 160)})")
    return [
        f"Left out, {counted(len(names), problem + ' run')}: {examples(names, _NAMED_PER_PROBLEM)}."
        + _REMEDIES.get(problem, "")
        for problem, names in by_problem.items()
    ]


def _grid(table: Table, style: Style, layout: str) -> str:
    cells = frame(table, style)
    return tabulate(cells.to_numpy().tolist(), list(cells.columns), layout, disable_numparse=True)


def as_text(report: Report) -> str:
    blocks = ["\n".join([f"Total records: {report.total_records}", *left_out_lines(report)])]
    for table in report.tables:
        grid = [_grid(table, Style(), "plain"), ""] if table.rows else []
        commands = [line for text, own in table.closings for line in (text, *(f"  {command}" for command in own))]
        blocks.append(
            "\n".join([f"-------- {table.title}", *grid, *(n.replace("\n", "\n  - ") for n in table.notes), *commands])
        )
    return "\n\n".join(blocks) + "\n"


def as_markdown(report: Report) -> str:
    blocks = [escaping.markdown(line) for line in left_out_lines(report)]
    for table in report.tables:
        blocks.append(f"## {escaping.markdown(table.title)}")
        if table.rows:
            blocks.append(_grid(table, MARKDOWN, "github"))
        blocks.append(
            "\n".join("- " + "\n  - ".join(map(escaping.markdown, note.split("\n"))) for note in marked_notes(table))
        )
        for text, commands in table.closings:
            blocks += filter(None, [escaping.markdown(text), textwrap.indent("\n".join(commands), "    ")])
    return "\n\n".join(blocks) + "\n"


def as_frame(report: Report) -> pd.DataFrame:
    """One line per cell. Its figure is in the column named after the metric, and is empty for a missing cell."""
    lines = []
    for table in report.tables:
        for row in table.rows:
            run = row.runs[0] if row.runs else None
            last = max((column for column in range(len(row.cells)) if column not in row.blank), default=0)
            for column, (name, cell) in enumerate(zip(table.columns, row.cells, strict=True)):
                is_average = column == last
                difference = row.against_control if is_average else None
                if column not in row.blank:
                    lines.append(
                        {
                            "table": table.title,
                            "protocol": table.protocol,
                            "selection": table.rule,
                            "row": row.label,
                            "source": "quoted" if row.quoted else "measured",
                            "backbone": run and labels.backbone_of(run),
                            "steps": run and run.steps,
                            "column": name,
                            table.metric.name: cell and cell.mean,
                            "error": cell and cell.error,
                            "trials": cell and cell.trials,
                            "vs_control": difference and difference.mean,
                            "vs_control_margin": difference and difference.margin,
                            "vs_paper": row.against_paper if is_average else None,
                            **(_extras(row) if is_average else {}),
                            **({"worst_site": column == row.worst} if table.folds else {}),
                            "folders": os.pathsep.join(map(str, row.folders(column))) or None,
                            "notes": " ".join(_all_notes(table)).replace("\n", " - ")
                            if is_average and row is table.rows[0]
                            else None,
                        }
                    )
    return pd.DataFrame([{name: escaping.readable(value) for name, value in line.items()} for line in lines])


def _all_notes(table: Table) -> list[str]:
    return table.notes + ([table.verdict.text, *table.verdict.commands] if table.verdict else [])


def _extras(row: Row) -> dict[str, object]:
    costs = {name: None if text in ("", UNKNOWN) else float(text.replace(",", "")) for name, text in row.costs.items()}
    baseline = row.against_baseline
    marks = {"optimistic": row.optimistic, "saw_target": row.saw_target, "offline": row.is_offline}
    return {
        **costs,
        **{name: True for name, applies in marks.items() if applies},
        **({"vs_baseline": baseline.mean, "vs_baseline_margin": baseline.margin} if baseline else {}),
    }


def as_csv(report: Report) -> str:
    cells = as_frame(report).map(escaping.spreadsheet).convert_dtypes()
    return cells.to_csv(index=False, float_format="%.4f", lineterminator="\n")
