"""Compares an exported file with the model that it was made from."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from domainbed_ext.errors import UserError
from domainbed_ext.inference.exports.outputs import Exported

# These differ from the batch size that is traced, which is 2.
_BATCH_SIZES = (1, 3)
_TOLERANCE = 1e-3


class Example(NamedTuple):
    """A batch of images, and the model's outputs for it by their names."""

    images: Tensor
    outputs: dict[str, Tensor]


def make_examples(model: Exported) -> list[Example]:
    """Returns batches of random images with the model's outputs."""
    batches = _random_batches(model.input_shape)
    return list(map(Example, batches, _seeded_outputs(model, batches)))


def compare(exported: Callable[[Tensor], Any], examples: Sequence[Example], advice: str) -> float:
    """Returns the greatest difference between a file's outputs and the model's, and raises if it is too great."""
    differences = []
    results = _seeded_outputs(exported, [example.images for example in examples])
    for example, outputs in zip(examples, results, strict=True):
        for name, expected in example.outputs.items():
            differences.append(_check_difference(expected.float(), outputs[name].float(), name, advice))
    return max(differences)


@torch.no_grad()
def _seeded_outputs(model: Callable[[Tensor], Any], batches: Sequence[Tensor]) -> list[dict[str, Tensor]]:
    """Returns each batch's outputs under a fixed seed, because a `predict` may sample, as Monte Carlo dropout does."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        results = [model(images) for images in batches]
    return [{"scores": result} if isinstance(result, Tensor) else result for result in results]


def _random_batches(input_shape: tuple[int, ...]) -> list[Tensor]:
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


def _check_difference(expected: Tensor, actual: Tensor, name: str, advice: str) -> float:
    """Returns the greatest difference between two outputs, and raises if rounding cannot explain it."""
    difference = float((expected - actual).abs().max()) if expected.shape == actual.shape else math.inf
    allowed = _TOLERANCE * max(1.0, float(expected.abs().max()))
    if math.isnan(difference) or difference > allowed:
        raise UserError(
            f"The export's values of {name} differ from the model's by {difference:.3g} in a batch of {len(expected)}, "
            f"so nothing was written. {advice}"
        )
    return difference
