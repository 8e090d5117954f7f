"""Compares an exported file with the model that it was made from."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from domainbed_ext.errors import UserError

# These differ from the batch size that is traced, which is 2.
_BATCH_SIZES = (1, 3)
_TOLERANCE = 1e-3


class Example(NamedTuple):
    """A batch of images, and the model's outputs for it."""

    images: Tensor
    outputs: list[Tensor]


def random_batches(input_shape: tuple[int, ...]) -> list[Tensor]:
    """Returns batches of random images with both coarse and fine structure. They are the same on every call."""
    generator = torch.Generator().manual_seed(0)
    batches = []
    for size in _BATCH_SIZES:
        images = torch.rand(size, *input_shape, generator=generator)
        if images.ndim == 4:
            coarse = torch.rand(size, images.shape[1], 4, 4, generator=generator)
            images = 0.2 * images + 0.8 * nn.functional.interpolate(coarse, images.shape[2:])
        batches.append(images)
    return batches


def check_difference(expected: Tensor, actual: Tensor, subject: str, advice: str) -> float:
    """Returns the greatest difference between two outputs, and raises if rounding cannot explain it."""
    difference = float((expected - actual).abs().max()) if expected.shape == actual.shape else math.inf
    allowed = _TOLERANCE * max(1.0, float(expected.abs().max()))
    if math.isnan(difference) or difference > allowed:
        raise UserError(
            f"{subject} differ from the model's by {difference:.3g} in a batch of {len(expected)}, so nothing was "
            f"written. {advice}"
        )
    return difference
