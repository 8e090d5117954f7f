"""Captures a training step as one CUDA graph per stage, and replays it."""

from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor

from domainbed_ext.datasets.loader.batches import Batch
from domainbed_ext.errors import is_out_of_memory
from domainbed_ext.training.speed.settings import SpeedSettingFailed

Step = Callable[[str, Batch], dict[str, Tensor]]
# These ordinary steps create the optimisers' state, and let cuDNN and the compiler settle.
STEPS_BEFORE_CAPTURE = 3
# A stage that has not come for this many steps, such as one that only starts a run, is not waited for.
_DORMANT_AFTER = 100
# After a failed capture, torch 2.7's allocator stays in capture mode, so this process must not train any more.
capture_has_failed = False


class GraphedStep:
    """A step function that is replayed from CUDA graphs. The next call overwrites the values that a call returns.

    Graphs keep their activations, so an ordinary step beside them would double the memory. Therefore nothing is
    captured until every stage has taken its first steps, and the graphs are dropped when a new stage turns up.
    """

    def __init__(self, step: Step) -> None:
        self._step = step
        self._stream = torch.cuda.Stream()
        self._calls: Counter[str] = Counter()
        self._last_seen: dict[str, int] = {}
        self._graphs: dict[str, tuple[torch.cuda.CUDAGraph, Batch, dict[str, Tensor]]] = {}

    def __call__(self, stage: str, batch: Batch) -> dict[str, Tensor]:
        now = self._last_seen[stage] = self._calls.total()
        active = [name for name, seen in self._last_seen.items() if now - seen < _DORMANT_AFTER]
        warm = all(self._calls[name] >= STEPS_BEFORE_CAPTURE for name in active)
        self._calls[stage] += 1
        if not warm:
            self._graphs.clear()
            return self._on_capture_stream(stage, batch)
        if stage not in self._graphs:
            self._capture(stage, batch)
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
        global capture_has_failed
        if not self._graphs:
            # Stages can share memory: nothing that one allocates is read after the next has started.
            self._pool = torch.cuda.graph_pool_handle()
        graph = torch.cuda.CUDAGraph()
        inputs = Batch._make(None if tensor is None else tensor.clone() for tensor in batch)
        stream, generator = torch.cuda.current_stream(), torch.cuda.default_generators[torch.cuda.current_device()]
        generator_state = generator.clone_state()
        try:
            # thread_local lets the prefetch thread go on copying meanwhile.
            with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                outputs = self._step(stage, inputs)
        except Exception as error:
            capture_has_failed = True
            # torch raises before it leaves the side stream, and before it takes the generator out of capture mode.
            torch.cuda.set_stream(stream)
            generator.graphsafe_set_state(generator_state)
            if is_out_of_memory(error):
                raise
            raise SpeedSettingFailed("cuda_graphs", error) from error
        self._graphs[stage] = (graph, inputs, outputs)
