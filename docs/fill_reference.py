"""Rewrites the defaults, values and searches in reference.md from the registry. Names and meanings are written there.

python docs/fill_reference.py
"""

import json
import math
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from domainbed_ext import hparams_registry
from domainbed_ext.hparam import Hparam
from domainbed_ext.utils import files

PAGE = Path(__file__).with_name("reference.md")
_ROW = re.compile(r"^\| `(\w+)` \|(?:[^|]*\|){3} ([^|]*) \|$", re.M)
_BUILT_IN = ("ERM", "CORAL", "CMCL", "VAUE", "MixStyle", "DSU", "EFDMix", "SWAD", "FACT", "SAGM")
_KINDS = {bool: "true, false", int: "integer", float: "number", str: "text", list: "list", dict: "object"}
_DRAWS, _LISTED_DRAWS = 2000, 4


def definitions() -> dict[str, dict[str, Hparam]]:
    """By name, and by algorithm. One that an add-on brings is under the algorithms that have it by default."""
    found: dict[str, dict[str, Hparam]] = defaultdict(dict)
    spaces = {algorithm: hparams_registry.space(algorithm, "Manifest") for algorithm in _BUILT_IN}
    for algorithm, space in spaces.items():
        for name, definition in space.items():
            found[name][algorithm] = definition
    for part in spaces["ERM"].values():
        for brought in (part.brings or {}).values():
            for name in brought.keys() - found.keys():
                found[name]["ERM"] = brought[name]
    return dict(found)


def filled(text: str) -> str:
    known = definitions()
    if unlisted := known.keys() ^ {row[1] for row in _ROW.finditer(text)}:
        raise SystemExit(f"{PAGE.name} and the registry differ in: {', '.join(sorted(unlisted))}")

    def rewritten(row: re.Match[str]) -> str:
        cells = [_by_algorithm({a: cell(h) for a, h in known[row[1]].items()}) for cell in (_default, _values, _search)]
        return f"| `{row[1]}` | {' | '.join(cells)} | {row[2]} |"

    return _ROW.sub(rewritten, text)


def _by_algorithm(cells: dict[str, str]) -> str:
    """The commonest, and then the exceptions."""
    having = defaultdict(list)
    for algorithm, cell in cells.items():
        having[cell].append(algorithm)
    usual, *others = sorted(having, key=lambda cell: -len(having[cell]))
    return "; ".join(filter(None, [usual, *(f"{', '.join(having[cell])}: {cell or 'no'}" for cell in others)]))


def _shown(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,g}".replace("e-0", "e-")
    return f"`{value}`" if isinstance(value, str) else f"{value:,}" if type(value) is int else json.dumps(value)


def _default(definition: Hparam) -> str:
    return _shown(definition.default)


def _values(definition: Hparam) -> str:
    if definition.choices:
        return ", ".join(map(_shown, definition.choices))
    ends = (("from", definition.low), ("to", definition.high))
    bounds = [f"{word} {_shown(bound)}" for word, bound in ends if math.isfinite(bound)]
    return " ".join([_KINDS[definition.kind or type(definition.default)], *bounds])


def _search(definition: Hparam) -> str:
    if definition.draw is None:
        return ""
    state = np.random.RandomState(0)
    drawn = sorted({float(definition.draw(state)) for _ in range(_DRAWS)})
    if len(drawn) <= _LISTED_DRAWS:
        return ", ".join(map(_shown, drawn))
    return " to ".join(_shown(end if end.is_integer() else float(f"{end:.1g}")) for end in (drawn[0], drawn[-1]))


if __name__ == "__main__":
    files.write_text(PAGE, filled(PAGE.read_text()))
