"""The random draws that the styles share: whether one acts on a batch, and which images it pairs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

_on_device = False


@contextmanager
def on_device(wanted: bool) -> Iterator[None]:
    """Makes `fires` draw on the device within the block, since compiled and captured steps cannot branch on it."""
    global _on_device
    before = _on_device
    _on_device = wanted
    try:
        yield
    finally:
        _on_device = before


def fires(probability: float, device: torch.device) -> bool | Tensor:
    """Draws whether a style acts on this batch.

    Where the step may branch, the answer is a `bool` from the host, so a style that does not fire costs nothing.
    """
    if _on_device or torch.compiler.is_compiling():
        return torch.rand((), device=device) < probability
    return bool(torch.rand((), device="cpu") < probability)


class ImageDomains:
    """Knows the source domain of each image of the step that is being taken."""

    def __init__(self) -> None:
        self.begin([], torch.device("cpu"))

    def begin(self, sizes: Sequence[int], device: torch.device) -> None:
        """Starts a step whose images come one domain after another, `sizes` of each."""
        self.sizes = list(sizes)
        self.device = device
        # A step that rearranges its batch sets this.
        self.declared: Tensor | None = None

    def of_batch(self) -> Tensor:
        """Returns the domain of each image of the batch."""
        if self.declared is not None:
            return self.declared
        if len(set(self.sizes)) == 1:
            return torch.arange(sum(self.sizes), device=self.device) // self.sizes[0]
        return torch.cat([torch.full((size,), domain, device=self.device) for domain, size in enumerate(self.sizes)])

    def of_copies(self, count: int) -> Tensor | None:
        """Returns the domains of `count` images that are whole copies of the batch, or None if they cannot be."""
        batch_size = sum(self.sizes) if self.declared is None else len(self.declared)
        if batch_size == 0 or count % batch_size != 0:
            return None
        return self.of_batch().repeat(count // batch_size)


def partners(count: int, device: torch.device, domains: int = 1, image_domains: Tensor | None = None) -> Tensor:
    """Returns a random permutation of a batch, which gives each image its partner.

    Args:
        count: The number of images.
        device: Where the permutation is drawn.
        domains: With two or more domains of equal size, each image gets a partner from another domain.
        image_domains: The domain of each image. Without it, the images come one domain after another.
    """
    noise = torch.rand(count, device=device)
    if domains == 1:
        return noise.argsort()
    if image_domains is None:
        image_domains = torch.arange(count, device=device) * domains // count
    # Line the images up by domain, shuffled within each, and pair each with the image some whole domains further on.
    lined_up = (image_domains + noise / 2).argsort()
    places = image_domains.argsort(stable=True).argsort()
    shift = torch.randint(1, domains, (), device=device) * (count // domains)
    return lined_up[(places + shift) % count]
