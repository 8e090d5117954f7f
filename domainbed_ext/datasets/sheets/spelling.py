"""Finds labels, domains and groups that may be one name, typed in two ways."""

import unicodedata
from collections.abc import Sequence
from typing import Literal

from domainbed_ext.datasets.sheets.table import SheetTable
from domainbed_ext.errors import UserError


def unify(cells: list[str], role: str, table: SheetTable) -> list[str]:
    """Returns the cells with their accents composed, and raises if two differ only in case, spaces or invisibly."""
    # A patient's number in full-width digits is the same patient. Labels and domains keep such differences.
    form: Literal["NFC", "NFKC"] = "NFKC" if role == "group" else "NFC"
    composed = {cell: unicodedata.normalize(form, cell) for cell in dict.fromkeys(cells)}
    first_spelling: dict[str, str] = {}
    for cell, name in composed.items():
        appearance = "".join(filter(str.isprintable, " ".join(name.casefold().split())))
        earlier = first_spelling.setdefault(appearance, cell)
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
