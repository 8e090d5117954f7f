"""Tells a column of classes from one of measurements, of ids, or of several labels an image."""

import re
from collections import Counter
from collections.abc import Collection, Sequence

from domainbed_ext.errors import examples

# Up to this many grades or sizes may well be classes.
_FEW = 10
_QUANTITY = re.compile(r"[-+\u2212]?[$€£¥]? ?[-+]?(\d[\d ,.']*|\.\d+)(e[-+]?\d+)? ?([$€£¥%]|[a-z]{2,3})?", re.I)
_WHOLE_NUMBER = re.compile(r"-?\d+(\.0+)?")
# The first kind hardly occurs within one class name. The second kind often does.
_LIST_SEPARATORS, _WORD_SEPARATORS = ";|", ",+/ "


def objection(labels: Sequence[str]) -> str | None:
    """Returns what the labels seem to be if they are no classes, with advice. Otherwise it returns None."""
    names = list(dict.fromkeys(labels))
    for separator in _LIST_SEPARATORS + _WORD_SEPARATORS:
        joined = _joined_labels(names, separator)
        if joined:
            return f"several labels for one image, such as {examples(list(map(repr, joined)), 3)}. Each image needs one"
    if len(names) <= _FEW:
        return None
    evidence = f"{len(names):,} different ones in {len(labels):,} rows, such as {examples(names, 3)}"
    are_mostly_unique = len(names) > len(labels) / 2
    are_many = len(names) > 2 * _FEW
    are_quantities = sum(_QUANTITY.fullmatch(name) is not None for name in names) >= 0.9 * len(names)
    if are_quantities and (are_mostly_unique or (are_many and not _are_class_numbers(names))):
        return f"measurements as labels: {evidence}. That is regression. Sort them into a few ranges"
    if are_mostly_unique and are_many:
        return f"ids or free text as labels: {evidence}. Name another label_column"
    return None


def _are_class_numbers(names: Collection[str]) -> bool:
    """Says whether the names are whole numbers that run on with few gaps."""
    numbers = [float(name) for name in names if _WHOLE_NUMBER.fullmatch(name)]
    return len(numbers) >= 0.9 * len(names) and max(numbers) - min(numbers) <= 3 * len(names)


def _joined_labels(names: Collection[str], separator: str) -> list[str]:
    """Returns the names that seem to be several labels with this separator between them."""
    parts = {name: {part.strip(" []'\"") for part in name.split(separator)} - {""} for name in names}
    joined = [name for name in names if len(parts[name]) > 1]
    uses = Counter(part for name in names for part in parts[name])
    if separator in _LIST_SEPARATORS:
        return [name for name in joined if any(uses[part] > 1 for part in parts[name])]
    reuses_few_parts = len(names) > 1.5 * len(uses)
    varies_in_length = len({name.count(separator) for name in names}) > 1
    if reuses_few_parts and varies_in_length:
        return joined
    # "baseball bat" is neither a baseball nor a bat, so many names must consist of labels that also stand alone.
    single_labels = {part for name in names if separator not in name for part in parts[name]}
    joined = [name for name in joined if parts[name] <= single_labels]
    return joined if len(joined) >= len(names) / 5 else []
