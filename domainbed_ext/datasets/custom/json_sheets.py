"""Labels in JSON as rows of text: JSON Lines, a list of objects, Label Studio's tasks, and COCO's annotations."""

import functools
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from domainbed_ext.datasets.custom.columns import SEPARATOR
from domainbed_ext.errors import UserError

SUFFIXES = (".json", ".jsonl", ".ndjson")
# Numbers stay as they are written.
_decode = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=lambda name: None).decode

_Objects = Iterator[tuple[int, Any]]


def table(path: Path, text: str) -> tuple[list[str], Iterator[tuple[int, list[str]]]]:
    """The keys of all objects; and each one's line, or else its place in the list, with its cells."""
    objects = _objects(path, text)
    header: dict[str, None] = {}
    for number, item in objects():
        if not isinstance(item, dict):
            raise UserError(f'{path}, entry {number}: expected an object, such as {{"path": "1.jpg", "label": "a"}}.')
        header |= dict.fromkeys(item)
    return list(header), ((number, [_text(item.get(key)) for key in header]) for number, item in objects())


def _objects(path: Path, text: str) -> Callable[[], _Objects]:
    """Lines are parsed in each pass, and so never all held."""
    try:
        whole = _decode(text) if path.suffix.lower() == ".json" or text.lstrip()[:1] == "[" else None
    except (ValueError, RecursionError) as error:
        if not str(error).startswith("Extra data"):  # which is JSON Lines under the other name
            raise UserError(f"{path} is not valid JSON: {error}") from None
        whole = None
    if whole is None:
        return functools.partial(_lines, path, re.split("\r\n?|\n", text))
    try:
        items = _coco(whole) if isinstance(whole, dict) else list(map(_flat_task, whole))
    except (LookupError, TypeError, AttributeError):
        raise UserError(
            f"{path} is neither a list of objects, nor COCO's images, annotations and categories, nor an export of "
            'Label Studio. Write one object a line, such as {"path": "1.jpg", "label": "cat", "domain": "A"}.'
        ) from None
    return lambda: enumerate(items, 1)


def _lines(path: Path, lines: list[str]) -> _Objects:
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                yield number, _decode(line.removeprefix("\ufeff"))
            except (ValueError, RecursionError) as error:
                raise UserError(f"{path}, line {number} is not valid JSON: {getattr(error, 'msg', error)}.") from None


def _coco(content: dict[str, Any]) -> list[Any]:
    """An image's label is the category of what is marked in it."""
    names = {category["id"]: category["name"] for category in content.get("categories", [])}
    labels = defaultdict(set)
    for annotation in content.get("annotations", []):
        labels[annotation["image_id"]].add(names[annotation["category_id"]])
    return [image | {"label": sorted(labels[image["id"]])} for image in content["images"]]


def _flat_task(item: Any) -> Any:
    if not (isinstance(item, dict) and isinstance(item.get("data"), dict) and "annotations" in item):
        return item
    results = [result for one in item["annotations"] if not one.get("was_cancelled") for result in one["result"]]
    choices = defaultdict(set)
    for result in results:
        choices[result.get("from_name", "choice")].update(result["value"].get("choices", []))
    return item["data"] | {name: sorted(chosen) for name, chosen in choices.items()}


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, dict) and "choices" in value:  # Label Studio's short export
        return _text(value["choices"])
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return SEPARATOR.join(value)
    return "" if value is None else json.dumps(value, ensure_ascii=False)
