"""A report as one self-contained HTML page, with training curves and the state of the jobs."""

import base64
import html
import io
import os
from pathlib import Path
from urllib.parse import quote

from domainbed_ext.reporting import figures, formats
from domainbed_ext.reporting.table import SITES_SHOWN, Report, Table
from domainbed_ext.runs.selection import TRAINING_DOMAIN
from domainbed_ext.sweeping import states, status


def _linked(text: str, folders: list[Path]) -> str:
    """The page lies beside the runs' folders. Each trial's is a small number after the figure."""
    links = (f'<a href="./{quote(os.fsencode(folder.name))}/">{number}</a>' for number, folder in enumerate(folders, 1))
    return f"{text} <sup>{' '.join(links)}</sup>" if folders else text


_STYLE = formats.Style(html.escape, "&plusmn;", "&minus;", "<b>{}</b>", "<u>{}</u>", _linked)
_HEAD = """<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>
body {{ font: 15px/1.45 system-ui, sans-serif; max-width: 72rem; margin: 2rem auto; padding: 0 1rem; color: #1c1c1c; }}
h2 {{ font-size: 1.15rem; margin-top: 2.2rem; }}
.wide {{ overflow-x: auto; }}
table {{ border-collapse: collapse; border-block: 2px solid; font-variant-numeric: tabular-nums; }}
th, td {{ padding: .2rem .8rem; text-align: center; white-space: nowrap; }}
th {{ border-bottom: 1px solid; }}
th:first-child, td:first-child {{ text-align: left; }}
ul {{ font-size: .87rem; color: #444; padding-left: 1.1rem; overflow-wrap: anywhere; }}
pre {{ background: #f3f3f3; padding: .6rem; white-space: pre-wrap; overflow-wrap: anywhere; }}
img {{ max-width: 100%; }}
</style></head><body>
<h1>{title}</h1>"""


def as_html(report: Report, sweep_dir: Path) -> str:
    parts = [_HEAD.format(title=html.escape(f"Results of {sweep_dir.resolve().name}")), "<h2>Runs</h2>"]
    jobs = states.known_jobs(sweep_dir)
    state = status.describe(jobs, states.states(jobs, sweep_dir), sweep_dir) if jobs else []
    parts.append(_list([*state, f"{report.finished_runs:,} finished runs count.", *formats.left_out_lines(report)]))
    for table in report.tables:
        parts.append(f"<h2>{html.escape(table.title)}</h2>")
        if table.rows:
            grid = formats.frame(table, _STYLE).to_html(index=False, escape=False, border=0, justify="center")
            parts.append(f'<div class="wide">{grid}</div>')
        parts.append(_list(formats.marked_notes(table)))
        for text, commands in table.closings:
            parts.append(f"<p>{html.escape(text)}</p>")
            parts += [f"<pre>{html.escape(chr(10).join(commands))}</pre>"] * bool(commands)
        if (
            table.rule == TRAINING_DOMAIN.name
            and len(table.columns) - 1 <= SITES_SHOWN
            and any(any(row.rankings) for row in table.rows)
        ):
            parts.append(_curves(table))
    return "\n".join([*parts, "</body></html>", ""])


def _list(lines: list[str]) -> str:
    parted = (line.split("\n") for line in lines)
    return (
        f"<ul>{''.join(f'<li>{html.escape(first)}{_list(items)}</li>' for first, *items in parted)}</ul>"
        if lines
        else ""
    )


def _curves(table: Table) -> str:
    picture = io.BytesIO()
    figures.table_curves(table).savefig(picture, format="png", dpi=110)
    return f'<img alt="Training curves" src="data:image/png;base64,{base64.b64encode(picture.getvalue()).decode()}">'
