"""A report as text, LaTeX, Markdown or CSV."""

import textwrap
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import pandas as pd
from tabulate import tabulate

from domainbed_ext.errors import counted, examples
from domainbed_ext.reporting import escaping
from domainbed_ext.reporting.runs import DAMAGED, DIVERGED, UNFINISHED
from domainbed_ext.reporting.table import Report, Row, Table

FILL_HEADING = "To fill the missing cells, trials or draws:"
_NAMED_PER_PROBLEM = 50
_REMEDIES = {
    UNFINISHED: " Launching again resumes ours; DomainBed's need delete_incomplete first.",
    DIVERGED: " A launch does not repeat them.",
    DAMAGED: " Delete their folders, and a launch trains them anew.",
}


class Style(NamedTuple):
    escape: Callable[[str], str] = str
    plus_minus: str = "+/-"
    minus: str = "-"
    best: str = "{}"
    second: str = "{}"


LATEX = Style(escaping.latex, r"$\pm$", "$-$", r"\textbf{{{}}}", r"\underline{{{}}}")
MARKDOWN = Style(escaping.markdown, "±", best="**{}**", second="<u>{}</u>")


def frame(table: Table, style: Style) -> pd.DataFrame:
    """The table's cells as text in a style."""
    measured = [row for row in table.rows if not row.quoted]
    trials = max((cell.trials or 0 for row in measured for cell in row.cells if cell), default=0)
    # Quoted rows had other weights and code, so they do not compete.
    ranks = [
        sorted({round(cell.mean, 1) for row in measured if (cell := row.cells[column])}, reverse=True)
        if table.ranked and len(measured) > 1
        else []
        for column in range(len(table.columns))
    ]
    content = [
        [
            style.escape(row.label + (" (quoted)" if row.quoted else "")),
            *(_cell(row, column, ranks[column], trials, style) for column in range(len(table.columns))),
        ]
        for row in table.rows
    ]
    cells = pd.DataFrame(content, columns=["Algorithm", *map(style.escape, table.columns)])
    differences = {
        "vs. control": [_against_control(row).replace("-", style.minus) for row in table.rows],
        "vs. paper": [
            "" if row.against_paper is None else f"{row.against_paper:+.1f}".replace("-", style.minus)
            for row in table.rows
        ],
    }
    for name, column in differences.items():
        if any(column):
            cells.insert(len(cells.columns), name, column, allow_duplicates=True)
    return cells


def _cell(row: Row, column: int, ranks: list[float], trials: int, style: Style) -> str:
    cell = row.cells[column]
    if cell is None:
        return "n/a" if column in row.blank else "X"
    if row.quoted:
        return f"{cell.mean:.2f}"
    text = f"{cell.mean:.1f}" + ("" if cell.error is None else f" {style.plus_minus} {cell.error:.1f}")
    for mark, value in zip((style.best, style.second), ranks, strict=False):
        if round(cell.mean, 1) == value:
            text = mark.format(text)
    return text + (f" ({counted(cell.trials, 'trial')})" if cell.trials and cell.trials < trials else "")


def _against_control(row: Row) -> str:
    if (difference := row.against_control) is None:
        return ""
    if difference.margin is None:
        return f"{difference.mean:+.1f} (too few trials)"
    low, high = difference.mean - difference.margin, difference.mean + difference.margin
    return f"{difference.mean:+.1f} ({low:+.1f} to {high:+.1f})"


def marked_notes(table: Table) -> list[str]:
    """The notes, for a format that marks the best figures."""
    marks = table.ranked and sum(not row.quoted for row in table.rows) > 1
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
        commands = [FILL_HEADING, *(f"  {command}" for command in table.commands)] if table.commands else []
        blocks.append("\n".join([f"-------- {table.title}", *grid, *table.notes, *commands]))
    return "\n\n".join(blocks) + "\n"


def as_markdown(report: Report) -> str:
    blocks = [escaping.markdown(line) for line in left_out_lines(report)]
    for table in report.tables:
        blocks.append(f"## {escaping.markdown(table.title)}")
        if table.rows:
            blocks.append(_grid(table, MARKDOWN, "github"))
        blocks.append("\n".join(f"- {escaping.markdown(note)}" for note in marked_notes(table)))
        if table.commands:
            blocks += [FILL_HEADING, textwrap.indent("\n".join(table.commands), "    ")]
    return "\n\n".join(blocks) + "\n"


def as_latex(report: Report) -> str:
    """A whole document that needs only packages of a basic TeX installation."""
    lines = [
        r"\documentclass{article}",
        r"\usepackage[T1]{fontenc}",
        r"\usepackage[margin=2cm]{geometry}",
        r"\usepackage{booktabs,graphicx}",
        r"\setlength{\parindent}{0pt}",
        r"\begin{document}",
        r"\raggedright",
        f"% Total records: {report.total_records}",
        *(escaping.latex(line) + r"\par" for line in left_out_lines(report)),
    ]
    for table in report.tables:
        # A minipage keeps the notes on the table's page.
        lines += ["", r"\begin{minipage}{\linewidth}\raggedright", rf"\subsection*{{{escaping.latex(table.title)}}}"]
        lines += _tabular(table) if table.rows else []
        lines += [
            r"{\footnotesize",
            *(escaping.latex(n).replace("+/-", LATEX.plus_minus) + r"\par" for n in marked_notes(table)),
        ]
        if table.commands:
            lines += [
                FILL_HEADING + r"\par",
                *(rf"\texttt{{{escaping.latex(command)}}}\par" for command in table.commands),
            ]
        lines.append(r"}\end{minipage}\bigskip")
    return "\n".join([*lines, r"\end{document}", ""])


def _tabular(table: Table) -> list[str]:
    cells = frame(table, LATEX)
    body = [" & ".join(row) + r" \\" for row in cells.to_numpy().tolist()]
    measured = sum(not row.quoted for row in table.rows)
    if measured < len(body):
        body.insert(measured, r"\midrule")
    return [
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{l{'c' * (len(cells.columns) - 1)}}}",
        r"\toprule",
        " & ".join(rf"\textbf{{{name}}}" for name in cells.columns) + r" \\",
        r"\midrule",
        *body,
        r"\bottomrule",
        r"\end{tabular}}\par\medskip",
    ]


def as_csv(report: Report) -> str:
    """One line per cell, with numbers as numbers. A missing cell has an empty accuracy."""
    lines = []
    for table in report.tables:
        for row in table.rows:
            key = row.runs[0].row_key if row.runs else None
            for column, (name, cell) in enumerate(zip(table.columns, row.cells, strict=True)):
                is_average = column == len(table.columns) - 1
                difference = row.against_control if is_average else None
                if column not in row.blank:
                    lines.append(
                        {
                            "table": table.title,
                            "protocol": table.protocol,
                            "selection": table.rule,
                            "row": row.label,
                            "source": "quoted" if row.quoted else "measured",
                            "backbone": key and key.backbone,
                            "steps": key and key.setting.steps,
                            "column": name,
                            "accuracy": cell and cell.mean,
                            "error": cell and cell.error,
                            "trials": cell and cell.trials,
                            "vs_control": difference and difference.mean,
                            "vs_control_margin": difference and difference.margin,
                            "vs_paper": row.against_paper if is_average else None,
                            "notes": " ".join(table.notes) if is_average and row is table.rows[0] else None,
                        }
                    )
    cells = pd.DataFrame(lines).map(escaping.spreadsheet).convert_dtypes()
    return cells.to_csv(index=False, float_format="%.4f", lineterminator="\n")
