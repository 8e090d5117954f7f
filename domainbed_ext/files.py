"""Atomic writes and locks."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from filelock import FileLock, Timeout

from domainbed_ext.errors import UserError

PARTIAL_SUFFIX = ".partial"


@contextmanager
def atomic_file(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once it is whole and on the disk."""
    if path.is_dir():
        raise UserError(f"{path} is a folder. Give the name of a file.")
    path.parent.mkdir(parents=True, exist_ok=True)
    # Not the process's number, which threads share, and which repeats across the nodes of a cluster.
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic_file(path) as file:
        file.write(encoded(text))


def encoded(text: str) -> bytes:
    """File names that are not UTF-8 reach us as surrogates, and are written as escapes."""
    return text.encode("utf-8", "backslashreplace")


def is_locked(path: Path) -> bool:
    """Whether a live process holds the lock. The system frees a lock when its holder dies."""
    if not path.exists():
        return False
    try:
        with FileLock(path, timeout=0):
            return False
    except Timeout:
        return True
    except OSError:  # a read-only copy of a sweep
        return False
