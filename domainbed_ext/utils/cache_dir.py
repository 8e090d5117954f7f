"""The folders of the cache, which holds only what can be computed again.

A folder's name ends in the version of its layout, so that releases with different layouts can share one cache.
"""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs

from domainbed_ext.errors import UserError
from domainbed_ext.utils import files

VARIABLE = "DOMAINBED_EXT_CACHE"
# In each entry of the feature cache, this file says what the features are.
DESCRIPTION_FILE = "about.txt"
_OUR_FOLDERS = re.compile(r"(images|prefixes|digests|trials|demo_digits|unpacked)_v\d+")
_SPARE_BYTES = 256 * 2**20


def cache_dir() -> Path:
    """Returns the folder that DOMAINBED_EXT_CACHE names, or else the user's cache folder."""
    return Path(os.environ.get(VARIABLE) or platformdirs.user_cache_dir("domainbed_ext")).expanduser()


def images_dir() -> Path:
    """Returns the folder of the decoded images."""
    return cache_dir() / "images_v4"


def features_dir() -> Path:
    """Returns the folder of the frozen blocks' output."""
    return cache_dir() / "prefixes_v2"


def digests_dir() -> Path:
    """Returns the folder of the image files' digests."""
    return cache_dir() / "digests_v3"


def autotuning_dir() -> Path:
    """Returns the folder of autotuning's results."""
    return cache_dir() / "trials_v1"


def demo_dir() -> Path:
    """Returns the folder of the demo's images."""
    return cache_dir() / "demo_digits_v2"


def unpacked_dir() -> Path:
    """Returns the folder of the images that were unpacked from Parquet files."""
    return cache_dir() / "unpacked_v1"


def size_of(folder: Path) -> int:
    """Returns the bytes of all files below a folder."""
    size = 0
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError):  # another job may remove it
            size += path.stat().st_size if path.is_file() else 0
    return size


def clear_cache() -> None:
    """Removes every entry that no job is writing. Other files in the cache's folder are the user's, and stay."""
    for folder in cache_dir().glob("*/"):
        if not _OUR_FOLDERS.fullmatch(folder.name):
            continue
        entries = set(folder.glob("*/"))
        in_use = {entry for entry in entries if any(map(files.is_locked, entry.glob("*lock")))}
        removable = entries - in_use if in_use else {folder}
        for path in removable:
            shutil.rmtree(path, ignore_errors=True)


def check_space(needed: int, what: str) -> None:
    """Raises UserError if the cache's disk has no room for this many more bytes."""
    if not needed:
        return
    free = shutil.disk_usage(cache_dir()).free
    if needed + _SPARE_BYTES > free:
        raise UserError(
            f"{what} needs {(needed + _SPARE_BYTES) / 1e9:.1f} GB, and {cache_dir()} has {free / 1e9:.1f} GB "
            f"free. Set {VARIABLE} to a larger disk, or run: domainbed-ext cache clear"
        )


@contextmanager
def cache_failures_explained() -> Iterator[None]:
    """Turns an error of the file system into a UserError that says how to move the cache."""
    try:
        yield
    except OSError as error:
        raise UserError(f"The cache in {cache_dir()} failed: {error}. Set {VARIABLE} to another folder.") from None
