"""The images that a run was validated and tested on."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from domainbed_ext.datasets import ImageDataset, MultipleDomainDataset
from domainbed_ext.datasets.loader.augment import to_unit_range
from domainbed_ext.datasets.loader.batches import RunData
from domainbed_ext.datasets.splits import Split
from domainbed_ext.errors import UserError
from domainbed_ext.inference.model import TrainedModel
from domainbed_ext.runs.arguments import TrainArgs
from domainbed_ext.training import fingerprints, setup
from domainbed_ext.training.speed import feature_cache, optimize
from domainbed_ext.utils.log import warn
from domainbed_ext.utils.text import visible


def dataset_of(model: TrainedModel, args: TrainArgs) -> tuple[MultipleDomainDataset, list[Split]]:
    """What training accepted is not judged again."""
    return setup.load_dataset(args, model.hparams | {"allow_constant_images": True, "labels_are_classes": True})


def of_ensemble(models: Sequence[TrainedModel], data_dir: str | None) -> list["RunSplits"]:
    """Each member's splits, which must hold the same images."""
    found = [RunSplits(model, data_dir, takes_prefixes=True) for model in models]
    first = models[0]
    for model, splits in zip(models[1:], found[1:], strict=True):
        same_images = model.header.identity.data.same(first.header.identity.data) and (
            splits.index is not None or model.args.seed == first.args.seed  # which may have made them
        )
        if not same_images or splits.names != found[0].names:
            reason = "they were trained on different data"
        elif set(splits.targets) != set(found[0].targets):
            reason = "they have different targets, so one trained on the other's"
        elif not all(np.array_equal(splits.positions(e), found[0].positions(e)) for e in range(len(splits.names))):
            reason = "their splits differ, as those of two trials do, so each trained on the other's validation images"
        else:
            continue
        raise UserError(f"This ensemble needs --images: {reason}.")
    return found


class RunSplits:
    """Each source domain's validation images, and each target's test images.

    With `takes_prefixes`, batches hold the frozen blocks' output if the feature cache has it all.
    `network` takes either.
    """

    def __init__(self, model: TrainedModel, data_dir: str | None, takes_prefixes: bool = False) -> None:
        args = replace(model.args, data_dir=data_dir or model.args.data_dir)
        dataset, splits = dataset_of(model, args)
        self.index = dataset.index if isinstance(dataset, ImageDataset) else None
        self._data = RunData(dataset, splits, model.hparams, model.device)
        self._batch_size = optimize.evaluation_batch_size(model.algorithm, model.input_shape, model.device)
        if model.preprocessor is not None:  # the model normalises for itself
            self._data.prepare = lambda pixels, draws: to_unit_range(pixels)
        self.names = dataset.configured(model.hparams).domain_names(args.data_dir)
        self.targets = args.test_envs
        same_domains = list(map(visible, self.names)) == list(map(visible, model.info["domains"]))
        if dataset.class_names != model.class_names or not same_domains:
            raise UserError(f"The data in {args.data_dir} has other domains or classes than the run was trained with.")
        self.changed = not fingerprints.data_of(args, dataset).same(model.header.identity.data)
        if self.changed:
            warn("The images differ from those of the run, so the splits differ too, and may hold training images.")
        self.network: Callable[[Tensor], Tensor] = model
        cached = takes_prefixes and model.info.get("cached_prefix")
        if cached and feature_cache.serve_if_kept(model.algorithm, self._data, model.info["backbone"], model.precision):
            self.network = model.algorithm.predict

    def files(self) -> Iterator[str]:
        return self.index.files() if self.index else iter(())

    def positions(self, env: int) -> np.ndarray:
        split = self._data.splits[env]
        return split.inner if env in self.targets else split.out

    def paths(self, env: int) -> list[str]:
        """Of the split's images. Data without files has their numbers."""
        positions = self.positions(env).tolist()
        return [str(self.index.domains[env].file(at)) if self.index else f"{self.names[env]} #{at}" for at in positions]

    def label(self, env: int) -> str:
        return f"{self.names[env]} ({'target' if env in self.targets else 'source validation'})"

    def domains(self) -> list[int]:
        return [env for env in range(len(self.names)) if len(self.positions(env))]

    def batches(self, env: int, limit: int | None = None) -> Iterator[tuple[Tensor, Tensor]]:
        """The splits are shuffled, so the first `limit` images are a random sample."""
        return self._data.evaluation_batches(env, self.positions(env)[:limit], self._batch_size)
