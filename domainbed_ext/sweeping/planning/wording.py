"""Checks what a recipe says about how a table is printed. A plan stores it, so that the sweep's folder has it all."""

import hashlib
import re
from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec import Struct

from domainbed_ext import datasets
from domainbed_ext.errors import UnknownName, UserError
from domainbed_ext.sweeping.planning import quoted, recipes
from domainbed_ext.sweeping.planning.quoted import QuotedRow
from domainbed_ext.sweeping.planning.recipes import Recipe, RecipeRow, RecipeTable

_LABEL = re.compile(r"[A-Za-z0-9:._/+-]+")


class Caption(Struct, frozen=True):
    """A table's caption, and its name for LaTeX's `\\ref`."""

    text: str | None = None
    label: str | None = None

    def over(self, other: "Caption") -> "Caption":
        """Returns this caption, with the other's values for those that it lacks."""
        return Caption(self.text or other.text, self.label or other.label)


class Wording(Struct):
    """What a table shows beside its runs' figures, and how it enters the summary of its recipe."""

    caption: Caption = Caption()
    # By the row's label in the recipe.
    latex_labels: dict[str, str] = {}
    # The user's own published figures.
    quoted: list[QuotedRow] = []
    recipe_title: str | None = None
    recipe_caption: Caption = Caption()
    # The dataset and the title of each of the recipe's tables, launched or not.
    recipe_tables: list[tuple[str, str]] = []
    # For each row of the table, a digest of what the recipe says of it on any dataset.
    definitions: dict[str, str] = {}


def of_table(recipe: Recipe, table: RecipeTable, domains: datasets.DomainList) -> Wording:
    """Returns a table's wording. Raises UserError for a mistake in it."""
    quoted_rows = _own_quoted_rows(recipe, table, domains)
    rows: list[RecipeRow | QuotedRow] = [*recipe.rows, *quoted_rows]
    for row in rows:
        if row.latex_label:
            _check_latex(row.latex_label, f"The `latex_label` of {row.label}")
    return Wording(
        Caption(table.caption, table.label),
        {row.label: row.latex_label for row in recipe.rows if row.latex_label},
        quoted_rows,
        recipe.title,
        Caption(recipe.caption, recipe.label),
        [(each.dataset, f"{recipe.title}: {each.title}" if each.title else recipe.title) for each in recipe.tables],
        {label: _definition(row, recipe) for row in recipe.rows for label, _ in row.variants()},
    )


def check_names(recipe: Recipe) -> None:
    """Raises unless each of a recipe's tables can be told from the others, in a report and in LaTeX."""
    names = [(table.dataset, table.title) for table in recipe.tables]
    for place, (dataset, title) in enumerate(names):
        if names.index((dataset, title)) < place:
            raise UserError(f"Two tables of {dataset} have the same `title`, or none. Give each its own.")
    labels = [label for label in (recipe.label, *(table.label for table in recipe.tables)) if label]
    for label in labels:
        check_label(label, "`label`")
        if labels.count(label) > 1:
            raise UserError(f"Two tables have the `label` {label}. Give each its own, and a `dataset`.")


def check_quoted(recipe: Recipe, quoted_rows: Sequence[QuotedRow]) -> None:
    """Raises if the quoted rows of all of a recipe's tables are none, or lack one that a row is compared with."""
    methods = dict.fromkeys(row.label for row in quoted_rows)
    for name in (recipe.quoted, *(table.quoted for table in recipe.tables)):
        if name and not methods:
            raise UserError(f"`quoted` names {name}, which has no figure for any of the recipe's datasets.")
    for row in recipe.rows:
        if methods and row.quoted_as and row.quoted_as not in methods:
            raise UnknownName(f"method in the `quoted_as` of {row.label}:", row.quoted_as, methods)


def built_in(recipe: Recipe, table: RecipeTable) -> str | None:
    """Returns the name of the table of the two papers that a table quotes, if it quotes one."""
    name = table.quoted or recipe.quoted
    return name if name in _built_in_names() else None


def check_label(label: str, key: str) -> None:
    """Raises unless a text can stand in LaTeX's `\\label` as it is."""
    if not _LABEL.fullmatch(label):
        raise UserError(f"{key} is a name for LaTeX's \\ref, such as tab:main, and cannot be {label!r}.")


def _built_in_names() -> list[str]:
    return sorted(path.stem for path in recipes.quoted_path("any").parent.glob("*.csv"))


def _own_quoted_rows(recipe: Recipe, table: RecipeTable, domains: datasets.DomainList) -> list[QuotedRow]:
    name = table.quoted or recipe.quoted
    if not name:
        return []
    if built_in(recipe, table):
        if len(quoted.read_built_in(name)[0].figures) != len(domains.names) + 1:
            raise UserError(f"`quoted` names {name}, which has other domains than {domains.title}.")
        return []
    folder = Path(recipe.folder)
    path = folder / Path(name).expanduser()
    if not path.is_file():
        choices = [*sorted(sheet.name for sheet in folder.glob("*.csv")), *_built_in_names()]
        raise UnknownName("table in `quoted`:", name, choices, f"There is no file {path}.")
    served = {each.dataset for each in recipe.tables if (each.quoted or recipe.quoted) == name}
    try:
        return quoted.read_own(path, table.dataset, domains, is_shared=len(served) > 1)
    except UserError as error:
        raise UserError(f"`quoted`: {error}") from None


def _check_latex(text: str, subject: str) -> None:
    """Raises for LaTeX that would break out of its cell, or that TOML has read as other characters."""
    if re.search("[\x00-\x1f]", text):
        raise UserError(f"{subject} has a control character: {text!r}. In a recipe, write it in single quotes.")
    unescaped = re.sub(r"\\[^\\]", "", text)
    unmatched = unescaped
    while re.search(r"\{[^{}]*\}", unmatched):
        unmatched = re.sub(r"\{[^{}]*\}", "", unmatched)
    if re.search(r"[%#]", unescaped) or re.search(r"[{}&\\]", unmatched) or unescaped.count("$") % 2:
        raise UserError(f"{subject} is not whole LaTeX: {text}. Pair its braces and $, and escape its &, % and #.")
    # Within braces, these may be part of a key, as in \cite{cha_2022}.
    without_mathematics = re.sub(r"\$.*?\$", "", unmatched)
    if re.search("[_^]", without_mathematics) and "\\(" not in text:
        raise UserError(f"{subject} has _ or ^ outside mathematics: {text}. Escape it, or put it between two $.")


def _definition(row: RecipeRow, recipe: Recipe) -> str:
    """Returns a digest of the settings that the recipe gives a row, and the rows that it is made from or matched to."""
    sources = [other for other in recipe.rows if other.label in (*row.parents, row.control_for) and not other.vary]
    settings = [
        msgspec.structs.replace(row, quoted_as=None, latex_label=None, vary={}),
        {name: value for name, value in recipe.options.items() if name != "n_trials"},
        [recipe.hparams, recipe.search, recipe.epochs, recipe.steps_are_gradient_steps],
        [_definition(source, recipe) for source in sources],
    ]
    return hashlib.sha256(msgspec.json.encode(settings, order="sorted")).hexdigest()[:10]
