"""The images that a run was validated and tested on."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from domainbed_ext.datasets import ImageDataset, MultipleDomainDataset, list_domains
from domainbed_ext.datasets.images.digests import file_digests
from domainbed_ext.datasets.loader.batches import RunData
from domainbed_ext.datasets.splits import Split
from domainbed_ext.errors import UserError
from domainbed_ext.inference.model import TrainedModel
from domainbed_ext.runs.arguments import TrainArgs
from domainbed_ext.training import fingerprints, setup
from domainbed_ext.training.speed import feature_cache, optimize
from domainbed_ext.utils.log import warn
from domainbed_ext.utils.text import visible


def load_run_data(model: TrainedModel, args: TrainArgs) -> tuple[MultipleDomainDataset, list[Split]]:
    """Returns a run's dataset and splits. Checks that the data has passed in training are not made again."""
    return setup.load_dataset(args, model.hparams | {"allow_constant_images": True, "labels_are_classes": True})


class RunSplits:
    """Each source domain's validation images, and each target's test images, in the batches that training scores.

    Attributes:
        model: The run's model.
        names: The name of each domain.
        targets: The numbers of the target domains.
        data_has_changed: Whether the images differ from the run's, so that the splits differ too.
    """

    def __init__(self, model: TrainedModel, data_dir: str | None = None) -> None:
        args = replace(model.args, data_dir=data_dir or model.args.data_dir)
        dataset, splits = load_run_data(model, args)
        self.model = model
        self.names = list(list_domains(args.dataset, args.data_dir, model.hparams).names)
        self.targets = args.test_envs
        same_domains = list(map(visible, self.names)) == list(map(visible, model.info.domains))
        if dataset.class_names != model.class_names or not same_domains:
            raise UserError(f"The data in {args.data_dir} has other domains or classes than the run was trained with.")

        self._index = dataset.index if isinstance(dataset, ImageDataset) else None
        self._data = RunData(dataset, splits, model.hparams, model.device)
        self._batch_size = optimize.evaluation_batch_size(model.algorithm, model.input_shape, model.device)
        self.data_has_changed = not fingerprints.data_of(args, dataset).same(model.header.identity.data)
        if self.data_has_changed:
            warn("The images differ from those of the run, so the splits differ too, and may hold training images.")
        if model.info.cached_prefix:
            feature_cache.serve_if_cached(model.algorithm, self._data, model.info.backbone, model.precision)

    def envs(self) -> list[int]:
        """Returns the numbers of the domains that have images to score."""
        return [env for env in range(len(self.names)) if len(self.positions(env))]

    def title(self, env: int) -> str:
        """Returns a domain's name with its role in the run."""
        role = "target" if env in self.targets else "source validation"
        return f"{self.names[env]} ({role})"

    def positions(self, env: int) -> np.ndarray:
        """Returns the positions in a domain of the images to score."""
        split = self._data.splits[env]
        return split.inner if env in self.targets else split.out

    def paths(self, env: int) -> list[str]:
        """Returns the files of the images to score. Data without files has the images' numbers instead."""
        positions = self.positions(env).tolist()
        if self._index is None:
            return [f"{self.names[env]} #{position}" for position in positions]
        return [str(self._index.domains[env].file(position)) for position in positions]

    def groups(self, env: int) -> np.ndarray | None:
        """Returns the group of each image to score, if the data has groups."""
        groups = self._index.domains[env].groups if self._index else None
        return None if groups is None else groups[self.positions(env)]

    def batches(self, env: int, limit: int | None = None) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields the algorithm's inputs and the labels. A split is shuffled, so its first `limit` images are a sample.

        The inputs are normalised images, or the frozen blocks' features if the cache has them all.
        """
        return self._data.evaluation_batches(env, self.positions(env)[:limit], self._batch_size)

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


def splits_of_ensemble(models: Sequence[TrainedModel], data_dir: str | None) -> list[RunSplits]:
    """Returns each model's splits, and raises unless they hold the same images."""
    first, *others = [RunSplits(model, data_dir) for model in models]
    for other in others:
        first.check_same_images(other)
    return [first, *others]
