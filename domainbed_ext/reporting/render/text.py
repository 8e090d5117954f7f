"""Writes a report as plain text or as Markdown."""

import textwrap
from collections import defaultdict
from collections.abc import Callable

from tabulate import tabulate

from domainbed_ext.errors import counted, examples
from domainbed_ext.reporting.load import Problem
from domainbed_ext.reporting.render import escape
from domainbed_ext.reporting.render.grid import GridEntry, lay_out
from domainbed_ext.reporting.tables.table import Report, Table

_MAX_RUNS_NAMED = 50
_REMEDIES = {
    Problem.UNFINISHED: "Launching again resumes those of domainbed_ext.",
    Problem.OUTDATED: "A launch makes them again.",
    Problem.OTHER_METRIC: "A derived row needs a launch with the table's --metric.",
    Problem.DIVERGED: "A launch does not repeat them.",
    Problem.DAMAGED: "Delete their folders, and a launch trains them anew.",
    Problem.UNREADABLE: (
        "If they were cut off, copy them again. They may not be domainbed_ext's, so no launch replaces them."
    ),
    Problem.WITHOUT_METRIC: "They were trained without it: train them again into a new folder.",
}
_MARKDOWN_RANKS = {None: "{}", 1: "**{}**", 2: "<u>{}</u>"}


def as_text(report: Report) -> str:
    """Returns the report as plain text. Its tables are laid out as DomainBed's are."""
    blocks = [[f"Total records: {report.total_records}", *left_out_lines(report)]]
    for table in report.tables:
        lines = [f"-------- {table.title}"]
        if table.caption.text:
            lines.append(escape.readable(" ".join(table.caption.text.split())))
        if table.rows:
            lines += [_tabulate(table, "plain", str, lambda entry: entry.figure + entry.remark), ""]
        lines += filter(None, [table.notes_text])
        for closing in table.closings:
            lines += [closing.text, *(f"  {command}" for command in closing.commands)]
        blocks.append(lines)
    return "\n\n".join("\n".join(lines) for lines in blocks) + "\n"


def as_markdown(report: Report) -> str:
    """Returns the report as GitHub's Markdown."""
    blocks = [escape.markdown(line) for line in left_out_lines(report)]
    for table in report.tables:
        blocks.append(f"## {escape.markdown(table.title)}")
        if table.caption.text:
            blocks.append(f"Table: {escape.markdown(table.caption.text)}")
        if table.rows:
            blocks.append(_tabulate(table, "github", escape.markdown, _markdown_entry))
        bullets = []
        for note in table.notes:
            bullets.append(f"- {escape.markdown(note.first_line)}")
            bullets += [f"  - {escape.markdown(item)}" for item in note.items]
        blocks.append("\n".join(bullets))
        for closing in table.closings:
            blocks += [escape.markdown(closing.text), textwrap.indent("\n".join(closing.commands), "    ")]
    return "\n\n".join(block for block in blocks if block) + "\n"


def left_out_lines(report: Report) -> list[str]:
    """Returns a line for each reason why runs were left out, which names the runs and says what to do."""
    runs_by_problem = defaultdict(list)
    for run in report.left_out:
        runs_by_problem[run.problem].append(f"{run.folder} ({textwrap.shorten(run.detail, 160)})")
    lines = []
    for problem, runs in runs_by_problem.items():
        line = f"Left out, {counted(len(runs), f'{problem} run')}: {examples(runs, _MAX_RUNS_NAMED)}."
        lines.append(f"{line} {_REMEDIES[problem]}" if problem in _REMEDIES else line)
    return lines


def _tabulate(
    table: Table, layout: str, write_name: Callable[[str], str], write_entry: Callable[[GridEntry], str]
) -> str:
    grid = lay_out(table)
    lines = [[write_name(row.label), *map(write_entry, row.entries)] for row in grid.rows]
    return tabulate(lines, [write_name(heading) for heading in grid.headings], layout, disable_numparse=True)


def _markdown_entry(entry: GridEntry) -> str:
    return _MARKDOWN_RANKS[entry.rank].format(entry.figure.replace("+/-", "±")) + escape.markdown(entry.remark)
