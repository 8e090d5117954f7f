"""Writes a report as one self-contained HTML page, with training curves and the state of the jobs."""

import os
import re
from pathlib import Path
from urllib.parse import quote

from matplotlib.figure import Figure

from domainbed_ext.reporting.render import figures
from domainbed_ext.reporting.render.grid import lay_out
from domainbed_ext.reporting.render.markup import render_html
from domainbed_ext.reporting.render.text import left_out_lines
from domainbed_ext.reporting.tables.note import NoteKind
from domainbed_ext.reporting.tables.table import Report, Table
from domainbed_ext.runs.selection import TRAINING_DOMAIN
from domainbed_ext.sweeping import status

# The folders of an absolute path, up to its last name.
_ABSOLUTE_FOLDERS = re.compile(r"""(?<![^\s"'(=:])(?:/[^\s/"']+)+/""")


def as_page(report: Report, folder: Path) -> str:
    """Returns the page that is to be saved in a folder. Its cells link to their runs, if those lie within it.

    A page is passed on to others, so it shows no absolute path, and no command that holds one.
    """
    sweep = report.sweep
    # These are replaced as they stand, since they may hold spaces.
    given = {sweep.folder, *(Path(run.header.args.data_dir or "") for run in sweep.runs.values())}
    known_folders = sorted({f"{path.parent}/" for path in given if path.is_absolute()}, key=len, reverse=True)

    def shorten_paths(text: str) -> str:
        for folder in known_folders:
            text = text.replace(folder, ".../")
        return _ABSOLUTE_FOLDERS.sub(".../", text)

    job_lines = status.describe_sweep(sweep.folder, sweep.plans, sweep.runs)
    run_lines = [*job_lines, f"{report.finished_runs:,} finished runs count.", *left_out_lines(report)]

    def link_to(run_folder: Path) -> str:
        return f"./{quote(os.fsencode(os.path.relpath(run_folder, folder)))}/"

    return render_html(
        __package__,
        "results.html",
        title=f"Results of {sweep.folder.resolve().name}",
        run_lines=list(map(shorten_paths, run_lines)),
        shorten_paths=shorten_paths,
        tables=report.tables,
        folded_kinds=(NoteKind.DETAIL, NoteKind.LEGEND),
        lay_out=lay_out,
        link_to=link_to if sweep.folder.absolute().is_relative_to(folder.absolute()) else None,
        curves_of=_curves_of,
    )


def _curves_of(table: Table) -> Figure | None:
    """Returns a table's training curves, unless it has none, or too many to read."""
    has_runs = any(row.ranked_runs for row in table.rows)
    if table.rule == TRAINING_DOMAIN.name and has_runs and not table.has_many_sites:
        return figures.table_curves(table)
    return None
