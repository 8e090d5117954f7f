"""Hashes each file's bytes. The digests are kept in the cache, so that an unchanged file is read only once."""

import hashlib
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np

from domainbed_ext.datasets.index import Domain, Index, name_key
from domainbed_ext.utils import row_file
from domainbed_ext.utils.cache_dir import digests_dir
from domainbed_ext.utils.progress import progress
from domainbed_ext.utils.text import visible

# The digest of a file that cannot be opened.
UNREADABLE = 0
_FILES_PER_TASK = 256


def file_digests(domain: Domain) -> np.ndarray:
    """Returns a uint64 for each of a domain's images."""
    folder = digests_dir() / hashlib.sha256(os.fsencode(f"{domain.location}\0{domain.name}")).hexdigest()[:32]
    cached = row_file.load_value(folder, domain.stamp)
    if cached is None:
        digests = _hash_domain(domain)
        with suppress(OSError):  # without a cache, the files are read each time
            row_file.store_value(folder, domain.stamp, digests.tobytes())
        return digests
    digests = np.frombuffer(cached, "<u8").copy()
    # A file may have become readable without any change to its marks.
    for position in np.flatnonzero(digests == UNREADABLE).tolist():
        digests[position] = _hash_file(str(domain.file(position)))
    return digests


def all_digests(domains: Sequence[Domain]) -> np.ndarray:
    """Returns the digests of these domains' images in a row."""
    return np.concatenate([file_digests(domain) for domain in domains])


def digests_of_files(paths: Sequence[str]) -> np.ndarray:
    """Returns a uint64 for each file, without the cache."""
    return np.fromiter(map(_hash_file, paths), "<u8", len(paths))


def content_fingerprint(index: Index, with_parts: bool) -> str:
    """Returns a hash that is equal for copies of the same images, on any machine and in any layout.

    `with_parts` includes the official split.
    """
    names = [*index.classes, *(domain.name for domain in index.domains)]
    digest = hashlib.sha256(ascii([name_key(name) for name in names]).encode())
    for domain in index.domains:
        digest.update(str(len(domain)).encode())
        digest.update(domain.labels.astype("<i8").tobytes())
        digest.update(file_digests(domain).tobytes())
        if with_parts:
            digest.update(domain.parts.tobytes())
        for groups in (domain.groups, domain.shared_groups):
            if groups is not None:
                digest.update(groups.astype("<i8").tobytes())
    return digest.hexdigest()[:12]


def _hash_domain(domain: Domain) -> np.ndarray:
    files = domain.files()
    tasks = [files[start : start + _FILES_PER_TASK] for start in range(0, len(files), _FILES_PER_TASK)]
    digests: list[int] = []
    with ThreadPoolExecutor(4) as pool, progress(f"Reading {visible(domain.name)}", " files", total=len(files)) as bar:
        for task_digests in pool.map(digests_of_files, tasks):
            digests += task_digests.tolist()
            bar.update(len(task_digests))
    return np.array(digests, "<u8")


def _hash_file(path: str) -> int:
    digest = hashlib.sha256()
    try:
        # Opening a named pipe in the usual way would block for ever.
        with open(os.open(path, os.O_RDONLY | getattr(os, "O_NONBLOCK", 0)), "rb", buffering=0) as file:
            while chunk := file.read(2**20):
                digest.update(chunk)
    except OSError:
        return UNREADABLE
    return int.from_bytes(digest.digest()[:8], "little")
