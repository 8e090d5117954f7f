"""Rewrites the defaults, values and search ranges in reference.md from the registry.

The names and their meanings are written in the page itself. Run `python docs/fill_reference.py` after a change.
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
# A table row, with the hyperparameter's name and its meaning as groups.
_ROW = re.compile(r"^\| `(\w+)` \|(?:[^|]*\|){3} ([^|]*) \|$", re.M)
_ALGORITHMS = ("ERM", "CORAL", "CMCL", "VAUE", "MixStyle", "DSU", "EFDMix", "SWAD", "FACT", "SAGM", "MIRO")
# What a recipe sets for a model that is made from other runs.
_DERIVED_HPARAMS = {"DerivedT3A": "t3a_batch_size"}
_KINDS = {bool: "true, false", int: "integer", float: "number", str: "text", list: "list", dict: "object"}
_DRAWS = 2000
# A search with no more values than this has them listed.
_MOST_LISTED = 4


def definitions() -> dict[str, dict[str, Hparam]]:
    """Returns the definition of each hyperparameter, by its name and then by the algorithms that have it."""
    by_name: dict[str, dict[str, Hparam]] = defaultdict(dict)
    for algorithm in _ALGORITHMS:
        for name, definition in hparams_registry.space(algorithm, "Manifest").items():
            by_name[name][algorithm] = definition
    # Some come with an add-on that no algorithm has by default.
    for switch in hparams_registry.space("ERM", "Manifest").values():
        for brought in (switch.brings or {}).values():
            for name in brought.keys() - by_name.keys():
                by_name[name]["ERM"] = brought[name]
    for algorithm, name in _DERIVED_HPARAMS.items():
        by_name[name][algorithm] = hparams_registry.space(algorithm, "Manifest")[name]
    return dict(by_name)


def filled(text: str) -> str:
    """Returns the page with its middle columns rewritten. Exits if its names are not the registry's."""
    known = definitions()
    mismatched = known.keys() ^ {row[1] for row in _ROW.finditer(text)}
    if mismatched:
        raise SystemExit(f"{PAGE.name} and the registry differ in: {', '.join(sorted(mismatched))}")

    def rewrite(row: re.Match[str]) -> str:
        name, meaning = row.groups()
        cells = []
        for describe in (_default, _values, _search):
            cells.append(_merged({algorithm: describe(definition) for algorithm, definition in known[name].items()}))
        return f"| `{name}` | {' | '.join(cells)} | {meaning} |"

    return _ROW.sub(rewrite, text)


def _merged(texts: dict[str, str]) -> str:
    """Merges the algorithms' texts into one cell: the commonest first, and then the exceptions by algorithm."""
    algorithms_with = defaultdict(list)
    for algorithm, text in texts.items():
        algorithms_with[text].append(algorithm)
    commonest, *exceptions = sorted(algorithms_with, key=lambda text: -len(algorithms_with[text]))
    parts = [commonest] if commonest else []
    parts += [f"{', '.join(algorithms_with[text])}: {text or 'no'}" for text in exceptions]
    return "; ".join(parts)


def _format(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,g}".replace("e-0", "e-")
    if isinstance(value, str):
        return f"`{value}`"
    if type(value) is int:
        return f"{value:,}"
    return json.dumps(value)


def _default(definition: Hparam) -> str:
    return _format(definition.default)


def _values(definition: Hparam) -> str:
    if definition.choices:
        return ", ".join(map(_format, definition.choices))
    text = _KINDS[definition.kind or type(definition.default)]
    if math.isfinite(definition.low):
        text += f" from {_format(definition.low)}"
    if math.isfinite(definition.high):
        text += f" to {_format(definition.high)}"
    return text


def _search(definition: Hparam) -> str:
    """Describes a search by drawing from it, since a draw is only a function."""
    if definition.draw is None:
        return ""
    state = np.random.RandomState(0)
    drawn = sorted({float(definition.draw(state)) for _ in range(_DRAWS)})
    if len(drawn) <= _MOST_LISTED:
        return ", ".join(map(_format, drawn))
    return f"{_format(_rounded(drawn[0]))} to {_format(_rounded(drawn[-1]))}"


def _rounded(value: float) -> float:
    """Rounds a fraction to one significant digit."""
    return value if value.is_integer() else float(f"{value:.1g}")


if __name__ == "__main__":
    files.write_text(PAGE, filled(PAGE.read_text()))
