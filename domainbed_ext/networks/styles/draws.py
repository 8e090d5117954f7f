"""The random draws that the styles share: whether one acts on a batch, and which images it pairs."""

from collections.abc import Iterator, Sequence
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


class ImageDomains:
    """The source domain of each image of the step that is being taken."""

    def __init__(self) -> None:
        self.begin([], torch.device("cpu"))

    def begin(self, sizes: Sequence[int], device: torch.device) -> None:
        self.sizes, self.device = list(sizes), device
        # Set by a step that rearranges its batch.
        self.declared: Tensor | None = None

    def of_batch(self) -> Tensor:
        if self.declared is not None:
            return self.declared
        if len(set(self.sizes)) == 1:
            return torch.arange(sum(self.sizes), device=self.device) // self.sizes[0]
        return torch.cat([torch.full((size,), domain, device=self.device) for domain, size in enumerate(self.sizes)])

    def of_copies(self, count: int) -> Tensor | None:
        """For `count` images that are copies of the batch, one after another. None if they cannot be."""
        size = sum(self.sizes) if self.declared is None else len(self.declared)
        return self.of_batch().repeat(count // size) if size and count % size == 0 else None


def partners(count: int, device: torch.device, domains: int = 1, of_images: Tensor | None = None) -> Tensor:
    """A permutation of a batch. With several domains of equal size, each image gets one of another.

    Without the domains `of_images`, they are taken to come in equal runs.
    """
    noise = torch.rand(count, device=device)
    if domains == 1:
        return noise.argsort()
    if of_images is None:
        of_images = torch.arange(count, device=device) * domains // count
    shuffled_within, places = (of_images + noise / 2).argsort(), of_images.argsort(stable=True).argsort()
    shift = torch.randint(1, domains, (), device=device) * (count // domains)
    return shuffled_within[(places + shift) % count]
