"""Reads a CSV file as spreadsheets save it, or a list of images that has no header."""

import csv
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from domainbed_ext.datasets import folders
from domainbed_ext.datasets.sheets import table
from domainbed_ext.datasets.sheets.table import Header, MissingRoles, SheetTable
from domainbed_ext.errors import UserError

SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".lst", ".list")
_DELIMITERS = ",;\t|"
# A row may have this many cells more than the header, if they are empty.
_SPARE_COLUMNS = 8
_LINE_END = re.compile(r"\r\n?|\n")
_FIRST_LINE = re.compile(r"[^\s\ufeff][^\r\n]{0,4095}")
_IMAGE_SUFFIX = rf"(?i:{'|'.join(map(re.escape, folders.IMAGE_SUFFIXES))})"
_STARTS_WITH_IMAGE = re.compile(rf'"?[^"{_DELIMITERS}]*?{_IMAGE_SUFFIX}"?(?: *(?P<delimiter>[{_DELIMITERS}]).*|\s.*|)')
_IMAGE_AND_REST = re.compile(rf'"?(?P<image>.*?{_IMAGE_SUFFIX})"?(?:\s+(?P<rest>.*))?')


def read(name: str, text: str, missing_roles: MissingRoles) -> SheetTable:
    """Returns the table below the header. If the first line begins with an image's name, there is no header."""
    first_line = _FIRST_LINE.search(text)
    listed = _STARTS_WITH_IMAGE.fullmatch(first_line[0].rstrip()) if first_line else None
    if listed is None:
        return _read_below_header(name, text, table.find_header(name, _header_candidates(text), missing_roles))
    delimiter = listed["delimiter"]
    if delimiter is None:
        return read_list(name, text)
    width = len(_cells_of(listed[0], delimiter))
    grid, lines = _parse(name, text, delimiter, width, first_line=1)
    return _without_header(name, _cut_to(width, grid, lines, name, delimiter), lines)


def read_list(name: str, text: str) -> SheetTable:
    """Returns a list whose lines hold an image and then, after blanks, one label or several numbers."""
    rows: list[list[str]] = []
    lines = []
    for number, line in enumerate(_LINE_END.split(text), 1):
        content = line.strip(table.BLANKS)
        if not content:
            continue
        match = _IMAGE_AND_REST.fullmatch(content)
        if match is None:
            raise UserError(f"{name}, line {number}: expected an image and its label, found {content[:200]!r}.")
        labels = (match["rest"] or "").split()
        if not all(word.removeprefix("-").isdecimal() for word in labels):
            labels = [match["rest"]]
        cells = [match["image"], *labels]
        width = len(rows[0] if rows else cells)
        if len(cells) > width:
            raise _too_many_cells(name, number, len(cells), width)
        rows.append(cells + [""] * (width - len(cells)))
        lines.append(number)
    if not rows:
        raise UserError(f"{name} lists no images.")
    return _without_header(name, np.array(rows, dtype=object), lines)


def _without_header(name: str, grid: np.ndarray, lines: Sequence[int]) -> SheetTable:
    """Returns a table whose columns are named path, label, 3, 4 and so on."""
    width = grid.shape[1]
    header = ["path", "label", *map(str, range(3, width + 1))][:width]
    headings_are = "It is a list with no header, whose columns are taken to be"
    return replace(table.from_grid(name, header, grid, lines), headings_are=headings_are)


def _header_candidates(text: str) -> Iterator[Header]:
    for number, line in enumerate(io.StringIO(text, newline=""), 1):
        for delimiter in _DELIMITERS:
            yield Header(number, _cells_of(line, delimiter), delimiter)


def _cells_of(line: str, delimiter: str) -> list[str]:
    (cells,) = csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True)
    return [table.cell_text(cell) for cell in cells]


def _read_below_header(name: str, text: str, header: Header) -> SheetTable:
    if not header.cells:
        raise UserError(f"{name} is empty.")
    title_length = sum(map(len, itertools.islice(io.StringIO(text, newline=""), header.line - 1)))
    grid, lines = _parse(name, text[title_length:], header.delimiter, len(header.cells), header.line)
    # A heading with a line break in it makes the header wider than its first line.
    width = max(len(header.cells), _filled_width(grid[0]))
    grid = _cut_to(width, grid, lines, name, header.delimiter)
    return table.from_grid(name, grid[0].tolist(), grid, lines)


def _parse(name: str, text: str, delimiter: str, width: int, first_line: int) -> tuple[np.ndarray, list[int]]:
    """Returns the cells as text, and the line on which each row starts."""
    import pandas as pd

    try:
        cells = pd.read_csv(
            io.StringIO(text, newline=""),
            sep=delimiter,
            header=None,
            names=range(width + _SPARE_COLUMNS),
            dtype=object,
            na_filter=False,
            skipinitialspace=True,
            skip_blank_lines=False,
            # The C engine lets a stray quote swallow the rows below it, and cuts a cell short at a NUL.
            engine="python",
        )
    except (pd.errors.ParserError, csv.Error) as error:
        _raise_for_malformed_row(name, text, delimiter, width, first_line)
        raise UserError(f"{name} cannot be read as CSV: {error}") from None
    cells = cells.loc[:, (cells.columns < width) | cells.notna().any().to_numpy()]
    heights = [1] * len(cells)
    if '"' in text:
        rows = cells.to_numpy(dtype=object, na_value="")
        heights = [1 + len(_LINE_END.findall(" ".join(row))) for row in rows]
    return table.text_grid(cells), list(itertools.accumulate(heights[:-1], initial=first_line))


def _raise_for_malformed_row(name: str, text: str, delimiter: str, width: int, first_line: int) -> None:
    """Raises with the line of the row that pandas has refused, which its own error does not give."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True)
    line = first_line
    try:
        for cells in reader:
            if len(cells) > width + _SPARE_COLUMNS:
                raise _too_many_cells(name, line, len(cells), width, delimiter)
            line = first_line + reader.line_num
    except csv.Error as error:
        raise UserError(
            f"{name}, line {line}: a double quote is not closed, or text follows the closing one ({error})."
        ) from None


def _cut_to(width: int, grid: np.ndarray, lines: Sequence[int], name: str, delimiter: str) -> np.ndarray:
    """Returns the first `width` columns, and raises if a cell beyond them is filled."""
    too_wide = np.flatnonzero((grid[:, width:] != "").any(axis=1))
    if len(too_wide):
        row = too_wide[0]
        raise _too_many_cells(name, lines[row], _filled_width(grid[row]), width, delimiter)
    return grid[:, :width]


def _filled_width(cells: np.ndarray) -> int:
    return int(np.flatnonzero(cells != "").max(initial=-1)) + 1


def _too_many_cells(name: str, line: int, count: int, width: int, delimiter: str | None = None) -> UserError:
    message = f"{name}, line {line} has {count} cells, and the first row has {width}."
    if delimiter:
        message += f" A cell that holds {delimiter!r} needs double quotes around it."
    return UserError(message)
