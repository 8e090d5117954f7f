"""The names of a run's files, and the reading and writing of its records."""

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
OUTPUT = "out.txt"
ERRORS = "err.txt"
LOCK = ".lock"
# These exist only while a run is unfinished. The last holds the speed settings that a new process goes on with.
RESUME_STATE = "resume.pkl"
RESUME_RECORDS = "resume_records.jsonl"
NEXT_SPEED_SETTINGS = "next_path.json"
# These mark how a run ended. `--stop_after` pauses a run, and halving stops it for good.
DONE = "done"
FAILED = "failed"
DIVERGED = "diverged"
PAUSED = "paused"
STOPPED = "stopped"

_HEADER_KEYS = ("args", "hparams", "run")


def write_records(folder: Path, header: RunHeader, records: Sequence[Record], name: str = RECORDS) -> None:
    """Replaces a file of records atomically."""
    files.write_text(folder / name, _lines(header, records))


def append_record(folder: Path, header: RunHeader, record: Record, name: str = RECORDS) -> None:
    """Appends one record. If that fails, the file is cut back, so that no half line stays."""
    unwritten = files.encoded(_lines(header, [record]))
    with (folder / name).open("ab", buffering=0) as file:
        length = file.tell()
        try:
            while unwritten:
                written = file.write(unwritten)
                unwritten = unwritten[written:]
            # It is enough that one of the two copies outlasts a power cut.
            if name == RESUME_RECORDS:
                os.fsync(file.fileno())
        except BaseException:
            file.truncate(length)
            raise


def _lines(header: RunHeader, records: Sequence[Record]) -> str:
    fields = header.as_fields()
    return "".join(json.dumps(record | fields, sort_keys=True) + "\n" for record in records)


def read_header(folder: Path) -> RunHeader | None:
    """Returns the header in a run's first record, or None if there is no record yet."""
    # pathlib's join is slow enough to show when a launch reads thousands of headers.
    path = os.path.join(folder, RECORDS)
    try:
        with open(path, "rb") as file:
            line = file.readline()
    except (FileNotFoundError, NotADirectoryError):
        return None
    return RunHeader.from_fields(_decode(line, path, 1), path) if line else None


def ends_at(folder: Path, step: int) -> bool:
    """Says whether a run's records end with a whole one of this step. It decodes only that one."""
    try:
        last_line = (folder / RECORDS).read_bytes().rstrip().rpartition(b"\n")[2]
        return _decode(last_line, folder, 0)["step"] == step
    except (Damaged, FileNotFoundError):
        return False


def read_records(folder: Path, metric: str | None = None) -> tuple[RunHeader, list[Record]]:
    """Returns a run's header, and its records without the header. Raises Damaged with the line at fault.

    With `metric`, the records may lack the scores of all metrics but that one and accuracy.
    """
    path = folder / RECORDS
    content = path.read_bytes().rstrip()
    if not content:
        raise Damaged(f"{path} is empty.")
    first = _decode(content.partition(b"\n")[0], path, 1)
    header = RunHeader.from_fields(first, path)
    records = _decode_wanted_keys(content, tuple(first), metric) if metric else None
    if records is None:
        records = [_decode(line, path, number) for number, line in enumerate(content.splitlines(), 1)]
    first_run, last_step = (records[0]["args"], records[0]["hparams"]), -1
    for number, record in enumerate(records, 1):
        record.pop("run", None)
        this_run = record.pop("args", None), record.pop("hparams", None)
        if this_run != first_run or record["step"] <= last_step:
            raise Damaged(f"{path} holds more than one run: line {number} starts another.")
        last_step = record["step"]
    return header, records


def read_first_records(folder: Path, count: int) -> list[Record]:
    """Returns the first records of a run that resumes, from whichever of its two copies has that many."""
    if not count:
        return []
    for path in (folder / RESUME_RECORDS, folder / RECORDS):
        with suppress(Damaged, FileNotFoundError), path.open("rb") as file:
            records = [_decode(line, path, number) for number, line in enumerate(itertools.islice(file, count), 1)]
            if len(records) == count:
                return [{key: record[key] for key in record if key not in _HEADER_KEYS} for record in records]
    raise Damaged(f"{folder / RECORDS} and its copy, {RESUME_RECORDS}, are both cut off.")


def _decode(line: bytes, path: object, number: int) -> Record:
    """Returns the record on one line, or raises Damaged."""
    try:
        record = msgspec.json.decode(line)
    except (ValueError, RecursionError):
        # Python also writes NaN, and names that are not UTF-8. Those are not strict JSON, so msgspec refuses them.
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            raise Damaged(f"{path}: line {number} is cut off or is not JSON.") from None
    if not (isinstance(record, dict) and type(record.get("step")) is int):
        raise Damaged(f"{path}: line {number} is not a checkpoint's record.")
    return record


def _decode_wanted_keys(content: bytes, keys: tuple[str, ...], metric: str) -> list[Record] | None:
    """Returns the records with only the keys that tables read, or None unless every line is strict JSON with them.

    msgspec skips the rest of each line and leaves the header as bytes, so that a large sweep loads in seconds.
    """
    decoder, wanted = _decoder_for(keys, metric)
    try:
        lines = decoder.decode_lines(content)
    except (ValueError, RecursionError):
        return None
    return [dict(zip(wanted, msgspec.structs.astuple(line), strict=True)) for line in lines]


@functools.lru_cache(maxsize=256)
def _decoder_for(keys: tuple[str, ...], metric: str) -> tuple[msgspec.json.Decoder[Any], list[str]]:
    """Returns a decoder of lines with these keys, and the keys that it keeps."""
    types: dict[str, Any] = {"args": msgspec.Raw, "hparams": msgspec.Raw, "step": int}
    wanted = [key for key in keys if key != "run" and metric_of(key) in (None, ACCURACY, metric)]
    # A key need not be a name that Python allows, so the fields are numbered.
    key_of = {f"field{number}": key for number, key in enumerate(wanted)}
    fields = [(name, types.get(key, Any)) for name, key in key_of.items()]
    return msgspec.json.Decoder(msgspec.defstruct("Line", fields, rename=key_of)), wanted
