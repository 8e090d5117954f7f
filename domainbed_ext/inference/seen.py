"""Finds the images that a model has met in its run. They are recognised by content, whatever they are called now."""

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from functools import reduce
from typing import NamedTuple

import numpy as np

from domainbed_ext import datasets
from domainbed_ext.datasets import groups, seen_images
from domainbed_ext.datasets.checks import signatures
from domainbed_ext.datasets.images.decoding import decode_all
from domainbed_ext.datasets.images.reading import Reading
from domainbed_ext.datasets.index import Domain, Index
from domainbed_ext.datasets.seen_images import SeenImages
from domainbed_ext.inference.model import TrainedModel
from domainbed_ext.inference.options import ScoringOptions
from domainbed_ext.runs.formats import changed_defaults
from domainbed_ext.training.start import run_dataset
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
    """Returns what a model has seen. What its files do not list comes from its run's data, if that is there."""
    seen, header = model.seen_images, model.header
    if not seen or seen_images.lacks_signatures(seen, header) or seen_images.lacks_groups(seen, header):
        seen = run_dataset.images_in_run_data(header, seen, model.inherited_images, model.args.data_dir)
    if not seen or (needs_groups and seen_images.lacks_groups(seen, header)):
        warn_once(seen_images.unchecked("the groups of these images" if seen else "these images", header))
    return seen
