"""The images that a run was validated and tested on."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from domainbed_ext.datasets import ImageDataset, groups, list_domains, seen_images
from domainbed_ext.datasets.images.digests import file_digests
from domainbed_ext.datasets.images.findings import check_images
from domainbed_ext.datasets.index import Index
from domainbed_ext.datasets.loader.augment import to_unit_range
from domainbed_ext.datasets.loader.batches import RunData
from domainbed_ext.datasets.loader.cached_dataset import open_cache
from domainbed_ext.datasets.parent_sources import SourcesMissing
from domainbed_ext.errors import UserError, counted
from domainbed_ext.inference import seen
from domainbed_ext.inference.model import TrainedModel
from domainbed_ext.inference.options import ScoringOptions
from domainbed_ext.training.speed import feature_cache, optimize
from domainbed_ext.training.start import fingerprints, run_dataset
from domainbed_ext.utils.log import warn
from domainbed_ext.utils.text import visible


class RunSplits:
    """Each source domain's validation images, and each target's test images, in the batches that training scores.

    Attributes:
        model: The run's model.
        names: The name of each domain.
        targets: The numbers of the target domains.
        data_has_changed: Whether the images differ from the run's, so that the splits differ too.
    """

    def __init__(self, model: TrainedModel, data_dir: str | None = None, options: ScoringOptions | None = None) -> None:
        args = replace(model.args, data_dir=data_dir or model.args.data_dir)
        options, defaults = options or ScoringOptions(), vars(ScoringOptions())
        given = {name: value for name, value in vars(options).items() if value != defaults[name]}
        hparams = model.hparams | given | {"labels_are_classes": True}
        try:
            dataset, splits = run_dataset.load_dataset(args, hparams, model.inherited_images, model.info.init_from)
        except SourcesMissing as error:
            raise UserError(f"{error} Put them back, or give other images as --images.") from None
        self.model = model
        own_domains = list_domains(args.dataset, args.data_dir, model.hparams | given)
        self.names = run_dataset.domains_of(dataset, own_domains).names
        self.targets = args.test_envs
        same_domains = list(map(visible, self.names)) == list(map(visible, model.info.domains))
        if dataset.class_names != model.class_names or not same_domains:
            raise UserError(f"The data in {args.data_dir} has other domains or classes than the run was trained with.")

        self._index = dataset.index if isinstance(dataset, ImageDataset) else None
        self._data = RunData(dataset, splits, model.hparams | given, model.device, accepted=True)
        self._batch_size = optimize.evaluation_batch_size(model.algorithm, model.input_shape, model.device)
        self.data_has_changed = not fingerprints.data_of(args, dataset).same(model.header.identity.data)
        if self.data_has_changed:
            warn("The images differ from those of the run, so the splits and the figures differ too.")
        self._positions = [
            split.inner if env in self.targets else split.out for env, split in enumerate(self._data.splits)
        ]
        if isinstance(dataset, ImageDataset):
            self._pixels = open_cache(dataset, model.hparams["image_size"])
            if self.data_has_changed:
                cached = zip(self.names, self._pixels, strict=True)
                check_images({name: images.findings for name, images in cached}, model.hparams, options)
            # A split that rests on a parent's groups may come out otherwise without them.
            knows_parent = model.hparams.get("inherit_split") and not seen_images.lacks_groups(
                model.seen_images, model.header
            )
            may_leak = (
                self.data_has_changed or (model.info.init_from and not knows_parent) or seen.predates_copies(model)
            )
            if may_leak and not options.score_trained_images:
                self._leave_out_trained(dataset.index, options)
        if model.info.cached_prefix:
            feature_cache.serve_to_model(model.algorithm, self._data, model.info.backbone, model.precision)

    def _leave_out_trained(self, index: Index, options: ScoringOptions) -> None:
        overlaps = seen.find_overlaps([self.model], index, options).values()
        before = sum(map(len, self._positions))
        for env, overlap in enumerate(overlaps):
            self._positions[env] = self._positions[env][~overlap.is_leaked[self._positions[env]]]
        left_out = before - sum(map(len, self._positions))
        if left_out == before:
            raise UserError("All of the run's validation and test images trained the model. Give --images.")
        if left_out:
            warn(f"Left out {counted(left_out, 'image')} whose content or group trained the model.")

    def envs(self) -> list[int]:
        """Returns the numbers of the domains that have images to score."""
        return [env for env in range(len(self.names)) if len(self.positions(env))]

    def title(self, env: int) -> str:
        """Returns a domain's name with its role in the run."""
        role = "target" if env in self.targets else "source validation"
        return f"{self.names[env]} ({role})"

    def positions(self, env: int) -> np.ndarray:
        """Returns the positions in a domain of the images to score."""
        return self._positions[env]

    def paths(self, env: int) -> list[str]:
        """Returns the files of the images to score. Data without files has the images' numbers instead."""
        positions = self.positions(env).tolist()
        if self._index is None:
            return [f"{self.names[env]} #{position}" for position in positions]
        return [str(self._index.domains[env].file(position)) for position in positions]

    def groups(self, env: int) -> np.ndarray | None:
        """Returns the group of each image to score, if the data has groups."""
        numbers = self._index.domains[env].groups if self._index else None
        return None if numbers is None else numbers[self.positions(env)]

    def batches(self, env: int, limit: int | None = None) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields the algorithm's inputs and the labels. A split is shuffled, so its first `limit` images are a sample.

        The inputs are normalised images, or the frozen blocks' features if the run cached them.
        """
        return self._data.evaluation_batches(env, self.positions(env)[:limit], self._batch_size)

    def images(self, env: int) -> Iterator[Tensor]:
        """Yields the same images as `batches` does, but as the model takes them."""
        if self._index is None:
            yield from (inputs for inputs, _ in self.batches(env))
            return
        positions = self.positions(env)
        for start in range(0, len(positions), self._batch_size):
            yield to_unit_range(torch.from_numpy(self._pixels[env].read(positions[start : start + self._batch_size])))

    def related_sets(self, envs: Sequence[int]) -> np.ndarray:
        """Returns a number for each of these domains' images to score, which its group and its copies share."""
        if self._index is None:
            return np.arange(sum(len(self.positions(env)) for env in envs))
        signatures = None
        if self.model.hparams.get("find_copies"):
            signatures = np.concatenate([images.signatures for images in self._pixels])
        sets = groups.related_sets(self._index.domains, signatures)
        return np.concatenate([sets[env][self.positions(env)] for env in envs])

    def input_files(self) -> Iterator[str]:
        """Yields the images and sheets of the run's data."""
        if self._index is not None:
            yield from self._index.files()

    def _content(self) -> object:
        """Returns a value that is equal for the same images, whatever the order of their classes."""
        if self._index is None:
            return self.model.header.identity.data, self.model.args.seed  # they may be drawn from the seed
        return [file_digests(domain).tobytes() for domain in self._index.domains]

    def check_same_images(self, other: "RunSplits") -> None:
        """Raises unless another member of an ensemble is scored on the same images."""
        if self.names != other.names or self._content() != other._content():
            reason = "they were trained on different data"
        elif set(self.targets) != set(other.targets):
            reason = "they have different targets, so one trained on the other's"
        elif not all(np.array_equal(self.positions(env), other.positions(env)) for env in range(len(self.names))):
            reason = "their splits differ, as those of two trials do, so each trained on the other's validation images"
        else:
            return
        raise UserError(f"This ensemble needs --images: {reason}.")


def splits_of_ensemble(
    models: Sequence[TrainedModel], data_dir: str | None, options: ScoringOptions
) -> list[RunSplits]:
    """Returns each model's splits, and raises unless they hold the same images."""
    first, *others = [RunSplits(model, data_dir, options) for model in models]
    for other in others:
        first.check_same_images(other)
    return [first, *others]
