"""Compares an exported file with the model that it was made from."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from domainbed_ext.errors import UserError

# Batches of images, each with the model's outputs.
Expected = list[tuple[Tensor, list[Tensor]]]

# Other than the size that is traced.
_BATCH_SIZES = (1, 3)
_TOLERANCE = 1e-3


def random_batches(input_shape: tuple[int, ...]) -> Iterator[Tensor]:
    """Images with shapes at several scales; the same ones on every call."""
    generator = torch.Generator().manual_seed(0)
    for size in _BATCH_SIZES:
        images = torch.rand(size, *input_shape, generator=generator)
        if images.ndim == 4:
            coarse = torch.rand(size, images.shape[1], 4, 4, generator=generator)
            images = 0.2 * images + 0.8 * nn.functional.interpolate(coarse, images.shape[2:])
        yield images


def checked_gap(expected: Tensor, found: Tensor, what: str, advice: str) -> float:
    """The greatest difference of a batch's outputs, which is refused if rounding cannot explain it."""
    gap = float((expected - found).abs().max()) if expected.shape == found.shape else math.inf
    if not gap <= _TOLERANCE * max(1.0, float(expected.abs().max())):
        raise UserError(
            f"{what} differ from the model's by {gap:.3g} in a batch of {len(expected)}, so nothing was written. "
            f"{advice}"
        )
    return gap
