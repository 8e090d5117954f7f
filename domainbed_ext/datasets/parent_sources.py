"""Adds the sources of the model that a run updates to that run's dataset.

A model lists its sources by content, with each image's class and site. An image counts as found only if its bytes and
its class are unchanged, so nothing else that lies in the same place, such as the model's target, is ever taken.
"""

import hashlib
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import fields
from pathlib import Path
from typing import NamedTuple

import numpy as np

from domainbed_ext import datasets, hparam
from domainbed_ext.datasets import ImageDataset
from domainbed_ext.datasets.images.digests import all_digests, file_digests
from domainbed_ext.datasets.index import Domain, Index, Part
from domainbed_ext.datasets.seen_images import SOURCES, SeenImages, name_digests, source_rows
from domainbed_ext.errors import UserError, counted, examples
from domainbed_ext.runs.arguments import TrainArgs
from domainbed_ext.runs.parent import Origin, StartingModel
from domainbed_ext.utils.log import warn_once
from domainbed_ext.utils.text import visible

# The columns of `source_rows`.
_FILE, _CLASS, _SITE = range(3)


class SourcesMissing(UserError):
    """Some of a parent's sources cannot be found, or have changed."""


class ParentSite(Domain):
    """A source of the parent that the run's own data lacks. Its `parts` are the sides that its images had."""


class _Piece(NamedTuple):
    """Some images of a domain, with their labels in the run's dataset."""

    domain: Domain
    positions: np.ndarray
    labels: np.ndarray


def add(dataset: ImageDataset, args: TrainArgs, seen: SeenImages, parent: StartingModel) -> list[Origin]:
    """Adds those of the parent's sources that the dataset lacks, and returns where they were found.

    They join the domain of their site's name, or else follow the dataset's domains. A site that the run holds out is
    never added. Raises SourcesMissing unless all the others are found or, with `parent_data`, some of each site's.
    """
    from domainbed_ext.datasets.images.torch_dataset import ImageFiles  # imports torch

    index, rows = dataset.index, seen[SOURCES]
    sites = name_digests([domain.name for domain in index.domains])
    rows = rows[~np.isin(rows[:, _SITE], sites[args.test_envs])]
    names = dict(zip(name_digests(parent.sources).tolist(), parent.sources, strict=True))
    kept, pieces = _sort_own_images(index, args.test_envs, rows)
    missing = rows[~np.isin(rows[:, _FILE], all_digests(index.domains).view(np.int64))]

    used, causes = [], []
    for origin in places(parent.origins, args):
        if not len(missing):
            break
        try:
            found, missing = _find(_read(origin, index.classes), missing, index.classes)
        except (UserError, OSError) as error:
            # The message about data that is gone would speak of --data_dir, which is now another.
            if Path(origin.data_dir or "").expanduser().exists():
                causes.append(str(error))
            continue
        for site, piece in found:
            pieces[site].append(piece)
            names.setdefault(site, piece.domain.name)
        if found:
            used.append(origin)
    if len(missing):
        lost_sites = list(dict.fromkeys(missing[:, _SITE].tolist()))
        message = (
            f"{counted(len(missing), 'image')} of the parent's sources "
            f"{examples([names.get(site, 'a site') for site in lost_sites])} cannot be found, or changed in content "
            "or label."
        )
        if not args.parent_data or any(
            (rows[:, _SITE] == site).sum() == (missing[:, _SITE] == site).sum() for site in lost_sites
        ):
            folders = [origin.data_dir for origin in parent.origins if origin.data_dir]
            raise SourcesMissing(f"{message} They were in {examples(folders)}. {' '.join(causes[-1:])}".strip())
        warn_once(f"{message} They are left out.")

    index.domains = [
        _assemble(Domain, piece.domain.name, [piece, *pieces.pop(site, [])], piece.domain, seen)
        for site, piece in zip(sites.tolist(), kept, strict=True)
    ]
    for site in dict.fromkeys(rows[:, _SITE].tolist()):
        if site in pieces:
            index.domains.append(_assemble(ParentSite, names.get(site, f"site {site}"), pieces[site], None, seen))
    augments = dataset.hparams.get("data_augmentation", True)
    dataset.datasets = [
        ImageFiles(domain, dataset.hparams, augment=augments and env not in args.test_envs)
        for env, domain in enumerate(index.domains)
    ]
    return used


def places(origins: Sequence[Origin], args: TrainArgs) -> Iterator[Origin]:
    """Yields where a parent's data may be: where the user says that it is now, and then where it was."""
    for place in args.parent_data:
        yield from (Origin(origin.dataset, place, origin.hparams) for origin in origins)
        yield Origin("Manifest" if Path(place).expanduser().is_file() else "ImageFolder", place, {})
    for origin in origins:
        yield origin
        path = Path(origin.data_dir or os.sep)
        # A DataFrame is saved in its run's folder, and moves with that.
        if ".frames" in path.parts:
            path = Path(*path.parts[path.parts.index(".frames") :])
        if path.is_absolute():
            continue
        # The working folder may be another one now. The former one is most likely above the model or the new data.
        anchors = [Path(given).resolve() for given in (args.init_from, args.data_dir) if given]
        above = (folder / path for anchor in anchors for folder in (anchor, *anchor.parents))
        nearest = next(filter(os.path.exists, above), None)
        if nearest and nearest != Path(origin.data_dir or "").resolve():
            yield Origin(origin.dataset, str(nearest), origin.hparams)


def _read(origin: Origin, classes: Sequence[str]) -> Index:
    dataset_class = datasets.get_dataset_class(origin.dataset)
    if not issubclass(dataset_class, ImageDataset):
        raise UserError(f"{origin.dataset} has no image files.")
    lenient = {"allow_missing_files": True, "labels_are_classes": True, "class_order": list(classes)}
    hparams = {"split": "domainbed"} | hparam.defaults(dataset_class.hparam_space()) | origin.hparams | lenient
    index = dataset_class.build_index(origin.data_dir, hparams)
    index.put_first(classes)
    return index


def _sort_own_images(
    index: Index, targets: Sequence[int], rows: np.ndarray
) -> tuple[list[_Piece], dict[int, list[_Piece]]]:
    """Returns what stays in each of the run's own domains, and by site the parent's images that leave them.

    They leave a new site that lists them beside its own, as a sheet without a column of domains does.
    """
    kept: list[_Piece] = []
    moved: dict[int, list[_Piece]] = defaultdict(list)
    site_of_file = dict(rows[:, [_FILE, _SITE]].tolist())
    for env, domain in enumerate(index.domains):
        (own_site,) = name_digests([domain.name])
        sites = np.array([site_of_file.get(file, own_site) for file in file_digests(domain).view(np.int64).tolist()])
        if env in targets or own_site in rows[:, _SITE] or own_site not in sites:
            sites[:] = own_site
        for site in dict.fromkeys(sites.tolist()):
            piece = _Piece(domain, np.flatnonzero(sites == site), domain.labels[sites == site])
            (kept if site == own_site else moved[site]).append(piece)
    return kept, moved


def _find(index: Index, missing: np.ndarray, classes: Sequence[str]) -> tuple[list[tuple[int, _Piece]], np.ndarray]:
    """Returns the missing images that an index has, each piece with its site, and the rows that are still missing."""
    found, still_missing = [], [missing[:0]]
    listed = [source_rows(index, domain) for domain in index.domains]
    for site in dict.fromkeys(missing[:, _SITE].tolist()):
        wanted = missing[missing[:, _SITE] == site]
        # The domain of the site's name comes first, but it may have been renamed.
        for domain, rows in sorted(zip(index.domains, listed, strict=True), key=lambda pair: pair[1][0, _SITE] != site):
            keys, wanted_keys = (each[:, _FILE] ^ each[:, _CLASS] for each in (rows, wanted))
            positions = np.flatnonzero(np.isin(keys, wanted_keys) & (domain.labels < len(classes)))
            if len(positions):
                found.append((site, _Piece(domain, positions, domain.labels[positions])))
                wanted = wanted[~np.isin(wanted_keys, keys[positions])]
            if not len(wanted):
                break
        still_missing.append(wanted)
    return found, np.concatenate(still_missing)


def _assemble(kind: type[Domain], name: str, pieces: Sequence[_Piece], own: Domain | None, seen: SeenImages) -> Domain:
    """Returns one domain of these pieces. All but those of the domain `own` take the sides that they had as parts."""
    first = pieces[0].domain
    parts = []
    for domain, positions, _ in pieces:
        has_trained = np.isin(file_digests(domain)[positions].view(np.int64), seen["trained"])
        parts.append(domain.parts[positions] if domain is own else np.where(has_trained, Part.TRAIN, Part.VAL))
    values = {field.name: getattr(first, field.name) for field in fields(Domain)}
    values |= {"name": name, "parts": np.concatenate(parts).astype(np.int8), "shared_groups": None}
    # Only the run's own data numbers the groups that its domains share.
    if own is not None and own.shared_groups is not None:
        added = sum(len(piece.positions) for piece in pieces[1:])
        values["shared_groups"] = np.append(own.shared_groups[pieces[0].positions], np.full(added, -1))
    if len(pieces) == 1 and len(pieces[0].positions) == len(first):
        return kind(**values)

    images = [(domain, position) for domain, positions, _ in pieces for position in positions.tolist()]
    paths = [os.path.abspath(domain.file(position)) for domain, position in images]
    stamp = hashlib.sha256(ascii([paths, [piece.domain.stamp for piece in pieces]]).encode()).hexdigest()
    values |= {
        "paths": paths,
        "labels": np.concatenate([piece.labels for piece in pieces]),
        "file_sizes": np.concatenate([piece.domain.file_sizes[piece.positions] for piece in pieces]),
        "stamp": stamp,
        # The caches must not take these images for those of the whole domain.
        "listed_in": f"{first.listed_in}#{visible(name)} {stamp[:12]}",
    }
    if any(piece.domain.groups is not None for piece in pieces):
        numbers: dict[str, int] = {}
        group_names = [
            path if domain.groups is None else domain.group_names[domain.groups[position]]
            for path, (domain, position) in zip(paths, images, strict=True)
        ]
        values["groups"] = np.array([numbers.setdefault(group, len(numbers)) for group in group_names])
        values["group_names"] = list(numbers)
    return kind(**values)
