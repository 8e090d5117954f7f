"""Fills HTML and LaTeX templates. Every value is escaped, so that users' names stay text."""

import base64
import functools
import io
from typing import TYPE_CHECKING, Any

import jinja2
from markupsafe import Markup

from domainbed_ext.reporting.render import escape

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SHARED_SETTINGS: dict[str, Any] = {
    "autoescape": True,
    "undefined": jinja2.StrictUndefined,
    "trim_blocks": True,
    "lstrip_blocks": True,
    "keep_trailing_newline": True,
}


def render_html(package: str, template: str, /, **values: Any) -> str:
    """Returns the page that a template gives.

    Args:
        package: The package whose folder `templates` holds the template.
        template: The template's file name. It may extend `page.html`, and import the macros of `parts.html`.
        values: The template's variables.
    """
    return _html_environment(package).get_template(template).render(values)


def render_latex(template: str, /, **values: Any) -> str:
    """Returns the LaTeX that one of this package's templates gives."""
    return _latex_environment().get_template(template).render(values)


@functools.cache
def _html_environment(package: str) -> jinja2.Environment:
    loader = jinja2.ChoiceLoader([jinja2.PackageLoader(package), jinja2.PackageLoader(__package__)])
    environment = jinja2.Environment(loader=loader, finalize=_as_html_text, **_SHARED_SETTINGS)
    environment.filters.update(base64=_as_base64, png=_as_png)
    return environment


@functools.cache
def _latex_environment() -> jinja2.Environment:
    # Jinja's usual delimiters are made of braces, which LaTeX needs.
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        finalize=_as_latex_text,
        block_start_string="<%",
        block_end_string="%>",
        variable_start_string="<<",
        variable_end_string=">>",
        comment_start_string="<#",
        comment_end_string="#>",
        **_SHARED_SETTINGS,
    )
    environment.filters.update(plus_minus=_with_plus_minus, signs=_with_signs, row_label=_as_row_label)
    return environment


def _as_html_text(value: object) -> object:
    """Spells out the control characters of a value, which Jinja then escapes. A macro's output is left alone."""
    return value if isinstance(value, Markup) else escape.readable(str(value))


def _as_latex_text(value: object) -> Markup:
    """Escapes a value for LaTeX, and marks it so that Jinja does not escape it for HTML as well."""
    return value if isinstance(value, Markup) else Markup(escape.latex(str(value)))


def _as_row_label(label: str, latex: tuple[str, str] | None) -> Markup:
    """Escapes a row's label, except for the start of it that the user has given as LaTeX."""
    if latex is None or not label.startswith(latex[0]):
        return Markup(escape.latex(label))
    start, written = latex
    # The end of the line above would take these characters as its own arguments.
    guard = "{}" if written.startswith(("[", "*")) else ""
    return Markup(guard + written + escape.latex(label.removeprefix(start)))


def _with_plus_minus(text: str) -> Markup:
    """Escapes text for LaTeX, and sets its "+/-" as one sign."""
    return Markup(escape.latex(text).replace("+/-", r"$\pm$"))


def _with_signs(figure: str) -> Markup:
    """Escapes a figure for LaTeX, and sets its "+/-" and its "-" as signs."""
    return _with_plus_minus(figure).replace("-", "$-$")


def _as_base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


def _as_png(figure: "Figure") -> bytes:
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=110)
    return picture.getvalue()
