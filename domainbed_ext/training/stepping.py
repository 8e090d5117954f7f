"""Takes steps of any algorithm, and sums what they report without waiting for the device."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor

from domainbed_ext.algorithms import Algorithm, BatchedAlgorithm
from domainbed_ext.pipeline.batches import Batch, RunData
from domainbed_ext.training import tuning
from domainbed_ext.training.graphs import GraphedStep, Step


class Stepper:
    def __init__(self, algorithm: Algorithm, data: RunData, num_sources: int, steps_left: int) -> None:
        hparams, device = data.hparams, data.device
        self._algorithm, self._prepare = algorithm, data.prepare
        self._sizes = [hparams["batch_size"]] * num_sources
        self._to_compile = tuning.wants_compiling(algorithm, hparams, device, steps_left)
        self._step: Step = self._batched_step
        if tuning.uses_graphs(algorithm, hparams, device):
            self._step = GraphedStep(self._batched_step)
        self._sums: dict[str, Any] = {}
        self._counts: Counter[str] = Counter()

    def __call__(self, batch: Batch, unlabeled: list[Tensor] | None = None) -> None:
        algorithm = self._algorithm
        if self._to_compile:
            self._to_compile = False
            if batch.draws is not None:
                self._prepare = tuning.compiled_or_plain(self._prepare)
            tuning.compile_backbones(algorithm, self._prepare(batch.inputs, batch.draws))
        values: dict[str, Any]
        # A subclass that overrides `update` means it to be called.
        if isinstance(algorithm, BatchedAlgorithm) and type(algorithm).update is BatchedAlgorithm.update:
            values = self._step(algorithm.next_stage(), batch)
        else:
            images = self._prepare(batch.inputs, batch.draws).contiguous().split(self._sizes)
            values = algorithm.update(list(zip(images, batch.labels.split(self._sizes), strict=True)), unlabeled)
        for name, value in values.items():
            self._sums[name] = self._sums.get(name, 0) + (value.detach() if torch.is_tensor(value) else value)
            self._counts[name] += 1

    def take_means(self) -> dict[str, float]:
        """The means since the last call. This is where the host waits for the device."""
        means = {name: float(total) / self._counts[name] for name, total in self._sums.items()}
        self._sums.clear()
        self._counts.clear()
        return means

    def _batched_step(self, stage: str, batch: Batch) -> dict[str, Tensor]:
        assert isinstance(self._algorithm, BatchedAlgorithm)
        return self._algorithm.step(stage, self._prepare(batch.inputs, batch.draws), batch.labels, self._sizes)
