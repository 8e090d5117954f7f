"""Finds labels, domains and groups that may be one name, typed in two ways."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import Literal

from domainbed_ext.datasets.sheets.table import SheetTable
from domainbed_ext.errors import UserError

_WHOLE_NUMBER = re.compile(r"(-?\d{1,18})(\.0+)?")


def respell(labels: Sequence[str], class_names: Sequence[str]) -> list[str]:
    """Returns the labels, each with the spelling of the one class that it stands for, if there is one."""
    counts = Counter(map(_meaning, class_names))
    by_meaning = {_meaning(name): name for name in class_names if counts[_meaning(name)] == 1}
    respelled = {label: by_meaning.get(_meaning(label), label) for label in set(labels)}
    return [respelled[label] for label in labels]


def _meaning(label: str) -> str:
    """Returns a label without its letter case and the kind of its separators. A spreadsheet turns 007 into 7 or 7.0."""
    text = _appearance(re.sub(r"(?<=\w)[_-](?=\w)", " ", unicodedata.normalize("NFC", label)))
    number = _WHOLE_NUMBER.fullmatch(text)
    return str(int(number[1])) if number else text


def _appearance(name: str) -> str:
    return "".join(filter(str.isprintable, " ".join(name.casefold().split())))


def unify(cells: list[str], role: str, table: SheetTable) -> list[str]:
    """Returns the cells with their accents composed, and raises if two differ only in case, spaces or invisibly."""
    # A patient's number in full-width digits is the same patient. Labels and domains keep such differences.
    form: Literal["NFC", "NFKC"] = "NFKC" if role == "group" else "NFC"
    composed = {cell: unicodedata.normalize(form, cell) for cell in dict.fromkeys(cells)}
    first_spelling: dict[str, str] = {}
    for cell, name in composed.items():
        earlier = first_spelling.setdefault(_appearance(name), cell)
        if composed[earlier] != name:
            both = " and ".join(f"{spelled!r} ({table.where(cells.index(spelled))})" for spelled in (earlier, cell))
            raise UserError(
                f"{table.name} has the {role}s {both}, which differ only in letter case, spaces or invisible "
                "characters. Spell them alike if they are one, or else more differently."
            )
    return [composed[cell] for cell in cells]


def look_alikes(names: Sequence[str]) -> list[str]:
    """Returns the pairs of names that differ only in a full stop or in full-width letters, which may be meant."""
    first_spelling: dict[str, str] = {}
    pairs = []
    for name in names:
        appearance = unicodedata.normalize("NFKC", name).casefold().rstrip(".,")
        earlier = first_spelling.setdefault(appearance, name)
        if earlier != name:
            pairs.append(f"{earlier!r} and {name!r}")
    return pairs
