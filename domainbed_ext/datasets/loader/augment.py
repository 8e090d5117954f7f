"""The training transform for a whole batch. Its random values are drawn on the host, and applied on the device.

In shapes, B is the number of images, and S the side of the squares as which they are cached.
"""

import math

import numpy as np
import torch
from torch import Tensor, nn

from domainbed_ext.datasets.images.transform import CROP_RATIO, DOMAINBED, Augmentation

# Columns of a row of draws. The box is left, top, width and height, as shares of the original's sides.
# FACTORS are brightness, contrast, saturation and hue; ORDER is when each is applied, from 0 to 3.
BOX, FLIP, FACTORS, ORDER, GRAYSCALE = slice(0, 4), 4, slice(5, 9), slice(9, 13), 13
_CROP_ATTEMPTS = 10
# On a CPU the many passes over the pixels are several times faster while these stay in its cache.
_CPU_CHUNK_PIXELS = 200_000
# From this side up, a CPU gains more by skipping each image's unused passes than it loses in calls.
_CPU_SINGLE_SIDE = 96
_BRIGHTNESS, _CONTRAST, _SATURATION, _HUE = range(4)


def draw(random: np.random.Generator, original_sizes: np.ndarray, augmentation: Augmentation = DOMAINBED) -> np.ndarray:
    """Returns one row of draws for each (width, height), distributed as torchvision's are.

    A part that is off takes its random numbers all the same, so that switching it does not change the other parts.
    """
    count, jitter = len(original_sizes), np.array(augmentation.jitter)
    draws = np.empty((count, GRAYSCALE + 1), np.float32)
    draws[:, BOX] = _draw_boxes(random, original_sizes, augmentation) / np.tile(original_sizes, 2)
    draws[:, FLIP] = (random.random(count) < 0.5) & augmentation.flip
    draws[:, FACTORS] = random.uniform(-jitter, jitter, (count, 4)) + np.array([1, 1, 1, 0])
    draws[:, ORDER] = random.random((count, 4)).argsort(1)
    draws[:, GRAYSCALE] = random.random(count) < augmentation.grayscale
    return draws


def _draw_boxes(random: np.random.Generator, sizes: np.ndarray, augmentation: Augmentation) -> np.ndarray:
    """Returns crop boxes in the originals' pixels: the first attempt that fits, or else the largest central box."""
    attempts = (len(sizes), _CROP_ATTEMPTS)
    area = sizes.prod(1, keepdims=True) * random.uniform(augmentation.crop_area, 1, attempts)
    ratio = np.exp(random.uniform(math.log(CROP_RATIO[0]), math.log(CROP_RATIO[1]), attempts))
    if not augmentation.stretch:
        ratio = sizes[:, :1] / sizes[:, 1:]
    tried = np.sqrt(np.stack([area * ratio, area / ratio], axis=2)).round()
    fits = ((tried > 0) & (tried <= sizes[:, None])).all(2)
    any_fits = fits.any(1, keepdims=True)
    central = np.minimum(sizes, (sizes[:, ::-1] * [CROP_RATIO[1], 1 / CROP_RATIO[0]]).round())
    extent = np.where(any_fits, tried[np.arange(len(sizes)), fits.argmax(1)], central)
    slack = sizes - extent
    corner = np.where(any_fits, np.floor(random.random(sizes.shape) * (slack + 1)), slack // 2)
    return np.concatenate([corner, extent], axis=1)


def augment(pixels: Tensor, draws: Tensor, side: int) -> Tensor:
    """Augments (B, S, S, 3) uint8 pixels to (B, 3, side, side) images in [0, 1]."""
    images = pixels.permute(0, 3, 1, 2).contiguous().float()
    left, top, width, height = draws[:, BOX].unbind(1)
    rows = _resampling(top, height, pixels.shape[1], side) / 255
    columns = _resampling(left, width, pixels.shape[2], side)
    columns = torch.where(draws[:, FLIP, None, None] > 0, columns.flip(1), columns)
    images = rows[:, None] @ images @ columns.mT[:, None]
    return _jitter(images, draws)


def _augment_one(pixels: Tensor, row: np.ndarray, side: int) -> Tensor:
    """Augments one (S, S, 3) image on the host, where the draws can choose which operations run."""
    left, top, width, height = row[BOX].tolist()
    # The second pass is the first on the transpose, since whole rows are what a CPU sums quickly.
    image = _resample_rows(pixels.flatten(1).float(), top, height, side, 1 / 255, flip=False)
    image = _resample_rows(_transposed(image).view(-1, 3 * side), left, width, side, 1, flip=bool(row[FLIP]))
    images = _transposed(image).view(1, 3, side, side)
    for operation in row[ORDER].argsort():
        factor = float(row[FACTORS][operation])
        if operation == _HUE:
            images = _shift_hue(images, factor) if factor else images
        elif operation == _BRIGHTNESS:
            images.mul_(factor).clamp_(0, 1)
        else:
            towards = _gray(images).mean() if operation == _CONTRAST else _gray(images)
            images.lerp_(towards, 1 - factor).clamp_(0, 1)
    if row[GRAYSCALE]:
        images = _gray(images).expand_as(images)
    return images[0]


def _transposed(matrix: Tensor) -> Tensor:
    return matrix.T.contiguous()


def _resample_rows(rows: Tensor, start: float, extent: float, side: int, gain: float, flip: bool) -> Tensor:
    """Applies the weights of `_resampling` without their zeros: each output row is a sum of a few input rows."""
    start, extent = start * len(rows), extent * len(rows)
    support = max(1.0, extent / side)
    outputs = np.arange(side)[::-1] if flip else np.arange(side)
    centres = start + (outputs[:, None] + 0.5) * (extent / side)
    taps = np.floor(centres + 0.5 - support).astype(np.int64) + np.arange(math.ceil(2 * support))
    weights = (1 - np.abs(taps + 0.5 - centres) / support).clip(0)
    weights *= np.abs(taps + 0.5 - start - extent / 2) < extent / 2 + 0.499
    weights *= gain / weights.sum(1, keepdims=True)
    indices = torch.from_numpy(taps.clip(0, len(rows) - 1))
    return nn.functional.embedding_bag(indices, rows, mode="sum", per_sample_weights=torch.from_numpy(weights).float())


def _resampling(start: Tensor, extent: Tensor, source: int, side: int) -> Tensor:
    """Returns (B, side, source) weights that crop one axis and resize it with Pillow's antialiased bilinear filter."""
    start, extent = start[:, None, None] * source, extent[:, None, None] * source
    inputs = torch.arange(source, device=start.device) + 0.5
    outputs = start + (torch.arange(side, device=start.device)[:, None] + 0.5) * (extent / side)
    weights = (1 - (inputs - outputs).abs() / (extent / side).clamp_min(1)).clamp_min(0)
    # Pixels that the box does not touch stay out.
    weights = weights * ((inputs - start - extent / 2).abs() < extent / 2 + 0.499)
    return weights / weights.sum(2, keepdim=True)


def _jitter(images: Tensor, draws: Tensor) -> Tensor:
    """Applies the colour jitter in each image's own order, and then grayscale.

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
    """Applies brightness, contrast and saturation. At most one of an image's three factors may differ from 1."""
    brightness, contrast, saturation = factors[..., None, None, None].unbind(1)
    gray = _gray(images)
    towards = torch.addcmul((1 - contrast) * gray.mean((2, 3), keepdim=True), gray, 1 - saturation)
    return torch.addcmul(towards, images, brightness * contrast * saturation).clamp_(0, 1)


def _gray(images: Tensor) -> Tensor:
    red, green, blue = images.split(1, dim=1)
    return (0.2989 * red).add_(green, alpha=0.587).add_(blue, alpha=0.114)


def _shift_hue(images: Tensor, shift: Tensor | float) -> Tensor:
    """Turns the hue by a share of the colour circle."""
    red, green, blue = images.split(1, dim=1)
    value = torch.maximum(torch.maximum(red, green), blue)
    lowest = torch.minimum(torch.minimum(red, green), blue)
    chroma = value - lowest
    # The hue's distance from red, in sextants, is the way round the colour hexagon: the greater of green and blue
    # rises, red falls, and the lesser rises. It needs no `where`, which is slow on a CPU.
    way = (green - lowest).add_(blue - lowest).add_(value - red)
    sextant = (way / chroma.clamp_min(1e-12)).copysign_(green - blue) + 6 * shift
    phase = sextant + torch.arange(5, 0, -2, device=images.device)[:, None, None]
    phase.sub_((phase * (1 / 6)).floor_(), alpha=6)
    return torch.addcmul(value, chroma, phase.sub_(2).abs_().sub_(2).clamp_(-1, 0))


class Preprocessor(nn.Module):
    """Turns cached pixels into the network's input. They are augmented if there are draws, and then normalised."""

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
        if pixels.device.type != "cpu" or torch.compiler.is_compiling():
            return self.normalize(augment(pixels, draws, self.side))
        if self.side >= _CPU_SINGLE_SIDE:
            batch = torch.empty(len(pixels), 3, self.side, self.side)
            for image, row, place in zip(pixels, draws.numpy(), batch, strict=True):
                torch.sub(_augment_one(image, row, self.side), self.mean, out=place).div_(self.std)
            return batch
        length = max(1, _CPU_CHUNK_PIXELS // self.side**2)
        chunks = zip(pixels.split(length), draws.split(length), strict=True)
        images = [self.normalize(augment(chunk, rows, self.side)) for chunk, rows in chunks]
        return images[0] if len(images) == 1 else torch.cat(images)

    def normalize(self, images: Tensor) -> Tensor:
        """Normalises images whose values lie in [0, 1]."""
        return (images - self.mean) / self.std


def to_unit_range(pixels: Tensor) -> Tensor:
    """Converts (B, S, S, 3) uint8 pixels to (B, 3, S, S) images in [0, 1]."""
    return pixels.permute(0, 3, 1, 2) / 255
