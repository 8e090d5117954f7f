"""The index of a dataset: each image's file, domain, class and official split. A `Split` refers to its positions."""

import hashlib
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

import numpy as np

from domainbed_ext.errors import UserError, counted, examples


class Part(IntEnum):
    """An image's place in the official split."""

    NONE = 0
    TRAIN = 1
    VAL = 2
    TEST = 3


class Entry(NamedTuple):
    """One image. Sorted by their first four fields, entries are in DomainBed's order, whatever their layout was."""

    class_name: str
    subfolder: str
    file_name: str
    path: str  # from the domain's folder
    part: Part
    size: int
    modified: int


@dataclass
class Domain:
    """The images of one domain. Each array has a value for each of `paths`."""

    name: str
    folder: Path
    paths: list[str]
    labels: np.ndarray
    parts: np.ndarray
    file_sizes: np.ndarray
    # This changes whenever a file is added, removed or rewritten.
    stamp: str
    # Each image's group, numbered from 0. A group stays on one side of every split.
    groups: np.ndarray | None = None
    # The name of the domain's manifest. Caches need it, since several manifests may list one folder's files.
    listed_in: str = ""
    # For each image, a number that its group has in all domains, or -1 if no other domain has the group.
    shared_groups: np.ndarray | None = None
    # What the manifest calls each number of `groups`.
    group_names: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.paths)

    @property
    def location(self) -> str:
        """The path by which caches know the domain."""
        return str(self.folder.resolve() / self.listed_in)

    def file(self, position: int) -> Path:
        return self.folder / self.paths[position]

    def files(self) -> list[str]:
        """Returns the path of each image's file."""
        folder = "" if self.folder == Path() else str(self.folder)
        return [os.path.join(folder, path) for path in self.paths]


@dataclass
class Index:
    """The domains of a dataset, and the classes that their labels refer to."""

    classes: list[str]
    domains: list[Domain]
    # Warnings for the user.
    notes: list[str] = field(default_factory=list)
    # Files that are listed, but are not on the disk.
    absent: list[str] = field(default_factory=list)
    # Files in class folders that hold images of a type which cannot be read.
    unread: list[str] = field(default_factory=list)
    # The manifest, or the split lists.
    lists: list[Path] = field(default_factory=list)
    # Whether the classes are a sheet's labels, in which 1 and -1 differ, and not folder names.
    exact_classes: bool = False

    def files(self) -> Iterator[str]:
        """Yields every file that the index was made from: the lists and the images."""
        yield from map(str, self.lists)
        for domain in self.domains:
            yield from domain.files()

    def count(self, part: Part) -> int:
        """Returns the number of images in one part of the official split."""
        return sum(int((domain.parts == part).sum()) for domain in self.domains)

    def put_first(self, names: Sequence[str]) -> None:
        """Makes these the first classes, whether or not they have images.

        A class that is another spelling of one of them takes that name, if the spelling leaves no doubt.
        """
        first = dict.fromkeys(names)
        spellings = Counter(map(name_key, first | dict.fromkeys(self.classes)))
        # A leading minus is a sign, which name_key would drop as a separator.
        respelled = {
            name_key(name): name
            for name in first
            if name not in self.classes and spellings[name_key(name)] == 2 and not name.startswith("-")
        }
        new_names = [
            name if name in first or name.startswith("-") else respelled.get(name_key(name), name)
            for name in self.classes
        ]
        self.classes = list(first | dict.fromkeys(new_names))
        new_labels = np.array([self.classes.index(name) for name in new_names])
        for domain in self.domains:
            domain.labels = new_labels[domain.labels]

    def fingerprint(self, left_out: Sequence[Iterable[int]]) -> str:
        """Returns a hash of the labels and file sizes, as runs of format 1 have it. `digests` hashes the content."""
        digest = hashlib.sha256()
        for domain, skipped in zip(self.domains, left_out, strict=True):
            kept = np.setdiff1d(np.arange(len(domain)), np.fromiter(skipped, dtype=int))
            digest.update(np.stack([domain.labels[kept], domain.file_sizes[kept]]).astype("<i8").tobytes())
        return digest.hexdigest()[:12]


@dataclass(frozen=True)
class Split:
    """The positions of one domain's images, divided into parts.

    `inner` is DomainBed's `in`: a source trains on it, and a target is tested on it. A source validates on `out`.
    """

    inner: np.ndarray
    out: np.ndarray
    unlabeled: np.ndarray
    # The validation share of a seeded split that stands in for a missing official one.
    stand_in_holdout: float = 0.0
    # If a source is split by group: its classes with no validation image, and those with no training image.
    not_validated: tuple[str, ...] = ()
    not_trained: tuple[str, ...] = ()
    # The number of a source's images that are in no part, because a target has a copy of them or their group.
    left_out: int = 0
    # The number of a target's test images that are in no part, because the run's parent model has seen them.
    seen_by_parent: int = 0

    def without(self, positions: Sequence[int] | np.ndarray) -> "Split":
        inner, out, unlabeled = (part[~np.isin(part, positions)] for part in (self.inner, self.out, self.unlabeled))
        return replace(self, inner=inner, out=out, unlabeled=unlabeled)


def name_key(name: str) -> str:
    """Returns a key under which names match, whatever their letter case or separators."""
    return re.sub(r"[\s_-]", "", unicodedata.normalize("NFC", name).casefold())


def make_index(
    domains: Sequence[tuple[str, Path, list[Entry]]], notes: list[str], exact_classes: bool = False
) -> Index:
    """Returns an index with one list of classes, given each domain's name, folder and entries."""
    for name, folder, entries in domains:
        if not entries:
            raise UserError(f"The domain {name} has no images: {folder} should hold <class>/<image> files.")
    names_by_domain = [{entry.class_name for entry in entries} for _, _, entries in domains]
    if exact_classes:
        class_of = {name: name for names in names_by_domain for name in names}
    else:
        class_of = _first_spellings(names_by_domain)
    classes = sorted(set(class_of.values()))
    label_of = {name: label for label, name in enumerate(classes)}
    index = Index(classes, [], notes, exact_classes=exact_classes)
    for name, folder, entries in domains:
        entries = sorted(entries, key=lambda e: (class_of[e.class_name], e.subfolder, e.file_name, e.path))
        labels = np.array([label_of[class_of[entry.class_name]] for entry in entries], dtype=np.int64)
        index.domains.append(make_domain(name, folder, entries, labels))
        absent = [classes[label] for label in np.setdiff1d(np.arange(len(classes)), labels)]
        if absent:
            notes.append(
                f"The domain {name} has no images of {counted(len(absent), 'class name')}: {examples(absent)}."
            )
    return index


def make_domain(name: str, folder: Path, entries: Sequence[Entry], labels: np.ndarray) -> Domain:
    """Returns a domain of these entries, in their order."""
    marks = "".join([f"{entry.path}\0{entry.size}\0{entry.modified}\0" for entry in entries])
    return Domain(
        name,
        folder,
        paths=[entry.path for entry in entries],
        labels=labels,
        parts=np.array([entry.part for entry in entries], dtype=np.int8),
        file_sizes=np.array([entry.size for entry in entries], dtype=np.int64),
        stamp=hashlib.sha256(marks.encode(errors="surrogateescape")).hexdigest(),
    )


def _first_spellings(names_by_domain: list[set[str]]) -> dict[str, str]:
    """Maps each spelling of a class to its first one. `a` and `A` stay apart if one domain has both."""
    ambiguous: set[str] = set()
    for names in names_by_domain:
        ambiguous.update(key for key, count in Counter(map(name_key, names)).items() if count > 1)
    first_by_key: dict[str, str] = {}
    spellings = {}
    for names in names_by_domain:
        for name in sorted(names):
            key = name_key(name)
            spellings[name] = name if key in ambiguous else first_by_key.setdefault(key, name)
    return spellings
