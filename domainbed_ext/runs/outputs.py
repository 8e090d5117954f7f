"""The one check that a command writes over none of its inputs, and none of a run's own files."""

import os
from collections.abc import Iterable
from fnmatch import fnmatch
from pathlib import Path

from domainbed_ext.errors import UserError
from domainbed_ext.runs import folder as run_folder

CALIBRATION_SUFFIX = ".calibration.json"
_NAMED = [name for constant, name in vars(run_folder).items() if constant.isupper() and isinstance(name, str)]
_OF_A_RUN = (*_NAMED, "*.pkl", f"model*{CALIBRATION_SUFFIX}")
_OF_A_SWEEP = ("plans", ".claims")


def check(outputs: Iterable[Path], inputs: Iterable[str | os.PathLike[str]] = (), is_own: bool = False) -> None:
    """Under whatever name or link. A folder among the inputs stands for its files if it is a run's.

    `is_own` is for the command whose part it is to write that file of a run.
    """
    existing = {}
    for output in outputs:
        if output.exists() and not output.is_file():
            raise UserError(f"{output} is {'a folder' if output.is_dir() else 'a device'}. Give the name of a file.")
        if not is_own and any(map(_belongs_to_a_run, (output, Path(os.path.realpath(output))))):
            raise UserError(f"{output} is one of a run's own files, which would be lost. Choose another name.")
        if output.exists():
            existing[_inode(output)] = output
    for given in inputs if existing else ():
        for path in filter(_belongs_to_a_run, Path(given).iterdir()) if os.path.isdir(given) else [given]:
            if os.path.exists(path) and (lost := existing.get(_inode(path))):
                same = "" if os.fspath(path) == str(lost) else f" (as {os.fspath(path)})"
                raise UserError(f"{lost} is also an input{same}, and would be lost. Choose another name.")


def _inode(path: str | os.PathLike[str]) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_dev, status.st_ino


def _belongs_to_a_run(path: Path) -> bool:
    """Also a name that is still free: a file `done` would end the run, and a `model_best.pkl` pass for its model."""
    if path.parent.name in _OF_A_SWEEP and path.suffix == ".json":
        return any(path.parent.parent.glob(f"*/{run_folder.RECORDS}"))
    marks = run_folder.RECORDS, run_folder.SELECTED_MODEL, run_folder.LOCK
    is_run = any((path.parent / name).exists() for name in marks)
    return is_run and any(fnmatch(path.name.lower(), pattern) for pattern in _OF_A_RUN)
