"""Takes a DataFrame as a sheet, and saves it as a file for the work that outlives the caller's process."""

from __future__ import annotations

import functools
import hashlib
import io
import json
import os
import sys
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from domainbed_ext.datasets.index import name_key
from domainbed_ext.datasets.sheets.table import IMAGE_HEADINGS, SheetTable, cell_text
from domainbed_ext.errors import UserError
from domainbed_ext.utils import cache_dir, extras, files, limits

if TYPE_CHECKING:
    import pandas as pd

_NAME = "The DataFrame"
# This key marks a JSON file as a saved DataFrame.
_FOLDER_KEY = "paths_start_from"
_IN_OUTPUT_DIR = ".frames"
# pyarrow's default makes pages of 1,024 images, and a page is read whole.
_IMAGES_PER_ROW_GROUP = 64


def is_frame(value: object) -> bool:
    """Says whether a value is a DataFrame, without importing pandas."""
    return "pandas" in sys.modules and isinstance(value, sys.modules["pandas"].DataFrame)


def as_table(frame: pd.DataFrame) -> SheetTable:
    """Returns a DataFrame as a table. Messages refer to its rows by their index."""
    limits.check(f"The number of rows of {_NAME}", len(frame), limits.MANIFEST_LINES)
    return SheetTable(_NAME, frame, frame.index.tolist(), "row", "Its columns are", Path.cwd())


def holds_images(frame: pd.DataFrame) -> bool:
    """Says whether a DataFrame holds the images' bytes, as one does that was read from Hugging Face's Parquet."""
    for heading, cell in zip(frame.columns, frame.iloc[0] if len(frame) else [], strict=False):
        if isinstance(cell, dict) and cell.get("bytes"):
            return True
        if isinstance(cell, bytes) and name_key(str(heading)) in map(name_key, IMAGE_HEADINGS):
            return True
    return False


def save(frame: pd.DataFrame, output_dir: str | os.PathLike[str] | None = None) -> Path:
    """Saves a DataFrame in the cache, and returns the path of a sheet that stands for it.

    The same DataFrame gets the same path, so that the command resumes when it is called again. With `output_dir` the
    path lies in that folder, where `keep_columns` writes those columns that the runs turn out to use.
    """
    # A named index is a column like the others.
    index_names = [name for name in frame.index.names if name is not None and name not in frame.columns]
    table = as_table(frame.reset_index(index_names) if index_names else frame)
    name, content = ("labels.parquet", _as_parquet(table)) if holds_images(frame) else ("labels.json", _as_json(table))
    place = Path(hashlib.sha256(content).hexdigest()[:12], name)
    _write_if_different(cache_dir.unpacked_dir() / place, content)
    return (
        Path(output_dir).expanduser().resolve() / _IN_OUTPUT_DIR if output_dir else cache_dir.unpacked_dir()
    ) / place


def with_all_columns(path: Path) -> Path:
    """Returns the cache's copy of a DataFrame that `save` gave this path, if it is there, and otherwise the path."""
    whole = cache_dir.unpacked_dir() / path.parent.name / path.name
    return whole if path.parent.parent.name == _IN_OUTPUT_DIR and whole.is_file() else path


def keep_columns(path: Path, headings: Collection[str]) -> None:
    """Adds these columns of a DataFrame to its sheet in the output folder. It does nothing for any other sheet."""
    if with_all_columns(path) != path:
        _keep_once(path, frozenset(headings), path.stat().st_ctime_ns if path.is_file() else None)


@functools.lru_cache(maxsize=64)
def _keep_once(path: Path, headings: frozenset[str], changed_at: int | None) -> None:
    """Does the work of `keep_columns` once for each state of the file. Planning a sweep asks again and again."""
    kept: set[str] = set()
    with suppress(OSError, ValueError, KeyError):  # a missing or damaged file is written anew
        kept = set(_headings_in(path))
    if not headings <= kept:
        select = _select_from_json if path.suffix == ".json" else _select_from_parquet
        _write_if_different(path, select(with_all_columns(path), headings | kept))


def _headings_in(path: Path) -> list[str]:
    if path.suffix == ".json":
        return json.loads(path.read_bytes())["headings"]
    import pyarrow.parquet

    return list(map(cell_text, pyarrow.parquet.read_schema(path).names))


def _select_from_json(path: Path, headings: Collection[str]) -> bytes:
    saved = json.loads(path.read_bytes())
    columns = {name: cells for name, cells in zip(saved["headings"], saved["columns"], strict=True) if name in headings}
    # The index may hold the patients' names.
    selected = {"headings": list(columns), "index": [*range(len(saved["index"]))], "columns": [*columns.values()]}
    return json.dumps(saved | selected).encode()


def _select_from_parquet(path: Path, headings: Collection[str]) -> bytes:
    import pyarrow.parquet

    names = [name for name in pyarrow.parquet.read_schema(path).names if cell_text(name) in headings]
    # pandas' metadata names all columns.
    table, content = pyarrow.parquet.read_table(path, columns=names).replace_schema_metadata(), io.BytesIO()
    pyarrow.parquet.write_table(table, content, row_group_size=_IMAGES_PER_ROW_GROUP)
    return content.getvalue()


def _write_if_different(path: Path, content: bytes) -> None:
    if not path.is_file() or path.read_bytes() != content:
        with files.atomic_file(path) as file:
            file.write(content)


def _as_parquet(table: SheetTable) -> bytes:
    extras.require("sheets", "A DataFrame that holds images")
    try:
        return table.rows.to_parquet(index=False, row_group_size=_IMAGES_PER_ROW_GROUP)
    except (ValueError, TypeError, NotImplementedError) as error:
        raise UserError(f"{_NAME} holds images, and cannot be saved as Parquet: {str(error)[:200]}") from None


def _as_json(table: SheetTable) -> bytes:
    saved = {
        _FOLDER_KEY: str(table.folder),
        "headings": table.header,
        "index": list(map(cell_text, table.numbers)),
        "columns": [table.column(position) for position in range(len(table.header))],
    }
    return json.dumps(saved).encode()


def saved_table(path: Path, document: Any) -> SheetTable | None:
    """Returns the table of a JSON document that `save` wrote, or None for any other document."""
    import pandas as pd

    if not isinstance(document, dict) or not document.keys() >= {_FOLDER_KEY, "headings", "index", "columns"}:
        return None
    rows = pd.DataFrame(dict(enumerate(document["columns"])), dtype=object).set_axis(document["headings"], axis=1)
    return SheetTable(
        f"{_NAME} in {path}", rows, document["index"], "row", "Its columns are", Path(document[_FOLDER_KEY])
    )
