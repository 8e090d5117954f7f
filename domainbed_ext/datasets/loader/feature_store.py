"""The feature cache: the output of a backbone's frozen blocks (its prefix) for each image.

It is computed once, and shared by all runs. A folder stands for the frozen weights, the preprocessing and the
precision. In it, a row is known by the content of its image's file, and by its view: 0 is the plain image, and each
later one a fixed sample of the augmentation.
"""

import hashlib
import json
import math
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock, Timeout
from torch import Tensor

from domainbed_ext.datasets.loader import augment, image_cache, row_file
from domainbed_ext.datasets.loader.image_cache import CachedDomain
from domainbed_ext.datasets.loader.row_file import RowFile, Rows
from domainbed_ext.errors import counted
from domainbed_ext.utils import files, log
from domainbed_ext.utils.cache_dir import prefixes_dir
from domainbed_ext.utils.progress import progress

_DESCRIPTION = "about.txt"
# Jobs that start together each take the chunks that no other is working on.
_CHUNK, _CHUNK_LOCKS = 256, 64
_SAMPLE_BATCHES = 3


@dataclass
class Prefix:
    # For people, and for the cache: all that the output depends on but the image.
    description: str
    identity: Sequence[object]
    shape: tuple[int, ...]
    dtype: torch.dtype
    batch_size: int
    # From cached pixels, and their draws if they are augmented.
    compute: Callable[[np.ndarray, np.ndarray | None], Tensor]

    @property
    def folder(self) -> Path:
        return prefixes_dir() / hashlib.sha256(json.dumps(self.identity).encode()).hexdigest()[:24]

    def unpacker(self) -> Callable[[Tensor, Tensor | None], Tensor]:
        """From rows of bytes to the input of the backbone's rest. It keeps no network alive."""
        shape, dtype = self.shape, self.dtype
        return lambda rows, draws: rows.view(dtype).view(len(rows), *shape).float()


@dataclass
class Wanted:
    """Some views of one domain's images."""

    pixels: CachedDomain
    digests: np.ndarray
    views: Sequence[int]

    def keys(self, view: int) -> np.ndarray:
        digests = self.digests.copy()
        digests[list(self.pixels.unreadable)] = 0  # or a blank image would be kept for a file that can be read later
        salt = hashlib.sha256(f"{view} {self.pixels.side}".encode()).digest()[:8]
        return digests ^ np.frombuffer(salt, "<u8")

    def draws(self, view: int, positions: np.ndarray) -> np.ndarray:
        """From the image's content, so that every trial and copy of the data has the same views."""
        sizes = self.pixels.original_sizes
        return np.concatenate(
            [augment.draw(np.random.default_rng([view, int(self.digests[at])]), sizes[[at]]) for at in positions]
        )


class PrefixCache:
    def __init__(self, prefix: Prefix) -> None:
        self.prefix = prefix
        self.file = RowFile(prefix.folder, math.prod(prefix.shape) * prefix.dtype.itemsize)
        if not (self.file.folder / _DESCRIPTION).exists():
            files.write_text(self.file.folder / _DESCRIPTION, prefix.description)

    def missing(self, wanted: Sequence[Wanted]) -> np.ndarray:
        """The keys that are still to be computed, or whose rows are damaged."""
        keys = np.concatenate([w.keys(view) for w in wanted for view in w.views])
        if damaged := self.file.check(keys):
            log.warn(f"The cached features of {counted(damaged, 'image')} are damaged, and are computed again.")
        return np.setdiff1d(keys, self.file.keys())

    def fill(self, wanted: Sequence[Wanted]) -> None:
        if not (count := len(self.missing(wanted))):
            return
        image_cache.check_space(count * self.file.row_bytes, "The feature cache")
        chunks = []
        for own in wanted:
            for view in own.views:
                keys = own.keys(view)
                absent = np.flatnonzero(self.file.find(keys) < 0)
                groups = np.split(absent, np.flatnonzero(np.diff(absent // _CHUNK)) + 1)
                chunks += [(own, view, keys[some], some) for some in groups if len(some)]
        before, total = len(self.file), sum(len(chunk[2]) for chunk in chunks)
        with progress("Caching features", " images", total=total) as bar:

            def show_progress() -> None:
                # With other jobs' rows, or the bar would foretell the time that this job needs alone.
                bar.update(min(len(self.file) - before, total) - bar.n)

            for timeout in (0, -1):
                taken = []
                for own, view, keys, positions in chunks:
                    lock = FileLock(self.file.folder / f"{(view + positions[0] // _CHUNK) % _CHUNK_LOCKS}.lock")
                    try:
                        with lock.acquire(timeout):
                            self._add(own, view, keys, positions, show_progress)
                    except Timeout:
                        taken.append((own, view, keys, positions))
                chunks = taken

    def sample(self, wanted: Wanted) -> float:
        """Computes a few images, whether or not they are missing, and returns the seconds that one takes."""
        view, size = wanted.views[0], self.prefix.batch_size
        keys, positions = wanted.keys(view), np.arange(min(size, len(wanted.digests)))
        seconds = []
        for _ in range(_SAMPLE_BATCHES):
            started = time.perf_counter()
            rows = self._compute(wanted, view, positions)
            seconds.append((time.perf_counter() - started) / len(positions))
        if (new := self.file.find(keys[positions]) < 0).any():
            self.file.add(keys[positions][new], rows[new])
        return float(np.median(seconds))

    def rows(self, wanted: Wanted, stand_ins: bool) -> Rows:
        """View after view. With `stand_ins`, which are for timing alone, other images fill in for missing ones."""
        keys = np.concatenate([wanted.keys(view) for view in wanted.views])
        numbers = self.file.find(keys)
        if stand_ins:
            numbers = np.where(numbers < 0, np.arange(len(numbers)) % len(self.file), numbers)
        assert (numbers >= 0).all()
        return Rows(f"{self.file.folder.name}/{stand_ins}/{hashlib.sha256(keys.data).hexdigest()}", self.file, numbers)

    def _add(self, own: Wanted, view: int, keys: np.ndarray, positions: np.ndarray, added: Callable[[], None]) -> None:
        new = ~np.isin(keys, self.file.keys())
        keys, positions, size = keys[new], positions[new], self.prefix.batch_size
        for start in range(0, len(keys), size):
            self.file.add(keys[start : start + size], self._compute(own, view, positions[start : start + size]))
            added()

    def _compute(self, own: Wanted, view: int, positions: np.ndarray) -> np.ndarray:
        output = self.prefix.compute(own.pixels.read(positions), own.draws(view, positions) if view else None)
        return output.to(self.prefix.dtype).contiguous().flatten(1).view(torch.uint8).cpu().numpy()


def entries() -> list[tuple[str, int]]:
    """The description and the bytes of each entry of the feature cache."""
    return [(_description(folder), _size(folder)) for folder in sorted(prefixes_dir().glob("*/"))]


def clear() -> None:
    """Removes every entry that is not being computed."""
    for folder in prefixes_dir().glob("*/"):
        if not any(map(files.is_locked, folder.glob(f"*{row_file.LOCK}"))):
            shutil.rmtree(folder)


def _description(folder: Path) -> str:
    with suppress(OSError):
        return (folder / _DESCRIPTION).read_text(errors="replace")
    return folder.name


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.iterdir())
