"""The two split protocols."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from domainbed_ext.datasets.base import ImageDataset, MultipleDomainDataset
from domainbed_ext.datasets.index import Part
from domainbed_ext.errors import UserError
from domainbed_ext.seeding import seed_hash


@dataclass(frozen=True)
class Split:
    """Positions in one domain. `inner` is DomainBed's `in`: a source trains on it, a target is tested on it."""

    inner: np.ndarray
    out: np.ndarray
    unlabeled: np.ndarray
    # The validation share of a seeded split that stands in for a missing official one.
    stand_in_holdout: float = 0.0

    def without(self, positions: Sequence[int]) -> "Split":
        inner, out, unlabeled = (part[~np.isin(part, positions)] for part in (self.inner, self.out, self.unlabeled))
        return Split(inner, out, unlabeled, self.stand_in_holdout)


def shuffled_split(positions: np.ndarray, fraction: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """DomainBed's split: the first int(size * fraction) of a seeded shuffle, and the rest."""
    shuffled = np.random.RandomState(seed).permutation(positions)
    cut = int(len(positions) * fraction)
    return shuffled[:cut], shuffled[cut:]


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
    if protocol == "official":
        out, inner, stand_in = _official(dataset, env, is_target, seed)
    else:
        out, inner = shuffled_split(np.arange(len(dataset[env])), holdout_fraction, seed)
    unlabeled = inner[:0]
    if is_target:
        unlabeled, inner = shuffled_split(inner, uda_fraction, seed)
    return Split(inner, out, unlabeled, stand_in)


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
        stand_in = dataset.OFFICIAL_FALLBACK_HOLDOUT
        val, train = shuffled_split(np.arange(len(domain)), stand_in, seed)
    if is_target:
        return val, val if dataset.OFFICIAL_TEST_IS_VAL else everything, stand_in
    return val, train, stand_in
