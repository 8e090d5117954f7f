"""Finds what keeps a target from testing generalization: images that a source has, and classes that none has."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from domainbed_ext.datasets.images.digests import UNREADABLE, file_digests
from domainbed_ext.datasets.index import Index, Split
from domainbed_ext.datasets.sheets.parquet_tables import shown_path
from domainbed_ext.errors import counted, examples
from domainbed_ext.utils.text import visible


def target_overlap(index: Index, splits: Sequence[Split], targets: Sequence[int]) -> tuple[list[int], list[list[str]]]:
    """Returns for each domain the number of its test images that a source has too, and its classes that none has.

    Both are empty for a domain that is no target.
    """
    source_digests, source_labels = [], []
    for env, (domain, split) in enumerate(zip(index.domains, splits, strict=True)):
        if env not in targets:
            source_digests.append(file_digests(domain)[np.concatenate([split.inner, split.out])])
            source_labels.append(domain.labels[split.inner])
    copied = [0] * len(splits)
    unseen: list[list[str]] = [[] for _ in splits]
    for env in targets:
        domain, tested = index.domains[env], splits[env].inner
        copied[env] = int(np.isin(file_digests(domain)[tested], np.concatenate(source_digests)).sum())
        unseen_labels = np.setdiff1d(domain.labels[tested], np.concatenate(source_labels))
        unseen[env] = [visible(index.classes[label]) for label in unseen_labels]
    return copied, unseen


def under_two_labels(index: Index) -> list[str]:
    """Describes each image whose copies have different labels, by one file for each label."""
    digests_by_domain = [file_digests(domain) for domain in index.domains]
    values, counts = np.unique(np.concatenate(digests_by_domain), return_counts=True)
    repeated = values[(counts > 1) & (values != UNREADABLE)]
    copies: dict[int, dict[str, Path]] = defaultdict(dict)
    for domain, digests in zip(index.domains, digests_by_domain, strict=True):
        for position in np.flatnonzero(np.isin(digests, repeated) & (domain.file_sizes > 0)).tolist():
            label = index.classes[domain.labels[position]]
            copies[int(digests[position])].setdefault(label, domain.file(position))
    conflicts = [file_by_label for file_by_label in copies.values() if len(file_by_label) > 1]
    return [" = ".join(f"{shown_path(file)} ({label})" for label, file in conflict.items()) for conflict in conflicts]


def describe(name: str, tested: int, copied: int, unseen: Sequence[str]) -> list[str]:
    """Returns the warnings for one target, given what `target_overlap` has found."""
    warnings = []
    if copied:
        warnings.append(
            f"{copied:,} of the target {name}'s {counted(tested, 'test image')} are in a source domain too."
        )
    if unseen:
        warnings.append(f"The target {name} has classes that no source trains on: {examples(unseen)}.")
    return warnings
