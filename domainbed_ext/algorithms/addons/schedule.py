"""Learning-rate schedules, counted in gradient steps. All is tensor work, so it advances under graph replay too."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from domainbed_ext.hparam import Hparams

FULL_RATE, _LAST_RATE = "unscheduled_lr", "scheduled_lr"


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
    """Scales the rates of the optimisers that it is shown. Those given here are shown whenever they step."""

    taken: Tensor

    def __init__(
        self, hparams: Hparams, optimizers: Sequence[torch.optim.Optimizer] = (), counted: Any = None, length: int = 1
    ) -> None:
        super().__init__()
        self.hparams, self.length = hparams, length
        self.register_buffer("taken", torch.zeros((), dtype=torch.long))
        for optimizer in optimizers:
            if optimizer is counted:
                optimizer.register_step_pre_hook(lambda *_: self.advance())
            optimizer.register_step_pre_hook(lambda stepping, *_: self.scale(stepping))

    def advance(self) -> None:
        """At the start of each gradient step."""
        self.taken += 1

    def scale(self, optimizer: torch.optim.Optimizer, as_tensor: bool = True) -> None:
        """A tensor makes no GPU wait, and a number suits any optimiser."""
        share = factor((self.taken - 1).clamp_min(0), self.length, self.hparams)
        for group in optimizer.param_groups:
            rate = full_rate(group) * share
            group["lr"] = group[_LAST_RATE] = rate if as_tensor else float(rate)


def full_rate(group: dict[str, Any]) -> float:
    """The rate that the group was made with. It is kept in the group, so that it resumes with the optimiser."""
    if FULL_RATE not in group:
        group[FULL_RATE] = float(group["lr"])
    return group[FULL_RATE]


def was_changed(optimizer: torch.optim.Optimizer) -> bool:
    """Whether other code has set a rate since `scale` did."""
    rates = [(group["lr"], group.get(_LAST_RATE, group["lr"])) for group in optimizer.param_groups]
    return any(now is not last and (isinstance(now, Tensor) or now != last) for now, last in rates)
