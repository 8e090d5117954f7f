"""Reads published figures: those of the two papers, and those that a user keeps in a sheet beside a recipe."""

import csv
import re
import statistics
import unicodedata
from collections.abc import Collection, Sequence
from pathlib import Path

from msgspec import Struct

from domainbed_ext import datasets
from domainbed_ext.datasets.sheets import file_types
from domainbed_ext.datasets.sheets.settings import NeedsSetting, SheetSettings
from domainbed_ext.datasets.sheets.table import SheetTable
from domainbed_ext.errors import UnknownName, UserError
from domainbed_ext.sweeping.planning import recipes

_METHOD_HEADINGS = ("method", "algorithm")
_AVERAGE_HEADINGS = ("avg", "average", "mean")
_GAPS = ("", "-", "--", "\u2013", "\u2014", "n/a", "na", "nan")
_NUMBER = r"(\d+(?:[.,]\d+)?(?:[eE][+-]?\d+)?)\s*%?"
_FIGURE = re.compile(rf"{_NUMBER}(?:\s*(?:±|\+/?-|\$?\\pm\$?)\s*{_NUMBER})?")


class QuotedRow(Struct):
    """One method's published accuracies on a dataset, in percent."""

    label: str
    # A figure and its error for each domain, and then for their average. None is a gap in the paper's table.
    figures: list[tuple[float, float | None] | None]
    latex_label: str | None = None


def decimals(figures: Collection[float]) -> int:
    """Returns the number of decimals that some published figures were printed with."""
    return 1 if all(round(figure, 1) == figure for figure in figures) else 2


def mean_as_printed(figures: Collection[float]) -> float:
    """Returns the mean of published figures, with no more decimals than they have."""
    return round(statistics.fmean(figures), decimals(figures))


def read_built_in(name: str) -> list[QuotedRow]:
    """Reads a table of the two papers, whose columns are in the order of the domains."""
    _, *lines = csv.reader(recipes.quoted_path(name).read_text(encoding="utf-8").splitlines())
    return [QuotedRow(method, [(float(cell), None) if cell else None for cell in cells]) for method, *cells in lines]


def read_own(path: Path, dataset: str, domains: datasets.DomainList, is_shared: bool) -> list[QuotedRow]:
    """Returns a sheet's rows for one dataset. `is_shared` says that the sheet also serves other datasets.

    A column is headed by a domain, by Avg, or by a dataset, whose averages it then holds. A column `dataset` says
    which dataset each line is for.
    """
    places = {_plain(name): place for names in (domains.short_names, domains.names) for place, name in enumerate(names)}
    average = len(domains.names)
    places = dict.fromkeys(_AVERAGE_HEADINGS, average) | places
    sheet = _open(path)
    columns = {_plain(heading): sheet.column(place) for place, heading in enumerate(sheet.header) if heading}
    typed_headings = {_plain(heading): heading for heading in sheet.header}
    if len(columns) < sum(map(bool, sheet.header)):
        raise UserError(f"{path} has two columns with the same heading: {', '.join(sheet.header)}.")
    methods = next((columns.pop(heading) for heading in _METHOD_HEADINGS if heading in columns), None)
    if methods is None:
        raise UserError(f"{path} needs a column headed `method`. Its headings are: {', '.join(sheet.header)}.")
    latex_labels = columns.pop("latexlabel", [""] * len(methods))

    known_datasets = {_plain(name): name for name in (*datasets.DATASETS, dataset)}
    lines: Sequence[int] = range(len(methods))
    if "dataset" in columns:
        names = columns.pop("dataset")
        for line, name in enumerate(names):
            if _plain(name) not in known_datasets:
                raise UnknownName(f"dataset in {path}, {sheet.where(line)}:", name, known_datasets.values())
        lines = [line for line in lines if _plain(names[line]) == _plain(dataset)]
    elif (columns.keys() - places.keys()) & known_datasets.keys():
        # The sheet's own Avg is over its datasets, which need not be the recipe's.
        others = {*known_datasets, *_AVERAGE_HEADINGS} - {_plain(dataset)}
        columns = {heading: cells for heading, cells in columns.items() if heading not in others}
        places = {_plain(dataset): average}
    elif is_shared:
        raise UserError(f"{path} serves several datasets, so it needs a column `dataset`, or a column for each.")

    rows: dict[str, QuotedRow] = {}
    for line in lines:
        where = f"{path}, {sheet.where(line)}"
        row = QuotedRow(methods[line], [None] * (average + 1), latex_labels[line] or None)
        for heading, cells in columns.items():
            if cells[line].lower() in _GAPS:
                continue
            if heading not in places and not _numbers(cells[line]):
                continue  # a remark, such as the venue or the year
            if heading not in places:
                choices = [*domains.names, "Avg"] if len(places) > 1 else known_datasets.values()
                raise UnknownName(f"column in {path} for {dataset}:", typed_headings[heading], choices)
            if row.figures[places[heading]]:
                raise UserError(f"{where} has a second figure for one column, under {typed_headings[heading]!r}.")
            row.figures[places[heading]] = _figure(cells[line], where)
        if not any(row.figures):
            continue
        if not row.label or row.label in rows:
            raise UserError(f"{where} needs a method with a name of its own, and has {row.label!r}.")
        by_domain = [figure[0] for figure in row.figures[:average] if figure]
        if not row.figures[average] and len(by_domain) == average:
            row.figures[average] = mean_as_printed(by_domain), None
        rows[row.label] = row

    if not (rows or is_shared):
        raise UserError(f"{path} has no figure for {dataset}.")
    if rows and all(figure[0] <= 1 for row in rows.values() for figure in row.figures if figure):
        raise UserError(f"No figure in {path} is above 1. Give them in percent, as 85.5 for 0.855.")
    return list(rows.values())


def _open(path: Path) -> SheetTable:
    def lacking(cells: Sequence[str]) -> set[str]:
        return set() if any(_plain(cell) in _METHOD_HEADINGS for cell in cells) else {"method"}

    try:
        return file_types.read_table(path, SheetSettings(), lacking)
    except NeedsSetting:
        raise UserError(f'{path} is not UTF-8 text. Save it as "CSV UTF-8".') from None


def _plain(name: str) -> str:
    """Returns a name without case and punctuation, so that Office-Home is OfficeHome."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold()) or name


def _numbers(text: str) -> list[float]:
    """Returns the accuracy that a cell holds, and its error if it has one. Any other text gives no number."""
    match = _FIGURE.fullmatch(text)
    numbers = [float(number.replace(",", ".")) for number in match.groups() if number] if match else []
    return numbers if all(number <= 100 for number in numbers) else []


def _figure(text: str, where: str) -> tuple[float, float | None]:
    numbers = _numbers(text)
    if not numbers:
        raise UserError(f"{where}: {text!r} is no accuracy in percent, such as 85.5 or 85.5 ± 0.2.")
    return numbers[0], numbers[1] if len(numbers) > 1 else None
