"""Rows of equal length on disk, each found by a 64-bit key. Many processes may read and add at once.

A row is on the disk before its key is, and both files only grow. So whatever is cut off, the rows that have a key are
whole, and the rest are added again.
"""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock

from domainbed_ext.errors import Damaged

_KEY = np.dtype("<u8")
ROWS, KEYS, LOCK = "rows", "keys", "lock"


class RowFile:
    """The files stay open, so a run goes on even if the cache is cleared under it."""

    def __init__(self, folder: Path, row_bytes: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.row_bytes = folder, row_bytes
        with FileLock(folder / LOCK):
            self._rows, self._keys = ((folder / name).open("a+b", buffering=0) for name in (ROWS, KEYS))

    def keys(self) -> np.ndarray:
        whole = os.fstat(self._rows.fileno()).st_size // self.row_bytes
        content = os.pread(self._keys.fileno(), whole * _KEY.itemsize, 0)
        return np.frombuffer(content, _KEY, len(content) // _KEY.itemsize)

    def add(self, keys: np.ndarray, rows: np.ndarray) -> None:
        with FileLock(self.folder / LOCK):
            count = len(self.keys())
            self._keys.truncate(count * _KEY.itemsize)
            self._rows.truncate(count * self.row_bytes)
            for file, content in ((self._rows, rows), (self._keys, keys.astype(_KEY))):
                left = np.ascontiguousarray(content).data.cast("B")
                while left:
                    left = left[file.write(left) :]
                os.fsync(file.fileno())

    def find(self, keys: np.ndarray) -> np.ndarray:
        """The number of each key's row, or -1."""
        present, numbers = np.unique(self.keys(), return_index=True)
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
