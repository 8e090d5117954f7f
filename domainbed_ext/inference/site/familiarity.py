"""Tells which images are unlike those that a model was validated on.

An image's unfamiliarity is the mean distance from its features to those of the nearest reference images (Sun et al.
2022). The features are first drawn towards one radius around the reference's mean, by taking the square root of their
own radius. At their own radius, a domain that varies much would hide an unknown class in one that varies little. At
exactly one radius, a style that exaggerates a known one would be missed.

A network may map a blank or noise frame close to real images, so these frames are found by their pixels.

Here an image's `features` are its projected features, followed by its `pixel_statistics`.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Annotated

import msgspec
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from domainbed_ext.inference.site import projected_features, shift
from domainbed_ext.inference.site.projected_features import DIMENSIONS

FLAGGED_SHARE = 0.05
STATISTICS = 3
WIDTH = DIMENSIONS + STATISTICS
# The unfamiliarity of a blank or noise frame. No distance between projected features comes near it.
EMPTY_FRAME = 10.0
MIN_IMAGES = 3

_NEIGHBOURS = 5
# A reference image that is this much nearer than the next one is the image itself.
_SAME_IMAGE_RATIO = 0.25
# Smaller distances between features are lost in their rounding when they are stored.
_RESOLUTION = 1e-3
_GRID_SIDE = 32
_BLANK_CONTRAST = 8 / 255
_NOISE_ROUGHNESS = 0.5
# The usual range of a statistic leaves out this share of the reference images at each end, and is then widened.
_TAIL_SHARE = 0.025
_WIDENING = 1.1
_CHUNK = 4096

_Statistics = Annotated[list[float], msgspec.Meta(min_length=STATISTICS, max_length=STATISTICS)]


def pixel_statistics(images: Tensor) -> Tensor:
    """Returns each image's brightness, contrast and roughness, from a gray copy of about 32 pixels a side.

    The roughness is the square of the mean step between neighbouring pixels, relative to the contrast. It is near 0 for
    a photograph and 1 for white noise. With a mean of squared steps, a drawing's few thin lines would pass for noise.
    """
    if images.ndim == 4:
        cell = min(images.shape[2:]) // _GRID_SIDE
        images = (F.avg_pool2d(images, cell) if cell > 1 else images).mean(1)
    gray = images.flatten(1).float()
    brightness = gray.mean(1, keepdim=True)
    spread = torch.linalg.vector_norm(gray - brightness, dim=1, keepdim=True)
    steps = torch.linalg.vector_norm(gray[:, 1:] - gray[:, :-1], ord=1, dim=1, keepdim=True)
    ratio = steps / (spread + 1e-3)
    pixels = gray.shape[1]
    return torch.cat([brightness, spread / math.sqrt(pixels), ratio * ratio * (math.pi / 4 / pixels)], dim=1)


class Neighbours:
    """Measures the distance from images to the nearest of some reference images."""

    def __init__(self, packed_features: bytes) -> None:
        reference = torch.from_numpy(projected_features.unpack(packed_features))
        self.count = max(1, min(_NEIGHBOURS, len(reference) - 2))
        self._centre = reference.mean(0)
        points = self._points(reference)
        self._weights, self._squared_norms = (-2 * points).T.contiguous(), points.square().sum(1)
        radius = (reference - self._centre).norm(dim=1).median().item()
        self.least_threshold = _RESOLUTION / math.sqrt(radius + _RESOLUTION)

    def _points(self, features: Tensor) -> Tensor:
        centred = features[:, :DIMENSIONS].float() - self._centre.to(features.device)
        return centred / (torch.linalg.vector_norm(centred, dim=1, keepdim=True) + _RESOLUTION).sqrt()

    def distance(self, features: Tensor, excluded: Tensor | None = None) -> Tensor:
        """Returns each image's mean distance to its nearest reference images, of which it is not one itself.

        `excluded` marks, for each image, further reference images that do not count.
        """
        device, points = features.device, self._points(features)
        partial = torch.addmm(self._squared_norms.to(device), points, self._weights.to(device))
        if excluded is not None:
            partial = partial.masked_fill(excluded, math.inf)
        nearest = partial.topk(self.count + 1, largest=False).values + points.square().sum(1, keepdim=True)
        distances = nearest.relu().sqrt()
        is_itself = distances[:, :1] < _SAME_IMAGE_RATIO * distances[:, 1:2]
        return torch.where(is_itself, distances[:, 1:], distances[:, :-1]).mean(1)


class Familiarity(msgspec.Struct, frozen=True, dict=True):
    """What a calibration keeps in order to flag unfamiliar images. No image can be recovered from it.

    Attributes:
        fitted_on: The name of the images that count as familiar.
        threshold: An image is unfamiliar if its unfamiliarity is above this.
        lowest: The lower end of the usual range of each pixel statistic.
        highest: The upper end.
        packed_features: The projected features of a sample of the images.
    """

    fitted_on: str
    threshold: Annotated[float, msgspec.Meta(gt=0, lt=EMPTY_FRAME)]
    lowest: _Statistics
    highest: _Statistics
    packed_features: bytes

    def __post_init__(self) -> None:
        if len(projected_features.unpack(self.packed_features)) < MIN_IMAGES:
            raise ValueError("it has too few features")

    @cached_property
    def neighbours(self) -> Neighbours:
        """The sample, ready to be searched."""
        return Neighbours(self.packed_features)

    def unfamiliarity(self, features: Tensor, excluded: Tensor | None = None) -> Tensor:
        """Returns each image's distance from the familiar ones, or `EMPTY_FRAME` for a blank or noise frame."""
        statistics = features[:, DIMENSIONS:].float()
        # A frame is empty if it lies outside two ranges: that of the familiar images, and that of images with content.
        lowest = statistics.new_tensor([self.lowest, [-math.inf, _BLANK_CONTRAST, -math.inf]])
        highest = statistics.new_tensor([self.highest, [math.inf, math.inf, _NOISE_ROUGHNESS]])
        excess = torch.maximum(lowest - statistics[:, None], statistics[:, None] - highest)
        is_empty = excess.amax(2).amin(1) > 0
        return self.neighbours.distance(features, excluded).masked_fill(is_empty, EMPTY_FRAME)


def judge(flags: Sequence[Familiarity], features: Tensor) -> tuple[Tensor, Tensor]:
    """Marks the unfamiliar images, and those among them that are blank or noise frames.

    For an ensemble, `features` has the members' side by side, and each unfamiliarity counts relative to its threshold.
    """
    if len(flags) == 1:
        values = flags[0].unfamiliarity(features)
        return values > flags[0].threshold, values >= EMPTY_FRAME
    of_members = torch.stack(
        [flag.unfamiliarity(own) for flag, own in zip(flags, features.split(WIDTH, 1), strict=False)], dim=1
    )
    is_empty = of_members.amax(1) >= EMPTY_FRAME
    relative = of_members / of_members.new_tensor([flag.threshold for flag in flags])
    return is_empty | (relative.mean(1) > 1), is_empty


def fit(features: np.ndarray, groups: np.ndarray, name: str) -> Familiarity:
    """Returns the flag that marks `FLAGGED_SHARE` of these images, and as many of further ones like them.

    Each image is measured without the reference images of its own group, because a new image has none there.
    """
    sample = shift.sample_of(len(features))
    lowest, highest = np.quantile(features[:, DIMENSIONS:], [_TAIL_SHARE, 1 - _TAIL_SHARE], axis=0)
    lowest, highest = lowest - (_WIDENING - 1) * abs(lowest), highest + (_WIDENING - 1) * abs(highest)
    packed = projected_features.pack(features[sample])
    flag = Familiarity(name, _RESOLUTION, lowest.tolist(), highest.tolist(), packed)
    largest_group = np.unique(groups[sample], return_counts=True)[1].max()
    if len(sample) - largest_group <= flag.neighbours.count:
        groups = np.arange(len(features))

    chunks = zip(torch.from_numpy(features).split(_CHUNK), torch.from_numpy(groups).split(_CHUNK), strict=True)
    sample_groups = torch.from_numpy(groups[sample])
    values = torch.cat([flag.unfamiliarity(rows, numbers[:, None] == sample_groups) for rows, numbers in chunks])
    distances = values[values < EMPTY_FRAME].sort().values
    kept = len(values) - int(FLAGGED_SHARE * len(values))
    # The threshold lies between two images, or beyond the last, so that rounding moves none across it.
    threshold = distances[kept - 1 : kept + 1].mean() if kept < len(distances) else 1.01 * distances[-1]
    return msgspec.structs.replace(flag, threshold=max(float(threshold), flag.neighbours.least_threshold))
