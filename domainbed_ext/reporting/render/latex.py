"""A report as a LaTeX document, or as table environments for a paper."""

import re
from collections import Counter

from domainbed_ext.reporting.render import escape
from domainbed_ext.reporting.render.text_formats import Style, frame, left_out_lines, marked_notes
from domainbed_ext.reporting.tables.table import Closing, Report, Table

LATEX = Style(escape.latex, r"$\pm$", "$-$", r"\textbf{{{}}}", r"\underline{{{}}}")


def as_fragment(report: Report) -> str:
    """For `\\input`. The tables span both columns of a two-column page."""
    lines = [r"% Needs \usepackage{booktabs,graphicx}, and \usepackage[T1]{fontenc} if a name is not ASCII."]
    labels: Counter[str] = Counter()
    for table in (table for table in report.tables if table.rows):
        label = "-".join(re.findall("[a-z0-9]+", table.title.lower())) or "results"
        labels[label] += 1
        lines += [
            r"\begin{table*}[tp]",
            r"\centering",
            rf"\caption{{{escape.latex(table.title)}}}",
            rf"\label{{tab:{label}{f'-{labels[label]}' * (labels[label] > 1)}}}",
            *_tabular(table),
            *([] if table.bare else _notes_below(table, report)),
            r"\end{table*}",
        ]
    return "\n".join([*lines, ""])


def _notes_below(table: Table, report: Report) -> list[str]:
    return [
        r"\begin{minipage}{\linewidth}\footnotesize\raggedright",
        *map(_latex_note, [*marked_notes(table), *_left_out_counts(report)]),
        *(_closing(table.verdict) if table.verdict else []),
        r"\end{minipage}",
    ]


def _left_out_counts(report: Report) -> list[str]:
    counts = Counter(run.problem for run in report.left_out)
    return [f"Runs left out: {', '.join(f'{n:,} {problem}' for problem, n in counts.items())}."] * bool(counts)


def as_latex(report: Report) -> str:
    """A whole document that needs only packages of a basic TeX installation."""
    lines = [
        r"\documentclass{article}",
        r"\usepackage[T1]{fontenc}",
        r"\usepackage[margin=2cm]{geometry}",
        r"\usepackage{booktabs,graphicx}",
        r"\setlength{\parindent}{0pt}",
        r"\newsavebox{\block}",
        r"\begin{document}",
        r"\raggedright",
        f"% Total records: {report.total_records}",
        *(escape.latex(line) + r"\par" for line in left_out_lines(report)),
    ]
    for table in report.tables:
        # A box keeps the notes on the table's page, and is shrunk if it is taller than that.
        lines += [
            "",
            r"\begin{lrbox}{\block}\begin{minipage}{\linewidth}\raggedright",
            rf"\subsection*{{{escape.latex(table.title)}}}",
        ]
        lines += _tabular(table) if table.rows else []
        lines += [
            r"{\footnotesize",
            *map(_latex_note, marked_notes(table)),
        ]
        lines += [line for closing in table.closings for line in _closing(closing)]
        lines += [
            r"}\end{minipage}\end{lrbox}",
            r"\resizebox*{!}{\ifdim\totalheight>.97\textheight.97\textheight\else\totalheight\fi}{\usebox{\block}}\bigskip",
        ]
    return "\n".join([*lines, r"\end{document}", ""])


def _closing(closing: Closing) -> list[str]:
    commands = (rf"\texttt{{{escape.latex(command)}}}\par" for command in closing.commands)
    return [escape.latex(closing.text) + r"\par", *commands]


def _latex_note(note: str) -> str:
    first, *items = (escape.latex(line).replace("+/-", LATEX.plus_minus) for line in note.split("\n"))
    listed = [r"\begin{itemize}\setlength{\itemsep}{0pt}", *(rf"\item {item}" for item in items), r"\end{itemize}"]
    return "\n".join([first + r"\par", *(listed if items else [])])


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
