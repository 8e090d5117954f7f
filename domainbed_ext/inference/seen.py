"""Finds the images that a model has met in its run. They are recognised by content, whatever they are called now."""

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from domainbed_ext import datasets
from domainbed_ext.datasets import ImageDataset, MultipleDomainDataset, groups, seen_images
from domainbed_ext.datasets.checks import signatures
from domainbed_ext.datasets.images.decoding import decode_all
from domainbed_ext.datasets.images.digests import file_digests
from domainbed_ext.datasets.images.reading import Reading
from domainbed_ext.datasets.index import Domain, Index, Split
from domainbed_ext.datasets.seen_images import SeenImages
from domainbed_ext.errors import UserError
from domainbed_ext.hparam import Hparams
from domainbed_ext.inference.model import TrainedModel
from domainbed_ext.inference.options import ScoringOptions
from domainbed_ext.runs.arguments import TrainArgs
from domainbed_ext.runs.formats import changed_defaults
from domainbed_ext.training import setup
from domainbed_ext.training.start import fingerprints
from domainbed_ext.utils import row_file
from domainbed_ext.utils.cache_dir import digests_dir
from domainbed_ext.utils.log import warn_once
from domainbed_ext.utils.progress import progress


class Overlap(NamedTuple):
    """Boolean masks over a domain's images. An image is in at most one of the first two.

    Attributes:
        trained: The image, or a copy of it, trained a model.
        validated: The image selected a model, as a validation image.
        group_trained: The image did not train a model, but another of its group, such as of its patient, did.
    """

    trained: np.ndarray
    validated: np.ndarray
    group_trained: np.ndarray

    @property
    def is_leaked(self) -> np.ndarray:
        """A mask of the images that cannot count as unseen."""
        return self.trained | self.group_trained

    def take(self, positions: np.ndarray) -> "Overlap":
        """Returns the masks of the images at these positions."""
        return Overlap(*(mask[positions] for mask in self))


def find_overlaps(models: Sequence[TrainedModel], index: Index, options: ScoringOptions) -> dict[str, Overlap]:
    """Returns each domain's overlap with the models' runs, by name. It is empty if no model's images are known."""
    domains = index.domains
    has_groups = any(domain.groups is not None for domain in domains)
    seen = reduce(seen_images.joined, [_seen_by(model, has_groups) for model in models])
    if not seen:
        return {}
    signed = None
    if "trained_signatures" in seen:
        readings = [Reading.of(models[0].hparams, domain.name, options) for domain in domains]
        signed = np.concatenate(list(map(_signatures, domains, readings)))
    within_domains = all(model.hparams.get("groups_within_domains") for model in models)
    known = seen_images.recognise(seen, domains, signed, within_domains)

    # These images' own sheet may put a trained image in a group that training did not know.
    sets = np.concatenate(groups.related_sets(domains, None))
    group_trained = np.isin(sets, sets[known.trained | known.group_trained]) & ~known.trained
    masks = [
        groups.by_domain(mask, domains) for mask in (known.trained, known.validated & ~known.trained, group_trained)
    ]
    return {domain.name: Overlap(*of_domain) for domain, *of_domain in zip(domains, *masks, strict=True)}


def load_run_data(model: TrainedModel, args: TrainArgs, given: Hparams) -> tuple[MultipleDomainDataset, list[Split]]:
    """Returns a run's dataset and splits. The `given` settings replace the run's."""
    return setup.load_dataset(args, model.hparams | given | {"labels_are_classes": True}, model.inherited_images)


def predates_copies(model: TrainedModel) -> bool:
    """Says whether a model is from a release that knew nothing of copies, and was trained on the user's own data."""
    dataset_class = datasets.find_dataset_class(model.args.dataset)
    is_own_data = dataset_class is not None and "find_copies" in dataset_class.hparam_space()
    return is_own_data and model.info.format_version < changed_defaults.FORMAT_VERSION


def _signatures(domain: Domain, reading: Reading) -> np.ndarray:
    """Returns the signature of each of a domain's images. The cache keeps these, and none of the pixels."""
    key = f"signatures\0{domain.location}\0{domain.name}\0{reading.cache_key}"
    folder = digests_dir() / hashlib.sha256(os.fsencode(key)).hexdigest()[:32]
    content = row_file.load_value(folder, domain.stamp)
    if content is None:
        decoded = decode_all(domain.folder, domain.paths, 1, reading, signatures.signature)
        images = progress("Looking for copies", " images", decoded, total=len(domain))
        rows = [image.signature for image in images]
        content = b"".join(row or bytes(signatures.BYTES) for row in rows)
        # A file may become readable without any change to the stamp.
        if all(rows):
            with suppress(OSError):
                row_file.store_value(folder, domain.stamp, content)
    return np.frombuffer(content, np.uint8).reshape(-1, signatures.BYTES)


def _seen_by(model: TrainedModel, needs_groups: bool) -> SeenImages:
    """Returns what a model has seen. What an older file does not list comes from its run's data, if that is there."""
    seen = model.seen_images
    if seen and not predates_copies(model):
        return seen
    with suppress(UserError, OSError):
        seen = seen_images.joined(seen, _seen_in_run_data(model))
    if not seen or (needs_groups and model.info.grouped and "trained_groups" not in seen):
        subject = "the groups of these images" if seen else "these images"
        warn_once(
            f"It cannot be checked whether {subject} trained the model: its file does not list them, and its data "
            f"({model.args.data_dir}) is not there, or has changed. If they did, the figures are too good."
        )
    return seen


def _seen_in_run_data(model: TrainedModel) -> SeenImages:
    args = model.args
    dataset, splits = load_run_data(model, args, {})
    if not isinstance(dataset, ImageDataset):
        return {}
    if model.seen_images:
        # The digests find the images also in data that has changed.
        args = replace(args, test_envs=[])
        for env, domain in enumerate(dataset.index.domains):
            digests = file_digests(domain).view(np.int64)
            inner, out = (np.flatnonzero(np.isin(digests, model.seen_images[use])) for use in ("trained", "validated"))
            splits[env] = replace(splits[env], inner=inner, out=out)
    elif not fingerprints.data_of(args, dataset).same(model.header.identity.data):
        return {}
    return seen_images.record(dataset, args, model.hparams | {"find_copies": predates_copies(model)}, splits)
