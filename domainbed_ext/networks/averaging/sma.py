"""The simple moving average of Arpit, Wang, Zhou and Xiong (2022)."""

from torch import Tensor, nn

from domainbed_ext.networks.averaging.ema import WeightAverage


class UniformAverage(WeightAverage):
    """Equals the model up to update `start`, and from there on is the mean of all its states."""

    def __init__(self, online: nn.Module, start: int) -> None:
        super().__init__(online, 0.0, warmup=True)
        self.start = start

    def rate_after(self, updates: Tensor) -> Tensor:
        return 1 / (updates + 2 - self.start).clamp_min(1)
