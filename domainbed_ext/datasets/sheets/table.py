"""A sheet's headings and rows, whichever kind of file they came from."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import Image

from domainbed_ext.errors import UserError
from domainbed_ext.utils import limits

if TYPE_CHECKING:
    import pandas as pd

# Stands between the labels of an image that has several.
LABEL_SEPARATOR = ";"
BLANKS = " \t\r\n\u00a0\u202f\u3000\u200b\ufeff"
# Bytes under one of these headings are images.
IMAGE_HEADINGS = ("image", "img", "image_bytes", "img_bytes", "image_data", "bytes", "jpg", "jpeg", "png", "content")
# A header is searched for this far, to tell the user that it is too far down.
_LINES_SEARCHED = 10_000
# Excel's way to keep 007 from becoming 7.
_TEXT_FORMULA = re.compile(r'="(.*)"')

# Given a row's cells, returns the required roles that have no heading among them.
MissingRoles = Callable[[Sequence[str]], set[str]]


class ImagesInside(NamedTuple):
    """The images that a sheet holds itself: their column, each row's file, and a function that writes those files."""

    heading: str
    paths: list[str]
    unpack: Callable[[], None]


@dataclass
class SheetTable:
    """The rows of a sheet, under its headings. Messages refer to a row by `unit` and its entry in `numbers`."""

    name: str
    rows: pd.DataFrame
    numbers: Sequence[object]
    unit: str = "line"
    # How a message introduces the headings.
    headings_are: str = "What seems to be its header has"
    # Where the paths start, if that is not the folder of the sheet's file.
    folder: Path | None = None
    images: ImagesInside | None = None

    @property
    def header(self) -> list[str]:
        return [cell_text(heading) for heading in self.rows.columns]

    def where(self, row: int) -> str:
        """Returns a row's place for a message, such as "line 4"."""
        return f"{self.unit} {self.numbers[row]}"

    def column(self, position: int) -> list[str]:
        """Returns a column's cells as text. A missing value is empty."""
        column = self.rows.iloc[:, position]
        if column.dtype.kind == "f":
            # pandas holds whole numbers as floats once one of them is missing.
            column = column.convert_dtypes()
        values = np.where(column.isna(), "", column.to_numpy(dtype=object))
        if len(values) and isinstance(values[0], Image.Image):
            raise UserError(
                f"The column {self.header[position]!r} of {self.name} holds the images themselves. Save them as "
                "files, and list their paths."
            )
        return [cell_text(value) for value in values]


def cell_text(value: object) -> str:
    """Returns a cell as text, without the blanks around it."""
    if isinstance(value, str):
        text = value.strip(BLANKS)
        formula = _TEXT_FORMULA.fullmatch(text) if text.startswith("=") else None
        return formula[1] if formula else text
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, list | tuple | np.ndarray):
        return LABEL_SEPARATOR.join(map(cell_text, value))
    if isinstance(value, dict) and "path" in value:
        return cell_text(value["path"])
    return "" if value is None else str(value)


@contextmanager
def refusing_damage(path: Path, file_type: str) -> Iterator[None]:
    """Turns whatever a library raises on reading a file into a UserError that names the file."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:  # the readers raise the errors of zip, XML and Arrow as they come
        raise UserError(f"{path} cannot be read as {file_type}: {str(error)[:200]}") from None


def text_grid(cells: pd.DataFrame) -> np.ndarray:
    """Returns all cells as an array of text."""
    return np.frompyfunc(cell_text, 1, 1)(cells.to_numpy(dtype=object, na_value=""))


class Header(NamedTuple):
    """A row that may be the header. Lines count from 1."""

    line: int
    cells: list[str]
    delimiter: str = ","


def find_header(name: str, candidates: Iterable[Header], missing_roles: MissingRoles) -> Header:
    """Returns the first row that has all required headings, or else the one that comes nearest.

    Of rows that lack equally many, the one with the most cells filled wins, so a title loses to the header below it.
    """
    best = Header(0, [])
    best_missing, best_filled = missing_roles([]), 0
    for candidate in candidates:
        is_too_far = candidate.line > limits.LINES_ABOVE_HEADER + 1
        if not best_missing and candidate.line > best.line:
            break
        if is_too_far and ("path" not in best_missing or candidate.line > _LINES_SEARCHED):
            break
        missing, filled = missing_roles(candidate.cells), sum(map(bool, candidate.cells))
        if is_too_far and "path" in missing:
            continue
        if (len(missing), -filled) < (len(best_missing), -best_filled):
            best, best_missing, best_filled = candidate, missing, filled
    limits.check(f"The number of lines above {name}'s header", best.line - 1, limits.LINES_ABOVE_HEADER, "Delete them.")
    return best


def from_grid(
    name: str, header: Sequence[str], grid: np.ndarray, numbers: Sequence[int], unit: str = "line"
) -> SheetTable:
    """Returns a table of text, without its empty rows and without the repeats of the header that joined files have."""
    import pandas as pd

    is_data = (grid != "").any(axis=1) & (grid != np.array(header, dtype=object)).any(axis=1)
    rows = pd.DataFrame(grid[is_data], columns=pd.Index(header, dtype=object), dtype=object)
    return SheetTable(name, rows, np.asarray(numbers)[is_data].tolist(), unit)
