"""Shortens the images' paths in a report that is written to a file. The folders above them may be private."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from domainbed_ext.datasets.sheets.parquet_tables import shown_path


def common_folder(files: Iterable[str]) -> Path:
    """Returns the nearest folder that holds all these files."""
    return Path(os.path.commonpath([os.path.dirname(os.path.abspath(file)) for file in files]))


def report_root(places: Sequence[object], files: Sequence[str]) -> Path:
    """Returns the folder from which a report's paths start.

    It is the one folder that was given, or that of the one sheet, if it holds all files. Otherwise it is the nearest
    folder that does.
    """
    common = common_folder(map(shown_path, files))
    if len(places) == 1 and isinstance(places[0], str | os.PathLike):
        place = Path(os.path.abspath(os.path.expanduser(places[0])))
        given = place if place.is_dir() else place.parent
        if common.is_relative_to(given):
            return given
    return common


def relative_path(file: str, root: Path) -> str:
    """Returns a file's path from the root. If it leads through the user's home, that is written as ~."""
    path, home = Path(os.path.abspath(shown_path(file))), Path.home()
    if path.is_relative_to(home) and not root.is_relative_to(home):
        return f"~/{path.relative_to(home).as_posix()}"
    return path.relative_to(root).as_posix()


def with_relative_paths(rows: Sequence[dict[str, Any]], root: Path) -> list[dict[str, Any]]:
    """Returns copies of the rows, each with its `path` from the root."""
    return [row | {"path": relative_path(row["path"], root)} for row in rows]
