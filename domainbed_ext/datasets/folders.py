"""Finds domains, classes and images in folders."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from domainbed_ext.datasets import names
from domainbed_ext.datasets.index import Entry, Index, Part, make_index, name_key
from domainbed_ext.errors import UserError, counted, examples
from domainbed_ext.utils.progress import progress

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".ppm", ".pgm", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif")
SPLIT_FOLDERS = {word: part for part, words in names.SPLIT_WORDS.items() for word in words}
_CLUTTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "__pycache__"}
_LIST_FOLDERS = {"splits", "splits_mini"}


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _CLUTTER or name.lower() in _LIST_FOLDERS


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def split_named(name: str) -> Part | None:
    """The split that a folder's name says, if it says one."""
    words = [re.sub("(set|data)$", "", word.lower()) for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]
    parts = {SPLIT_FOLDERS[word] for word in [name_key(name)] if word in SPLIT_FOLDERS}
    parts = parts or {SPLIT_FOLDERS[word] for word in words if word in SPLIT_FOLDERS}
    return parts.pop() if len(parts) == 1 else Part.NONE if parts else None


def _are_splits(folder_names: Collection[str]) -> bool:
    """Words within names count only where they set training apart: `test_positive` and `steam_train` are classes."""
    parts = set(map(split_named, folder_names))
    exact = all(name_key(name) in SPLIT_FOLDERS for name in folder_names)
    return None not in parts and (exact or (Part.TRAIN in parts and len(parts) > 1))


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
        if not entry.is_dir():
            yield prefix, entry
            continue
        if entry.is_symlink() and any(map(Path(entry).samefile, (folder, *folder.parents[: prefix.count("/") + 1]))):
            raise UserError(
                f"{entry.path} is a link to a folder above it, so its images would be read again and again."
            )
        yield from files_below(folder / entry.name, f"{prefix}{entry.name}/")


def index_folders(domains: Sequence[tuple[str, Path]], class_names: dict[str, str] | None = None) -> Index:
    """Index domains laid out as <class>/<image> or as {train,val}/<class>/<image>."""
    found, ignored, repeats, class_names = [], [], 0, class_names or {}
    with progress("Indexing", " images") as bar:
        for name, folder in domains:
            entries, parts, last_prefix = [], _split_folders(folder), None
            for prefix, file in files_below(folder):
                if prefix != last_prefix:
                    steps, last_prefix = prefix.split("/")[:-1], prefix
                    part = parts.get(steps.pop(0), Part.NONE) if parts and steps else Part.NONE
                    place = (class_names.get(steps[0], steps[0]), "/".join(steps[1:])) if steps else None
                if place is None or not is_image(file.name):
                    ignored.append(file.path)
                    continue
                entries.append(Entry(*place, file.name, prefix + file.name, part, *_stat(file)))
                bar.update()
            kept = _once_each(entries) if Part.NONE in parts.values() else entries
            repeats += len(entries) - len(kept)
            found.append((name, folder, kept))
    notes = [f"Ignored {counted(len(ignored), 'file')} (no image type, or in no class folder): {examples(ignored)}."]
    notes = notes if ignored else []
    if repeats:
        notes.append(
            f"Ignored {counted(repeats, 'image')} in folders such as full/ that repeat those of another split."
        )
    # What stands beside a lone domain may be anything.
    looked_in = [domains[0][1].parent] * (len(domains) > 1) + [folder for _, folder in domains]
    if hidden := [str(sub) for folder in dict.fromkeys(looked_in) for sub in _hidden_images(folder)]:
        notes.append(f"Ignored folders of images whose names are reserved or hidden: {examples(hidden)}.")
    index = make_index(found, notes)
    _check_classes(index, found[0][2])
    return index


def _once_each(entries: list[Entry]) -> list[Entry]:
    """Those of a named split, and the others that none of those repeats."""
    named_split = [entry for entry in entries if entry.part is not Part.NONE]
    seen = {entry[:3] for entry in named_split}
    return named_split + list({entry[:3]: entry for entry in entries if entry[:3] not in seen}.values())


def _hidden_images(folder: Path) -> list[Path]:
    # macOS and notebooks keep copies of what is there anyway.
    passed_over = [sub for sub in folder.iterdir() if is_clutter(sub.name) and sub.name.lower() not in _CLUTTER]
    passed_over = [sub for sub in passed_over if sub.is_dir() and sub.name not in (".ipynb_checkpoints", ".git")]
    return sorted(sub for sub in passed_over if any(is_image(file.name) for _, file in files_below(sub)))


def _check_classes(index: Index, entries: Sequence[Entry]) -> None:
    """`entries` are one domain's."""
    if len(index.classes) > 1 and _are_splits(index.classes) and Part.TRAIN in map(split_named, index.classes):
        raise UserError(
            f"The folders {examples(index.classes)} in {index.domains[0].folder} are splits, and hold no class "
            "folders. Use <domain>/<class>/<image> or <domain>/{train,val}/<class>/<image>."
        )
    below = defaultdict(set)
    for entry in entries:
        below[entry.class_name].add(entry.subfolder)
    first = sorted(next(iter(below.values())))
    if len(first) > 1 and "" not in first and all(subfolders == set(first) for subfolders in below.values()):
        index.notes.append(
            f"The classes are taken to be {examples(index.classes)}, though each holds the same folders "
            f"({examples(first)}). If those are the classes, the layout must be <domain>/{{train,val}}/<class>/<image>."
        )


def _listing(folder: Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        return sorted((entry for entry in entries if not is_clutter(entry.name)), key=lambda entry: entry.name)


def _split_folders(domain: Path) -> dict[str, Part]:
    """The part of each subfolder, or nothing where they are classes (`train` can be one)."""
    folders = subfolders(domain)
    splits = {sub.name: part for sub in folders if (part := split_named(sub.name)) is not None and subfolders(sub)}
    splits = splits if _are_splits(splits) else {}
    others = [sub.name for sub in folders if sub.name not in splits and any(files_below(sub))] if splits else []
    if others and len(set(splits.values()) - {Part.NONE}) >= 2:
        raise UserError(
            f"{domain} mixes split folders ({examples(list(splits))}) with others ({examples(others)}). Use either "
            "<class>/<image> or {train,val}/<class>/<image>."
        )
    return {} if others else splits


def marks(status: os.stat_result) -> tuple[int, int]:
    """The size, and a time that changes with the content or the permissions, and that no copying tool can keep."""
    return status.st_size, status.st_ctime_ns + status.st_mtime_ns


def _stat(file: os.DirEntry[str]) -> tuple[int, int]:
    try:
        return marks(file.stat())
    except OSError:  # a broken link: decoding names it, with the other bad files
        return 0, 0
