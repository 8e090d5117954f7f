"""Describes an image by a few numbers that change little when it is re-encoded or resized.

The numbers are random sums over a thumbnail. Distances between them estimate the distances between thumbnails, but they
are too few to restore a picture from. Models store them and splits depend on them, so they must never change.
"""

import math
import struct

import numpy as np
from PIL import Image

SUMS = 60
# `contrast` is the standard deviation of the thumbnail's brightness. It and `sums` are in units of 1 / UNITS_PER_LEVEL.
SIGNATURE = np.dtype([("sums", "<i2", SUMS), ("contrast", "<i2"), ("size", "<i2", 2), ("is_lossy", "<i2")])
BYTES = SIGNATURE.itemsize
_SIDE = UNITS_PER_LEVEL = 16
_LARGEST = np.iinfo(np.int16).max
_LOSSLESS_FORMATS = ("PNG", "BMP", "PPM", "TIFF")

# The weights are whole numbers, so that the sums are exact, and equal on every machine.
_BRIGHTNESS = np.array([48.0, 96, 16])
_WEIGHT_OF_GRAY = _BRIGHTNESS.sum()
_RED_AND_BLUE = np.array([[7, -6, -1], [-3, -6, 9]])
# JPEG keeps little detail in colour, so it counts only as its mean over squares of this side.
_COLOUR_SQUARE = 4

# An image that is flatter than this, in levels of 255, has nothing that it could be recognised by.
_BLANK_CONTRAST = 1
# Copies differ by at most this share of their contrast, and by at most so many levels, as a root mean square.
_SHARE_OF_CONTRAST = 1 / 3
_LOSSLESS_LEVELS = 0.3
_LOSSY_LEVELS = 1.5, 5.0
_RESIZING_LEVELS = 1.0
# The errors of lossy formats average out in a large image's thumbnail. They are at most this over the image's side.
_LOSSY_LEVELS_BY_SIDE = 96


def _weights() -> np.ndarray:
    random = np.random.RandomState(0)
    squares = _SIDE // _COLOUR_SQUARE
    brightness = random.choice([-1, 1], (SUMS, _SIDE, _SIDE, 1)) * _BRIGHTNESS
    colour = random.choice([-1, 1], (SUMS, squares, squares, 2)) @ _RED_AND_BLUE
    weights = brightness + colour.repeat(_COLOUR_SQUARE, axis=1).repeat(_COLOUR_SQUARE, axis=2)
    return weights.reshape(SUMS, -1).astype(np.float32)


_WEIGHTS = _weights()


def signature(image: Image.Image, file_format: str | None = None) -> bytes:
    """Returns the signature of an RGB image at its original size. `file_format` is Pillow's name for its type."""
    thumbnail = image.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR, reducing_gap=3)
    pixels = np.frombuffer(thumbnail.tobytes(), np.uint8).astype(np.float32)
    brightness = pixels.reshape(-1, 3) @ _BRIGHTNESS
    variance = brightness @ brightness / _SIDE**2 - (brightness.sum() / _SIDE**2) ** 2
    contrast = UNITS_PER_LEVEL * math.sqrt(max(variance, 0)) / _WEIGHT_OF_GRAY
    sums = (_WEIGHTS @ pixels / _WEIGHT_OF_GRAY).astype(np.int32).astype("<i2")
    width, height = (min(side, _LARGEST) for side in image.size)
    return sums.tobytes() + struct.pack("<4h", int(contrast), width, height, file_format not in _LOSSLESS_FORMATS)


def are_blank(signatures: np.ndarray) -> np.ndarray:
    """Says of each signature whether its image is nearly constant, or could not be read."""
    return signatures["contrast"] < _BLANK_CONTRAST * UNITS_PER_LEVEL


def are_copies(signatures: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Says of each pair of positions whether encoding and resizing can account for the signatures' difference."""
    differences = signatures["sums"][first].astype(np.float32) - signatures["sums"][second]
    distances = np.sqrt(np.einsum("ij,ij->i", differences, differences) / SUMS) / UNITS_PER_LEVEL
    is_near = distances <= max(_LOSSY_LEVELS) + _RESIZING_LEVELS
    is_near[is_near] = distances[is_near] <= _tolerances(signatures[first[is_near]], signatures[second[is_near]])
    return is_near


def _tolerances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    is_resized = (first["size"] != second["size"]).any(axis=1)
    is_lossy = (first["is_lossy"] | second["is_lossy"]).astype(bool)
    side = np.minimum(first["size"], second["size"]).min(axis=1)
    lossy_levels = np.clip(_LOSSY_LEVELS_BY_SIDE / side, *_LOSSY_LEVELS) + _RESIZING_LEVELS * is_resized
    levels = np.where(is_lossy | is_resized, lossy_levels, _LOSSLESS_LEVELS)
    contrast = np.minimum(first["contrast"], second["contrast"]) / UNITS_PER_LEVEL
    return np.minimum(levels, _SHARE_OF_CONTRAST * contrast)
