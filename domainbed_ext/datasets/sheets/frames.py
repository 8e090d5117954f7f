"""Takes a DataFrame as a sheet, and saves it as a file for the work that outlives the caller's process."""

from __future__ import annotations

import hashlib
import json
import os
import sys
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
    """Saves a DataFrame in a command's output folder, or else in the cache, and returns the sheet's path.

    The same DataFrame gets the same path, so that the command resumes when it is called again.
    """
    # A named index is a column like the others.
    index_names = [name for name in frame.index.names if name is not None and name not in frame.columns]
    table = as_table(frame.reset_index(index_names) if index_names else frame)
    name, content = ("labels.parquet", _as_parquet(table)) if holds_images(frame) else ("labels.json", _as_json(table))
    home = Path(output_dir).expanduser().resolve() / ".frames" if output_dir else cache_dir.unpacked_dir()
    path = home / hashlib.sha256(content).hexdigest()[:12] / name
    if not path.is_file() or path.read_bytes() != content:
        with files.atomic_file(path) as file:
            file.write(content)
    return path


def _as_parquet(table: SheetTable) -> bytes:
    extras.require("sheets", "A DataFrame that holds images")
    try:
        return table.rows.to_parquet(index=False)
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
