"""Reads labels in JSON: JSON Lines, a list of objects, Label Studio's tasks, and COCO's annotations."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from domainbed_ext.datasets.sheets import frames
from domainbed_ext.datasets.sheets.table import LABEL_SEPARATOR, SheetTable
from domainbed_ext.errors import UserError
from domainbed_ext.utils import limits

SUFFIXES = (".json", ".jsonl", ".ndjson")
# Numbers stay as they are written. pandas.read_json would turn the label 1.10 into 1.1.
_decode = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=lambda name: None).decode


def read(path: Path, text: str) -> SheetTable:
    """Returns a row for each object, with the keys of all objects as the headings."""
    import pandas as pd

    # All rows may stand on one line, and parsing too many of them would take minutes and gigabytes.
    limits.check(f"The number of objects and lists in {path}", text.count("{") + text.count("["), limits.MANIFEST_LINES)
    document = _parse_document(path, text)
    saved_frame = frames.saved_table(path, document)
    if saved_frame:
        return saved_frame
    objects: Iterable[tuple[int, Any]]
    if document is None:
        unit, objects = "line", _parse_lines(path, text)
    else:
        unit, objects = "entry", enumerate(_objects_of(path, document), 1)
    numbers, records = [], []
    for number, item in objects:
        if not isinstance(item, dict):
            raise UserError(f'{path}, {unit} {number}: expected an object, such as {{"path": "1.jpg", "label": "a"}}.')
        numbers.append(number)
        records.append({key: _as_text(value) for key, value in item.items()})
    rows = pd.DataFrame(records, dtype=object)
    return SheetTable(str(path), rows.mask(rows.isna(), ""), numbers, unit, headings_are="Its objects have")


def _parse_document(path: Path, text: str) -> Any:
    """Returns the file's one JSON value, or None if it holds JSON Lines."""
    if path.suffix.lower() != ".json" and not text.lstrip().startswith("["):
        return None
    try:
        return _decode(text)
    except (ValueError, RecursionError) as error:
        if str(error).startswith("Extra data"):  # JSON Lines in a file named .json
            return None
        raise UserError(f"{path} is not valid JSON: {error}") from None


def _parse_lines(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(re.split("\r\n?|\n", text), 1):
        if not line.strip():
            continue
        try:
            yield number, _decode(line.removeprefix("\ufeff"))
        except (ValueError, RecursionError) as error:
            raise UserError(f"{path}, line {number} is not valid JSON: {getattr(error, 'msg', error)}.") from None


def _objects_of(path: Path, document: Any) -> list[Any]:
    try:
        if isinstance(document, dict):
            return _coco_images(document)
        return [_flatten_task(item) if _is_label_studio_task(item) else item for item in document]
    except (LookupError, TypeError, AttributeError):
        raise UserError(
            f"{path} is neither a list of objects, nor COCO's images, annotations and categories, nor an export of "
            'Label Studio. Write one object a line, such as {"path": "1.jpg", "label": "cat", "domain": "A"}.'
        ) from None


def _coco_images(document: dict[str, Any]) -> list[Any]:
    """Returns COCO's images, each labelled with the categories of what is marked in it."""
    category_names = {category["id"]: category["name"] for category in document.get("categories", [])}
    labels = defaultdict(set)
    for annotation in document.get("annotations", []):
        labels[annotation["image_id"]].add(category_names[annotation["category_id"]])
    return [image | {"label": sorted(labels[image["id"]])} for image in document["images"]]


def _is_label_studio_task(item: Any) -> bool:
    return isinstance(item, dict) and isinstance(item.get("data"), dict) and "annotations" in item


def _flatten_task(task: dict[str, Any]) -> dict[str, Any]:
    """Returns a task's data, with a key for each question that was answered by a choice."""
    choices = defaultdict(set)
    for annotation in task["annotations"]:
        if annotation.get("was_cancelled"):
            continue
        for result in annotation["result"]:
            choices[result.get("from_name", "choice")].update(result["value"].get("choices", []))
    return task["data"] | {question: sorted(chosen) for question, chosen in choices.items()}


def _as_text(value: Any) -> str:
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, dict) and "choices" in value:  # Label Studio's short export
        return _as_text(value["choices"])
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return LABEL_SEPARATOR.join(value)
    return "" if value is None else json.dumps(value, ensure_ascii=False)
