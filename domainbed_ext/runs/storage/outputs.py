"""Checks that a command writes over none of its inputs, and none of a run's own files."""

import os
from collections.abc import Iterable, Iterator
from fnmatch import fnmatch
from pathlib import Path

from domainbed_ext.errors import UserError
from domainbed_ext.runs.storage import run_folder

CALIBRATION_SUFFIX = ".calibration.json"
GROUPS_SUFFIX = ".groups.json"
_NAMED_FILES = [name for constant, name in vars(run_folder).items() if constant.isupper() and isinstance(name, str)]
_PATTERNS_OF_A_RUN = (*_NAMED_FILES, "*.pkl", f"model*{CALIBRATION_SUFFIX}", f"model*{GROUPS_SUFFIX}")
_FOLDERS_OF_A_SWEEP = ("plans", ".claims")

_Path = str | os.PathLike[str]


def check(outputs: Iterable[Path], inputs: Iterable[_Path] = (), is_own: bool = False) -> None:
    """Raises UserError if writing an output would destroy an input or a file of a run, under any name or link.

    Args:
        outputs: The files that the command will write.
        inputs: The files that it reads. A run's folder stands for the run's files.
        is_own: Whether it is this command's job to write that file of a run, as `calibrate` writes a calibration.
    """
    existing = {}
    for output in outputs:
        if output.exists() and not output.is_file():
            kind = "a folder" if output.is_dir() else "a device"
            raise UserError(f"{output} is {kind}. Give the name of a file.")
        if not is_own and (_belongs_to_a_run(output) or _belongs_to_a_run(Path(os.path.realpath(output)))):
            raise UserError(f"{output} is one of a run's own files, which would be lost. Choose another name.")
        if output.exists():
            existing[_inode(output)] = output
    if not existing:
        return
    for path in _existing_files(inputs):
        output_there = existing.get(_inode(path))
        if output_there:
            other_name = "" if os.fspath(path) == str(output_there) else f" (as {os.fspath(path)})"
            raise UserError(f"{output_there} is also an input{other_name}, and would be lost. Choose another name.")


def _existing_files(inputs: Iterable[_Path]) -> Iterator[_Path]:
    for path in inputs:
        if os.path.isdir(path):
            yield from (file for file in Path(path).iterdir() if file.exists() and _belongs_to_a_run(file))
        elif os.path.exists(path):
            yield path


def _inode(path: _Path) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_dev, status.st_ino


def _belongs_to_a_run(path: Path) -> bool:
    """Returns whether a path is that of one of a run's or a sweep's own files.

    The file need not exist. A new file `done` would end the run, and a `model_best.pkl` would pass for its model.
    """
    if path.parent.name in _FOLDERS_OF_A_SWEEP and path.suffix == ".json":
        return any(path.parent.parent.glob(f"*/{run_folder.RECORDS}"))
    marks = run_folder.RECORDS, run_folder.SELECTED_MODEL, run_folder.LOCK
    is_in_a_run = any((path.parent / name).exists() for name in marks)
    return is_in_a_run and any(fnmatch(path.name.lower(), pattern) for pattern in _PATTERNS_OF_A_RUN)
