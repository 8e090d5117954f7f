"""A training step as one CUDA graph per stage."""

from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor

from domainbed_ext.pipeline.batches import Batch
from domainbed_ext.training.tuning import say_once

Step = Callable[[str, Batch], dict[str, Tensor]]
# Real steps, which create the optimisers' state and let cuDNN and the compiler settle before capture.
_STEPS_BEFORE_CAPTURE = 3


class GraphedStep:
    """The values that a call returns are overwritten by the next call."""

    def __init__(self, step: Step) -> None:
        self._step = step
        self._stream = torch.cuda.Stream()
        # Stages can share memory: nothing that one allocates is read after the next has started.
        self._pool = torch.cuda.graph_pool_handle()
        self._calls: Counter[str] = Counter()
        self._graphs: dict[str, tuple[torch.cuda.CUDAGraph, Batch, dict[str, Tensor]]] = {}
        self._failed = False

    def __call__(self, stage: str, batch: Batch) -> dict[str, Tensor]:
        self._calls[stage] += 1
        if self._calls[stage] <= _STEPS_BEFORE_CAPTURE:
            return self._on_capture_stream(stage, batch)
        if stage not in self._graphs and not self._failed:
            self._capture(stage, batch)
        if stage not in self._graphs:
            return self._step(stage, batch)
        graph, inputs, outputs = self._graphs[stage]
        for static, new in zip(inputs, batch, strict=True):
            if isinstance(static, Tensor) and isinstance(new, Tensor):
                static.copy_(new)
        graph.replay()
        return outputs

    def _on_capture_stream(self, stage: str, batch: Batch) -> dict[str, Tensor]:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            values = self._step(stage, batch)
        torch.cuda.current_stream().wait_stream(self._stream)
        return values

    def _capture(self, stage: str, batch: Batch) -> None:
        graph = torch.cuda.CUDAGraph()
        inputs = Batch(batch.inputs.clone(), batch.labels.clone(), None if batch.draws is None else batch.draws.clone())
        try:
            # thread_local lets the prefetch thread go on copying meanwhile.
            with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                outputs = self._step(stage, inputs)
        except RuntimeError as error:
            say_once(f"Capturing a CUDA graph failed ({str(error).splitlines()[0]}); the run goes on without.")
            self._failed = True
        else:
            self._graphs[stage] = (graph, inputs, outputs)
