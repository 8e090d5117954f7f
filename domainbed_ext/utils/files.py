"""Writes files atomically, and checks locks and checksums."""

import os
import re
import secrets
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from filelock import BaseFileLock, FileLock, Timeout

from domainbed_ext.errors import Damaged, UserError

PARTIAL_SUFFIX = ".partial"
_PARTIAL_NAME = re.compile(rf"\..*\.[0-9a-f]{{8}}\{PARTIAL_SUFFIX}", re.DOTALL)


@contextmanager
def atomic_file(path: Path) -> Iterator[IO[bytes]]:
    """Opens a file that takes the place of `path` only once it is whole and on the disk."""
    if path.is_dir():
        raise UserError(f"{path} is a folder. Give the name of a file.")
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(path.parent)
    # The name is random, because threads share a process's number, and the nodes of a cluster repeat it.
    partial = path.with_name(f".{path.name[:50]}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}")
    # The lock tells other writers that this one is alive. On a file system without locks, they remove nothing.
    lock = _lock_of(partial)
    with suppress(OSError, NotImplementedError):
        lock.acquire()
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        _remove(partial, lock)


def _lock_of(partial: Path) -> BaseFileLock:
    return FileLock(f"{partial}.lock", timeout=0)


def _remove(partial: Path, lock: BaseFileLock) -> None:
    try:
        partial.unlink(missing_ok=True)
    finally:
        lock.release()
        with suppress(OSError):
            os.unlink(lock.lock_file)


def _remove_abandoned(folder: Path) -> None:
    """Removes the partial files of writers that were killed."""
    with suppress(OSError):
        for name in filter(_PARTIAL_NAME.fullmatch, os.listdir(folder)):
            with suppress(OSError, NotImplementedError):  # filelock's Timeout is an OSError
                lock = _lock_of(folder / name)
                lock.acquire()
                _remove(folder / name, lock)


def check_archive(path: Path, advice: str = "Copy or fetch it again.") -> None:
    """Raises Damaged if a zip archive fails its checksums. torch's files are zip archives, but torch checks nothing."""
    try:
        if not zipfile.is_zipfile(path):
            return
        with zipfile.ZipFile(path) as archive:
            # torch can be told to write no checksums.
            for member in [member for member in archive.infolist() if member.CRC]:
                with archive.open(member) as content:
                    while content.read(2**20):
                        pass
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, OSError, OverflowError) as error:
        raise Damaged(f"{path} is cut off or damaged ({str(error)[:80]}). {advice}") from None


def write_text(path: Path, text: str) -> None:
    """Writes a UTF-8 file atomically."""
    with atomic_file(path) as file:
        file.write(encoded(text))


def encoded(text: str) -> bytes:
    """Encodes text as UTF-8. File names that are not UTF-8 reach us as surrogates, and are written as escapes."""
    return text.encode("utf-8", "backslashreplace")


def is_locked(path: Path) -> bool:
    """Says whether a live process holds the lock. The system frees a lock when its holder dies."""
    if not path.exists():
        return False
    try:
        with FileLock(path, timeout=0):
            return False
    except Timeout:
        return True
    except OSError:  # a read-only copy of a sweep
        return False
