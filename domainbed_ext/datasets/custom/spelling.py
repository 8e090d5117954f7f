"""Labels, domains and groups of a sheet that may be one name, typed in two ways."""

import unicodedata

from domainbed_ext.datasets.custom.sheet import Sheet
from domainbed_ext.errors import UserError, examples


def unified(listed: Sheet, role: str) -> list[str]:
    cells = listed.columns[role]
    composed = {cell: unicodedata.normalize("NFC", cell) for cell in dict.fromkeys(cells)}
    first: dict[str, str] = {}
    for cell, name in composed.items():
        shown = "".join(filter(str.isprintable, " ".join(name.casefold().split())))
        other = first.setdefault(shown, cell)
        if composed[other] != name:
            both = " and ".join(f"{one!r} (line {listed.lines[cells.index(one)]})" for one in (other, cell))
            raise UserError(
                f"{listed.path} has the {role}s {both}, which differ only in letter case, spaces or invisible "
                "characters. Spell them alike if they are one, or else more differently."
            )
    return [composed[cell] for cell in cells]


def look_alikes(listed: Sheet, role: str) -> list[str]:
    """Names that differ in a full stop or in full-width letters may be meant so, and are not refused."""
    first: dict[str, str] = {}
    pairs = [
        f"{other!r} and {name!r}"
        for name in dict.fromkeys(listed.columns[role])
        if (other := first.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip(".,"), name)) != name
    ]
    return [f"{listed.path} has {role}s that look alike, and are kept apart: {examples(pairs)}."] * bool(pairs)
