"""Takes steps of any algorithm on a path, and sums what they report without waiting for the device."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor

from domainbed_ext.algorithms import Algorithm
from domainbed_ext.algorithms.addons.bookkeeping import training_step
from domainbed_ext.datasets.loader.batches import Batch, RunData
from domainbed_ext.errors import is_out_of_memory
from domainbed_ext.networks.styles import draws
from domainbed_ext.training.speed import optimize
from domainbed_ext.training.speed.configs import PathFailed, SpeedPath, steps_in_batches
from domainbed_ext.training.speed.cuda_graphs import GraphedStep, Step


class Stepper:
    def __init__(self, algorithm: Algorithm, data: RunData, num_sources: int, path: SpeedPath) -> None:
        self._algorithm: Any = algorithm
        self._batched, self._path = steps_in_batches(algorithm), path
        self._prepare = data.prepare
        self._sizes = [data.hparams["batch_size"]] * num_sources
        # Neither refers back to this object, so that the graphs' memory is free as soon as it is dropped.
        self._step: Step = _BatchedStep(algorithm, data, self._sizes, path.compile)
        if path.cuda_graphs:
            self._step = GraphedStep(self._step)
        # Compiled or captured code cannot branch on a draw.
        self.draws_on_device = path.compile or path.cuda_graphs
        self._sums: dict[str, Any] = {}
        self._counts: Counter[str] = Counter()

    def __call__(self, batch: Batch, unlabeled: list[Tensor] | None = None) -> dict[str, Any]:
        values = self.take(self.next_stage(), batch, unlabeled)
        for name, value in values.items():
            self._sums[name] = self._sums.get(name, 0) + (value.detach() if torch.is_tensor(value) else value)
            self._counts[name] += 1
        return values

    def next_stage(self) -> str:
        return self._algorithm.next_stage() if self._batched else "update"

    def take(self, stage: str, batch: Batch, unlabeled: list[Tensor] | None = None) -> dict[str, Any]:
        """One step. The next one may overwrite the values."""
        if not self._batched:
            images = self._prepare(batch.inputs, batch.draws).contiguous().split(self._sizes)
            with training_step(self._algorithm):
                return self._algorithm.update(
                    list(zip(images, batch.labels.split(self._sizes), strict=True)), unlabeled
                )
        try:
            with draws.on_device(self.draws_on_device):
                return self._step(stage, batch)
        except Exception as error:  # no compiler, no Triton, an unsupported GPU: many unrelated types
            if not self._path.compile or isinstance(error, PathFailed) or is_out_of_memory(error):
                raise
            # An error of the algorithm's own comes again without the compiler.
            raise PathFailed("compile", error) from error

    def take_means(self) -> dict[str, float]:
        """The means since the last call. This is where the host waits for the device."""
        means = {name: float(total) / self._counts[name] for name, total in self._sums.items()}
        self._sums.clear()
        self._counts.clear()
        return means


class _BatchedStep:
    def __init__(self, algorithm: Any, data: RunData, sizes: list[int], compiles: bool) -> None:
        self._algorithm, self._sizes, self._compiles = algorithm, sizes, compiles
        self._prepare, self._augments = data.prepare, data.augments
        self._compiled: list[tuple[Any, Any]] | None = None

    def __call__(self, stage: str, batch: Batch) -> dict[str, Tensor]:
        if self._compiles and self._compiled is None:
            self._compiled = [(f.runner, optimize.compiled(f.backbone)) for f in optimize.featurizers(self._algorithm)]
            self._prepare = optimize.compiled(self._prepare) if self._augments else self._prepare
        # For the step alone: evaluation's batches come in many sizes.
        for runner, network in self._compiled or []:
            runner.compiled = network
        try:
            with training_step(self._algorithm):
                return self._algorithm.step(stage, self._prepare(batch.inputs, batch.draws), batch.labels, self._sizes)
        finally:
            for runner, _ in self._compiled or []:
                runner.compiled = None
