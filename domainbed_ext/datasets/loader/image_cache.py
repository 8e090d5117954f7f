"""Decoded images on disk, shared by all runs: one file of uint8 squares per domain and size."""

import functools
import hashlib
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import msgspec
import numpy as np
import xxhash
from filelock import FileLock, Timeout

from domainbed_ext.datasets.images.decoding import decode_all
from domainbed_ext.datasets.index import Domain
from domainbed_ext.datasets.loader.contrast import Contrast
from domainbed_ext.errors import Damaged, UserError
from domainbed_ext.runs import versions
from domainbed_ext.utils import files, log
from domainbed_ext.utils.cache_dir import VARIABLE, cache_dir
from domainbed_ext.utils.progress import progress
from domainbed_ext.utils.text import visible

_SPARE_BYTES = 256 * 2**20
# Pages read through a mapping count as the process's memory until it is dropped.
_MAPPED_BYTES = 64 * 2**20
_FILES_TRIED_AGAIN = 100

PixelRange = Sequence[float] | None


class _Notes(msgspec.Struct):
    # Widths and heights in turn.
    original_sizes: list[int]
    unreadable: list[tuple[int, str]]
    truncated: list[int]
    contrast: Contrast
    checksums: list[int]


@dataclass
class CachedDomain:
    """The file stays open, so a run goes on even if the cache is cleared under it."""

    key: str
    file: IO[bytes]
    side: int
    original_sizes: np.ndarray  # (images, 2): width and height
    unreadable: dict[int, str]
    truncated: list[int]
    contrast: Contrast
    checksums: np.ndarray | None = None
    # Gives the entry again, once it is found damaged.
    mended: "Callable[[], CachedDomain] | None" = None

    def __len__(self) -> int:
        return len(self.original_sizes)

    @property
    def nbytes(self) -> int:
        return len(self.original_sizes) * 3 * self.side**2

    def read(self, positions: np.ndarray) -> np.ndarray:
        """(len(positions), side, side, 3) uint8. Each image is checked as it is read."""
        pixels = self._read(positions)
        if self.mended and not self._match(pixels, positions):
            fresh = self.mended()
            self.file, fresh.file, self.checksums = fresh.file, self.file, fresh.checksums
            pixels = self._read(positions)
        if not self._match(pixels, positions):
            raise Damaged(f"The image cache in {cache_dir()} is damaged again. Set {VARIABLE} to another disk.")
        return pixels

    def is_sound(self) -> bool:
        parts = np.array_split(np.arange(len(self)), self.nbytes // _MAPPED_BYTES + 1)
        return all(self._match(self._read(positions), positions) for positions in parts)

    def _match(self, pixels: np.ndarray, positions: np.ndarray) -> bool:
        found = list(map(xxhash.xxh3_64_intdigest, pixels))
        return self.checksums is None or found == self.checksums[positions].tolist()

    def _read(self, positions: np.ndarray) -> np.ndarray:
        shape = (self.side, self.side, 3)
        pixels = np.empty((len(positions), *shape), np.uint8)
        length = max(1, _MAPPED_BYTES // (3 * self.side**2))
        for start in range(0, len(positions), length):
            mapped = np.memmap(self.file, np.uint8, "r", shape=(len(self.original_sizes), *shape))
            pixels[start : start + length] = mapped[positions[start : start + length]]
        return pixels

    def __del__(self) -> None:
        self.file.close()


def open_domains(
    dataset: str, domains: Sequence[Domain], side: int, pixel_range: PixelRange = None
) -> list[CachedDomain]:
    """Decodes what is not cached yet. Safe when many jobs start at once, or one is killed."""
    shared = len({domain.folder for domain in domains}) < len(domains)
    ranged = dataset if pixel_range is None else f"{dataset}\0{[float(end) for end in pixel_range]}"
    slots = [_slot(f"{ranged}\0{domain.name}" if shared else ranged, domain, side) for domain in domains]
    try:
        images_dir().mkdir(parents=True, exist_ok=True)
        absent = [domain for domain, slot in zip(domains, slots, strict=True) if not _has_pixels(slot, domain, side)]
        check_space(sum(len(domain) for domain in absent) * 3 * side**2, "The image cache")
        return [_open(slot, domain, side, pixel_range) for domain, slot in zip(domains, slots, strict=True)]
    except OSError as error:
        raise UserError(
            f"The image cache in {cache_dir()} failed: {error}. Set {VARIABLE} to another folder."
        ) from None


def images_dir() -> Path:
    return cache_dir() / f"images_v{versions.IMAGE_CACHE.version}"


def size_on_disk() -> int:
    return sum(path.stat().st_size for path in images_dir().glob("*/*"))


def clear() -> None:
    """Removes every entry that is not being written."""
    for slot in images_dir().glob("*/"):
        if not files.is_locked(slot.with_suffix(".lock")):
            shutil.rmtree(slot)


def _slot(dataset: str, domain: Domain, side: int) -> Path:
    """One folder per domain and size, so that a rebuild replaces the outdated entry."""
    identity = f"{dataset}\0{domain.location}\0{side}".encode(errors="surrogateescape")
    return images_dir() / hashlib.sha256(identity).hexdigest()[:24]


def _has_pixels(slot: Path, domain: Domain, side: int) -> bool:
    try:
        return (slot / f"{domain.stamp}.u8").stat().st_size == len(domain) * 3 * side**2
    except FileNotFoundError:
        return False


def _current_notes(slot: Path, domain: Domain, side: int, pixel_range: PixelRange) -> _Notes | None:
    """None where the entry is missing or damaged, or a file that could not be read then can be now."""
    try:
        notes = msgspec.convert(versions.IMAGE_CACHE.read_json(slot / f"{domain.stamp}.json"), _Notes)
    except (FileNotFoundError, Damaged, msgspec.ValidationError):
        return None
    again = [domain.paths[position] for position, _ in notes.unreadable[:_FILES_TRIED_AGAIN]]
    mended = again and any(image.pixels is not None for image in decode_all(domain.folder, again, side, pixel_range))
    return notes if _has_pixels(slot, domain, side) and not mended else None


def check_space(needed: int, what: str) -> None:
    free = shutil.disk_usage(cache_dir()).free
    if needed and needed + _SPARE_BYTES > free:
        raise UserError(
            f"{what} needs {(needed + _SPARE_BYTES) / 1e9:.1f} GB, and {cache_dir()} has {free / 1e9:.1f} GB "
            f"free. Set {VARIABLE} to a larger disk, or run: python -m domainbed_ext.scripts.cache clear"
        )


def _open(slot: Path, domain: Domain, side: int, pixel_range: PixelRange, suspect: bool = False) -> CachedDomain:
    lock = FileLock(slot.with_suffix(".lock"))
    try:
        lock.acquire(timeout=2)
    except Timeout:
        log.info(f"Waiting for another job to cache {domain.name}.")
        lock.acquire()
    try:
        notes = _current_notes(slot, domain, side, pixel_range)
        # Another job may have mended it meanwhile.
        if notes and suspect and not _entry(slot, domain, side, notes).is_sound():
            log.warn(f"The cached images of {domain.name} are damaged, and are decoded again.")
            notes = None
        entry = _entry(slot, domain, side, notes or _build(slot, domain, side, pixel_range))
    finally:
        lock.release()
    entry.mended = functools.partial(_open, slot, domain, side, pixel_range, suspect=True)
    return entry


def _entry(slot: Path, domain: Domain, side: int, notes: _Notes) -> CachedDomain:
    pixels, checksums = (slot / f"{domain.stamp}.u8").open("rb"), np.array(notes.checksums, np.uint64)
    sizes, key = np.array(notes.original_sizes).reshape(-1, 2), f"{slot.name}/{domain.stamp}/{len(notes.unreadable)}"
    return CachedDomain(key, pixels, side, sizes, dict(notes.unreadable), notes.truncated, notes.contrast, checksums)


def _build(slot: Path, domain: Domain, side: int, pixel_range: PixelRange) -> _Notes:
    shutil.rmtree(slot, ignore_errors=True)
    notes, blank = _Notes([], [], [], Contrast(), []), bytes(3 * side**2)
    decoded = decode_all(domain.folder, domain.paths, side, pixel_range)
    with files.atomic_file(slot / f"{domain.stamp}.u8") as file:
        bar = progress(f"Caching {visible(domain.name)}", " images", decoded, total=len(domain))
        for position, image in enumerate(bar):
            content = blank if image.pixels is None else image.pixels.tobytes()
            file.write(content)
            notes.checksums.append(xxhash.xxh3_64_intdigest(content))
            notes.original_sizes.extend(image.original_size)
            notes.contrast.add(image)
            if image.pixels is None:
                notes.unreadable.append((position, image.problem))
            elif image.problem:
                notes.truncated.append(position)
    versions.IMAGE_CACHE.write_json(slot / f"{domain.stamp}.json", msgspec.to_builtins(notes))
    return notes
