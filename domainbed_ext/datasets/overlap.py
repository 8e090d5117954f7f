"""What makes a target no test of generalization: images that a source has too, and classes that none has."""

from collections.abc import Sequence

import numpy as np

from domainbed_ext.datasets.digests import file_digests
from domainbed_ext.datasets.index import Index
from domainbed_ext.datasets.splits import Split
from domainbed_ext.errors import counted, examples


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
        unseen[env] = [index.classes[label] for label in np.setdiff1d(domain.labels[split.inner], learnt)]
    return copied, unseen


def describe(name: str, tested: int, copied: int, unseen: Sequence[str]) -> list[str]:
    found = []
    if copied:
        found.append(f"{copied:,} of the target {name}'s {counted(tested, 'test image')} are in a source domain too.")
    if unseen:
        found.append(f"The target {name} has classes that no source trains on: {examples(unseen)}.")
    return found
