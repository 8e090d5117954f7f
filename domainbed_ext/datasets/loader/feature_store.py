"""The feature cache: the output of a backbone's frozen blocks for each image, computed once and shared by all runs.

A folder stands for the frozen weights, the preprocessing, the precision and any GPU's model. In it, a row is known by
the content of its image's file, by how that is read, and by its view. View 0 is the plain image, and each later view is
a fixed sample of the augmentation.
"""

import hashlib
import json
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from filelock import FileLock, Timeout
from torch import Tensor

from domainbed_ext.datasets.images.transform import DOMAINBED, Augmentation
from domainbed_ext.datasets.loader import augment
from domainbed_ext.datasets.loader.image_cache import CachedDomain
from domainbed_ext.errors import counted
from domainbed_ext.utils import files, log
from domainbed_ext.utils.cache_dir import DESCRIPTION_FILE, check_space, features_dir
from domainbed_ext.utils.progress import progress
from domainbed_ext.utils.row_file import MISSING, RowFile, Rows

# Jobs that start together each take the chunks of images that no other job is working on.
_CHUNK_LENGTH, _CHUNK_LOCKS = 256, 64
_TIMED_BATCHES = 3


@dataclass
class FrozenBlocks:
    """A backbone's frozen blocks, as the cache sees them.

    Attributes:
        description: Names them to the user.
        identity: All that their output depends on, except the image.
        shape: The shape of their output for one image.
        dtype: The type in which the output is stored.
        batch_size: How many images go through them at once.
        compute: Returns their output for cached pixels, and for the draws of the augmentation if there are any.
    """

    description: str
    identity: Sequence[object]
    shape: tuple[int, ...]
    dtype: torch.dtype
    batch_size: int
    compute: Callable[[np.ndarray, np.ndarray | None], Tensor]

    @property
    def folder(self) -> Path:
        return features_dir() / hashlib.sha256(json.dumps(self.identity).encode()).hexdigest()[:24]

    def unpacker(self) -> Callable[[Tensor, Tensor | None], Tensor]:
        """Returns a function from rows of bytes to the input of the later blocks. It keeps no network alive."""
        shape, dtype = self.shape, self.dtype
        return lambda rows, draws: rows.view(dtype).view(len(rows), *shape).float()


@dataclass
class DomainViews:
    """Some views of one domain's images."""

    pixels: CachedDomain
    digests: np.ndarray
    views: Sequence[int]
    augmentation: Augmentation = DOMAINBED

    def keys(self, view: int) -> np.ndarray:
        """Returns each image's key for one view."""
        digests = self.digests.copy()
        # Otherwise a blank image's features would be served for a file that can be read later.
        digests[list(self.pixels.unreadable)] = 0
        settings = self.pixels.reading.cache_key + (self.augmentation.cache_key if view else "")
        salt = hashlib.sha256(f"{view} {self.pixels.side}{settings}".encode()).digest()[:8]
        return digests ^ np.frombuffer(salt, "<u8")

    def all_keys(self) -> np.ndarray:
        """Returns the keys of one view after the other."""
        return np.concatenate([self.keys(view) for view in self.views])

    def draws(self, view: int, positions: np.ndarray) -> np.ndarray:
        """Draws a view from each image's content, so that every trial and every copy of the data has the same views."""
        draws = []
        for position in positions:
            random = np.random.default_rng([view, int(self.digests[position])])
            draws.append(augment.draw(random, self.pixels.original_sizes[[position]], self.augmentation))
        return np.concatenate(draws)


class _Chunk(NamedTuple):
    """Neighbouring images of one view whose features are missing."""

    domain: DomainViews
    view: int
    positions: np.ndarray
    keys: np.ndarray

    @property
    def lock_name(self) -> str:
        return f"{(self.view + self.positions[0] // _CHUNK_LENGTH) % _CHUNK_LOCKS}.lock"


class FeatureStore:
    """The cached output of one set of frozen blocks."""

    def __init__(self, blocks: FrozenBlocks) -> None:
        self.blocks = blocks
        self.file = RowFile(blocks.folder, math.prod(blocks.shape) * blocks.dtype.itemsize)
        if not (blocks.folder / DESCRIPTION_FILE).exists():
            files.write_text(blocks.folder / DESCRIPTION_FILE, blocks.description)

    def drop_damaged(self, domains: Sequence[DomainViews]) -> None:
        """Checks the features of these images. Those that are damaged count as missing from then on."""
        count = self.file.drop_damaged(np.concatenate([domain.all_keys() for domain in domains]))
        if count:
            log.warn(f"The cached features of {counted(count, 'image')} are damaged, and are computed again.")

    def missing_keys(self, domains: Sequence[DomainViews]) -> np.ndarray:
        """Returns the keys whose features are still to be computed, each once."""
        keys = np.concatenate([domain.all_keys() for domain in domains])
        return np.unique(keys[self.file.find(keys) == MISSING])

    def fill(self, domains: Sequence[DomainViews]) -> None:
        """Computes the missing features. Jobs that call this at the same time divide the work."""
        count = len(self.missing_keys(domains))
        if not count:
            return
        check_space(count * self.file.row_bytes, "The feature cache")
        chunks = [chunk for domain in domains for view in domain.views for chunk in self._missing_chunks(domain, view)]
        rows_before, total = len(self.file), sum(len(chunk.keys) for chunk in chunks)
        with progress("Caching features", " images", total=total) as bar:

            def show_progress() -> None:
                # Other jobs' rows count too, or the bar would estimate the time that this job needs alone.
                bar.update(min(len(self.file) - rows_before, total) - bar.n)

            busy_chunks = []
            for chunk in chunks:
                try:
                    with FileLock(self.file.folder / chunk.lock_name, timeout=0):
                        self._add([chunk], show_progress)
                except Timeout:
                    busy_chunks.append(chunk)
            # The job that holds such a chunk may be killed before it has finished.
            for chunk in busy_chunks:
                with FileLock(self.file.folder / chunk.lock_name):
                    self._add([chunk], show_progress)
            # A short batch costs as much as a full one, so what is left of all chunks is computed together.
            with FileLock(self.file.folder / "remainders.lock"):
                self._add([chunk for chunk in chunks if not chunk.view], show_progress, to_the_end=True)
                self._add([chunk for chunk in chunks if chunk.view], show_progress, to_the_end=True)

    def time_one_batch(self, domain: DomainViews) -> float:
        """Computes and stores a domain's first batch, missing or not, and returns the seconds that one image takes."""
        view = domain.views[0]
        positions = np.arange(min(self.blocks.batch_size, len(domain.digests)))
        seconds = []
        for _ in range(_TIMED_BATCHES):
            started = time.perf_counter()
            rows = self._compute([(domain, view, position) for position in positions.tolist()])
            seconds.append((time.perf_counter() - started) / len(positions))
        keys = domain.keys(view)[positions]
        is_missing = self.file.find(keys) == MISSING
        if is_missing.any():
            self.file.add(keys[is_missing], rows[is_missing])
        return float(np.median(seconds))

    def rows(self, domains: Sequence[DomainViews], stand_ins: bool = False) -> list[Rows]:
        """Returns each domain's features, one view after the other.

        With `stand_ins`, which are for timing alone, other images' features take the place of missing ones.
        """
        numbers = [self.file.find(domain.all_keys()) for domain in domains]
        present = np.concatenate([domain_numbers[domain_numbers != MISSING] for domain_numbers in numbers])
        selections = []
        for domain, domain_numbers in zip(domains, numbers, strict=True):
            if stand_ins:
                is_missing = domain_numbers == MISSING
                domain_numbers[is_missing] = np.resize(present, is_missing.sum())
            digest = hashlib.sha256(domain.all_keys().data).hexdigest()
            identity = f"{self.file.folder.name}/{stand_ins}/{digest}"
            selections.append(Rows(identity, self.file, domain_numbers, (self.file.row_bytes,)))
        return selections

    def _missing_chunks(self, domain: DomainViews, view: int) -> list[_Chunk]:
        keys = domain.keys(view)
        missing = np.flatnonzero(self.file.find(keys) == MISSING)
        starts = np.flatnonzero(np.diff(missing // _CHUNK_LENGTH)) + 1
        groups = np.split(missing, starts) if len(missing) else []
        return [_Chunk(domain, view, positions, keys[positions]) for positions in groups]

    def _add(self, chunks: Sequence[_Chunk], on_batch: Callable[[], None], to_the_end: bool = False) -> None:
        """Computes the chunks' missing features in full batches and, with `to_the_end`, in a last short one."""
        by_key = {}  # Copies of an image have one key.
        for chunk in chunks:
            is_missing = self.file.find(chunk.keys) == MISSING
            for key, position in zip(chunk.keys[is_missing], chunk.positions[is_missing], strict=True):
                by_key[key] = chunk.domain, chunk.view, position
        keys, images = np.array(list(by_key)), list(by_key.values())
        size = self.blocks.batch_size
        count = len(images) if to_the_end else len(images) - len(images) % size
        for start in range(0, count, size):
            self.file.add(keys[start : start + size], self._compute(images[start : start + size]))
            on_batch()

    def _compute(self, images: Sequence[tuple[DomainViews, int, int]]) -> np.ndarray:
        """Returns the rows of images, each given by its domain, view and position. All or none are augmented views."""
        pixels = np.concatenate([domain.pixels.read(np.array([position])) for domain, _, position in images])
        draws = [domain.draws(view, np.array([position])) for domain, view, position in images if view]
        output = self.blocks.compute(pixels, np.concatenate(draws) if draws else None)
        return output.to(self.blocks.dtype).contiguous().flatten(1).view(torch.uint8).cpu().numpy()
