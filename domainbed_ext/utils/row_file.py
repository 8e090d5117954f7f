"""The checksummed store in which the cache keeps decoded images, features and the digests of files.

A store is a folder with two files that only grow. `rows` holds rows of equal length, and `keys` holds each row's 64-bit
key and checksum. A row is on the disk before its key is, so wherever a write is cut off, the rows that have a key are
whole. Of two rows with one key the later counts, so a damaged row is mended by adding it again. Many processes may read
and add at once.
"""

import mmap
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import numpy as np
import xxhash
from filelock import FileLock

from domainbed_ext.errors import Damaged
from domainbed_ext.utils.cache_dir import VARIABLE

MISSING = -1
_ENTRY = np.dtype([("key", "<u8"), ("checksum", "<u8")])
_ROWS, _KEYS, _LOCK = "rows", "keys", "lock"
# Pages that are read through a mapping count as the process's memory until the mapping is closed.
_MAPPED_BYTES = 64 * 2**20


class RowFile:
    """Rows of bytes that are found by key. The files stay open, so a run goes on if the cache is cleared under it."""

    def __init__(self, folder: Path, row_bytes: int) -> None:
        self.folder, self.row_bytes = folder, row_bytes
        self._files: list[IO[bytes]] = []
        self._entries = np.empty(0, _ENTRY)
        self._damaged_numbers: list[int] = []
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / _LOCK):
            for name in (_ROWS, _KEYS):
                self._files.append((folder / name).open("a+b", buffering=0))
        self._rows_file, self._keys_file = self._files

    def __len__(self) -> int:
        """Returns the number of rows that are whole and have a key, whichever process added them."""
        rows_size, keys_size = (os.fstat(file.fileno()).st_size for file in self._files)
        return min(rows_size // self.row_bytes, keys_size // _ENTRY.itemsize)

    def __del__(self) -> None:
        for file in self._files:
            file.close()

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Returns the number of each key's row, or MISSING."""
        content = os.pread(self._keys_file.fileno(), len(self) * _ENTRY.itemsize, 0)
        self._entries = np.frombuffer(content, _ENTRY, len(content) // _ENTRY.itemsize)
        if not len(self._entries):
            return np.full(len(keys), MISSING)
        stored_keys = self._entries["key"]
        order = stored_keys.argsort(kind="stable")
        numbers = order[stored_keys[order].searchsorted(keys, side="right") - 1]
        is_present = (stored_keys[numbers] == keys) & ~np.isin(numbers, self._damaged_numbers)
        return np.where(is_present, numbers, MISSING)

    def read(self, numbers: np.ndarray) -> np.ndarray:
        """Returns the rows with numbers that `find` gave, as uint8. Raises Damaged if one fails its checksum."""
        rows = self._read_unchecked(numbers)
        if not self._are_sound(rows, numbers).all():
            raise self._damaged()
        return rows

    def drop_damaged(self, keys: np.ndarray) -> int:
        """Checks the rows of these keys, and returns how many are damaged. From then on those count as missing."""
        numbers = np.setdiff1d(self.find(keys), [MISSING])
        count_before = len(self._damaged_numbers)
        for chunk in self._chunks(len(numbers)):
            is_sound = self._are_sound(self._read_unchecked(numbers[chunk]), numbers[chunk])
            self._damaged_numbers += numbers[chunk][~is_sound].tolist()
        return len(self._damaged_numbers) - count_before

    def add(self, keys: np.ndarray, rows: np.ndarray) -> None:
        """Appends rows of uint8, and returns once they are on the disk."""
        rows = np.ascontiguousarray(rows)
        entries = np.empty(len(keys), _ENTRY)
        entries["key"], entries["checksum"] = keys, _checksums(rows, keys)
        with FileLock(self.folder / _LOCK):
            # A writer that was killed may have left part of a row, or rows without keys.
            count = len(self)
            self._keys_file.truncate(count * _ENTRY.itemsize)
            self._rows_file.truncate(count * self.row_bytes)
            self._damaged_numbers = [number for number in self._damaged_numbers if number < count]
            _append(self._rows_file, rows)
            _append(self._keys_file, entries.view(np.uint8))

    def _read_unchecked(self, numbers: np.ndarray) -> np.ndarray:
        rows = np.empty((len(numbers), self.row_bytes), np.uint8)
        if not len(numbers):
            return rows
        if numbers.min() == MISSING or numbers.max() >= min(len(self), len(self._entries)):
            raise self._damaged()
        count = int(numbers.max()) + 1
        for chunk in self._chunks(len(numbers)):
            with mmap.mmap(self._rows_file.fileno(), count * self.row_bytes, access=mmap.ACCESS_READ) as mapping:
                rows[chunk] = np.frombuffer(mapping, np.uint8).reshape(count, -1)[numbers[chunk]]
        return rows

    def _are_sound(self, rows: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        entries = self._entries[numbers]
        return _checksums(rows, entries["key"]) == entries["checksum"]

    def _chunks(self, count: int) -> list[slice]:
        length = max(1, _MAPPED_BYTES // self.row_bytes)
        return [slice(start, start + length) for start in range(0, count, length)]

    def _damaged(self) -> Damaged:
        return Damaged(
            f"The cache in {self.folder} was damaged while it was in use. Start again, and if that happens often, set "
            f"{VARIABLE} to a folder on another disk."
        )


@dataclass
class Rows:
    """A selection of a store's rows, which is read by position.

    Attributes:
        identity: Equal for two selections that hold the same content.
        file: The store.
        numbers: The number of the row at each position.
        shape: The shape in which one row is returned.
        mend: Adds damaged rows to the store again, and returns the new numbers. Without it, damage raises Damaged.
    """

    identity: str
    file: RowFile
    numbers: np.ndarray
    shape: tuple[int, ...]
    mend: Callable[[], np.ndarray] | None = field(default=None, kw_only=True)

    def __len__(self) -> int:
        return len(self.numbers)

    @property
    def nbytes(self) -> int:
        return len(self) * self.file.row_bytes

    def read(self, positions: np.ndarray) -> np.ndarray:
        """Returns the rows at these positions as uint8. Each is checked as it is read."""
        try:
            rows = self.file.read(self.numbers[positions])
        except Damaged:
            if self.mend is None:
                raise
            self.numbers = self.mend()
            rows = self.file.read(self.numbers[positions])
        return rows.reshape(len(rows), *self.shape)


def store_value(folder: Path, stamp: str, content: bytes) -> None:
    """Replaces a store by one that holds a single value. `stamp` stands for all that the value depends on."""
    shutil.rmtree(folder, ignore_errors=True)
    if content:
        RowFile(folder, len(content)).add(_key_of(stamp), np.frombuffer(content, np.uint8)[None])


def load_value(folder: Path, stamp: str) -> bytes | None:
    """Returns what `store_value` stored under this stamp, or None if that is missing or damaged."""
    with suppress(OSError, Damaged):
        size = (folder / _ROWS).stat().st_size
        if size:
            file = RowFile(folder, size)
            return file.read(file.find(_key_of(stamp))).tobytes()
    return None


def _key_of(stamp: str) -> np.ndarray:
    return np.array([xxhash.xxh3_64_intdigest(stamp.encode())], np.uint64)


def _checksums(rows: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Hashes each row with its key as the seed, so that a row under a damaged key fails too."""
    return np.fromiter(map(xxhash.xxh3_64_intdigest, rows, keys.tolist()), np.uint64, len(rows))


def _append(file: IO[bytes], content: np.ndarray) -> None:
    remaining = content.data.cast("B")
    while remaining:
        remaining = remaining[file.write(remaining) :]
    os.fsync(file.fileno())
