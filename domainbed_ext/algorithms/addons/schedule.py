"""Learning-rate schedules, counted in gradient steps. They are tensor operations, so a CUDA graph advances them too."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from domainbed_ext.algorithms.addons.state import refuse
from domainbed_ext.algorithms.walker import walk
from domainbed_ext.hparam import Hparams

# These are keys of an optimiser's parameter groups, so that they are saved and resumed with it.
FULL_RATE = "unscheduled_lr"
_LAST_RATE = "scheduled_lr"


class Schedule(nn.Module):
    """Counts a run's gradient steps, and scales learning rates by a warm-up and a decay."""

    taken: Tensor

    def __init__(self, hparams: Hparams, length: int) -> None:
        super().__init__()
        self.hparams = hparams
        self.length = length
        self.register_buffer("taken", torch.zeros((), dtype=torch.long))

    def advance(self) -> None:
        """Counts the gradient step that is about to be taken."""
        self.taken += 1

    def factor(self) -> Tensor:
        """Returns the share of the full rate for the gradient step that was counted last."""
        earlier_steps = (self.taken - 1).clamp_min(0)
        warmup = self.hparams["lr_warmup"]
        factor = ((earlier_steps + 1) / max(1, warmup)).clamp_max(1)
        if self.hparams["lr_schedule"] == "cosine":
            progress = ((earlier_steps - warmup) / max(1, self.length - warmup)).clamp(0, 1)
            factor = factor * (1 + torch.cos(math.pi * progress)) / 2
        elif self.hparams["lr_schedule"] == "step":
            for share in self.hparams["lr_step_at"]:
                has_dropped = earlier_steps >= round(share * self.length)
                factor = torch.where(has_dropped, factor * self.hparams["lr_step_factor"], factor)
        return factor

    def scale(self, optimizer: Optimizer, as_tensor: bool) -> None:
        """Sets the optimiser's rates. A tensor does not make a GPU wait, while a number suits any optimiser."""
        factor = self.factor()
        for group in optimizer.param_groups:
            rate = _full_rate(group) * factor
            group["lr"] = group[_LAST_RATE] = rate if as_tensor else float(rate)


def attach_schedule(algorithm: Any, hparams: Hparams) -> None:
    """Sets `algorithm.rate_schedule` if the hyperparameters ask for a warm-up or a decay."""
    if hparams["lr_schedule"] == "constant" and not hparams["lr_warmup"]:
        return
    if "lr_schedule" in algorithm.CANNOT_TAKE:
        refuse(algorithm, "lr_schedule", algorithm.CANNOT_TAKE["lr_schedule"])
    optimizers = [value for value in walk(algorithm) if isinstance(value, Optimizer)]
    if not optimizers:
        refuse(algorithm, "lr_schedule", "its constructor makes no torch optimiser")
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            _full_rate(group)
    algorithm.rate_schedule = Schedule(hparams, algorithm.run_length)
    state = algorithm._addon_state
    state.has_schedule = True
    # A replayable step does the same operations every time, so it makes no optimiser on the way.
    all_are_attributes = set(optimizers) == set(_optimizer_attributes(algorithm))
    state.has_hidden_optimizers = not (all_are_attributes and algorithm.step_is_replayable())


@contextmanager
def scheduled_rates(algorithm: Any, advances: bool) -> Iterator[None]:
    """Gives the algorithm's optimisers their scheduled rates for the step in the block, if it has a schedule.

    Args:
        algorithm: The algorithm that takes the step.
        advances: Whether the step is a gradient step, which the schedule counts.
    """
    state = algorithm._addon_state
    if not state.has_schedule:
        yield
        return
    if advances:
        algorithm.rate_schedule.advance()
    for optimizer in _optimizer_attributes(algorithm):
        _scale_rates(algorithm, optimizer)
    if not state.has_hidden_optimizers:
        yield
        return
    # Only torch sees an optimiser that is wrapped in another, or that is made during the step.
    with register_optimizer_step_pre_hook(lambda optimizer, *_: _scale_rates(algorithm, optimizer)):
        yield


def _optimizer_attributes(algorithm: Any) -> list[Optimizer]:
    return [value for value in vars(algorithm).values() if isinstance(value, Optimizer)]


def _scale_rates(algorithm: Any, optimizer: Optimizer) -> None:
    if any(_was_set_elsewhere(group) for group in optimizer.param_groups):
        refuse(algorithm, "lr_schedule", "it sets its own rates")
    algorithm.rate_schedule.scale(optimizer, as_tensor=algorithm.declares_network())


def _full_rate(group: dict[str, Any]) -> float:
    """Returns the rate that a parameter group was made with, and notes it in the group on the first call."""
    if FULL_RATE not in group:
        group[FULL_RATE] = float(group["lr"])
    return group[FULL_RATE]


def _was_set_elsewhere(group: dict[str, Any]) -> bool:
    """Says whether other code has changed the group's rate since the schedule last set it."""
    rate = group["lr"]
    scheduled = group.get(_LAST_RATE, rate)
    if rate is scheduled:
        return False
    # Comparing tensors by value would make a GPU wait.
    return isinstance(rate, Tensor) or rate != scheduled
