"""The image cache: each domain's images decoded to uint8 squares on disk, and shared by all runs.

A domain has one folder for each size. It holds three stores: the pixels, with an image's position as its key, the
signatures, and notes on the files. The last two are written last, under the stamp of the domain's files, so an entry
without them is rebuilt.
"""

import functools
import hashlib
import itertools
import json
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
from filelock import FileLock, Timeout

from domainbed_ext.datasets.checks import signatures
from domainbed_ext.datasets.images.decoding import Decoded, decode_all
from domainbed_ext.datasets.images.findings import Findings
from domainbed_ext.datasets.images.reading import Reading
from domainbed_ext.datasets.index import Domain
from domainbed_ext.datasets.sheets.parquet_tables import shown_path
from domainbed_ext.errors import UserError
from domainbed_ext.hparam import Hparams
from domainbed_ext.utils import log, row_file
from domainbed_ext.utils.cache_dir import cache_failures_explained, check_space, images_dir, size_of
from domainbed_ext.utils.progress import progress
from domainbed_ext.utils.row_file import MISSING, RowFile, Rows
from domainbed_ext.utils.text import visible

_PIXELS, _SIGNATURES, _NOTES, _LOCK = "pixels", "signatures", "notes", "build.lock"
_BYTES_WRITTEN_AT_ONCE = 32 * 2**20
_FILES_TRIED_AGAIN = 100


@dataclass
class CachedDomain(Rows):
    """One domain's images. `read` returns (images, side, side, 3) uint8, and decodes damaged ones again.

    Attributes:
        original_sizes: The width and height of each image's file.
        unreadable: Why a file cannot be decoded, by its position. Its image is black.
        truncated: The positions of the files that could be decoded only in part.
        signatures: A row of bytes for each image, by which its copies are found. An unreadable image's is zero.
        reading: How the files were read.
        findings: What may show that they were not read as they were meant.
    """

    original_sizes: np.ndarray
    unreadable: dict[int, str]
    truncated: list[int]
    signatures: np.ndarray
    reading: Reading
    findings: Findings

    @property
    def side(self) -> int:
        return self.shape[0]


class _Notes(msgspec.Struct):
    # Widths and heights in turn.
    original_sizes: list[int] = []
    unreadable: list[tuple[int, str]] = []
    truncated: list[int] = []
    findings: Findings = msgspec.field(default_factory=Findings)

    def add(self, position: int, path: str, image: Decoded) -> None:
        self.original_sizes.extend(image.original_size)
        self.findings.add(path, image)
        if image.pixels is None:
            self.unreadable.append((position, image.problem))
        elif image.problem:
            self.truncated.append(position)


@dataclass(frozen=True)
class _Entry:
    """The place of one domain at one size in the cache."""

    folder: Path
    domain: Domain
    side: int
    reading: Reading

    @property
    def row_bytes(self) -> int:
        return 3 * self.side**2

    @property
    def keys(self) -> np.ndarray:
        return np.arange(len(self.domain), dtype=np.uint64)

    def decode(self, positions: Iterable[int]) -> Iterator[Decoded]:
        paths = [self.domain.paths[position] for position in positions]
        return decode_all(self.domain.folder, paths, self.side, self.reading, signatures.signature)


def open_domains(
    dataset: str, domains: Sequence[Domain], side: int, hparams: Hparams | None = None
) -> list[CachedDomain]:
    """Opens the domains' images, and first decodes those that are not cached. Many jobs may call this at once."""
    share_a_folder = len({domain.folder for domain in domains}) < len(domains)
    entries = []
    for domain in domains:
        reading = Reading.of(hparams or {}, domain.name)
        # The files' stamp is no part of the folder's name, so that a rebuild replaces the outdated entry.
        identity = f"{dataset}{reading.cache_key}\0{domain.name if share_a_folder else ''}\0{domain.location}\0{side}"
        folder = images_dir() / hashlib.sha256(identity.encode(errors="surrogateescape")).hexdigest()[:24]
        entries.append(_Entry(folder, domain, side, reading))
    with cache_failures_explained():
        images_dir().mkdir(parents=True, exist_ok=True)
        absent_bytes = [len(entry.domain) * entry.row_bytes - size_of(entry.folder / _PIXELS) for entry in entries]
        check_space(sum(max(0, count) for count in absent_bytes), "The image cache")
        return [_open(entry) for entry in entries]


def size_on_disk() -> int:
    """Returns the bytes of the whole image cache."""
    return size_of(images_dir())


def _open(entry: _Entry) -> CachedDomain:
    with _locked(entry):
        notes, signed = _load_current(entry) or _build(entry)
        file = RowFile(entry.folder / _PIXELS, entry.row_bytes)
    mend = functools.partial(_mend, entry, file, notes)
    numbers = file.find(entry.keys)
    return CachedDomain(
        identity=f"{entry.folder.name}/{entry.domain.stamp}/{len(notes.unreadable)}",
        file=file,
        numbers=mend() if MISSING in numbers else numbers,
        shape=(entry.side, entry.side, 3),
        mend=mend,
        original_sizes=np.array(notes.original_sizes).reshape(-1, 2),
        unreadable=dict(notes.unreadable),
        truncated=notes.truncated,
        signatures=np.frombuffer(signed, np.uint8).reshape(-1, signatures.BYTES),
        reading=entry.reading,
        findings=notes.findings,
    )


@contextmanager
def _locked(entry: _Entry) -> Iterator[None]:
    entry.folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(entry.folder / _LOCK)
    try:
        lock.acquire(timeout=2)
    except Timeout:
        log.info(f"Waiting for another job to cache {entry.domain.name}.")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _load_current(entry: _Entry) -> tuple[_Notes, bytes] | None:
    """Returns the notes and signatures, unless they are missing, outdated or damaged, or a bad file can be read now."""
    content = row_file.load_value(entry.folder / _NOTES, entry.domain.stamp)
    signed = row_file.load_value(entry.folder / _SIGNATURES, entry.domain.stamp)
    if content is None or signed is None:
        return None
    notes = msgspec.convert(json.loads(content), _Notes)
    unreadable = [position for position, _ in notes.unreadable[:_FILES_TRIED_AGAIN]]
    if any(image.pixels is not None for image in entry.decode(unreadable)):
        return None
    return notes, signed


def _build(entry: _Entry) -> tuple[_Notes, bytes]:
    for name in (_NOTES, _PIXELS):
        shutil.rmtree(entry.folder / name, ignore_errors=True)
    notes, signed = _decode_into(RowFile(entry.folder / _PIXELS, entry.row_bytes), entry, entry.keys)
    row_file.store_value(entry.folder / _SIGNATURES, entry.domain.stamp, signed)
    # Not msgspec's encoder, which refuses the surrogates that a file's name may put into a message.
    row_file.store_value(entry.folder / _NOTES, entry.domain.stamp, json.dumps(msgspec.to_builtins(notes)).encode())
    return notes, signed


def _mend(entry: _Entry, file: RowFile, notes: _Notes) -> np.ndarray:
    """Decodes again the images whose rows are missing or damaged, and returns the number of every image's row."""
    with _locked(entry):
        file.drop_damaged(entry.keys)
        lost_keys = entry.keys[file.find(entry.keys) == MISSING]
        # If none is lost, another job has mended them.
        if len(lost_keys):
            log.warn(f"The cached images of {entry.domain.name} are damaged, and are decoded again.")
            new_notes, _ = _decode_into(file, entry, lost_keys)
            unreadable = dict(new_notes.unreadable).keys() - dict(notes.unreadable).keys()
            if unreadable:
                # Without its notes the entry is rebuilt, so no later run takes the black image for the file's.
                shutil.rmtree(entry.folder / _NOTES, ignore_errors=True)
                raise UserError(f"{entry.domain.file(min(unreadable))} can no longer be read.")
        return file.find(entry.keys)


def _decode_into(file: RowFile, entry: _Entry, keys: np.ndarray) -> tuple[_Notes, bytes]:
    """Decodes the images of these keys into the store, and returns the notes on them and their signatures."""
    notes, signed = _Notes(), bytearray()
    chunk_length = max(1, _BYTES_WRITTEN_AT_ONCE // entry.row_bytes)
    decoded = entry.decode(keys.tolist())
    with progress(f"Caching {visible(entry.domain.name)}", " images", total=len(keys)) as bar:
        for start in range(0, len(keys), chunk_length):
            chunk_keys = keys[start : start + chunk_length]
            rows = np.zeros((len(chunk_keys), entry.row_bytes), np.uint8)
            images = itertools.islice(decoded, len(rows))
            for position, row, image in zip(chunk_keys.tolist(), rows, images, strict=True):
                if image.pixels is not None:
                    row[:] = image.pixels.ravel()
                notes.add(position, shown_path(entry.domain.paths[position]), image)
                signed += image.signature or bytes(signatures.BYTES)
                bar.update()
            file.add(chunk_keys, rows)
    return notes, bytes(signed)
