"""The files of a run, and reading and writing its records."""

import functools
import itertools
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from domainbed_ext.errors import Damaged
from domainbed_ext.runs.header import RunHeader
from domainbed_ext.runs.metrics import ACCURACY
from domainbed_ext.runs.records import Record, metric_of
from domainbed_ext.utils import files

RECORDS = "results.jsonl"
LAST_MODEL = "model.pkl"
SELECTED_MODEL = "model_best.pkl"
RESUME_STATE = "resume.pkl"
# While a run is unfinished: a second copy of its records, and the path to go on with after one has failed.
RESUME_RECORDS = "resume_records.jsonl"
NEXT_PATH = "next_path.json"
# Left by a launcher that has handed the job on, until it starts.
QUEUED = "queued"
OUTPUT = "out.txt"
ERRORS = "err.txt"
DONE = "done"
FAILED = "failed"
DIVERGED = "diverged"
# By --stop_after, and by halving for good.
PAUSED, STOPPED = "paused", "stopped"
LOCK = ".lock"

_DECODER = msgspec.json.Decoder()


def write_records(folder: Path, header: RunHeader, records: Sequence[Record], name: str = RECORDS) -> None:
    files.write_text(folder / name, _lines(header, records))


def append_record(folder: Path, header: RunHeader, record: Record, name: str = RECORDS) -> None:
    """In one write, which is taken back if it fails, so that no half line stays."""
    with (folder / name).open("ab", buffering=0) as file:
        length, line = file.tell(), files.encoded(_lines(header, [record]))
        try:
            while line:
                line = line[file.write(line) :]
            if name == RESUME_RECORDS:  # one copy that outlasts a power cut is enough
                os.fsync(file.fileno())
        except BaseException:
            file.truncate(length)
            raise


def _lines(header: RunHeader, records: Sequence[Record]) -> str:
    fields = header.as_fields()
    return "".join(json.dumps(record | fields, sort_keys=True) + "\n" for record in records)


def read_first_records(folder: Path, count: int) -> list[Record]:
    """For resuming: from whichever of the two copies has that many."""
    for name in (RESUME_RECORDS, RECORDS):
        with suppress(Damaged, FileNotFoundError), (folder / name).open("rb") as file:
            records = [_parse(line, folder, 0) for line in itertools.islice(file, count)]
            if len(records) == count:
                return [{key: r[key] for key in r if key not in ("args", "hparams", "run")} for r in records]
    if count:
        raise Damaged(f"{folder / RECORDS} and its copy, {RESUME_RECORDS}, are both cut off.")
    return []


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
