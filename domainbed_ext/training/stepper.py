"""Takes the steps of any algorithm, and sums what they report without waiting for the device."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from domainbed_ext.algorithms import Algorithm
from domainbed_ext.datasets.loader.batches import Batch, RunData
from domainbed_ext.errors import is_out_of_memory
from domainbed_ext.networks.styles import draws
from domainbed_ext.training.speed import optimize
from domainbed_ext.training.speed.cuda_graphs import GraphedStep, Step
from domainbed_ext.training.speed.settings import SpeedSettingFailed, SpeedSettings, steps_in_batches


class Stepper:
    """Steps an algorithm under given speed settings, through `step` if it has one and otherwise through `update`."""

    def __init__(self, algorithm: Algorithm, data: RunData, num_sources: int, speed: SpeedSettings) -> None:
        self._algorithm: Any = algorithm
        self._batched = steps_in_batches(algorithm)
        self._speed = speed
        self._prepare = data.prepare
        data.has_second_view = algorithm.SECOND_VIEW
        self._sizes = [data.hparams["batch_size"]] * num_sources
        # The step does not refer back to this object, so a graph's memory is free as soon as this is dropped.
        self._step: Step = _BatchedStep(algorithm, data, self._sizes, speed.compile)
        if speed.cuda_graphs:
            self._step = GraphedStep(self._step)
        # Compiled or captured code cannot branch on a draw.
        self.draws_on_device = speed.compile or speed.cuda_graphs
        self._sums: dict[str, Any] = {}
        self._counts: Counter[str] = Counter()

    def __call__(self, batch: Batch, unlabeled: list[Tensor] | None = None) -> dict[str, Any]:
        """Takes the next step, and adds its values to the sums."""
        values = self.take(self.next_stage(), batch, unlabeled)
        for name, value in values.items():
            self._sums[name] = self._sums.get(name, 0) + (value.detach() if torch.is_tensor(value) else value)
            self._counts[name] += 1
        return values

    def next_stage(self) -> str:
        return self._algorithm.next_stage() if self._batched else "update"

    def take(self, stage: str, batch: Batch, unlabeled: list[Tensor] | None = None) -> dict[str, Any]:
        """Takes one step of a stage, and returns its values. The next step may overwrite them."""
        if not self._batched:
            images = self._prepare(batch.inputs, batch.draws).contiguous().split(self._sizes)
            minibatches = list(zip(images, batch.labels.split(self._sizes), strict=True))
            with _second_view(self._algorithm, self._prepare, batch):
                return self._algorithm.update(minibatches, unlabeled)
        try:
            with draws.on_device(self.draws_on_device):
                return self._step(stage, batch)
        except Exception as error:
            # A missing compiler, a missing Triton and an unsupported GPU raise many unrelated types.
            if not self._speed.compile or isinstance(error, SpeedSettingFailed) or is_out_of_memory(error):
                raise
            # If the fault is the algorithm's own, it is raised again when the run goes on without the compiler.
            raise SpeedSettingFailed("compile", error) from error

    def take_means(self) -> dict[str, float]:
        """Returns the values' means since the last call. This is where the host waits for the device."""
        means = {name: float(total) / self._counts[name] for name, total in self._sums.items()}
        self._sums.clear()
        self._counts.clear()
        return means


@contextmanager
def _second_view(algorithm: Any, prepare: Callable[[Tensor, Tensor | None], Tensor], batch: Batch) -> Iterator[None]:
    """Gives the algorithm the batch's second view, if it has one, for the duration of the block."""
    if batch.second_inputs is None:
        yield
        return
    algorithm.second_view = prepare(batch.second_inputs, batch.second_draws).contiguous()
    try:
        yield
    finally:
        algorithm.second_view = None


class _BatchedStep:
    """Prepares a batch and takes one step on it. With `compiles`, the backbones and the augmentation are compiled."""

    def __init__(self, algorithm: Any, data: RunData, sizes: list[int], compiles: bool) -> None:
        self._algorithm, self._sizes, self._compiles = algorithm, sizes, compiles
        self._prepare, self._augments = data.prepare, data.augments
        # Each featurizer's runner, with its compiled backbone.
        self._compiled: list[tuple[Any, Any]] | None = None

    def __call__(self, stage: str, batch: Batch) -> dict[str, Tensor]:
        if self._compiles and self._compiled is None:
            featurizers = optimize.featurizers(self._algorithm)
            self._compiled = [(featurizer.runner, optimize.compiled(featurizer.backbone)) for featurizer in featurizers]
            if self._augments:
                self._prepare = optimize.compiled(self._prepare)
        # Only the step runs compiled code, because evaluation's batches come in many sizes.
        for runner, network in self._compiled or []:
            runner.compiled = network
        try:
            x = self._prepare(batch.inputs, batch.draws)
            with _second_view(self._algorithm, self._prepare, batch):
                return self._algorithm.take_step(stage, x, batch.labels, self._sizes)
        finally:
            for runner, _ in self._compiled or []:
                runner.compiled = None
