"""The two split protocols."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from domainbed_ext.datasets import stratifying
from domainbed_ext.datasets.base import ImageDataset, MultipleDomainDataset
from domainbed_ext.datasets.index import Part
from domainbed_ext.errors import UserError, examples
from domainbed_ext.utils.log import warn_once
from domainbed_ext.utils.seeding import seed_hash
from domainbed_ext.utils.text import visible


@dataclass(frozen=True)
class Split:
    """Positions in one domain. `inner` is DomainBed's `in`: a source trains on it, a target is tested on it."""

    inner: np.ndarray
    out: np.ndarray
    unlabeled: np.ndarray
    # The validation share of a seeded split that stands in for a missing official one.
    stand_in_holdout: float = 0.0
    # Of a source that is split by group: its classes with no validation image, and those with no training image.
    not_validated: tuple[str, ...] = ()
    not_trained: tuple[str, ...] = ()
    # Of a source: its images that are in no part, since their group is in a target too.
    left_out: int = 0

    def without(self, positions: Sequence[int]) -> "Split":
        inner, out, unlabeled = (part[~np.isin(part, positions)] for part in (self.inner, self.out, self.unlabeled))
        return replace(self, inner=inner, out=out, unlabeled=unlabeled)


class OnlyATarget(UserError):
    """A domain has nothing to train on."""


def shuffled_split(
    positions: np.ndarray,
    fraction: float,
    seed: int,
    groups: np.ndarray | None = None,
    labels: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """DomainBed's split: the first int(size * fraction) of a seeded shuffle, and the rest.

    `groups` stay whole. With `labels` too, each class is on both sides where its groups allow it.
    """
    random, cut = np.random.RandomState(seed), int(len(positions) * fraction)
    shuffled = random.permutation(positions)
    if groups is None or not cut:
        return shuffled[:cut], shuffled[cut:]
    first = np.isin(groups[shuffled], _groups_near(cut, groups[positions], random))
    if labels is not None:
        first = stratifying.mended(first, groups[shuffled], labels[shuffled], cut)
    return shuffled[first], shuffled[~first]


def _groups_near(size: int, groups: np.ndarray, random: np.random.RandomState) -> list[int]:
    """In random order, each group that brings the count of images nearer to `size`. Of several, one at least."""
    names, counts = np.unique(groups, return_counts=True)
    taken: list[int] = []
    for place in random.permutation(len(names)).tolist():
        if counts[place] < 2 * size and len(taken) < len(names) - 1:
            taken.append(names[place])
            size -= counts[place]
    return taken or ([names[counts.argmin()]] if len(names) > 1 else [])


def split_domain(
    dataset: MultipleDomainDataset,
    env: int,
    is_target: bool,
    protocol: str,
    trial_seed: int,
    holdout_fraction: float,
    uda_fraction: float = 0.0,
) -> Split:
    seed, stand_in = seed_hash(trial_seed, env), 0.0
    groups = dataset.index.domains[env].groups if isinstance(dataset, ImageDataset) else None
    if protocol == "official":
        out, inner, stand_in = _official(dataset, env, is_target, seed)
    else:
        out, inner = shuffled_split(np.arange(len(dataset[env])), holdout_fraction, seed, groups, _strata(dataset, env))
    unlabeled = inner[:0]
    if is_target:
        unlabeled, inner = shuffled_split(inner, uda_fraction, seed, groups)
    split = Split(inner, out, unlabeled, stand_in)
    return (
        _with_warnings(split, dataset, env, protocol) if isinstance(dataset, ImageDataset) and not is_target else split
    )


def _strata(dataset: MultipleDomainDataset, env: int) -> np.ndarray | None:
    stratifies = isinstance(dataset, ImageDataset) and dataset.stratifies_groups
    return dataset.index.domains[env].labels if stratifies else None  # type: ignore[attr-defined]


def _with_warnings(split: Split, dataset: ImageDataset, env: int, protocol: str) -> Split:
    index, domain = dataset.index, dataset.index.domains[env]
    if split.stand_in_holdout and any((other.parts == Part.VAL).any() for other in index.domains):
        warn_once(
            f"The domain {domain.name} has no images whose split is val, so it validates on a seeded "
            f"{split.stand_in_holdout:.0%} of its training images. The domains that have some keep their split."
        )
    if domain.groups is None or not len(split.out) or (protocol == "official" and not split.stand_in_holdout):
        return split
    trained, validated = domain.labels[split.inner], domain.labels[split.out]
    not_validated, not_trained = (
        tuple(visible(index.classes[label]) for label in np.setdiff1d(*sides))
        for sides in ((trained, validated), (validated, trained))
    )
    for names, side in ((not_validated, "validation"), (not_trained, "training")):
        if names:
            warn_once(f"The domain {domain.name} has no {side} image of {examples(names)}: they lie in too few groups.")
    return replace(split, not_validated=not_validated, not_trained=not_trained)


def _official(
    dataset: MultipleDomainDataset, env: int, is_target: bool, seed: int
) -> tuple[np.ndarray, np.ndarray, float]:
    name = type(dataset).__name__
    if not isinstance(dataset, ImageDataset):
        raise UserError(f"{name} has no official split: use the default protocol.")
    domain = dataset.index.domains[env]
    # Shuffled, because some algorithms' predictions depend on the rest of the batch.
    everything = np.random.RandomState(seed).permutation(len(domain))
    val, train = (everything[domain.parts[everything] == part] for part in (Part.VAL, Part.TRAIN))
    stand_in = 0.0
    if not (len(val) and len(train)):
        if not dataset.OFFICIAL_FALLBACK_HOLDOUT:
            raise UserError(f"The official split of {name} is not in {domain.folder}. {dataset.OFFICIAL_SPLIT_ADVICE}")
        if len(pool := dataset.stand_in_pool(domain)):
            stand_in = dataset.OFFICIAL_FALLBACK_HOLDOUT
            val, train = shuffled_split(pool, stand_in, seed, domain.groups, _strata(dataset, env))
        elif not is_target:
            raise OnlyATarget(
                f"The domain {domain.name} has no image whose split is train, so it can only be a target. Name it in "
                "--test_envs, or pass the splits over with --split domainbed."
            )
    if is_target:
        return val, val if dataset.OFFICIAL_TEST_IS_VAL else everything, stand_in
    return val, train, stand_in
