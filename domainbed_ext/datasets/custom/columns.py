"""What a setting such as `label_column` may name: a heading, a folder of the path, a template, or one-hot columns."""

import operator
import re
from collections.abc import Callable, Collection, Mapping, Sequence

from domainbed_ext.datasets.index import name_key

Cells = Sequence[str]
Getter = Callable[[Cells], str]

# Between the labels of an image that has several.
SEPARATOR = ";"
# Tried in this order where a role's heading is left at its default, and the sheet lacks that.
_OTHER_HEADINGS = {
    "path": [
        "file_name", "file_path", "image_path", "img_path", "img_filename", "image_name", "image", "file", "image_id",
    ],
    "label": ["labels", "class", "class_name", "choice"],
}  # fmt: skip
# These might mean something else, so they are only suggested.
_LIKELY_HEADINGS = {
    "path": ["id", "id_code", "img", "name"],
    "label": ["y", "target", "category", "category_id", "diagnosis", "dx", "species", "breed"],
    "domain": ["site", "hospital", "center", "centre", "location", "camera", "source", "region", "place", "style"],
}
_IS_HOT = {"0": False, "0.0": False, "false": False, "": False, "1": True, "1.0": True, "true": True}
_FOLDER, _FIELD = re.compile(r"folder:(-?[1-9]\d*)"), re.compile(r"\{([^{}]+)\}")


class Headings:
    """A header's columns, found whatever their letter case or separators. `used` collects those that were found."""

    def __init__(self, header: Cells) -> None:
        self.header = header
        self.used: set[int] = set()
        self._places = {key: place for place, cell in reversed(list(enumerate(header))) if (key := name_key(cell))}

    def getters(self, names: Mapping[str, str]) -> dict[str, Getter]:
        """For each role that the header has."""
        found: dict[str, Getter] = {}
        for role in sorted(names, key=lambda role: role != "path"):
            if getter := self._getter(role, names[role], found.get("path")):
                found[role] = getter
        return found

    def _getter(self, role: str, name: str, path: Getter | None) -> Getter | None:
        for heading in [name, *(_OTHER_HEADINGS.get(role, []) if name == role else [])]:
            if places := self._all([heading]):
                return operator.itemgetter(places[0])
        if (folder := _FOLDER.fullmatch(name)) and path:
            return lambda cells: _folder(path(cells), int(folder[1]))
        if "|" in name and (places := self._all(name.split("|"))):
            return self.one_hot(places)
        if places := self._all(_FIELD.findall(name)):
            texts = _FIELD.split(name)[::2]
            return lambda cells: "".join(t + cells[at] for t, at in zip(texts, places, strict=False)) + texts[-1]
        return None

    def _all(self, headings: Sequence[str]) -> list[int]:
        if any(name_key(heading) not in self._places for heading in headings):
            return []
        places = [self._places[name_key(heading)] for heading in headings]
        self.used.update(places)
        return places

    def one_hot(self, places: Sequence[int]) -> Getter:
        """It raises KeyError for a cell that is neither 0 nor 1."""
        return lambda cells: SEPARATOR.join(self.header[at] for at in places if _IS_HOT[cells[at].lower()])

    def unused(self) -> list[int]:
        return [place for place, cell in enumerate(self.header) if cell and place not in self.used]

    def of_zeros_and_ones(self, rows: Collection[Cells]) -> list[int]:
        return [at for at in self.unused() if {row[at].lower() for row in rows} - {""} <= _IS_HOT.keys()]

    def likely(self, role: str) -> str | None:
        unused = {name_key(self.header[place]): self.header[place] for place in self.unused()}
        known = [role, *_OTHER_HEADINGS.get(role, []), *_LIKELY_HEADINGS.get(role, [])]
        return next((unused[key] for key in map(name_key, known) if key in unused), None)


def folders_of(path: str) -> list[str]:
    return [step for step in path.replace("\\", "/").split("/")[:-1] if step not in ("", ".")]


def _folder(path: str, number: int) -> str:
    steps = folders_of(path)
    return steps[number - (number > 0)] if abs(number) <= len(steps) else ""
