"""The files of a run, and reading and writing its records."""

import functools
import itertools
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from domainbed_ext import files
from domainbed_ext.errors import Damaged
from domainbed_ext.runs.header import RunHeader
from domainbed_ext.runs.metrics import ACCURACY
from domainbed_ext.runs.records import Record, metric_of

RECORDS = "results.jsonl"
LAST_MODEL = "model.pkl"
SELECTED_MODEL = "model_best.pkl"
RESUME_STATE = "resume.pkl"
OUTPUT = "out.txt"
ERRORS = "err.txt"
DONE = "done"
FAILED = "failed"
DIVERGED = "diverged"
LOCK = ".lock"

_DECODER = msgspec.json.Decoder()


def write_records(folder: Path, header: RunHeader, records: Sequence[Record]) -> None:
    """The whole file each time, so that a kill never leaves half a line."""
    fields = header.as_fields()
    files.write_text(folder / RECORDS, "".join(json.dumps(r | fields, sort_keys=True) + "\n" for r in records))


def read_header(folder: Path) -> RunHeader | None:
    """None where there is no record yet."""
    path = os.path.join(folder, RECORDS)  # pathlib's join shows when a launch reads thousands
    try:
        with open(path, "rb") as file:
            line = file.readline()
    except (FileNotFoundError, NotADirectoryError):
        return None
    return RunHeader.from_fields(_parse(line, folder, 1), path) if line else None


def read_records(folder: Path, metric: str | None = None) -> tuple[RunHeader, list[Record]]:
    """The header, and the records without it. With `metric`, the scores of other metrics but accuracy may be absent."""
    content = (folder / RECORDS).read_bytes()
    if metric and (quick := _read_alike(content, folder, metric)):
        return quick
    lines = content.rstrip().splitlines()
    if not lines:
        raise Damaged(f"{folder / RECORDS} is empty.")
    records = [_parse(line, folder, number) for number, line in enumerate(lines, 1)]
    header = RunHeader.from_fields(records[0], folder / RECORDS)
    first, last_step = (records[0]["args"], records[0]["hparams"]), -1
    for number, record in enumerate(records, 1):
        record.pop("run", None)
        if (record.pop("args", None), record.pop("hparams", None)) != first or record["step"] <= last_step:
            raise Damaged(f"{folder / RECORDS} holds more than one run: line {number} starts another.")
        last_step = record["step"]
    return header, records


def _read_alike(content: bytes, folder: Path, metric: str) -> tuple[RunHeader, list[Record]] | None:
    """For records that all have the first one's keys. Skipping most of each lets a large sweep load in seconds.

    None if anything is amiss, for the plain way to name it.
    """
    try:
        first = _DECODER.decode(content[: content.index(b"\n")])
        keys, decoder = _decoder_of(tuple(first), metric)
        lines = [msgspec.structs.astuple(line) for line in decoder.decode_lines(content)]
    except (ValueError, TypeError):
        return None
    if any(line[:2] != lines[0][:2] or line[2] <= before[2] for before, line in itertools.pairwise(lines)):
        return None
    return RunHeader.from_fields(first, folder / RECORDS), [dict(zip(keys, line[2:], strict=True)) for line in lines]


@functools.lru_cache(maxsize=256)
def _decoder_of(keys: tuple[str, ...], metric: str) -> tuple[list[str], msgspec.json.Decoder[Any]]:
    typed = {"args": msgspec.Raw, "hparams": msgspec.Raw, "step": int}
    kept = [*typed, *(key for key in keys if key not in (*typed, "run") and metric_of(key) in (None, ACCURACY, metric))]
    # A key need not be a name that Python allows.
    names = {f"field{number}": key for number, key in enumerate(kept)}
    fields: list[Any] = [(name, typed.get(key, Any)) for name, key in names.items()]
    return kept[2:], msgspec.json.Decoder(msgspec.defstruct("Line", fields, rename=names))


def _parse(line: bytes, folder: Path, number: int) -> Record:
    record: Any
    try:
        record = _DECODER.decode(line)
    except ValueError:
        try:  # Python also writes NaN, and names that are not UTF-8, which a strict parser refuses
            record = json.loads(line)
        except (ValueError, RecursionError):
            raise Damaged(f"{folder / RECORDS}: line {number} is cut off or is not JSON.") from None
    if not (isinstance(record, dict) and type(record.get("step")) is int):
        raise Damaged(f"{folder / RECORDS}: line {number} is not a checkpoint's record.")
    return record
