"""Finds what a setting such as `label_column` names: a heading, a folder of the path, a template or one-hot columns."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from domainbed_ext.datasets.index import name_key
from domainbed_ext.datasets.sheets.table import LABEL_SEPARATOR, SheetTable
from domainbed_ext.errors import UserError

# Returns one role's value in each row of a table.
ColumnReader = Callable[[SheetTable], list[str]]

# These are tried in order where a role's heading is left at its default, and the sheet lacks that heading.
OTHER_HEADINGS = {
    "path": [
        "file_name", "file_path", "image_path", "img_path", "img_filename", "image_name", "image", "file", "image_id",
    ],
    "label": ["labels", "class", "class_name", "choice"],
}  # fmt: skip
IS_HOT = {"0": False, "0.0": False, "false": False, "": False, "1": True, "1.0": True, "true": True}
_FOLDER = re.compile(r"folder:(-?[1-9]\d*)")
_TEMPLATE_FIELD = re.compile(r"\{([^{}]+)\}")


class Headings:
    """Finds a header's columns, whatever their letter case or separators. `used` collects their positions."""

    def __init__(self, header: Sequence[str]) -> None:
        self.header = header
        self.used: set[int] = set()
        # The fields of a path such as {patient}/{id}.png. They may have another role too.
        self.in_paths: set[int] = set()
        self._positions: dict[str, int] = {}
        for position, key in enumerate(map(name_key, header)):
            if key:
                self._positions.setdefault(key, position)

    def readers(self, names: Mapping[str, str]) -> dict[str, ColumnReader]:
        """Returns a reader for each role that the header has. `names` has each role's setting."""
        readers: dict[str, ColumnReader] = {}
        # The path comes first, because another role may be one of its folders.
        for role in sorted(names, key=lambda role: role != "path"):
            reader = self._reader(role, names[role], readers.get("path"))
            if reader is not None:
                readers[role] = reader
        return readers

    def _reader(self, role: str, name: str, read_paths: ColumnReader | None) -> ColumnReader | None:
        other_headings = OTHER_HEADINGS.get(role, []) if name == role else []
        for heading in [name, *other_headings]:
            if positions := self._take([heading]):
                return partial(SheetTable.column, position=positions[0])
        folder = _FOLDER.fullmatch(name)
        if folder and read_paths:
            return partial(_read_folder, read_paths, int(folder[1]))
        if "|" in name and (positions := self._take(name.split("|"))):
            return partial(read_one_hot, positions)
        if positions := self._take(_TEMPLATE_FIELD.findall(name)):
            if role == "path":
                self.in_paths = set(positions)
            return partial(_read_template, name, positions)
        return None

    def _take(self, headings: Sequence[str]) -> list[int]:
        """Returns the positions of these headings and marks them as used. If one is missing, it returns none."""
        keys = list(map(name_key, headings))
        if not all(key in self._positions for key in keys):
            return []
        positions = [self._positions[key] for key in keys]
        self.used.update(positions)
        return positions

    def unused(self) -> list[int]:
        return [position for position, heading in enumerate(self.header) if heading and position not in self.used]


def is_binary(cells: Sequence[str]) -> bool:
    """Says whether a column holds only zeros and ones."""
    return all(cell.lower() in IS_HOT for cell in cells)


def read_one_hot(positions: Sequence[int], table: SheetTable) -> list[str]:
    """Returns for each row the headings of those of the columns that hold a 1."""
    labels: list[list[str]] = [[] for _ in table.numbers]
    for position in positions:
        heading = table.header[position]
        for row, cell in enumerate(table.column(position)):
            is_hot = IS_HOT.get(cell.lower())
            if is_hot is None:
                raise UserError(
                    f"{table.name}, {table.where(row)} has {cell!r} in a one-hot column, which takes 0 and 1."
                )
            if is_hot:
                labels[row].append(heading)
    return [LABEL_SEPARATOR.join(row_labels) for row_labels in labels]


def _read_template(template: str, positions: Sequence[int], table: SheetTable) -> list[str]:
    start, *texts_after = _TEMPLATE_FIELD.split(template)[::2]
    values = [start] * len(table.numbers)
    for position, text in zip(positions, texts_after, strict=True):
        values = [value + cell + text for value, cell in zip(values, table.column(position), strict=True)]
    return values


def _read_folder(read_paths: ColumnReader, number: int, table: SheetTable) -> list[str]:
    """Returns one folder of each row's path. The first is number 1, and the last is number -1."""
    position = number - 1 if number > 0 else number
    return [steps[position] if abs(number) <= len(steps) else "" for steps in map(folders_of, read_paths(table))]


def folders_of(path: str) -> list[str]:
    return [step for step in path.replace("\\", "/").split("/")[:-1] if step not in ("", ".")]
