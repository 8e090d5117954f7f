"""The rows of a CSV file as spreadsheets save it, or of a list of images that has no header."""

import csv
import io
import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from domainbed_ext.datasets import folders
from domainbed_ext.errors import UserError
from domainbed_ext.utils import limits

Rows = Iterator[tuple[int, list[str]]]
# How many of the needed columns a header lacks.
Lacking = Callable[[list[str]], int]

SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".lst", ".list")
_DELIMITERS = ",;\t|"
_LINES_SEARCHED_TO_EXPLAIN = 10_000
_BLANKS = " \t\r\n\u00a0\u202f\u3000\u200b\ufeff"
# Excel's way to keep 007 from becoming 7.
_KEPT_AS_TEXT = re.compile(r'="(.*)"')
_IMAGE = rf"(?i:{'|'.join(map(re.escape, folders.IMAGE_SUFFIXES))})"
_LISTED = re.compile(rf'"?([^"{_DELIMITERS}]*?{_IMAGE})"?(?: *([{_DELIMITERS}]).*|\s.*|)')
_SPACED = re.compile(rf'"?(.*?{_IMAGE})"?(?:\s+(.*))?')


def headerless(path: Path, text: str) -> tuple[list[str], Rows] | None:
    """If the first line begins with an image's name. The columns are then path, label, 3, 4 and so on."""
    first = re.search(r"[^\s\ufeff][^\r\n]*", text)
    if not (first and (listed := _LISTED.fullmatch(first[0][:4096].rstrip()))):
        return None
    file = io.StringIO(text, newline="")
    found = _rows(path, file, listed[2], 0) if listed[2] else _spaced_rows(path, file)
    line, cells = next(row for row in found if any(row[1]))
    header = ["path", "label", *map(str, range(3, len(cells) + 1))][: len(cells)]
    return header, _as_wide_as(header, itertools.chain([(line, cells)], found), path, listed[2] or " ")


def table(path: Path, text: str, lacking: Lacking) -> tuple[list[str], Rows]:
    """The header is the first line that lacks nothing, or else the one that comes nearest."""
    file = io.StringIO(text, newline="")
    line, delimiter, header = _nearest_header(file, lacking, limits.LINES_ABOVE_HEADER + 1)
    file.seek(0)
    for _ in range(line):
        file.readline()
    return header, _as_wide_as(header, _rows(path, file, delimiter, line), path, delimiter)


def check_header_is_not_further_down(path: Path, text: str, lacking: Lacking, lacked: int) -> None:
    line, _, header = _nearest_header(io.StringIO(text, newline=""), lacking, _LINES_SEARCHED_TO_EXPLAIN)
    if lacking(header) < lacked:
        limits.check(f"The number of lines above {path}'s header", line - 1, limits.LINES_ABOVE_HEADER, "Delete them.")


def _nearest_header(file: io.StringIO, lacking: Lacking, lines: int) -> tuple[int, str, list[str]]:
    best: tuple[int, str, list[str]] = 0, ",", []
    least = lacking([]), 0
    for number, line in enumerate(itertools.islice(file, lines), 1):
        for delimiter in _DELIMITERS:
            (row,) = csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True)
            cells = [cell.strip(_BLANKS) for cell in row]
            if (fault := (lacking(cells), -sum(map(bool, cells)))) < least:
                best, least = (number, delimiter, cells), fault
        if not least[0]:
            break
    return best


def _rows(path: Path, file: io.StringIO, delimiter: str, lines_read: int) -> Rows:
    # Strict, or a stray quote would swallow the rows below it.
    reader, line = csv.reader(file, delimiter=delimiter, skipinitialspace=True, strict=True), lines_read + 1
    try:
        for row in reader:
            cells = [cell.strip(_BLANKS) for cell in row]
            yield line, [kept[1] if c[:1] == "=" and (kept := _KEPT_AS_TEXT.fullmatch(c)) else c for c in cells]
            line = lines_read + reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{path}, line {line}: a double quote is not closed, or text follows the closing one ({error})."
        ) from None


def _spaced_rows(path: Path, file: io.StringIO) -> Rows:
    """What follows the image is one label, unless it is several numbers."""
    for number, line in enumerate(file, 1):
        if text := line.strip(_BLANKS):
            if not (found := _SPACED.fullmatch(text)):
                raise UserError(f"{path}, line {number}: expected an image as in the first line, found {text[:200]!r}.")
            words = (found[2] or "").split()
            are_numbers = all(word.removeprefix("-").isdecimal() for word in words)
            yield number, [found[1], *(words if are_numbers else [found[2]])]


def _as_wide_as(header: list[str], rows: Rows, path: Path, delimiter: str) -> Rows:
    for line, cells in rows:
        if not any(cells) or cells == header:  # files that were joined repeat it
            continue
        if len(cells) != len(header):
            if any(cells[len(header) :]):
                raise UserError(
                    f"{path}, line {line} has {len(cells)} cells, and the first row has {len(header)}. "
                    + f"A cell that holds {delimiter!r} needs double quotes around it." * (delimiter != " ")
                )
            cells = (cells + [""] * len(header))[: len(header)]
        yield line, cells
