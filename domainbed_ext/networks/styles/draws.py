"""Draws that the random parts share: whether one fires, and which images it pairs."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

_on_device = False


@contextmanager
def on_device(wanted: bool) -> Iterator[None]:
    """For compiled or captured steps, which run the same operations whatever is drawn."""
    global _on_device
    before, _on_device = _on_device, wanted
    try:
        yield
    finally:
        _on_device = before


def fires(probability: float, device: torch.device) -> bool | Tensor:
    """On the host where the step may branch, so that a draw that does not fire costs no work and no wait."""
    if _on_device or torch.compiler.is_compiling():
        return torch.rand((), device=device) < probability
    return bool(torch.rand((), device="cpu") < probability)


def partners(count: int, device: torch.device, domains: int = 1) -> Tensor:
    """A permutation of a batch. With several domains, in equal runs, each image gets one of another."""
    noise = torch.rand(count, device=device)
    if domains == 1:
        return noise.argsort()
    places = torch.arange(count, device=device)
    shuffled_within = (places * domains // count + noise / 2).argsort()
    shift = torch.randint(1, domains, (), device=device) * (count // domains)
    return shuffled_within[(places + shift) % count]
