"""The index of a dataset: each image's file, domain, class and official split."""

import hashlib
import itertools
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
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
    """One image. Entries sort in DomainBed's order, whichever layout they came from."""

    class_name: str
    subfolder: str
    file_name: str
    path: str  # from the domain's folder
    part: Part
    size: int
    modified: int


@dataclass
class Domain:
    name: str
    folder: Path
    paths: list[str]
    labels: np.ndarray
    parts: np.ndarray
    file_sizes: np.ndarray
    # Changes whenever a file is added, removed or rewritten.
    stamp: str
    # Each image's group, numbered from 0. A group stays on one side of every split.
    groups: np.ndarray | None = None
    # The name of its manifest, since several may list one folder's files.
    listed_in: str = ""
    # For each image, a number that its group has in all domains, or -1 if no other domain has the group.
    shared_groups: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.paths)

    @property
    def location(self) -> str:
        """What caches know it by."""
        return str(self.folder.resolve() / self.listed_in)

    def file(self, position: int) -> Path:
        return self.folder / self.paths[position]


@dataclass
class Index:
    classes: list[str]
    domains: list[Domain]
    notes: list[str] = field(default_factory=list)
    # Files that the split lists name, and the disk lacks.
    absent: list[str] = field(default_factory=list)
    # The manifest, or the split lists.
    lists: list[Path] = field(default_factory=list)
    # Whether the user's folders have a split of their own, which the protocol pools and splits anew.
    split_passed_over: bool = False

    def files(self) -> Iterator[str]:
        """All that it was made from."""
        yield from map(str, self.lists)
        yield from (os.path.join(domain.folder, path) for domain in self.domains for path in domain.paths)

    def put_first(self, names: Sequence[str]) -> None:
        """These become the first classes, whether or not they have images. Another spelling of one takes its name."""
        exact = dict.fromkeys(names)
        keys = Counter(map(name_key, [*exact, *(name for name in self.classes if name not in exact)]))
        # Only where the spelling leaves no doubt. A minus sign is no separator.
        loose = {name_key(n): n for n in exact if n not in self.classes and keys[name_key(n)] == 2 and n[:1] != "-"}
        own = [name if name in exact or name[:1] == "-" else loose.get(name_key(name), name) for name in self.classes]
        self.classes = list(exact | dict.fromkeys(own))
        labels = np.array([self.classes.index(name) for name in own])
        for domain in self.domains:
            domain.labels = labels[domain.labels]

    def fingerprint(self, left_out: Sequence[Iterable[int]]) -> str:
        """Of the classes and file sizes alone, as runs of format 1 have it. `digests` has that of the content."""
        digest = hashlib.sha256()
        for domain, skipped in zip(self.domains, left_out, strict=True):
            kept = np.setdiff1d(np.arange(len(domain)), np.fromiter(skipped, dtype=int))
            digest.update(np.stack([domain.labels[kept], domain.file_sizes[kept]]).astype("<i8").tobytes())
        return digest.hexdigest()[:12]


def name_key(name: str) -> str:
    """Folder names match whatever their letter case or separator."""
    return re.sub(r"[\s_-]", "", unicodedata.normalize("NFC", name).casefold())


def make_index(found: Sequence[tuple[str, Path, list[Entry]]], notes: list[str], exact_classes: bool = False) -> Index:
    """One class list for the (name, folder, entries) of all domains."""
    for name, folder, entries in found:
        if not entries:
            raise UserError(f"The domain {name} has no images: {folder} should hold <class>/<image> files.")
    per_domain = [{entry.class_name for entry in entries} for _, _, entries in found]
    # A manifest's labels are text as typed: 1 and -1 are two classes.
    shared_name = {n: n for names in per_domain for n in names} if exact_classes else _shared_class_names(per_domain)
    classes = sorted(set(shared_name.values()))
    label_of = {name: label for label, name in enumerate(classes)}
    domains = []
    for name, folder, entries in found:
        entries = sorted(entries, key=lambda entry: (shared_name[entry.class_name], *entry[1:4]))
        labels = np.array([label_of[shared_name[entry.class_name]] for entry in entries], dtype=np.int64)
        marks = "".join([f"{entry.path}\0{entry.size}\0{entry.modified}\0" for entry in entries])
        stamp = hashlib.sha256(marks.encode(errors="surrogateescape"))
        parts = np.array([entry.part for entry in entries], dtype=np.int8)
        sizes = np.array([entry.size for entry in entries], dtype=np.int64)
        domains.append(Domain(name, folder, [e.path for e in entries], labels, parts, sizes, stamp.hexdigest()))
        if absent := [classes[label] for label in np.setdiff1d(np.arange(len(classes)), labels)]:
            notes.append(
                f"The domain {name} has no images of {counted(len(absent), 'class name')}: {examples(absent)}."
            )
    return Index(classes, domains, notes)


def _shared_class_names(per_domain: list[set[str]]) -> dict[str, str]:
    """Each spelling of a class to its first one. `a` and `A` stay apart if one domain has both."""
    ambiguous = set()
    for names in per_domain:
        keys = sorted(name_key(name) for name in names)
        ambiguous |= {key for key, following in itertools.pairwise(keys) if key == following}
    first: dict[str, str] = {}
    return {
        name: name if name_key(name) in ambiguous else first.setdefault(name_key(name), name)
        for names in per_domain
        for name in sorted(names)
    }
