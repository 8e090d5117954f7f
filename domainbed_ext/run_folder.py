"""The files of a run, and its records. Importing this does not import torch."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from domainbed_ext import datasets, files
from domainbed_ext.errors import UserError
from domainbed_ext.hparam import Hparams
from domainbed_ext.training.arguments import Setting, TrainArgs

RECORDS = "results.jsonl"
LAST_MODEL = "model.pkl"
SELECTED_MODEL = "model_best.pkl"
RESUME_STATE = "resume.pkl"
DONE = "done"
FAILED = "failed"
DIVERGED = "diverged"
LOCK = ".lock"

Record = dict[str, Any]
_CONSTANT_KEYS = ("args", "hparams", "run")


class DamagedRun(UserError):
    pass


@dataclass
class RunHeader:
    """What every record of a run repeats. `info` is empty for a run that DomainBed made."""

    args: TrainArgs
    hparams: Hparams
    info: dict[str, Any]

    @property
    def title(self) -> str:
        return self.info.get("title", self.args.dataset)

    @property
    def steps(self) -> int:
        dataset_class = None if self.info else datasets.find_dataset_class(self.args.dataset)
        return self.info.get("steps") or self.args.steps or (dataset_class or datasets.MultipleDomainDataset).N_STEPS

    @property
    def setting(self) -> Setting:
        return self.args.setting(self.title, self.steps)


def write_records(folder: Path, records: Sequence[Record]) -> None:
    """The whole file each time, so that a kill never leaves half a line."""
    files.write_text(folder / RECORDS, "".join(json.dumps(record, sort_keys=True) + "\n" for record in records))


def read_header(folder: Path) -> RunHeader | None:
    """None where there is no record yet."""
    try:
        with (folder / RECORDS).open("rb") as file:
            line = file.readline()
    except (FileNotFoundError, NotADirectoryError):
        return None
    return _header(_parse(line, folder, 1), folder) if line else None


def read_records(folder: Path) -> tuple[RunHeader, list[Record]]:
    """The header, and the records without it."""
    lines = (folder / RECORDS).read_bytes().rstrip().splitlines()
    if not lines:
        raise DamagedRun(f"{folder / RECORDS} is empty.")
    first = _parse(lines[0], folder, 1)
    header = _header(first, folder)
    # Most of each line is the header. Cutting it out as text is what lets a large sweep load in seconds.
    repeated = [json.dumps(first[key], sort_keys=True).encode() for key in _CONSTANT_KEYS if key in first]
    records: list[Record] = []
    for number, record in enumerate(_parse_all([_without(repeated, line) for line in lines], folder), 1):
        args, hparams, _ = (record.pop(key, None) for key in _CONSTANT_KEYS)
        other_run = args not in (None, first["args"]) or hparams not in (None, first["hparams"])
        if other_run or (records and record["step"] <= records[-1]["step"]):
            raise DamagedRun(f"{folder / RECORDS} holds more than one run: line {number} starts another.")
        records.append(record)
    return header, records


def _without(texts: Sequence[bytes], line: bytes) -> bytes:
    for text in texts:
        # Searching for the start alone is far quicker than for the whole of a long text.
        if line.startswith(text, start := line.find(text[:24])):
            line = line[:start] + b"null" + line[start + len(text) :]
    return line


def _parse_all(lines: Sequence[bytes], folder: Path) -> list[Record]:
    """As one array, whose records share their keys' strings; line by line only to name a damaged one."""
    with suppress(ValueError):
        records = json.loads((b"[" + b",".join(lines) + b"]").decode())
        if len(records) == len(lines) and all(map(_is_record, records)):
            return records
    return [_parse(line, folder, number) for number, line in enumerate(lines, 1)]


def _parse(line: bytes, folder: Path, number: int) -> Record:
    try:
        record = json.loads(line.decode())
    except ValueError:
        raise DamagedRun(f"{folder / RECORDS}: line {number} is cut off or is not JSON.") from None
    if not _is_record(record):
        raise DamagedRun(f"{folder / RECORDS}: line {number} is not a checkpoint's record.")
    return record


def _is_record(value: object) -> bool:
    return isinstance(value, dict) and isinstance(value.get("step"), int)


def _header(record: Record, folder: Path) -> RunHeader:
    if not (isinstance(record.get("args"), dict) and isinstance(record.get("hparams"), dict)):
        raise DamagedRun(f"{folder / RECORDS}: line 1 has no args and hparams.")
    info = record.get("run", {})
    if info:
        files.check_version(info.get("format_version"), folder / RECORDS)
    return RunHeader(TrainArgs.from_dict(record["args"]), record["hparams"], info)
