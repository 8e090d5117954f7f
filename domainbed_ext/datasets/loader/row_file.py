"""Rows of equal length on disk, each found by a 64-bit key. Many processes may read and add at once.

A row is on the disk before its key is, and both files only grow. So whatever is cut off, the rows that have a key are
whole, and the rest are added again. Each key has a checksum of its row. A row that fails it counts as missing, and
of two rows with one key the later is read.
"""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xxhash
from filelock import FileLock

from domainbed_ext.errors import Damaged

_ENTRY = np.dtype([("key", "<u8"), ("checksum", "<u8")])
_NO_KEY = 0
ROWS, KEYS, LOCK = "rows", "keys", "lock"


class RowFile:
    """The files stay open, so a run goes on even if the cache is cleared under it."""

    def __init__(self, folder: Path, row_bytes: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.row_bytes = folder, row_bytes
        self._checked: set[int] = set()
        self._damaged: list[int] = []
        with FileLock(folder / LOCK):
            self._rows, self._keys = ((folder / name).open("a+b", buffering=0) for name in (ROWS, KEYS))

    def __len__(self) -> int:
        """The rows that are whole and have a key, whichever process added them."""
        rows, keys = (os.fstat(file.fileno()).st_size for file in (self._rows, self._keys))
        return min(rows // self.row_bytes, keys // _ENTRY.itemsize)

    def keys(self) -> np.ndarray:
        keys = self._entries()["key"].copy()
        keys[self._damaged] = _NO_KEY
        return keys

    def _entries(self) -> np.ndarray:
        content = os.pread(self._keys.fileno(), len(self) * _ENTRY.itemsize, 0)
        return np.frombuffer(content, _ENTRY, len(content) // _ENTRY.itemsize)

    def check(self, keys: np.ndarray) -> int:
        """Reads the rows of these keys, each once in a run. Returns how many it has found damaged."""
        numbers, entries = self.find(keys), self._entries()
        row, failed = np.empty((1, self.row_bytes), np.uint8), []
        for number in sorted(set(numbers.tolist()) - self._checked - {-1}):
            self.read_into(row, np.array([number]))
            self._checked.add(number)
            if _checksum(row[0], entries["key"][number]) != int(entries["checksum"][number]):
                failed.append(number)
        # With the earlier rows of their keys, which they had replaced.
        self._damaged += np.flatnonzero(np.isin(entries["key"], entries["key"][failed])).tolist()
        return len(failed)

    def add(self, keys: np.ndarray, rows: np.ndarray) -> None:
        rows = np.ascontiguousarray(rows)
        entries = np.array([(key, _checksum(row, key)) for key, row in zip(keys, rows, strict=True)], _ENTRY)
        with FileLock(self.folder / LOCK):
            count = len(self)
            self._keys.truncate(count * _ENTRY.itemsize)
            self._rows.truncate(count * self.row_bytes)
            self._checked.update(range(count, count + len(keys)))
            for file, content in ((self._rows, rows), (self._keys, entries.view(np.uint8))):
                left = content.data.cast("B")
                while left:
                    left = left[file.write(left) :]
                os.fsync(file.fileno())

    def find(self, keys: np.ndarray) -> np.ndarray:
        """The number of each key's row, or -1."""
        backwards = self.keys()[::-1]
        present, from_end = np.unique(backwards, return_index=True)
        numbers = len(backwards) - 1 - from_end
        if not len(present):
            return np.full(len(keys), -1)
        places = present.searchsorted(keys).clip(max=len(present) - 1)
        return np.where(present[places] == keys, numbers[places], -1)

    def read_into(self, rows: np.ndarray, numbers: np.ndarray) -> None:
        for row, number in zip(rows, numbers.tolist(), strict=True):
            if os.preadv(self._rows.fileno(), [row], number * self.row_bytes) != self.row_bytes:
                raise Damaged(f"{self.folder / ROWS} was cut off while it was in use. Launch again.")

    def __del__(self) -> None:
        for name in ("_rows", "_keys"):
            if hasattr(self, name):
                getattr(self, name).close()


def _checksum(row: np.ndarray, key: np.uint64) -> int:
    return xxhash.xxh3_64_intdigest(row.data, seed=int(key))


@dataclass
class Rows:
    """Some rows of a file, read as a domain's cached images are."""

    key: str
    file: RowFile
    numbers: np.ndarray

    def __len__(self) -> int:
        return len(self.numbers)

    @property
    def nbytes(self) -> int:
        return len(self) * self.file.row_bytes

    def read(self, positions: np.ndarray) -> np.ndarray:
        """(len(positions), row_bytes) uint8."""
        rows = np.empty((len(positions), self.file.row_bytes), np.uint8)
        self.file.read_into(rows, self.numbers[positions])
        return rows
