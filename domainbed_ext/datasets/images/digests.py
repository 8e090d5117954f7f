"""A short hash of each file's bytes. They are kept in the cache, so that unchanged files are read once."""

import hashlib
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import xxhash

from domainbed_ext.datasets.index import Domain, Index, name_key
from domainbed_ext.utils import files
from domainbed_ext.utils.cache_dir import digests_dir
from domainbed_ext.utils.progress import progress
from domainbed_ext.utils.text import visible

# Stands for a file that cannot be opened.
UNREADABLE = 0
_FILES_PER_TASK = 256


def file_digests(domain: Domain) -> np.ndarray:
    """A uint64 for each image."""
    name = hashlib.sha256(os.fsencode(f"{domain.location}\0{domain.name}")).hexdigest()[:24]
    path = digests_dir() / name
    with suppress(OSError):
        kept = path.read_bytes()
        content = kept[: 8 * len(domain)]
        if kept == _sealed(content, domain):
            digests = np.frombuffer(content, "<u8").copy()
            # A failure to open a file may pass without a trace in its status.
            for position in np.flatnonzero(digests == UNREADABLE):
                digests[position] = _digest(str(domain.file(int(position))))
            return digests
    digests = _read(domain)
    with suppress(OSError), files.atomic_file(path) as file:  # without a cache they are read each time
        file.write(_sealed(digests.tobytes(), domain))
    return digests


def _sealed(content: bytes, domain: Domain) -> bytes:
    """With a checksum that fails if the content is damaged, or the files have changed."""
    return content + xxhash.xxh3_128_digest(content + domain.stamp.encode())


def content_fingerprint(index: Index, with_parts: bool) -> str:
    """Equal for copies of the same images, on any machine and in any layout. The parts are the official split."""
    names = [*index.classes, *(domain.name for domain in index.domains)]
    digest = hashlib.sha256(ascii([name_key(name) for name in names]).encode())
    for domain in index.domains:
        digest.update(
            str(len(domain)).encode() + domain.labels.astype("<i8").tobytes() + file_digests(domain).tobytes()
        )
        digest.update(domain.parts.tobytes() if with_parts else b"")
        digest.update(b"" if domain.groups is None else domain.groups.astype("<i8").tobytes())
        digest.update(b"" if domain.shared_groups is None else domain.shared_groups.astype("<i8").tobytes())
    return digest.hexdigest()[:12]


def of_files(paths: Sequence[str]) -> np.ndarray:
    return np.fromiter(map(_digest, paths), "<u8", len(paths))


def _read(domain: Domain) -> np.ndarray:
    def read_some(start: int) -> list[int]:
        return [_digest(os.path.join(domain.folder, path)) for path in domain.paths[start : start + _FILES_PER_TASK]]

    digests: list[int] = []
    with ThreadPoolExecutor(4) as pool, progress(f"Reading {visible(domain.name)}", " files", total=len(domain)) as bar:
        for some in pool.map(read_some, range(0, len(domain), _FILES_PER_TASK)):
            digests += some
            bar.update(len(some))
    return np.array(digests, "<u8")


def _digest(path: str) -> int:
    digest = hashlib.sha256()
    try:
        # Opening a named pipe would block for ever.
        with open(os.open(path, os.O_RDONLY | getattr(os, "O_NONBLOCK", 0)), "rb", buffering=0) as file:
            while chunk := file.read(2**20):
                digest.update(chunk)
    except OSError:
        return UNREADABLE
    return int.from_bytes(digest.digest()[:8], "little")
