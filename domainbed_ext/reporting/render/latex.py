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
    return render_latex(
        "document.tex",
        report=report,
        labelled_tables=_with_labels(report.tables, ""),
        left_out_lines=left_out_lines(report),
        lay_out=lay_out,
    )


def as_fragment(report: Report, name: str = "") -> str:
    """Returns the tables for `\\input` into a paper. Each spans both columns of a two-column page.

    The labels that the user has not given start with `name`, so that two fragments of one table fit in one paper.
    """
    problem_counts = Counter(run.problem for run in report.left_out)
    return render_latex(
        "fragment.tex",
        labelled_tables=_with_labels([table for table in report.tables if table.rows], name),
        left_out_counts=", ".join(f"{count:,} {problem}" for problem, count in problem_counts.items()),
        lay_out=lay_out,
    )


def _with_labels(tables: Sequence[Table], name: str) -> list[tuple[str, Table]]:
    """Gives each table a distinct name for `\\label`: its own, or else one made from the words of its title."""
    uses: Counter[str] = Counter()
    labelled = []
    for table in tables:
        words = re.findall("[a-z0-9]+", f"{name} {table.title}".lower())
        label = table.caption.label or f"tab:{'-'.join(words) or 'results'}"
        uses[label] += 1
        labelled.append((label if uses[label] == 1 else f"{label}-{uses[label]}", table))
    return labelled
