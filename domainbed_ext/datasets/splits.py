"""Makes a run's splits, so that nothing which trains its model, or trained that model's parent, validates or tests it.

Each domain is first split on its own. Related images, which are copies or of one group, are then brought to one side.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from domainbed_ext.datasets import balance, groups, seen_images
from domainbed_ext.datasets.base import ImageDataset, MultipleDomainDataset
from domainbed_ext.datasets.domain_split import split_domain
from domainbed_ext.datasets.index import Domain, Part, Split
from domainbed_ext.datasets.loader import cached_dataset
from domainbed_ext.datasets.seen_images import SeenImages
from domainbed_ext.errors import UserError, counted
from domainbed_ext.hparam import Hparams
from domainbed_ext.runs.arguments import TrainArgs
from domainbed_ext.utils.log import warn_once


def make_splits(
    dataset: MultipleDomainDataset,
    args: TrainArgs,
    hparams: Hparams,
    parent_images: SeenImages | None = None,
    *,
    quiet: bool = False,
) -> list[Split]:
    """Returns each domain's split. Stored runs depend on the exact result.

    Args:
        dataset: The run's data. If copies are to be found, its images are decoded into the cache.
        args: The run's targets, trial and fractions.
        hparams: The protocol in `split`, and `find_copies` and `class_balanced`, which are off if they are missing.
        parent_images: What the model that the run starts from has seen.
        quiet: Whether to say nothing of the images that are left out.
    """
    settings = hparams["split"], args.trial_seed, args.holdout_fraction, args.uda_holdout_fraction
    if not isinstance(dataset, ImageDataset):
        return [split_domain(dataset, env, env in args.test_envs, *settings) for env in range(len(dataset))]
    domains = dataset.index.domains
    signatures = groups.signatures_of(dataset) if hparams.get("find_copies") else None
    sets = groups.related_sets(domains, signatures)
    sources = [env for env in range(len(domains)) if env not in args.test_envs]
    has_rare_classes = hparams.get("class_balanced") == "auto" and balance.is_imbalanced(dataset, args.test_envs)
    splits = [
        split_domain(dataset, env, env not in sources, *settings, sets[env], has_rare_classes and env in sources)
        for env in range(len(domains))
    ]

    sides = _Sides(domains, sets, splits, _advice(domains, hparams))
    if parent_images:
        within_domains = hparams.get("groups_within_domains", False)
        sides.inherit(seen_images.recognise(parent_images, domains, signatures, within_domains))
    try:
        sides.settle_targets(args.test_envs)
        if hparams.get("find_copies"):
            sides.keep_from_adaptation(args.test_envs)
            if hparams["split"] == "official":
                sides.keep_from_training(sources)
        sides.settle_sources(sources)
        sides.check_validation(sources)
    except UserError:
        # Images that are misread, such as nearly black ones, can look like copies.
        if signatures is not None:
            cached_dataset.check_reading(dataset, cached_dataset.open_cache(dataset, hparams["image_size"]))
        raise
    if not quiet:
        for note in sides.notes:
            warn_once(note)
    return sides.splits


def are_equal(first: Sequence[Split], second: Sequence[Split]) -> bool:
    """Says whether two runs have the same images in each part, in the same order."""
    pairs = list(zip(first, second, strict=True))
    parts = ("inner", "out", "unlabeled")
    return all(np.array_equal(getattr(ours, part), getattr(theirs, part)) for ours, theirs in pairs for part in parts)


def _advice(domains: Sequence[Domain], hparams: Hparams) -> str:
    """Returns what to do if images are taken for related, though they are not."""
    sentences = []
    if any(domain.groups is not None for domain in domains) and not hparams.get("groups_within_domains"):
        sentences.append('If each site numbers its own groups, set "groups_within_domains": true.')
    if hparams.get("find_copies"):
        sentences.append('inspect_data lists the copies. If they are different images, set "find_copies": false.')
    return " ".join(sentences)


class _Sides:
    """Gives each set of related images one side. A set keeps the first side that it is given."""

    def __init__(self, domains: Sequence[Domain], sets: list[np.ndarray], splits: list[Split], advice: str) -> None:
        self.splits, self._drawn = list(splits), splits
        self.notes: list[str] = []
        self._domains, self._sets, self._advice = domains, sets, advice
        self._side = np.full(sum(map(len, sets)), Part.NONE, np.int8)

    def inherit(self, seen: seen_images.Recognised) -> None:
        """Gives the sets the sides that they had for the parent. One that was on both sides has trained it."""
        sets = np.concatenate(self._sets)
        self._side[sets[seen.validated | seen.group_validated]] = Part.VAL
        self._side[sets[seen.trained | seen.group_trained]] = Part.TRAIN

    def settle_targets(self, targets: Sequence[int]) -> None:
        """Leaves out the targets' images that the parent has seen, and reserves the others for testing."""
        for env in targets:
            name, sets = self._domains[env].name, self._sets[env]
            is_seen = np.isin(self._side[sets], (Part.TRAIN, Part.VAL))
            self._side[sets[~is_seen]] = Part.TEST
            if not is_seen.any():
                continue
            count = int(is_seen[self.splits[env].inner].sum())
            self.splits[env] = replace(self.splits[env].without(np.flatnonzero(is_seen)), seen_by_parent=count)
            if not len(self.splits[env].inner):
                raise self._error(
                    f"The model that this run starts from has seen all test images of the target {name}, or their "
                    "copies or groups. Hold out a domain that it has not seen, or give --test_envs with no value."
                )
            if count:
                self.notes.append(
                    f"Left out {counted(count, 'test image')} of the target {name}: the model that this run starts "
                    "from has seen them, or their copies or groups."
                )

    def keep_from_adaptation(self, targets: Sequence[int]) -> None:
        """Leaves out a target's unlabeled images that are related to another target's test images."""
        is_tested = np.zeros(len(self._side), bool)
        for env in targets:
            is_tested[self._sets[env][self.splits[env].inner]] = True
        for env in targets:
            unlabeled = self.splits[env].unlabeled
            self.splits[env] = replace(self.splits[env], unlabeled=unlabeled[~is_tested[self._sets[env][unlabeled]]])

    def keep_from_training(self, sources: Sequence[int]) -> None:
        """Leaves out the training images that are related to those which the user's own split holds out."""
        is_held_out = np.zeros(len(self._side), bool)
        for env in sources:
            is_held_out[self._sets[env][np.isin(self._domains[env].parts, (Part.VAL, Part.TEST))]] = True
        is_held_out &= self._side == Part.NONE
        count = 0
        for env in sources:
            split = self.splits[env]
            inner = split.inner[~is_held_out[self._sets[env][split.inner]]]
            if len(split.inner) and not len(inner):
                raise self._error(
                    f"Each training image of {self._domains[env].name} has a copy or its group among the validation or "
                    "test images. To split the images anew, pass --split domainbed."
                )
            count += len(split.inner) - len(inner)
            self.splits[env] = replace(split, inner=inner)
        if count:
            self.notes.append(
                f"Left out {counted(count, 'training image')} with a copy or a group among the validation or test "
                "images."
            )

    def settle_sources(self, sources: Sequence[int]) -> None:
        """Moves each source's images to the side that their set has, and leaves out those that a target has."""
        for env in sources:
            split, sets = self.splits[env], self._sets[env]
            inner_sides, out_sides = self._side[sets[split.inner]], self._side[sets[split.out]]
            inner = [split.inner[np.isin(inner_sides, (Part.NONE, Part.TRAIN))], split.out[out_sides == Part.TRAIN]]
            out = [split.out[np.isin(out_sides, (Part.NONE, Part.VAL))], split.inner[inner_sides == Part.VAL]]
            left_out = int((inner_sides == Part.TEST).sum() + (out_sides == Part.TEST).sum())
            settled = replace(split, inner=np.concatenate(inner), out=np.concatenate(out), left_out=left_out)
            if len(split.inner) and not len(settled.inner):
                raise self._error(
                    f"{self._domains[env].name} has nothing to train on: each of its images has a copy or its group "
                    "in a target, or among the images that validate at another site or validated a parent model."
                )
            self._side[sets[settled.inner]], self._side[sets[settled.out]] = Part.TRAIN, Part.VAL
            self.splits[env] = settled
        count = sum(split.left_out for split in self.splits)
        if count:
            note = f"Left out {counted(count, 'source image')} with a copy or a group in a target. {self._advice}"
            self.notes.append(note.strip())

    def check_validation(self, sources: Sequence[int]) -> None:
        """Raises if no source has a validation image, because all their images belong on the side that trains."""
        if not sources or any(len(self.splits[env].out) for env in sources):
            return
        is_one_set = [len(self._sets[env]) > 1 and not np.ptp(self._sets[env]) for env in sources]
        if any(is_one_set) or any(len(self._drawn[env].out) for env in sources):
            raise self._error(
                "No source has an image to validate on: those that might are copies of a training or test image, are "
                "of its group, or have trained a parent model."
            )

    def _error(self, message: str) -> UserError:
        return UserError(f"{message} {self._advice}".strip())
