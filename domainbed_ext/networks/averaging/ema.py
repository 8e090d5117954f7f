"""The exponential moving average of a model (CMCL's Eq. 23)."""

from typing import Self

import torch
from torch import Tensor, nn

from domainbed_ext.networks import frozen


class WeightAverage(nn.Module):
    """A copy of a model that trails it, always in evaluation mode.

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
        # On the device, so that the warm-up advances inside a CUDA graph.
        self.register_buffer("updates", torch.zeros((), dtype=torch.long))

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x)

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    @torch.no_grad()
    def follow(self, online: nn.Module) -> None:
        if self.warmup:
            move_towards(self.model, online, self.rate_after(self.updates.to(next(self.parameters()).dtype)))
        else:
            torch._foreach_lerp_(float_tensors(self.model), float_tensors(online), self.rate)
        self.updates += 1

    def rate_after(self, updates: Tensor) -> Tensor:
        return (9 / (10 + updates)).clamp_min(self.rate)

    def wants_loss(self, step: int, steps: int) -> bool:
        """Whether `observe` is to get the online model's source validation loss after this step of a run."""
        return False

    def observe(self, loss: float) -> None:
        raise NotImplementedError


def move_towards(average: nn.Module, online: nn.Module, rate: Tensor) -> None:
    averaged = float_tensors(average)
    differences = torch._foreach_sub(float_tensors(online), averaged)
    torch._foreach_mul_(differences, rate)
    torch._foreach_add_(averaged, differences)


def float_tensors(model: nn.Module) -> list[Tensor]:
    """Those that can change."""
    own = frozen.changing_modules(model)
    found = [
        tensor for kind in ("_parameters", "_buffers") for module in own for tensor in getattr(module, kind).values()
    ]
    return list({id(t): t for t in found if t is not None and t.is_floating_point()}.values())
