"""Splits one domain on its own, under either protocol. Stored runs depend on the exact result."""

from dataclasses import replace

import numpy as np

from domainbed_ext.datasets import stratifying
from domainbed_ext.datasets.base import ImageDataset, MultipleDomainDataset
from domainbed_ext.datasets.checks.copies import first_equal
from domainbed_ext.datasets.index import Domain, Part, Split
from domainbed_ext.datasets.parent_sources import ParentSite
from domainbed_ext.errors import UserError, examples
from domainbed_ext.utils.log import warn_once
from domainbed_ext.utils.seeding import seed_hash
from domainbed_ext.utils.text import visible


class OnlyATarget(UserError):
    """A domain has nothing to train on."""


def split_domain(
    dataset: MultipleDomainDataset,
    env: int,
    is_target: bool,
    protocol: str,
    trial_seed: int,
    holdout_fraction: float,
    uda_fraction: float = 0.0,
    sets: np.ndarray | None = None,
    has_rare_classes: bool = False,
) -> Split:
    """Returns one domain's split under the protocol `domainbed` or `official`, as the first step of `make_splits`.

    `sets` has a number for each image. Images with the same number stay together wherever the split is seeded. With
    `has_rare_classes`, a seeded split has each class on both sides where it can.
    """
    seed = seed_hash(trial_seed, env)
    domain = dataset.index.domains[env] if isinstance(dataset, ImageDataset) else None
    if isinstance(domain, ParentSite):
        inner, out = _split_by_parts(domain, seed)[1:]
        return Split(inner, out, unlabeled=inner[:0])
    groups = None if domain is None else domain.groups
    if sets is not None:
        _, numbers = np.unique(first_equal(sets), return_inverse=True)
        # Where no images are related, the split stays DomainBed's.
        if numbers.max() + 1 < len(sets):
            groups = numbers
    labels = None
    if isinstance(dataset, ImageDataset) and (has_rare_classes or (groups is not None and dataset.stratifies_groups)):
        labels = dataset.index.domains[env].labels
    if protocol == "official":
        split = _official_split(dataset, env, is_target, seed, groups, labels)
    else:
        positions = np.arange(len(dataset[env]))
        out, inner = shuffled_split(positions, holdout_fraction, seed, groups, labels)
        split = Split(inner, out, unlabeled=inner[:0])
    if is_target:
        unlabeled, inner = shuffled_split(split.inner, uda_fraction, seed, groups)
        return replace(split, inner=inner, unlabeled=unlabeled)
    is_seeded = protocol != "official" or split.stand_in_holdout > 0
    if isinstance(dataset, ImageDataset) and is_seeded:
        return _check_seeded_source(split, dataset, env)
    return split


def shuffled_split(
    positions: np.ndarray,
    fraction: float,
    seed: int,
    groups: np.ndarray | None = None,
    labels: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the first int(size * fraction) positions of a seeded shuffle, and the rest, as DomainBed does.

    `groups` stay whole. If `labels` are given, each class is on both sides where its groups allow it.
    """
    random = np.random.RandomState(seed)
    size = int(len(positions) * fraction)
    shuffled = random.permutation(positions)
    if not size or (groups is None and labels is None):
        return shuffled[:size], shuffled[size:]
    if groups is None:
        groups, is_held_out = np.arange(positions.max() + 1), np.arange(len(shuffled)) < size
    else:
        is_held_out = np.isin(groups[shuffled], _choose_groups(size, groups[positions], random))
    if labels is not None:
        is_held_out = stratifying.stratify(is_held_out, groups[shuffled], labels[shuffled], size)
    return shuffled[is_held_out], shuffled[~is_held_out]


def _choose_groups(size: int, groups: np.ndarray, random: np.random.RandomState) -> list[int]:
    """Returns random groups with about `size` images in all. Of several groups, it takes at least one and never all."""
    numbers, counts = np.unique(groups, return_counts=True)
    chosen: list[int] = []
    remaining = size
    for candidate in random.permutation(len(numbers)).tolist():
        brings_nearer = counts[candidate] < 2 * remaining
        if brings_nearer and len(chosen) < len(numbers) - 1:
            chosen.append(numbers[candidate])
            remaining -= counts[candidate]
    if not chosen and len(numbers) > 1:
        chosen.append(numbers[counts.argmin()])
    return chosen


def _check_seeded_source(split: Split, dataset: ImageDataset, env: int) -> Split:
    """Warns of the weaknesses of a source's seeded split, and returns it with its one-sided classes recorded."""
    index, domain = dataset.index, dataset.index.domains[env]
    if split.stand_in_holdout and index.count(Part.VAL):
        warn_once(
            f"The domain {domain.name} has no images whose split is val, so it validates on a seeded "
            f"{split.stand_in_holdout:.0%} of its training images. The domains that have some keep their split."
        )
    if domain.groups is None or not len(split.out):
        return split
    trained, validated = domain.labels[split.inner], domain.labels[split.out]
    not_validated = tuple(visible(index.classes[label]) for label in np.setdiff1d(trained, validated))
    not_trained = tuple(visible(index.classes[label]) for label in np.setdiff1d(validated, trained))
    for names, side in ((not_validated, "validation"), (not_trained, "training")):
        if names:
            warn_once(f"The domain {domain.name} has no {side} image of {examples(names)}: they lie in too few groups.")
    return replace(split, not_validated=not_validated, not_trained=not_trained)


def _split_by_parts(domain: Domain, seed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the positions of all images, of those that train, and of those that validate."""
    # The images are shuffled, because some algorithms' predictions depend on the rest of the batch.
    shuffled = np.random.RandomState(seed).permutation(len(domain))
    return shuffled, shuffled[domain.parts[shuffled] == Part.TRAIN], shuffled[domain.parts[shuffled] == Part.VAL]


def _official_split(
    dataset: MultipleDomainDataset,
    env: int,
    is_target: bool,
    seed: int,
    groups: np.ndarray | None,
    labels: np.ndarray | None,
) -> Split:
    name = type(dataset).__name__
    if not isinstance(dataset, ImageDataset):
        raise UserError(f"{name} has no official split: use the default protocol.")
    domain = dataset.index.domains[env]
    shuffled, inner, out = _split_by_parts(domain, seed)
    stand_in_holdout = 0.0
    if not len(inner) or not len(out):
        if not dataset.OFFICIAL_FALLBACK_HOLDOUT:
            raise UserError(f"The official split of {name} is not in {domain.folder}. {dataset.OFFICIAL_SPLIT_ADVICE}")
        pool = dataset.stand_in_pool(domain)
        if len(pool):
            stand_in_holdout = dataset.OFFICIAL_FALLBACK_HOLDOUT
            out, inner = shuffled_split(pool, stand_in_holdout, seed, groups, labels)
        elif not is_target:
            raise OnlyATarget(
                f"The domain {domain.name} has no image whose split is train, so it can only be a target. Name it in "
                "--test_envs, or ignore the splits with --split domainbed."
            )
    if is_target:
        inner = out if dataset.OFFICIAL_TEST_IS_VAL else shuffled
    return Split(inner, out, inner[:0], stand_in_holdout)
