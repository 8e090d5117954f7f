"""Finds the images that a model has met in its run. They are recognised by content, whatever they are called now."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from domainbed_ext.datasets import ImageDataset
from domainbed_ext.datasets.checks import overlap
from domainbed_ext.datasets.images.digests import file_digests
from domainbed_ext.datasets.index import Domain, Index, name_key
from domainbed_ext.datasets.splits import Split
from domainbed_ext.errors import UserError
from domainbed_ext.inference.model import TrainedModel
from domainbed_ext.inference.options import ScoringOptions
from domainbed_ext.inference.run_splits import load_run_data
from domainbed_ext.training import fingerprints
from domainbed_ext.utils.log import warn


class Overlap(NamedTuple):
    """Boolean masks over a domain's images. An image is in at most one of the first two.

    Attributes:
        trained: The image trained a model.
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
    """Returns each domain's overlap with the models' runs, by name. It warns and returns none if that is unknown."""
    seen_by_model = []
    for model in models:
        seen = model.seen_images or _seen_images_from_data(model)
        if seen is None:
            warn(
                "It cannot be checked whether these images trained the model: its file does not list its images, and "
                f"its data ({model.args.data_dir}) is not there, or has changed. If they did, the figures are too good."
            )
            return {}
        seen_by_model.append(seen)
    trained_digests = np.concatenate([seen["trained"] for seen in seen_by_model])
    validated_digests = np.concatenate([seen["validated"] for seen in seen_by_model])
    in_trained_group = _in_trained_groups(models, index, trained_digests)

    overlaps = {}
    for domain in index.domains:
        digests = file_digests(domain)
        trained = np.isin(digests, trained_digests)
        validated = np.isin(digests, validated_digests)
        overlaps[domain.name] = Overlap(trained, validated & ~trained, in_trained_group[domain.name] & ~trained)
    return overlaps


def _in_trained_groups(
    models: Sequence[TrainedModel], index: Index, trained_digests: np.ndarray
) -> dict[str, np.ndarray]:
    """Returns, for each domain, a mask of the images whose group has an image that trained a model.

    A model's file holds no names of groups. They are looked up in these images' own sheet, and in the runs' sheets.
    """
    masks = {domain.name: np.zeros(len(domain), bool) for domain in index.domains}
    grouped_domains = [domain for domain in index.domains if domain.groups is not None]
    if not grouped_domains:
        return masks
    searched_domains = list(grouped_domains)
    for model in models:
        searched_domains += _grouped_domains_of_run(model)

    within_domains = all(model.hparams.get("groups_within_domains") for model in models)
    trained_groups: set[tuple[str, str]] = set()
    for domain in searched_domains:
        keys = _group_keys(domain, within_domains)
        trained_positions = np.flatnonzero(np.isin(file_digests(domain), trained_digests))
        trained_groups.update(keys[position] for position in trained_positions)
    for domain in grouped_domains:
        masks[domain.name] = np.array([key in trained_groups for key in _group_keys(domain, within_domains)])
    return masks


def _group_keys(domain: Domain, within_domains: bool) -> list[tuple[str, str]]:
    """Returns what identifies each image's group: its name, and its domain if each site numbers its own groups."""
    assert domain.groups is not None
    scope = name_key(domain.name) if within_domains else ""
    return [(scope, domain.group_names[number]) for number in domain.groups]


def _grouped_domains_of_run(model: TrainedModel) -> list[Domain]:
    """Returns those domains of a run's data that have groups. It warns if the data is no longer there."""
    if not model.info.grouped:
        return []
    data = _try_run_data(model)
    if data is None:
        warn(
            "It cannot be checked whether the groups of these images trained the model, because its data "
            f"({model.args.data_dir}) is not there. If they did, the figures are too good."
        )
        return []
    dataset, _ = data
    return [domain for domain in dataset.index.domains if domain.groups is not None]


def _seen_images_from_data(model: TrainedModel) -> dict[str, np.ndarray] | None:
    """Returns the digests that a model's file does not list, if its data is still there and unchanged."""
    data = _try_run_data(model)
    if data is None:
        return None
    dataset, splits = data
    if not fingerprints.data_of(model.args, dataset).same(model.header.identity.data):
        return None
    seen = overlap.seen_images(dataset.index, splits, model.args.test_envs)
    return {use: digests.view(np.uint64) for use, digests in seen.items()}


def _try_run_data(model: TrainedModel) -> tuple[ImageDataset, list[Split]] | None:
    try:
        dataset, splits = load_run_data(model, model.args)
    except (UserError, OSError):
        return None
    return (dataset, splits) if isinstance(dataset, ImageDataset) else None
