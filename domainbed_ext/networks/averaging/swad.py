"""SWAD (Cha et al. 2021): the mean of every step's weights within the valley of the source validation loss.

The window is that of the paper's Algorithm 1. The authors' code (khanrc/swad) also takes in up to three segments before
the valley, counts its first segment twice, and leaves out a rise at the end of the run.
"""

import statistics
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from domainbed_ext.networks import frozen
from domainbed_ext.networks.averaging.ema import WeightAverage, float_tensors, move_towards


def valley(losses: Sequence[float], n_start: int, n_end: int, tolerance: float) -> tuple[int | None, int | None]:
    """The paper's Algorithm 1: the first and the last evaluation of the valley, each None until it is known."""
    start, threshold = None, 0.0
    for now in range(n_start, len(losses) + 1):
        if start is None:
            recent = losses[now - n_start : now]
            if recent[0] == min(recent):
                start, threshold = now - n_start, tolerance * statistics.fmean(recent)
        elif min(losses[max(0, now - n_end) : now]) > threshold:
            return start, now - 1 - n_end
    return start, None


class DenseAverage(WeightAverage):
    """A segment is the steps between two evaluations. Until the valley begins, the last segment's mean predicts."""

    searching: Tensor

    def __init__(self, online: nn.Module, evaluations: int, n_start: int, n_end: int, tolerance: float) -> None:
        super().__init__(online, 0.0, warmup=True)
        self.evaluations, self.n_start, self.n_end, self.tolerance = evaluations, n_start, n_end, tolerance
        self.segment = frozen.copy_sharing(self.model)
        self.register_buffer("searching", torch.ones(()))
        self.losses: list[float] = []
        # As (sum of the flattened weights, steps), on the host: by evaluation, and of those sure to be in the valley.
        self.pending: dict[int, tuple[Tensor, int]] = {}
        self.settled: list[tuple[Tensor, int]] = []
        self.ended = False

    @torch.no_grad()
    def follow(self, online: nn.Module) -> None:
        rate = 1 / (self.updates + 1).to(self.searching.dtype)
        move_towards(self.segment, online, rate)
        move_towards(self.model, online, rate * self.searching)
        self.updates += 1

    def wants_loss(self, step: int, steps: int) -> bool:
        """Evenly spread, and at the last step."""
        return not self.ended and (step + 1) * self.evaluations // steps > step * self.evaluations // steps

    @torch.no_grad()
    def observe(self, loss: float) -> None:
        if not (count := int(self.updates)):
            return
        weights = torch.cat([tensor.reshape(-1) for tensor in float_tensors(self.segment)]).cpu()
        now = len(self.losses)
        self.pending[now] = count * weights, count
        self.losses.append(loss)
        self.updates.zero_()
        start, end = valley(self.losses, self.n_start, self.n_end, self.tolerance)
        first, last = now + 1 - self.n_start if start is None else start, now if end is None else end
        self.pending = {number: segment for number, segment in self.pending.items() if first <= number <= last}
        if start is None:
            return
        self.ended = end is not None
        self.searching.zero_()
        for number in [number for number in self.pending if self.ended or number <= now - self.n_end]:
            self.settled = [_added([*self.settled, self.pending.pop(number)])]
        total, steps = _added([*self.settled, *self.pending.values()])
        tensors = float_tensors(self.model)
        for tensor, mean in zip(tensors, (total / steps).split([t.numel() for t in tensors]), strict=True):
            tensor.copy_(mean.view(tensor.shape))


def _added(segments: Sequence[tuple[Tensor, int]]) -> tuple[Tensor, int]:
    return sum((total.cpu() for total, _ in segments), torch.zeros(())), sum(steps for _, steps in segments)
