"""Reads the official split lists, whose lines are `relative/path label`."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from domainbed_ext.datasets import folders
from domainbed_ext.datasets.index import Domain, Entry, Index, Part, make_index, name_key
from domainbed_ext.datasets.sheets import text_tables
from domainbed_ext.errors import UserError, counted, examples
from domainbed_ext.utils import limits
from domainbed_ext.utils.text import read_typed_text

# One domain's list for each part.
Lists = Mapping[Part, Path]


class ListedImage(NamedTuple):
    """The last two steps of an image's path, which are the same whatever prefix a copy of the list has."""

    class_name: str
    file_name: str


def find_lists(
    list_folders: Sequence[Path], domain_name: str, endings: Sequence[tuple[str, str]], advice: str
) -> Lists:
    """Returns a domain's training and validation lists, from the first folder that holds both."""
    for folder in filter(Path.is_dir, list_folders):
        files = {name_key(file.name): file for file in folder.iterdir()}
        for train_ending, validation_ending in endings:
            train = files.get(name_key(domain_name + train_ending))
            validation = files.get(name_key(domain_name + validation_ending))
            if train and validation:
                return {Part.TRAIN: train, Part.VAL: validation}
    train_ending, validation_ending = endings[0]
    raise UserError(
        f"The split lists {domain_name}{train_ending} and {domain_name}{validation_ending} are not in "
        f"{' or '.join(map(str, list_folders))}. {advice} "
        """Lists that are elsewhere can be named with --hparams '{"split_dir": "PATH"}'."""
    )


def read_split_list(path: Path) -> list[ListedImage]:
    """Returns a list's images. The class is an image's folder, and the labels only have to agree with it."""
    limits.check(f"The size of {path} in bytes", path.stat().st_size, limits.LIST_BYTES)
    table = text_tables.read_list(str(path), read_typed_text(path))
    if len(table.header) != 2:
        raise UserError(f"{path}, {table.where(0)}: expected `domain/class/image label`.")
    images = []
    label_of: dict[str, int] = {}
    class_of: dict[int, str] = {}
    for row, (file, label_text) in enumerate(zip(table.column(0), table.column(1), strict=True)):
        steps = [step for step in file.replace("\\", "/").split("/") if step]
        if len(steps) < 2 or not label_text.isdecimal():
            line = f"{file} {label_text}".strip()
            raise UserError(f"{path}, {table.where(row)}: expected `domain/class/image label`, found {line[:200]!r}.")
        class_name, file_name = steps[-2:]
        label = int(label_text)
        if label_of.setdefault(class_name, label) != label or class_of.setdefault(label, class_name) != class_name:
            raise UserError(
                f"{path}, {table.where(row)}: label {label} for the class folder {class_name!r} contradicts earlier "
                "lines. Each class must have one label of its own."
            )
        images.append(ListedImage(class_name, file_name))
    return images


def assign_parts(index: Index, domain: Domain, lists: Lists) -> None:
    """Gives an indexed domain's images the parts that its lists name, and records the listed files that it lacks."""
    index.lists += lists.values()
    positions = {
        (name_key(index.classes[label]), path.rpartition("/")[2]): position
        for position, (path, label) in enumerate(zip(domain.paths, domain.labels, strict=True))
    }
    for image, part in _read_parts(lists).items():
        position = positions.get((name_key(image.class_name), image.file_name))
        if position is None:
            index.absent.append("/".join([domain.name, *image]))
        else:
            domain.parts[position] = part
    unlisted = int((domain.parts == Part.NONE).sum())
    if unlisted:
        index.notes.append(f"{unlisted:,} images of {domain.name} are in no split list, and are not trained on.")


def index_listed_images(domains: Sequence[tuple[str, Path, Lists]]) -> Index:
    """Returns an index of the listed images alone, given each domain's name, folder and lists."""
    scanned, absent = [], []
    for name, folder, lists in domains:
        parts = _read_parts(lists)
        on_disk = {name_key(child.name): child.name for child in folders.subfolders(folder)}
        class_names = {image.class_name for image in parts}
        folder_of = {class_name: on_disk.get(name_key(class_name), class_name) for class_name in class_names}
        paths = [f"{folder_of[image.class_name]}/{image.file_name}" for image in parts]
        all_marks = folders.marks_of_files([os.path.join(folder, path) for path in paths])
        entries = []
        for (image, part), path, marks in zip(parts.items(), paths, all_marks, strict=True):
            if marks is None:
                absent.append(f"{name}/{path}")
            else:
                entries.append(Entry(image.class_name, "", image.file_name, path, part, *marks))
        scanned.append((name, folder, entries))
    index = make_index(scanned, [])
    index.absent = absent
    index.lists = [path for _, _, lists in domains for path in lists.values()]
    return index


def check_absent_files(index: Index, allowed: bool, cause: str = "") -> None:
    """Raises if listed files are absent, or adds a note if that is allowed."""
    if not index.absent:
        return
    count = counted(len(index.absent), "absent file")
    message = f"The split lists name {count}: {examples(index.absent)}. {cause}".strip()
    if not allowed:
        raise UserError(f"""{message} To go on without them, pass --hparams '{{"allow_missing_files": true}}'.""")
    index.notes.append(message)


def _read_parts(lists: Lists) -> dict[ListedImage, Part]:
    parts: dict[ListedImage, Part] = {}
    for part, path in lists.items():
        for image in read_split_list(path):
            if parts.setdefault(image, part) != part:
                raise UserError(f"{'/'.join(image)} is in both {lists[parts[image]]} and {path}.")
    return parts
