"""Finds the parts of an algorithm that could train, but are in none of its optimisers."""

import re
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from domainbed_ext.algorithms.walker import walk

_NAMES_A_FOLLOWER = re.compile(r"teacher|average|frozen|momentum|(^|_)(ema|sma|swa|swad|avg)(_|$)", re.IGNORECASE)


def names(algorithm: nn.Module) -> list[str]:
    """Returns the names of those modules and parameters. Frozen parts, teachers and averages are left out."""
    optimizers = [value for value in walk(algorithm) if isinstance(value, torch.optim.Optimizer)]
    optimised = {tensor for optimizer in optimizers for group in optimizer.param_groups for tensor in group["params"]}
    # Without an optimiser, an algorithm makes its own as it goes, or trains nothing.
    return list(_left_out(algorithm, optimised, "")) if optimised else []


def _left_out(module: nn.Module, optimised: set[Tensor], prefix: str) -> Iterator[str]:
    for name, parameter in module.named_parameters(recurse=False):
        if parameter.requires_grad and parameter not in optimised and not _follows(name, [parameter], optimised):
            yield prefix + name
    for name, child in module.named_children():
        trainable: list[Tensor] = [parameter for parameter in child.parameters() if parameter.requires_grad]
        if not optimised.isdisjoint(trainable):
            yield from _left_out(child, optimised, f"{prefix}{name}.")
        elif trainable and child.training and not _follows(name, trainable, optimised):
            yield prefix + name


def _follows(name: str, parameters: list[Tensor], optimised: set[Tensor]) -> bool:
    """Says whether a part is a teacher or an average: by its name, or because it starts as a copy of what trains."""
    if _NAMES_A_FOLLOWER.search(name):
        return True
    # Constant tensors, such as biases of zero, are equal by chance.
    varied = [parameter for parameter in parameters if len(parameter.flatten()[:64].unique()) > 1]
    return bool(varied) and all(any(torch.equal(parameter, other) for other in optimised) for parameter in varied)
