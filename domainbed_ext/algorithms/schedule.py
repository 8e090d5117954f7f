"""Learning-rate schedules, counted in gradient steps. All is tensor work, so it advances under graph replay too."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from domainbed_ext.hparam import Hparams


def factor(taken: Tensor, length: int, hparams: Hparams) -> Tensor:
    """Of the rate, for the gradient step that follows `taken` others. It rises to 1 over the warm-up, then decays."""
    warmup = hparams["lr_warmup"]
    rising = ((taken + 1) / max(1, warmup)).clamp_max(1)
    if hparams["lr_schedule"] == "cosine":
        progress = ((taken - warmup) / max(1, length - warmup)).clamp(0, 1)
        return rising * (1 + torch.cos(math.pi * progress)) / 2
    for share in hparams["lr_step_at"] if hparams["lr_schedule"] == "step" else ():
        rising = torch.where(taken >= round(share * length), rising * hparams["lr_step_factor"], rising)
    return rising


class Schedule(nn.Module):
    """Scales the rate of every optimiser. A step of `counted`, which moves the features, is a gradient step."""

    taken: Tensor
    full_rates: Tensor
    rates: Tensor

    def __init__(
        self, hparams: Hparams, optimizers: Sequence[torch.optim.Optimizer], counted: Any, length: int
    ) -> None:
        super().__init__()
        self.hparams, self.length = hparams, length
        full = torch.tensor([float(group["lr"]) for optimizer in optimizers for group in optimizer.param_groups])
        self.register_buffer("taken", torch.zeros((), dtype=torch.long))
        self.register_buffer("full_rates", full, persistent=False)
        self.register_buffer("rates", full.clone())
        first = 0
        for optimizer in optimizers:
            optimizer.register_step_pre_hook(partial(self._before_step, first, optimizer is counted))
            first += len(optimizer.param_groups)

    def _before_step(self, first: int, counts: bool, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if counts:
            self.rates.copy_(self.full_rates * factor(self.taken, self.length, self.hparams))
            self.taken += 1
        # Views, made anew since moving the module or loading the optimiser's state would leave old ones behind.
        for place, group in enumerate(optimizer.param_groups, first):
            group["lr"] = self.rates[place]
