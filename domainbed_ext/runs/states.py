"""The state of a run, from its files and its lock."""

import os
import time
from contextlib import suppress
from enum import StrEnum
from pathlib import Path

from domainbed_ext.errors import Damaged
from domainbed_ext.runs import folder as run_folder
from domainbed_ext.utils import files

# DomainBed's runs hold no lock. One that wrote this recently is taken to be alive.
_DOMAINBED_SILENCE_SECONDS = 3600


class State(StrEnum):
    DONE = "done"
    RUNNING = "running"
    QUEUED = "queued"
    STOPPED = "stopped early"
    FAILED = "failed"
    DIVERGED = "diverged"
    INTERRUPTED = "interrupted"
    ABANDONED = "left unfinished by DomainBed"
    NOT_STARTED = "not started"
    # Marked as done, but its records say otherwise. It shows only where they are read.
    DAMAGED = "damaged"


def state_of(folder: Path, claimed: bool = False, died: bool = False) -> State:
    """A sweep adds what it alone knows: whether a launch has `claimed` the run, and whether it `died` on a node."""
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
    if claimed or run_folder.QUEUED in present:
        return State.QUEUED
    if run_folder.STOPPED in present:
        return State.STOPPED
    if run_folder.FAILED in present or died:
        return State.FAILED
    if run_folder.OUTPUT in present and has_domainbeds_log(folder):
        silence = time.time() - (folder / run_folder.OUTPUT).stat().st_mtime
        return State.RUNNING if silence < _DOMAINBED_SILENCE_SECONDS else State.ABANDONED
    if run_folder.RECORDS in present and run_folder.RESUME_STATE not in present:
        with suppress(Damaged):
            if (header := run_folder.read_header(folder)) and not header.info:
                return State.ABANDONED
    return State.INTERRUPTED if present else State.NOT_STARTED


# A parent in one of these states will not change by itself, so what is derived from it need not wait.
SETTLED = (State.DONE, State.DIVERGED, State.STOPPED)


def has_domainbeds_log(folder: Path) -> bool:
    try:
        with (folder / run_folder.OUTPUT).open("rb") as log:
            return log.readline().strip() == b"Environment:"
    except (FileNotFoundError, NotADirectoryError):
        return False


def reason(folder: Path) -> str:
    """Why the run failed or diverged, if it could say."""
    for note in (run_folder.DIVERGED, run_folder.FAILED):
        with suppress(FileNotFoundError):
            return (folder / note).read_text(encoding="utf-8", errors="replace").strip()
    return ""
