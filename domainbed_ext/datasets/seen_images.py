"""Records what a model has trained and validated on, and recognises that in other data."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from domainbed_ext.datasets import groups
from domainbed_ext.datasets.base import ImageDataset, MultipleDomainDataset
from domainbed_ext.datasets.checks import copies
from domainbed_ext.datasets.images.digests import UNREADABLE, all_digests
from domainbed_ext.datasets.index import Domain, Split, name_key
from domainbed_ext.hparam import Hparams
from domainbed_ext.runs.arguments import TrainArgs

# A model's file holds this as arrays of int64. "trained" and "validated" have the files' digests. The same keys with
# "_groups" have the digests of the groups' names, and with "_signatures" a row for each image. Any key may be missing.
SeenImages = dict[str, np.ndarray]
_USES = ("trained", "validated")


class Recognised(NamedTuple):
    """Masks over the images of several domains in a row. An image may be in several of them.

    Attributes:
        trained: The image, or a copy of it, trained the model.
        validated: The image, or a copy of it, validated the model.
        group_trained: An image of its group trained the model.
        group_validated: An image of its group validated the model.
    """

    trained: np.ndarray
    validated: np.ndarray
    group_trained: np.ndarray
    group_validated: np.ndarray


def record(
    dataset: MultipleDomainDataset,
    args: TrainArgs,
    hparams: Hparams,
    splits: Sequence[Split],
    parent_images: SeenImages | None = None,
) -> SeenImages:
    """Returns what a run with these splits trains and validates on, together with what its parent did."""
    if not isinstance(dataset, ImageDataset):
        return parent_images or {}
    domains = dataset.index.domains
    digests = all_digests(domains)
    masks = {use: np.zeros(len(digests), bool) for use in _USES}
    trained, validated = (groups.by_domain(masks[use], domains) for use in _USES)
    for env, split in enumerate(splits):
        if env not in args.test_envs:
            trained[env][split.inner] = validated[env][split.out] = True
        elif args.task == "domain_adaptation":
            trained[env][split.unlabeled] = True

    values = {"": digests[:, None]}
    if any(domain.groups is not None for domain in domains):
        values["_groups"] = _group_digests(domains, hparams.get("groups_within_domains", False))
    seen = {}
    for use, mask in masks.items():
        for ending, rows in values.items():
            seen[use + ending] = np.setdiff1d(rows[mask], np.array([UNREADABLE], np.uint64)).view(np.int64)
    if hparams.get("find_copies"):
        signatures = groups.signatures_of(dataset).view(np.int64)
        seen |= {f"{use}_signatures": signatures[mask] for use, mask in masks.items()}
    return joined(seen, parent_images or {})


def joined(first: SeenImages, second: SeenImages) -> SeenImages:
    """Returns what either of two models has seen."""
    seen = first | second
    for key in first.keys() & second.keys():
        both = np.concatenate([first[key].view(np.int64), second[key].view(np.int64)])
        seen[key] = np.unique(both, axis=0)
    return seen


def recognise(
    seen: SeenImages, domains: Sequence[Domain], signatures: np.ndarray | None, groups_within_domains: bool = False
) -> Recognised:
    """Finds what a model has seen among these domains' images. Without signatures, a copy must be byte for byte."""
    digests, group_digests = all_digests(domains), _group_digests(domains, groups_within_domains)
    nothing = np.zeros(0, np.uint64)
    masks = [np.isin(digests, seen.get(use, nothing).view(np.uint64)) for use in _USES]
    if signatures is not None and "trained_signatures" in seen:
        known = [seen[f"{use}_signatures"].view(np.uint8) for use in _USES]
        numbers = copies.number_copies(np.concatenate([signatures, *known]))
        ours, *theirs = np.split(numbers, [len(signatures), len(signatures) + len(known[0])])
        masks = [mask | np.isin(ours, sets) for mask, sets in zip(masks, theirs, strict=True)]
    for use in _USES:
        at_site, anywhere = np.isin(group_digests, seen.get(f"{use}_groups", nothing).view(np.uint64)).T
        masks.append(at_site | anywhere)
    return Recognised(*masks)


def _group_digests(domains: Sequence[Domain], within_domains: bool) -> np.ndarray:
    """Returns two digests of each image's group: as its own site knows it, and as all sites do. Without one, 0."""
    rows = []
    for domain in domains:
        if domain.groups is None:
            rows.append(np.zeros((len(domain), 2), np.uint64))
            continue
        site = name_key(domain.name)
        scopes = site, site if within_domains else ""
        hashes = [hashlib.sha256(ascii([scope, name]).encode()) for name in domain.group_names for scope in scopes]
        digests = np.frombuffer(b"".join(each.digest()[:8] for each in hashes), "<u8")
        rows.append(digests.reshape(-1, 2)[domain.groups])
    return np.concatenate(rows)
