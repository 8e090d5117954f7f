"""Named columns of a CSV file as spreadsheets save it. Every cell stays text."""

import csv
import io
import itertools
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from domainbed_ext import limits
from domainbed_ext.datasets.index import name_key
from domainbed_ext.errors import UserError, examples
from domainbed_ext.typed_text import read_typed_text

_TEXT_SUFFIXES = (".csv", ".tsv", ".tab", ".txt")
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
_DELIMITERS = ",;\t|"
_LINES_ABOVE_HEADER = 100
_BLANKS = " \t\n\u00a0\u202f\u3000\u200b\ufeff"
# Excel's way to keep 007 from becoming 7.
_KEPT_AS_TEXT = re.compile(r'="(.*)"')


class Sheet(NamedTuple):
    path: Path
    # Of each row, its line in the file.
    lines: list[int]
    # By role. An optional column that the file lacks is absent.
    columns: dict[str, list[str]]


def is_sheet(path: Path) -> bool:
    return path.suffix.lower() in (*_TEXT_SUFFIXES, *_WORKBOOK_SUFFIXES) and not path.is_dir()


def read(path: Path, names: Mapping[str, str], required: Collection[str]) -> Sheet:
    """`names` gives the heading of each role's column."""
    if path.suffix.lower() in _WORKBOOK_SUFFIXES:
        raise UserError(f'{path} is a workbook. Save its sheet as "CSV UTF-8".')
    limits.check(f"The size of {path} in bytes", path.stat().st_size, limits.MANIFEST_BYTES)
    text = read_typed_text(path)
    limits.check(f"The number of lines of {path}", text.count("\n"), limits.MANIFEST_LINES)
    file = io.StringIO(text)
    header_line, delimiter, header = _find_header(path, file, names, required)
    keys = [name_key(cell) for cell in header]
    places = {role: keys.index(name_key(name)) for role, name in names.items() if name_key(name) in keys}
    for place in places.values():
        if keys.count(keys[place]) > 1:
            raise UserError(f"{path}, line {header_line}: two columns are named {header[place]!r}. Rename one.")
    sheet = Sheet(path, [], {role: [] for role in places})
    targets = [(sheet.columns[role].append, place) for role, place in places.items()]
    for line, cells in _rows(path, file, delimiter, header_line):
        if not any(cells) or cells == header:  # files that were joined repeat it
            continue
        if len(cells) != len(header):
            if any(cells[len(header) :]):
                raise UserError(
                    f"{path}, line {line} has {len(cells)} cells, and the header has {len(header)}. A cell that "
                    f"holds {delimiter!r} needs double quotes around it."
                )
            cells += [""] * (len(header) - len(cells))
        sheet.lines.append(line)
        for append, place in targets:
            cell = cells[place]
            append(found[1] if cell[:1] == "=" and (found := _KEPT_AS_TEXT.fullmatch(cell)) else cell)
    if not sheet.lines:
        raise UserError(f"{path} has no rows below its header.")
    return sheet


def _rows(path: Path, file: io.StringIO, delimiter: str, lines_read: int) -> Iterator[tuple[int, list[str]]]:
    # Strict, or a stray quote would swallow the rows below it.
    reader, line = csv.reader(file, delimiter=delimiter, skipinitialspace=True, strict=True), lines_read + 1
    try:
        for cells in reader:
            yield line, [cell.strip(_BLANKS) for cell in cells]
            line = lines_read + reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{path}, line {line}: a double quote is not closed, or text follows the closing one ({error})."
        ) from None


def _find_header(
    path: Path, file: io.StringIO, names: Mapping[str, str], required: Collection[str]
) -> tuple[int, str, list[str]]:
    """The first line that has all required headings: its number, its delimiter and its cells."""
    nearest: tuple[tuple[int, int], list[str], list[str]] = (0, 0), [], list(required)
    for number, line in enumerate(itertools.islice(file, _LINES_ABOVE_HEADER + 1), 1):
        found = []
        for delimiter in _DELIMITERS:
            (row,) = csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True)
            cells = [cell.strip(_BLANKS) for cell in row]
            keys = set(map(name_key, cells))
            if absent := [role for role in required if name_key(names[role]) not in keys]:
                merit = len(required) - len(absent), sum(map(bool, cells))
                nearest = max(nearest, (merit, cells, absent), key=lambda candidate: candidate[0])
            else:
                found.append((number, delimiter, cells))
        if found:
            return max(found, key=lambda header: len(header[2]))
    _, cells, absent = nearest
    headings = examples([repr(cell[:40]) for cell in cells if cell], 20)
    raise UserError(
        f"{path} has no column named {' or '.join(repr(names[role]) for role in absent)}. "
        + (f"What seems to be its header has {headings}. " if headings else "It is empty. ")
        + f"Rename the headings, or name yours in the settings {', '.join(f'{role}_column' for role in absent)}."
    )
