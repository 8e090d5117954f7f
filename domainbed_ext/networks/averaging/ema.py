"""The exponential moving average of a model (CMCL's Eq. 23)."""

from typing import Self

import torch
from torch import Tensor, nn

from domainbed_ext.networks import frozen


class WeightAverage(nn.Module):
    """Keeps a copy of a model that trails it. The copy is always in evaluation mode.

    Batch-norm statistics are averaged like the weights, and frozen tensors are shared. With `warmup`, update t (from 0)
    uses the rate max(rate, 9 / (10 + t)), so that the initial weights fade in a short run too.
    """

    updates: Tensor

    def __init__(self, online: nn.Module, rate: float, warmup: bool) -> None:
        super().__init__()
        frozen.mark_wholly_frozen(online)
        self.model = frozen.copy_sharing(online).requires_grad_(False).eval()
        self.rate = rate
        self.warmup = warmup
        # The count is a tensor, so that the warm-up also advances inside a CUDA graph.
        self.register_buffer("updates", torch.zeros((), dtype=torch.long))

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x)

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    @torch.no_grad()
    def follow(self, online: nn.Module) -> None:
        """Moves the average one update towards the online model."""
        if self.warmup:
            dtype = next(self.parameters()).dtype
            move_towards(self.model, online, self.rate_after(self.updates.to(dtype)))
        else:
            torch._foreach_lerp_(float_tensors(self.model), float_tensors(online), self.rate)
        self.updates += 1

    def rate_after(self, updates: Tensor) -> Tensor:
        """Returns the online model's weight in the next update, after so many earlier ones."""
        return (9 / (10 + updates)).clamp_min(self.rate)

    def wants_loss(self, step: int, steps: int) -> bool:
        """Says whether `observe` should be called after this step of a run."""
        return False

    def observe(self, loss: float) -> None:
        """Receives the online model's source validation loss."""
        raise NotImplementedError


def move_towards(average: nn.Module, online: nn.Module, rate: Tensor) -> None:
    """Adds rate * (online - average) to the average. The rate is a tensor, so a GPU does not wait for it."""
    averaged = float_tensors(average)
    differences = torch._foreach_sub(float_tensors(online), averaged)
    torch._foreach_mul_(differences, rate)
    torch._foreach_add_(averaged, differences)


def float_tensors(model: nn.Module) -> list[Tensor]:
    """Returns the floating-point parameters and then the buffers that are not frozen, each once."""
    modules = frozen.changing_modules(model)
    parameters = [parameter for module in modules for parameter in module._parameters.values()]
    buffers = [buffer for module in modules for buffer in module._buffers.values()]
    by_id = {id(tensor): tensor for tensor in parameters + buffers if tensor is not None}
    return [tensor for tensor in by_id.values() if tensor.is_floating_point()]
