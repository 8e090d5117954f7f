"""The state of a run, from its files and its lock."""

import os
from contextlib import suppress
from enum import StrEnum
from pathlib import Path

from domainbed_ext.errors import Damaged
from domainbed_ext.runs.formats import foreign
from domainbed_ext.runs.header import RunHeader
from domainbed_ext.runs.storage import run_folder
from domainbed_ext.utils import files


class State(StrEnum):
    DONE = "done"
    RUNNING = "running"
    # A run's folder does not show this. A sweep knows it from the claims of its launches.
    QUEUED = "queued"
    STOPPED = "stopped early"
    FAILED = "failed"
    DIVERGED = "diverged"
    INTERRUPTED = "interrupted"
    ABANDONED = "left unfinished by DomainBed"
    NOT_STARTED = "not started"
    # The run is marked as done, but its records say otherwise. This shows only when they are read.
    DAMAGED = "damaged"


# A parent in one of these states will not change by itself, so a run that is derived from it need not wait.
SETTLED = (State.DONE, State.DIVERGED, State.STOPPED)


def state_of(folder: Path) -> State:
    """Returns the state that a run's folder shows."""
    try:
        present = set(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        present = set()
    if run_folder.DONE in present:
        return State.DONE
    if run_folder.LOCK in present and files.is_locked(folder / run_folder.LOCK):
        return State.RUNNING
    if run_folder.DIVERGED in present:
        return State.DIVERGED
    if run_folder.STOPPED in present:
        return State.STOPPED
    if run_folder.FAILED in present:
        return State.FAILED
    if run_folder.OUTPUT in present and has_domainbeds_log(folder):
        return State.RUNNING if foreign.is_still_written(folder / run_folder.OUTPUT) else State.ABANDONED
    if run_folder.RECORDS in present and run_folder.RESUME_STATE not in present:
        with suppress(Damaged):
            header = run_folder.read_header(folder)
            if header and header.is_foreign:
                return State.ABANDONED
    return State.INTERRUPTED if present else State.NOT_STARTED


def has_domainbeds_log(folder: Path) -> bool:
    return foreign.is_domainbeds_log(folder / run_folder.OUTPUT)


def is_foreign(folder: Path, header: RunHeader | None) -> bool:
    """Returns whether another program made a folder's run. If its header cannot be read, its other files decide."""
    if header:
        return header.is_foreign
    return has_domainbeds_log(folder) or not (folder / run_folder.LOCK).exists()


def reason(folder: Path) -> str:
    """Returns why a run failed or diverged, or an empty text if it left no reason."""
    for name in (run_folder.DIVERGED, run_folder.FAILED):
        with suppress(FileNotFoundError):
            return (folder / name).read_text(encoding="utf-8", errors="replace").strip()
    return ""
