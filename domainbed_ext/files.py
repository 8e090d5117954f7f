"""Atomic writes, locks, and the versions of the stored formats."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from filelock import FileLock, Timeout

from domainbed_ext.errors import UserError

FORMAT_VERSION = 1
PARTIAL_SUFFIX = ".partial"


@contextmanager
def atomic_file(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once it is whole and on the disk."""
    if path.is_dir():
        raise UserError(f"{path} is a folder. Give the name of a file.")
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL_SUFFIX}")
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
        # File names that are not UTF-8 reach us as surrogates, and go back out as they came.
        file.write(text.encode("utf-8", "surrogateescape"))


def read_typed_text(path: Path) -> str:
    """A text file that a person may have edited."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from None


def check_version(version: object, source: object) -> None:
    if version != FORMAT_VERSION:
        raise UserError(
            f"{source} has format version {version!r}, and this release reads version {FORMAT_VERSION}. "
            "Upgrade domainbed_ext."
        )


def write_versioned_json(path: Path, content: dict[str, Any]) -> None:
    write_text(path, json.dumps({"format_version": FORMAT_VERSION, **content}) + "\n")


def read_versioned_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is damaged: {error}") from None
    check_version(content.pop("format_version", None), path)
    return content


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
