"""Tells a column of classes from one of measurements, of ids, or of several labels an image."""

import re
from collections import Counter
from collections.abc import Collection, Sequence

from domainbed_ext.errors import examples

# As many grades or sizes may well be classes.
_FEW = 10
_QUANTITY = re.compile(r"[-+\u2212]?[$€£¥]? ?[-+]?(\d[\d ,.']*|\.\d+)(e[-+]?\d+)? ?([$€£¥%]|[a-z]{2,3})?", re.I)
_WHOLE = re.compile(r"-?\d+(\.0+)?")


def objection(labels: Sequence[str]) -> str | None:
    """Why these are no classes, if they seem not to be."""
    names = list(dict.fromkeys(labels))
    if joined := _several(names):
        return f"several labels for one image, such as {examples(list(map(repr, joined)), 3)}. Each image needs one"
    if len(names) <= _FEW:
        return None
    shown = f"{len(names):,} different ones in {len(labels):,} rows, such as {examples(names, 3)}"
    mostly_unique = len(names) > len(labels) / 2
    if sum(_QUANTITY.fullmatch(name) is not None for name in names) >= 0.9 * len(names):
        whole = [float(name) for name in names if _WHOLE.fullmatch(name)]
        # The numbers of classes run on with few gaps.
        scattered = len(whole) < 0.9 * len(names) or max(whole) - min(whole) > 3 * len(names)
        if mostly_unique or (scattered and len(names) > 2 * _FEW):
            return f"measurements as labels: {shown}. That is regression. Sort them into a few ranges"
    elif mostly_unique and len(names) > 2 * _FEW:
        return f"ids or free text as labels: {shown}. Name another label_column"
    return None


def _several(names: Collection[str]) -> list[str]:
    for separator in ";|,+/ ":
        parts = {name: {part.strip(" []'\"") for part in name.split(separator)} - {""} for name in names}
        joined = [name for name in names if len(parts[name]) > 1]
        uses = Counter(part for own in parts.values() for part in own)
        if separator in ";|":
            joined = [name for name in joined if any(uses[part] > 1 for part in parts[name])]
        elif len(names) <= 1.5 * len(uses) or len({name.count(separator) for name in names}) == 1:
            # Ordinary names hold these too, and "baseball bat" is neither a baseball nor a bat.
            alone = {part for name in names if separator not in name for part in parts[name]}
            joined = [name for name in joined if parts[name] <= alone]
            joined = joined if len(joined) >= len(names) / 5 else []
        if joined:
            return joined
    return []
