"""The parts of a self-contained page. Each takes plain text, and escapes it."""

import base64
import html
import io
from collections.abc import Iterable, Sequence

from matplotlib.figure import Figure

from domainbed_ext.reporting.render.escape import readable

_HEAD = """<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>
body {{ font: 15px/1.45 system-ui, sans-serif; max-width: 72rem; margin: 2rem auto; padding: 0 1rem; color: #1c1c1c; }}
h2 {{ font-size: 1.15rem; margin-top: 2.2rem; }}
.wide {{ overflow-x: auto; }}
table {{ border-collapse: collapse; border-block: 2px solid; font-variant-numeric: tabular-nums; }}
th, td {{ padding: .2rem .8rem; text-align: center; white-space: nowrap; }}
th {{ border-bottom: 1px solid; white-space: normal; vertical-align: bottom; }}
th:first-child, td:first-child {{ text-align: left; }}
ul {{ font-size: .87rem; color: #444; padding-left: 1.1rem; overflow-wrap: anywhere; }}
pre {{ background: #f3f3f3; padding: .6rem; white-space: pre-wrap; overflow-wrap: anywhere; }}
img {{ max-width: 100%; }}
.gallery {{ display: grid; grid-template-columns: repeat(auto-fill, minmax(9rem, 1fr)); gap: .8rem; }}
figure {{ margin: 0; font-size: .78rem; overflow-wrap: anywhere; }}
figure img {{ display: block; width: 8rem; height: 8rem; object-fit: contain; background: #f3f3f3; }}
</style></head><body>
<h1>{title}</h1>"""


def text(content: object) -> str:
    return html.escape(readable(str(content)))


def page(title: str, parts: Iterable[str]) -> str:
    """The parts are HTML."""
    return "\n".join([_HEAD.format(title=text(title)), *parts, "</body></html>", ""])


def element(tag: str, content: str) -> str:
    return f"<{tag}>{text(content)}</{tag}>"


def bullets(lines: Sequence[str]) -> str:
    """An item's further lines are a list of their own."""
    parted = (line.split("\n") for line in lines)
    return f"<ul>{''.join(f'<li>{text(first)}{bullets(items)}</li>' for first, *items in parted)}</ul>" if lines else ""


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [[element("th", heading) for heading in headings], *([element("td", cell) for cell in row] for row in rows)]
    return f'<div class="wide"><table>{"".join(f"<tr>{line}</tr>" for line in map("".join, lines))}</table></div>'


def image(content: bytes, kind: str, description: str) -> str:
    return f'<img alt="{text(description)}" src="data:image/{kind};base64,{base64.b64encode(content).decode()}">'


def chart(figure: Figure, description: str) -> str:
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=110)
    return image(picture.getvalue(), "png", description)
