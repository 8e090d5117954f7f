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
    """Returns the first and the last evaluation of the valley. Each is None until the losses so far decide it."""
    start, threshold = None, 0.0
    for count in range(n_start, len(losses) + 1):
        if start is None:
            recent = losses[count - n_start : count]
            if recent[0] == min(recent):
                start = count - n_start
                threshold = tolerance * statistics.fmean(recent)
        elif min(losses[max(0, count - n_end) : count]) > threshold:
            return start, count - 1 - n_end
    return start, None


# The flattened weights summed over some steps, on the host, and the number of those steps.
WeightSum = tuple[Tensor, int]


class DenseAverage(WeightAverage):
    """Averages the weights of every step in the valley.

    A segment is the steps between two evaluations. Until the valley begins, the mean of the latest segment predicts.
    """

    searching: Tensor

    def __init__(self, online: nn.Module, evaluations: int, n_start: int, n_end: int, tolerance: float) -> None:
        super().__init__(online, 0.0, warmup=True)
        self.evaluations = evaluations
        self.n_start = n_start
        self.n_end = n_end
        self.tolerance = tolerance
        # The mean of the current segment, whose steps `updates` counts.
        self.segment = frozen.copy_sharing(self.model)
        # 1 until the valley begins, and then 0. It is a tensor, so that a CUDA graph sees the change.
        self.register_buffer("searching", torch.ones(()))
        self.losses: list[float] = []
        # The segments that may yet fall outside the valley, by the number of their evaluation.
        self.pending: dict[int, WeightSum] = {}
        # The total of the segments that are sure to be inside it, once there are any.
        self.settled: list[WeightSum] = []
        self.ended = False

    @torch.no_grad()
    def follow(self, online: nn.Module) -> None:
        rate = 1 / (self.updates + 1).to(self.searching.dtype)
        move_towards(self.segment, online, rate)
        move_towards(self.model, online, rate * self.searching)
        self.updates += 1

    def wants_loss(self, step: int, steps: int) -> bool:
        """Spreads the evaluations evenly over the run, with the last one at its last step."""
        if self.ended:
            return False
        return (step + 1) * self.evaluations // steps > step * self.evaluations // steps

    @torch.no_grad()
    def observe(self, loss: float) -> None:
        """Ends the current segment with its loss, and sets the model to the mean of the valley so far."""
        steps = int(self.updates)
        if steps == 0:
            return
        latest = len(self.losses)
        mean_weights = torch.cat([tensor.reshape(-1) for tensor in float_tensors(self.segment)]).cpu()
        self.pending[latest] = steps * mean_weights, steps
        self.losses.append(loss)
        self.updates.zero_()

        start, end = valley(self.losses, self.n_start, self.n_end, self.tolerance)
        if start is None:
            self._keep_pending(latest + 1 - self.n_start, latest)
            return
        self._keep_pending(start, latest if end is None else end)
        self.ended = end is not None
        self.searching.zero_()
        for number in list(self.pending):
            if self.ended or number <= latest - self.n_end:
                self.settled = [_total([*self.settled, self.pending.pop(number)])]
        self._set_model_to_mean(_total([*self.settled, *self.pending.values()]))

    def _keep_pending(self, first: int, last: int) -> None:
        self.pending = {number: segment for number, segment in self.pending.items() if first <= number <= last}

    def _set_model_to_mean(self, weight_sum: WeightSum) -> None:
        weights, steps = weight_sum
        tensors = float_tensors(self.model)
        means = (weights / steps).split([tensor.numel() for tensor in tensors])
        for tensor, mean in zip(tensors, means, strict=True):
            tensor.copy_(mean.view(tensor.shape))


def _total(segments: Sequence[WeightSum]) -> WeightSum:
    total_weights, total_steps = torch.zeros(()), 0
    for weights, steps in segments:
        total_weights = total_weights + weights.cpu()
        total_steps += steps
    return total_weights, total_steps
