"""Finds domains, classes and images in folders."""

import os
import re
import stat
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from domainbed_ext.datasets import names
from domainbed_ext.datasets.images import other_types
from domainbed_ext.datasets.index import Entry, Index, Part, make_index, name_key
from domainbed_ext.errors import UserError, counted, examples
from domainbed_ext.utils.progress import progress

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".ppm", ".pgm", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif")
SPLIT_FOLDERS = {word: part for part, words in names.SPLIT_WORDS.items() for word in words}
_SYSTEM_CLUTTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "__pycache__"}
_LIST_FOLDERS = {"splits", "splits_mini"}
_WORD = re.compile("[A-Z]?[a-z]+|[A-Z]+(?![a-z])")

# A file's size, and a time that changes whenever the file does.
FileMarks = tuple[int, int]
# A broken link stays in the index, so that decoding names it with the other bad files.
BROKEN_LINK: FileMarks = (0, 0)


def is_clutter(name: str) -> bool:
    """Says whether a file or folder is hidden or reserved, and so is no domain, class or image."""
    return name.startswith(".") or name.lower() in _SYSTEM_CLUTTER or name.lower() in _LIST_FOLDERS


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def split_named(name: str) -> Part | None:
    """Returns the split that a name such as `seg_test` stands for, Part.NONE if it names several, or else None."""
    if name_key(name) in SPLIT_FOLDERS:
        return SPLIT_FOLDERS[name_key(name)]
    words = [re.sub("(set|data)$", "", word.lower()) for word in _WORD.findall(name)]
    parts = {SPLIT_FOLDERS[word] for word in words if word in SPLIT_FOLDERS}
    if not parts:
        return None
    return parts.pop() if len(parts) == 1 else Part.NONE


def _are_splits(folder_names: Collection[str]) -> bool:
    """Says whether these folders are splits.

    Words within names count only where they set training apart: `test_positive` and `steam_train` are classes.
    """
    if all(name_key(name) in SPLIT_FOLDERS for name in folder_names):
        return True
    parts = set(map(split_named, folder_names))
    return None not in parts and Part.TRAIN in parts and len(parts) > 1


def subfolders(folder: Path) -> list[Path]:
    return [folder / entry.name for entry in _listing(folder) if entry.is_dir()]


def subfolders_named(folder: Path, spellings: Sequence[str]) -> list[Path]:
    """Returns the subfolders with any of these names, in the names' order, whatever their case or separators."""
    keys = [name_key(spelling) for spelling in spellings]
    matches = [child for child in sorted(folder.iterdir()) if name_key(child.name) in keys and child.is_dir()]
    return sorted(matches, key=lambda child: keys.index(name_key(child.name)))


def files_below(folder: Path, prefix: str = "") -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Yields every file at any depth, with the path from `folder` to the folder that holds it."""
    for entry in _listing(folder):
        if not entry.is_dir():
            yield prefix, entry
            continue
        if entry.is_symlink():
            above = (folder, *folder.parents[: prefix.count("/") + 1])
            if any(map(Path(entry).samefile, above)):
                raise UserError(
                    f"{entry.path} is a link to a folder above it, so its images would be read again and again."
                )
        yield from files_below(folder / entry.name, f"{prefix}{entry.name}/")


def holds_images(folder: Path) -> bool:
    return any(is_image(file.name) for _, file in files_below(folder))


def _listing(folder: Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        return sorted((entry for entry in entries if not is_clutter(entry.name)), key=lambda entry: entry.name)


def marks(status: os.stat_result) -> FileMarks:
    """Returns a file's marks. The time also changes with its permissions, and no copying tool can keep it."""
    return status.st_size, status.st_ctime_ns + status.st_mtime_ns


def marks_of_files(paths: Sequence[str]) -> list[FileMarks | None]:
    """Returns the marks of each listed file, or None where there is no such file."""
    return [_marks_of_file(path) for path in progress("Indexing", " images", paths, total=len(paths))]


def _marks_of_file(path: str) -> FileMarks | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return None if stat.S_ISDIR(status.st_mode) else marks(status)


def index_folders(domains: Sequence[tuple[str, Path]], class_names: Mapping[str, str] | None = None) -> Index:
    """Returns the index of domains that are laid out as <class>/<image> or as {train,val}/<class>/<image>.

    Args:
        domains: Each domain's name and folder.
        class_names: The classes of those folders that are not named after them.
    """
    scanned = []
    ignored: list[str] = []
    unread: list[str] = []
    repeats = 0
    with progress("Indexing", " images") as bar:
        for name, folder in domains:
            part_of_folder = split_folders(folder)
            entries = []
            in_no_class: list[str] = []
            no_images: list[str] = []
            for entry in _scan_domain(folder, part_of_folder, class_names or {}, in_no_class, no_images):
                entries.append(entry)
                bar.update()
            if not entries:
                other_types.refuse(in_no_class + no_images)
            unread += other_types.unread(no_images, (os.path.join(folder, entry.path) for entry in entries))
            ignored += in_no_class + no_images
            kept = _without_repeats(entries) if Part.NONE in part_of_folder.values() else entries
            repeats += len(entries) - len(kept)
            scanned.append((name, folder, kept))
    notes = []
    if ignored:
        notes.append(
            f"Ignored {counted(len(ignored), 'file')} (no image type, or in no class folder): {examples(ignored)}."
        )
    if repeats:
        notes.append(
            f"Ignored {counted(repeats, 'image')} in folders such as full/ that repeat those of another split."
        )
    hidden = _hidden_image_folders([folder for _, folder in domains])
    if hidden:
        notes.append(f"Ignored folders of images whose names are reserved or hidden: {examples(hidden)}.")
    index = make_index(scanned, notes)
    index.unread = unread
    _, _, first_entries = scanned[0]
    _check_classes(index, first_entries)
    return index


def _scan_domain(
    folder: Path,
    part_of_folder: Mapping[str, Part],
    class_names: Mapping[str, str],
    in_no_class: list[str],
    no_images: list[str],
) -> Iterator[Entry]:
    """Yields an entry for each image in a class folder, and appends each other file to one of the two lists."""
    last_prefix = None
    for prefix, file in files_below(folder):
        if prefix != last_prefix:
            last_prefix = prefix
            steps = prefix.split("/")[:-1]
            part = Part.NONE
            if part_of_folder and steps:
                part = part_of_folder.get(steps.pop(0), Part.NONE)
            subfolder = "/".join(steps[1:])
        if not steps or not is_image(file.name):
            (no_images if steps else in_no_class).append(file.path)
            continue
        class_name = class_names.get(steps[0], steps[0])
        file_marks = _marks_of_file(file.path) or BROKEN_LINK
        yield Entry(class_name, subfolder, file.name, prefix + file.name, part, *file_marks)


def split_folders(domain: Path) -> dict[str, Part]:
    """Returns the part that each subfolder holds, or nothing if they are classes. A class can be named `train`."""
    children = subfolders(domain)
    splits = {}
    for child in children:
        part = split_named(child.name)
        if part is not None and subfolders(child):
            splits[child.name] = part
    if not splits or not _are_splits(splits):
        return {}
    others = [child.name for child in children if child.name not in splits and any(files_below(child))]
    if not others:
        return splits
    if len(set(splits.values()) - {Part.NONE}) >= 2:
        raise UserError(
            f"{domain} mixes split folders ({examples(list(splits))}) with others ({examples(others)}). Use either "
            "<class>/<image> or {train,val}/<class>/<image>."
        )
    return {}


def _without_repeats(entries: list[Entry]) -> list[Entry]:
    """Returns the entries of the named splits, and once each those of folders such as full/ that no split has."""

    def identity(entry: Entry) -> tuple[str, str, str]:
        return entry.class_name, entry.subfolder, entry.file_name

    in_a_split = [entry for entry in entries if entry.part is not Part.NONE]
    taken = set(map(identity, in_a_split))
    others = {identity(entry): entry for entry in entries if identity(entry) not in taken}
    return in_a_split + list(others.values())


def _hidden_image_folders(domain_folders: Sequence[Path]) -> list[Path]:
    """Returns the folders of images that are skipped for their names, in the domains and beside them."""
    # What stands beside a lone domain may be anything.
    parents = [domain_folders[0].parent, *domain_folders] if len(domain_folders) > 1 else domain_folders
    # These only hold copies of what is there anyway.
    harmless = {*_SYSTEM_CLUTTER, ".ipynb_checkpoints", ".git"}
    hidden = []
    for parent in dict.fromkeys(parents):
        for child in sorted(parent.iterdir()):
            if is_clutter(child.name) and child.name.lower() not in harmless and child.is_dir() and holds_images(child):
                hidden.append(child)
    return hidden


def _check_classes(index: Index, first_domain: Sequence[Entry]) -> None:
    """Raises if the classes are really splits, and adds a note if the real classes seem to lie one level deeper."""
    if len(index.classes) > 1 and _are_splits(index.classes) and Part.TRAIN in map(split_named, index.classes):
        raise UserError(
            f"The folders {examples(index.classes)} in {index.domains[0].folder} are splits, and hold no class "
            "folders. Use <domain>/<class>/<image> or <domain>/{train,val}/<class>/<image>."
        )
    subfolders_by_class = defaultdict(set)
    for entry in first_domain:
        subfolders_by_class[entry.class_name].add(entry.subfolder)
    first, *others = subfolders_by_class.values()
    if len(first) > 1 and "" not in first and all(other == first for other in others):
        index.notes.append(
            f"The classes are taken to be {examples(index.classes)}, though each holds the same folders "
            f"({examples(sorted(first))}). If those are the classes, the layout must be "
            "<domain>/{train,val}/<class>/<image>."
        )
