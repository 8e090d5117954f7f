"""Writes a report as a LaTeX document, or as table environments for a paper."""

import re
from collections import Counter
from collections.abc import Sequence

from domainbed_ext.reporting.render.grid import lay_out
from domainbed_ext.reporting.render.markup import render_latex
from domainbed_ext.reporting.render.text import left_out_lines
from domainbed_ext.reporting.tables.table import Report, Table


def as_document(report: Report) -> str:
    """Returns a whole document, which needs only the packages of a basic TeX installation."""
    return render_latex("document.tex", report=report, left_out_lines=left_out_lines(report), lay_out=lay_out)


def as_fragment(report: Report) -> str:
    """Returns the tables for `\\input` into a paper. Each spans both columns of a two-column page."""
    tables = [table for table in report.tables if table.rows]
    problem_counts = Counter(run.problem for run in report.left_out)
    return render_latex(
        "fragment.tex",
        labelled_tables=zip(_labels(tables), tables, strict=True),
        left_out_counts=", ".join(f"{count:,} {problem}" for problem, count in problem_counts.items()),
        lay_out=lay_out,
    )


def _labels(tables: Sequence[Table]) -> list[str]:
    """Returns a distinct name for `\\label` for each table, made from the words of its title."""
    uses: Counter[str] = Counter()
    labels = []
    for table in tables:
        label = "-".join(re.findall("[a-z0-9]+", table.title.lower())) or "results"
        uses[label] += 1
        labels.append(label if uses[label] == 1 else f"{label}-{uses[label]}")
    return labels
