"""Finds domains, classes and images in folders."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from domainbed_ext.datasets.index import Entry, Index, Part, make_index, name_key
from domainbed_ext.errors import UserError, counted, examples
from domainbed_ext.progress import progress

IMAGE_SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".ppm",
    ".pgm",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".webp",
    ".avif",
)
SPLIT_FOLDERS = {
    "train": Part.TRAIN,
    "val": Part.VAL,
    "valid": Part.VAL,
    "validation": Part.VAL,
    "crossval": Part.VAL,
    "test": Part.TEST,
    "full": None,  # Dassl's VLCS: train and crossval again
}
_CLUTTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "__pycache__", "splits", "splits_mini"}


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _CLUTTER


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def subfolders(folder: Path) -> list[Path]:
    return [folder / entry.name for entry in _listing(folder) if entry.is_dir()]


def named(folder: Path, spellings: Sequence[str]) -> list[Path]:
    """The subfolders with any of these names, whatever their letter case or separator."""
    keys = [name_key(spelling) for spelling in spellings]
    found = [sub for sub in sorted(folder.iterdir()) if name_key(sub.name) in keys and sub.is_dir()]
    return sorted(found, key=lambda sub: keys.index(name_key(sub.name)))


def files_below(folder: Path, prefix: str = "") -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Every file at any depth, with the path of its folder from `folder`."""
    for entry in _listing(folder):
        if entry.is_dir():
            yield from files_below(folder / entry.name, f"{prefix}{entry.name}/")
        else:
            yield prefix, entry


def index_folders(domains: Sequence[tuple[str, Path]], class_names: dict[str, str] | None = None) -> Index:
    """Index domains laid out as <class>/<image> or as {train,val}/<class>/<image>."""
    found, ignored = [], []
    with progress("Indexing", " images") as bar:
        for name, folder in domains:
            entries = []
            parts = _split_folders(folder)
            for prefix, file in files_below(folder):
                steps = prefix.split("/")[:-1]
                part = parts.get(steps.pop(0)) if parts and steps else Part.NONE
                if part is None:
                    continue
                if not steps or not is_image(file.name):
                    ignored.append(file.path)
                    continue
                class_name = (class_names or {}).get(steps[0], steps[0])
                entries.append(
                    Entry(class_name, "/".join(steps[1:]), file.name, prefix + file.name, part, *_stat(file))
                )
                bar.update()
            found.append((name, folder, entries))
    notes = [f"Ignored {counted(len(ignored), 'file')} (no image type, or in no class folder): {examples(ignored)}."]
    return make_index(found, notes if ignored else [])


def _listing(folder: Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        return sorted((entry for entry in entries if not is_clutter(entry.name)), key=lambda entry: entry.name)


def _split_folders(domain: Path) -> dict[str, Part | None]:
    """The part of each subfolder, or nothing where they are classes (`train` can be one)."""
    folders = subfolders(domain)
    splits = [sub for sub in folders if name_key(sub.name) in SPLIT_FOLDERS and subfolders(sub)]
    others = [sub.name for sub in folders if sub not in splits and any(files_below(sub))]
    if len(splits) >= 2 and others:
        raise UserError(
            f"{domain} mixes split folders ({examples([sub.name for sub in splits])}) with others "
            f"({examples(others)}). Use either <class>/<image> or {{train,val}}/<class>/<image>."
        )
    return {} if others else {sub.name: SPLIT_FOLDERS[name_key(sub.name)] for sub in splits}


def _stat(file: os.DirEntry[str]) -> tuple[int, int]:
    try:
        status = file.stat()
    except OSError:  # a broken link: decoding names it, with the other bad files
        return 0, 0
    return status.st_size, status.st_mtime_ns
