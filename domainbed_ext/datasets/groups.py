"""Gathers the images that must stay on one side of every split: an image's copies, and a group's images."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from domainbed_ext.datasets.base import ImageDataset
from domainbed_ext.datasets.checks import copies
from domainbed_ext.datasets.checks.signatures import are_blank
from domainbed_ext.datasets.domain_split import Split
from domainbed_ext.datasets.images.digests import all_digests
from domainbed_ext.datasets.index import Domain, Index
from domainbed_ext.datasets.loader.cached_dataset import open_cache
from domainbed_ext.errors import UserError, counted
from domainbed_ext.utils.log import warn_once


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


_ADVICE = 'If each site numbers its own groups, set "groups_within_domains": true.'


def keep_groups_whole(index: Index, splits: Sequence[Split], targets: Sequence[int]) -> list[Split]:
    """Returns the splits with each shared group on one side.

    A group that a target has leaves the sources. A group that only sources share takes its side in the first of them.
    """
    groups_by_env = {
        env: domain.shared_groups for env, domain in enumerate(index.domains) if domain.shared_groups is not None
    }
    tested = trained = validated = np.zeros(0, int)
    for env in groups_by_env.keys() & set(targets):
        tested = _with_shared(tested, groups_by_env[env])
    new_splits = list(splits)
    for env, groups in groups_by_env.items():
        if env in targets:
            continue
        split = splits[env]
        untested = split.without(np.flatnonzero(np.isin(groups, tested)).tolist())
        to_validation = np.isin(groups[untested.inner], validated)
        to_training = np.isin(groups[untested.out], trained)
        inner = np.concatenate([untested.inner[~to_validation], untested.out[to_training]])
        out = np.concatenate([untested.out[~to_training], untested.inner[to_validation]])
        if not len(inner):
            raise UserError(
                f"All groups of {index.domains[env].name} are in a target too, or validate at another site, so it has "
                f"nothing to train on. {_ADVICE}"
            )
        trained = _with_shared(trained, groups[inner])
        validated = _with_shared(validated, groups[out])
        left_out = len(split.inner) + len(split.out) - len(inner) - len(out)
        new_splits[env] = replace(split, inner=inner, out=out, left_out=left_out)
    total_left_out = sum(split.left_out for split in new_splits)
    if total_left_out:
        warn_once(f"Left out {counted(total_left_out, 'source image')} whose group is in a target too. {_ADVICE}")
    return new_splits


def _with_shared(known: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Returns the known groups together with these, except for the -1 of groups that are not shared."""
    return np.union1d(known, groups[groups >= 0])
