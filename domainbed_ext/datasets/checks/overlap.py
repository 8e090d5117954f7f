"""What makes a target no test of generalization: images that a source has too, and classes that none has."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from domainbed_ext.datasets.images.digests import UNREADABLE, file_digests
from domainbed_ext.datasets.index import Index
from domainbed_ext.datasets.splits import Split
from domainbed_ext.errors import counted, examples
from domainbed_ext.utils.text import visible


def of_targets(index: Index, splits: Sequence[Split], targets: Sequence[int]) -> tuple[list[int], list[list[str]]]:
    """For each domain that is a target: its test images that a source has too, and its classes that none has."""
    pairs = list(zip(index.domains, splits, strict=True))
    sources = [pair for env, pair in enumerate(pairs) if env not in targets]
    seen = np.concatenate([file_digests(domain)[np.r_[split.inner, split.out]] for domain, split in sources])
    learnt = np.concatenate([domain.labels[split.inner] for domain, split in sources])
    copied: list[int] = [0] * len(pairs)
    unseen: list[list[str]] = [[] for _ in pairs]
    for env in targets:
        domain, split = pairs[env]
        copied[env] = int(np.isin(file_digests(domain)[split.inner], seen).sum())
        unseen[env] = [visible(index.classes[label]) for label in np.setdiff1d(domain.labels[split.inner], learnt)]
    return copied, unseen


def seen_images(index: Index, splits: Sequence[Split], targets: Sequence[int]) -> dict[str, np.ndarray]:
    """The digests of the files that a run trains and validates on, as int64 for its model to store."""
    sources = [(file_digests(index.domains[env]), split) for env, split in enumerate(splits) if env not in targets]
    found = {
        "trained": np.concatenate([digests[split.inner] for digests, split in sources]),
        "validated": np.concatenate([digests[split.out] for digests, split in sources]),
    }
    return {use: np.unique(digests[digests != UNREADABLE]).view(np.int64) for use, digests in found.items()}


def under_two_labels(index: Index) -> list[str]:
    """For each content that has several labels, its files with theirs."""
    digests = [file_digests(domain) for domain in index.domains]
    values, counts = np.unique(np.concatenate(digests), return_counts=True)
    repeated = np.setdiff1d(values[counts > 1], np.array([UNREADABLE], values.dtype))
    copies: dict[int, dict[str, Path]] = defaultdict(dict)
    for domain, own in zip(index.domains, digests, strict=True):
        for position in np.flatnonzero(np.isin(own, repeated) & (domain.file_sizes > 0)).tolist():
            copies[int(own[position])].setdefault(index.classes[domain.labels[position]], domain.file(position))
    clashes = [by_label for by_label in copies.values() if len(by_label) > 1]
    return [" = ".join(f"{file} ({label})" for label, file in by_label.items()) for by_label in clashes]


def describe(name: str, tested: int, copied: int, unseen: Sequence[str]) -> list[str]:
    found = []
    if copied:
        found.append(f"{copied:,} of the target {name}'s {counted(tested, 'test image')} are in a source domain too.")
    if unseen:
        found.append(f"The target {name} has classes that no source trains on: {examples(unseen)}.")
    return found
