"""Records what a model has trained and validated on, and recognises that in other data."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from domainbed_ext.datasets import groups
from domainbed_ext.datasets.base import ImageDataset, MultipleDomainDataset
from domainbed_ext.datasets.checks import copies
from domainbed_ext.datasets.images.digests import UNREADABLE, all_digests, file_digests
from domainbed_ext.datasets.index import Domain, Index, Split, name_key
from domainbed_ext.hparam import Hparams
from domainbed_ext.runs.arguments import TrainArgs
from domainbed_ext.runs.formats import changed_defaults
from domainbed_ext.runs.header import RunHeader
from domainbed_ext.utils.text import visible

# A model holds this as arrays of int64. "trained" and "validated" have the files' digests. The same keys with
# "_groups" have the digests of the groups' names, and with "_signatures" a row for each image. Any key may be missing.
SeenImages = dict[str, np.ndarray]
# Under this key are the `source_rows` of the images of the run itself, without those that only its parents have seen.
SOURCES = "sources"
# These keys are stored beside the model's file, and so are missing once that has been copied alone.
GROUPS = ("trained_groups", "validated_groups")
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
    inherited = {key: rows for key, rows in (parent_images or {}).items() if key != SOURCES}
    if not isinstance(dataset, ImageDataset):
        return inherited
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
    # A benchmark has no such setting. Its own split ignores copies, but its model must know them in other data.
    if hparams.get("find_copies", True):
        signatures = groups.signatures_of(dataset).view(np.int64)
        seen |= {f"{use}_signatures": signatures[mask] for use, mask in masks.items()}
    sources = [env for env in range(len(domains)) if env not in args.test_envs]
    used = [source_rows(dataset.index, domains[env])[trained[env] | validated[env]] for env in sources]
    return joined(seen, inherited) | {SOURCES: np.concatenate([np.zeros((0, 3), np.int64), *used])}


def source_rows(index: Index, domain: Domain) -> np.ndarray:
    """Returns a row for each of a domain's images, with the digests of its file, of its class and of its site."""
    site = name_digests([domain.name]).repeat(len(domain))
    return np.stack([file_digests(domain).view(np.int64), name_digests(index.classes)[domain.labels], site], axis=1)


def name_digests(names: Sequence[str]) -> np.ndarray:
    """Returns an int64 for each name, which is the same for all its spellings."""
    hashes = [hashlib.sha256(ascii(name_key(visible(name))).encode()) for name in names]
    return np.frombuffer(b"".join(each.digest()[:8] for each in hashes), "<i8")


def joined(first: SeenImages, second: SeenImages) -> SeenImages:
    """Returns what either of two models has seen."""
    seen = first | second
    for key in first.keys() & second.keys():
        both = np.concatenate([first[key].view(np.int64), second[key].view(np.int64)])
        seen[key] = np.unique(both, axis=0)
    return seen


def lacks_signatures(seen: SeenImages, header: RunHeader) -> bool:
    """Says whether a model cannot recognise copies of its images, though it was not told to ignore them."""
    is_older = header.info.format_version < changed_defaults.FORMAT_VERSION
    return "trained_signatures" not in seen and (is_older or header.hparams.get("find_copies", True))


def lacks_groups(seen: SeenImages, header: RunHeader) -> bool:
    """Says whether a model's data had groups, which are not known."""
    return bool(header.info.grouped) and "trained_groups" not in seen


def unchecked(subject: str, header: RunHeader) -> str:
    """Returns the warning for a model of which neither its files nor its data tell what it has seen."""
    return (
        f"It cannot be checked whether {subject} trained the model: its files do not list them, and its data "
        f"({header.args.data_dir}) is not there, or has changed. If they did, the figures are too good."
    )


def split_as_seen(seen: SeenImages, domain: Domain) -> Split:
    """Returns the split in which a domain's images have the sides that they had for a model."""
    digests = file_digests(domain).view(np.int64)
    inner, out = (np.flatnonzero(np.isin(digests, seen[use])) for use in _USES)
    return Split(inner, out, unlabeled=inner[:0])


def are_all_in(seen: SeenImages, domains: Sequence[Domain]) -> bool:
    """Says whether these domains have every file that has trained or validated a model."""
    return bool(np.isin(np.concatenate([seen[use] for use in _USES]), all_digests(domains).view(np.int64)).all())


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
    group_masks = []
    for key, is_seen in zip(GROUPS, masks, strict=True):
        # If the groups are not known, the model's own images among these tell some of them.
        known_groups = seen[key].view(np.uint64) if key in seen else group_digests[is_seen]
        group_masks.append((np.isin(group_digests, known_groups) & (group_digests != 0)).any(axis=1))
    return Recognised(*masks, *group_masks)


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
