"""DomainBed's training transform for a whole batch: drawn on the host, applied on the device.

B images, cached as S x S squares whatever their original shape.
"""

import math

import numpy as np
import torch
from torch import Tensor, nn

CROP_AREA = (0.7, 1.0)
CROP_RATIO = (3 / 4, 4 / 3)
JITTER = 0.3
GRAYSCALE_PROBABILITY = 0.1

# Columns of a row of draws. The box is left, top, width and height, as shares of the original's sides.
# FACTORS are brightness, contrast, saturation and hue; ORDER is when each is applied, from 0 to 3.
BOX, FLIP, FACTORS, ORDER, GRAYSCALE = slice(0, 4), 4, slice(5, 9), slice(9, 13), 13
_CROP_ATTEMPTS = 10
# On a CPU the many passes over the pixels are several times faster while these stay in its cache.
_CPU_CHUNK_PIXELS = 200_000


def draw(random: np.random.Generator, original_sizes: np.ndarray) -> np.ndarray:
    """One row of draws for each (width, height), distributed as torchvision's."""
    count = len(original_sizes)
    draws = np.empty((count, GRAYSCALE + 1), np.float32)
    draws[:, BOX] = _draw_boxes(random, original_sizes) / np.tile(original_sizes, 2)
    draws[:, FLIP] = random.random(count) < 0.5
    draws[:, FACTORS] = random.uniform(-JITTER, JITTER, (count, 4)) + np.array([1, 1, 1, 0])
    draws[:, ORDER] = random.random((count, 4)).argsort(1)
    draws[:, GRAYSCALE] = random.random(count) < GRAYSCALE_PROBABILITY
    return draws


def _draw_boxes(random: np.random.Generator, sizes: np.ndarray) -> np.ndarray:
    """In the originals' pixels: the first of ten attempts that fits, or else the largest central box."""
    attempts = (len(sizes), _CROP_ATTEMPTS)
    area = sizes.prod(1, keepdims=True) * random.uniform(*CROP_AREA, attempts)
    ratio = np.exp(random.uniform(math.log(CROP_RATIO[0]), math.log(CROP_RATIO[1]), attempts))
    tried = np.sqrt(np.stack([area * ratio, area / ratio], axis=2)).round()
    fits = ((tried > 0) & (tried <= sizes[:, None])).all(2)
    found = fits.any(1, keepdims=True)
    central = np.minimum(sizes, (sizes[:, ::-1] * [CROP_RATIO[1], 1 / CROP_RATIO[0]]).round())
    extent = np.where(found, tried[np.arange(len(sizes)), fits.argmax(1)], central)
    slack = sizes - extent
    corner = np.where(found, np.floor(random.random(sizes.shape) * (slack + 1)), slack // 2)
    return np.concatenate([corner, extent], axis=1)


def augment(pixels: Tensor, draws: Tensor, side: int) -> Tensor:
    """(B, S, S, 3) uint8 to (B, 3, side, side) in [0, 1]."""
    images = pixels.permute(0, 3, 1, 2).contiguous().float()
    left, top, width, height = draws[:, BOX].unbind(1)
    rows = _resampling(top, height, pixels.shape[1], side) / 255
    columns = _resampling(left, width, pixels.shape[2], side)
    columns = torch.where(draws[:, FLIP, None, None] > 0, columns.flip(1), columns)
    images = rows[:, None] @ images @ columns.mT[:, None]
    return _jitter(images, draws)


def _resampling(start: Tensor, extent: Tensor, source: int, side: int) -> Tensor:
    """(B, side, source) weights that crop one axis and resize it, with Pillow's antialiased bilinear filter."""
    start, extent = start[:, None, None] * source, extent[:, None, None] * source
    inputs = torch.arange(source, device=start.device) + 0.5
    outputs = start + (torch.arange(side, device=start.device)[:, None] + 0.5) * (extent / side)
    weights = (1 - (inputs - outputs).abs() / (extent / side).clamp_min(1)).clamp_min(0)
    # Pixels that the box does not touch stay out.
    weights = weights * ((inputs - start - extent / 2).abs() < extent / 2 + 0.499)
    return weights / weights.sum(2, keepdim=True)


def _jitter(images: Tensor, draws: Tensor) -> Tensor:
    """Colour jitter in each image's own order, then grayscale.

    Brightness, contrast and saturation are one blend with different coefficients. Three blends before the
    costly hue shift and three after it, the unused ones being the identity, cover all 24 orders.
    """
    factors, order = draws[:, FACTORS], draws[:, ORDER]
    before_hue = order[:, :3] < order[:, 3:]
    for turn in range(3):
        images = _blend(images, torch.where(before_hue & (order[:, :3] == turn), factors[:, :3], 1))
    images = _shift_hue(images, factors[:, 3, None, None, None])
    for turn in range(1, 4):
        images = _blend(images, torch.where(~before_hue & (order[:, :3] == turn), factors[:, :3], 1))
    return torch.where(draws[:, GRAYSCALE, None, None, None] > 0, _gray(images), images)


def _blend(images: Tensor, factors: Tensor) -> Tensor:
    """At most one of each image's three factors differs from 1."""
    brightness, contrast, saturation = factors[..., None, None, None].unbind(1)
    gray = _gray(images)
    towards = torch.addcmul((1 - contrast) * gray.mean((2, 3), keepdim=True), gray, 1 - saturation)
    return torch.addcmul(towards, images, brightness * contrast * saturation).clamp_(0, 1)


def _gray(images: Tensor) -> Tensor:
    red, green, blue = images.split(1, dim=1)
    return (0.2989 * red).add_(green, alpha=0.587).add_(blue, alpha=0.114)


def _shift_hue(images: Tensor, shift: Tensor) -> Tensor:
    red, green, blue = images.split(1, dim=1)
    value = images.amax(1, keepdim=True)
    chroma = value - images.amin(1, keepdim=True)
    offset = torch.where(
        value == red,
        green - blue,
        torch.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma),
    )
    sextant = offset / chroma.clamp_min(1e-12) + 6 * shift
    phase = sextant + torch.arange(5, 0, -2, device=images.device)[:, None, None]
    phase = phase - 6 * (phase / 6).floor_()
    return torch.addcmul(value, chroma, (2 - (phase - 2).abs_()).clamp_(0, 1), value=-1)


class Preprocessor(nn.Module):
    """Cached pixels to the network's input: augmented where there are draws, then normalised."""

    mean: Tensor
    std: Tensor

    def __init__(self, side: int, mean: list[float], std: list[float]) -> None:
        super().__init__()
        self.side = side
        self.register_buffer("mean", torch.tensor(mean).float().view(3, 1, 1))
        self.register_buffer("std", torch.tensor(std).float().view(3, 1, 1))

    def forward(self, pixels: Tensor, draws: Tensor | None = None) -> Tensor:
        if draws is None:
            return self.normalize(to_unit_range(pixels))
        in_chunks = pixels.device.type == "cpu" and not torch.compiler.is_compiling()
        length = max(1, _CPU_CHUNK_PIXELS // self.side**2) if in_chunks else len(pixels)
        chunks = zip(pixels.split(length), draws.split(length), strict=True)
        images = [self.normalize(augment(chunk, rows, self.side)) for chunk, rows in chunks]
        return images[0] if len(images) == 1 else torch.cat(images)

    def normalize(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std


def to_unit_range(pixels: Tensor) -> Tensor:
    """(B, S, S, 3) uint8 to (B, 3, S, S) in [0, 1]."""
    return pixels.permute(0, 3, 1, 2) / 255
