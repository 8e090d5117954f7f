"""A report as one self-contained HTML page, with training curves and the state of the jobs."""

import html
import os
from pathlib import Path
from urllib.parse import quote

from domainbed_ext.reporting.render import figures, html_parts, text_formats
from domainbed_ext.reporting.tables.table import SITES_SHOWN, Report
from domainbed_ext.runs.selection import TRAINING_DOMAIN
from domainbed_ext.sweeping import job_states, status


def _linked(text: str, folders: list[Path]) -> str:
    """The page lies beside the runs' folders. Each trial's is a small number after the figure."""
    links = (f'<a href="./{quote(os.fsencode(folder.name))}/">{number}</a>' for number, folder in enumerate(folders, 1))
    return f"{text} <sup>{' '.join(links)}</sup>" if folders else text


_STYLE = text_formats.Style(html.escape, "&plusmn;", "&minus;", "<b>{}</b>", "<u>{}</u>", _linked)


def as_html(report: Report, sweep_dir: Path) -> str:
    parts = ["<h2>Runs</h2>"]
    jobs = job_states.known_jobs(sweep_dir)
    state = status.describe(jobs, job_states.states(jobs, sweep_dir), sweep_dir) if jobs else []
    parts.append(
        html_parts.bullets(
            [*state, f"{report.finished_runs:,} finished runs count.", *text_formats.left_out_lines(report)]
        )
    )
    for table in report.tables:
        parts.append(f"<h2>{html.escape(table.title)}</h2>")
        if table.rows:
            grid = text_formats.frame(table, _STYLE).to_html(index=False, escape=False, border=0, justify="center")
            parts.append(f'<div class="wide">{grid}</div>')
        parts.append(html_parts.bullets(text_formats.marked_notes(table)))
        for text, commands in table.closings:
            parts.append(f"<p>{html.escape(text)}</p>")
            parts += [f"<pre>{html.escape(chr(10).join(commands))}</pre>"] * bool(commands)
        if (
            table.rule == TRAINING_DOMAIN.name
            and len(table.columns) - 1 <= SITES_SHOWN
            and any(any(row.rankings) for row in table.rows)
        ):
            parts.append(html_parts.chart(figures.table_curves(table), "Training curves"))
    return html_parts.page(f"Results of {sweep_dir.resolve().name}", parts)
