"""Gathers the images that must stay on one side of every split: an image's copies, and a group's images."""

from collections.abc import Sequence

import numpy as np

from domainbed_ext.datasets.base import ImageDataset
from domainbed_ext.datasets.checks import copies
from domainbed_ext.datasets.checks.signatures import are_blank
from domainbed_ext.datasets.images.digests import all_digests
from domainbed_ext.datasets.index import Domain
from domainbed_ext.datasets.loader.cached_dataset import open_cache


def signatures_of(dataset: ImageDataset) -> np.ndarray:
    """Returns the signatures of all images, domain after domain. The first call decodes them into the cache."""
    return np.concatenate([images.signatures for images in open_cache(dataset, dataset.hparams["image_size"])])


def related_sets(domains: Sequence[Domain], signatures: np.ndarray | None) -> list[np.ndarray]:
    """Returns, for each domain, a number for each image that it shares with all images that it is related to.

    Images are related through a group, through being copies, or through a chain of these. Without signatures, only
    groups count. The numbers are below the number of all images.
    """
    groups = np.concatenate([_group_keys(env, domain) for env, domain in enumerate(domains)])
    sets = copies.first_equal(groups)
    if signatures is not None:
        first_copy = copies.number_copies(signatures, all_digests(domains))
        # A black frame that many patients have does not make them one patient.
        is_grouped = np.concatenate([np.full(len(domain), domain.groups is not None) for domain in domains])
        linking = np.flatnonzero(~(is_grouped & are_blank(copies.as_records(signatures))))
        sets = copies.join(sets, linking, first_copy[linking])
    return by_domain(sets, domains)


def by_domain(values: np.ndarray, domains: Sequence[Domain]) -> list[np.ndarray]:
    """Divides an array that has a value for each image of all the domains into one for each domain."""
    return np.split(values, np.cumsum([len(domain) for domain in domains])[:-1])


def _group_keys(env: int, domain: Domain) -> np.ndarray:
    """Returns a number for each image's group that no other group has in any domain. A lone image is its own group."""
    within_domain = np.arange(len(domain)) if domain.groups is None else domain.groups
    keys = ((env + 1) << 32) + within_domain
    return keys if domain.shared_groups is None else np.where(domain.shared_groups >= 0, domain.shared_groups, keys)
