"""The images that a run was validated and tested on."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
from torch import Tensor

from domainbed_ext.errors import UserError
from domainbed_ext.inference.model import TrainedModel
from domainbed_ext.log import warn
from domainbed_ext.pipeline.augment import to_unit_range
from domainbed_ext.pipeline.batches import RunData
from domainbed_ext.training import feature_cache, fingerprints, setup
from domainbed_ext.training.speed import optimize


class RunSplits:
    """Each source domain's validation images, and each target's test images.

    With `takes_prefixes`, batches hold the frozen prefix's output if the cache has it all. `network` takes either.
    """

    def __init__(self, model: TrainedModel, data_dir: str | None, takes_prefixes: bool = False) -> None:
        args = replace(model.args, data_dir=data_dir or model.args.data_dir)
        dataset, splits = setup.load_dataset(args, model.hparams | {"allow_constant_images": True})
        self._data = RunData(dataset, splits, model.hparams, model.device)
        self._batch_size = optimize.evaluation_batch_size(model.algorithm, model.input_shape, model.device)
        if model.preprocessor is not None:  # the model normalises for itself
            self._data.prepare = lambda pixels, draws: to_unit_range(pixels)
        self.names = dataset.configured(model.hparams).domain_names(args.data_dir)
        self.targets = args.test_envs
        if dataset.class_names != model.class_names or self.names != model.info["domains"]:
            raise UserError(f"The data in {args.data_dir} has other domains or classes than the run was trained with.")
        self.changed = not fingerprints.data_of(args, dataset).same(model.header.identity.data)
        if self.changed:
            warn("The images differ from those of the run, so the splits differ too, and may hold training images.")
        self.network: Callable[[Tensor], Tensor] = model
        cached = takes_prefixes and model.info.get("cached_prefix")
        if cached and feature_cache.serve_if_kept(model.algorithm, self._data, model.info["backbone"], model.precision):
            self.network = model.algorithm.predict

    def positions(self, env: int) -> np.ndarray:
        split = self._data.splits[env]
        return split.inner if env in self.targets else split.out

    def label(self, env: int) -> str:
        return f"{self.names[env]} ({'target' if env in self.targets else 'source validation'})"

    def domains(self) -> list[int]:
        return [env for env in range(len(self.names)) if len(self.positions(env))]

    def batches(self, env: int, limit: int | None = None) -> Iterator[tuple[Tensor, Tensor]]:
        """The splits are shuffled, so the first `limit` images are a random sample."""
        return self._data.evaluation_batches(env, self.positions(env)[:limit], self._batch_size)
