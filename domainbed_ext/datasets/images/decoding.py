"""Decodes images to RGB pixels."""

import os
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageFile, ImageOps

from domainbed_ext.utils import limits

MAX_PIXELS = limits.IMAGE_PIXELS
# The range of files with more than 8 bits, unless `pixel_range` says otherwise.
FULL_RANGE = (0, 65535)
_CHUNK_BYTES = 32 * 2**20

# The least and the greatest value of an image with more than 8 bits.
Extremes = tuple[float, float] | None


class Decoded(NamedTuple):
    """One decoded image. `pixels` is None for a file that cannot be read, and `problem` then says why."""

    pixels: np.ndarray | None
    original_size: tuple[int, int]
    problem: str = ""
    extremes: Extremes = None


def open_rgb(source: Path | Image.Image, pixel_range: Sequence[float] | None = None) -> Image.Image:
    """Returns the image as a viewer shows it: upright, with transparency on white, and scaled to 8 bits."""
    return _load(source, pixel_range)[0]


def decode_image(source: Path | Image.Image, side: int, pixel_range: Sequence[float] | None = None) -> Decoded:
    """Returns a file or a PIL image resized to a square, as DomainBed's evaluation does. A PIL image is not changed."""
    try:
        image, extremes = _load(source, pixel_range)
        return Decoded(np.asarray(image.resize((side, side), Image.Resampling.BILINEAR)), image.size, "", extremes)
    except MemoryError:
        raise
    except Image.UnidentifiedImageError:
        return Decoded(None, (side, side), "not an image")
    except Exception as error:  # each of Pillow's codecs has its own types
        return Decoded(None, (side, side), str(error) or repr(error))


def decode_all(
    folder: Path, paths: Sequence[str], side: int, pixel_range: Sequence[float] | None = None
) -> Iterator[Decoded]:
    """Yields each file as `decode_image` gives it. Files are decoded in parallel, a bounded number at a time.

    A truncated file is read as far as possible, and its `problem` says so.
    """
    decode = partial(decode_image, side=side, pixel_range=pixel_range)
    chunk_length = max(1, min(512, _CHUNK_BYTES // (3 * side * side)))
    with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:
        for start in range(0, len(paths), chunk_length):
            files = [folder / path for path in paths[start : start + chunk_length]]
            with truncated_files(allowed=False):
                chunk = list(pool.map(decode, files))
            for file, decoded in zip(files, chunk, strict=True):
                yield decoded if decoded.pixels is not None else _decode_truncated(file, side, pixel_range)


@contextmanager
def truncated_files(allowed: bool) -> Iterator[None]:
    """Sets whether Pillow reads truncated files. The switch is global, so never set it inside a thread."""
    was_allowed = ImageFile.LOAD_TRUNCATED_IMAGES
    ImageFile.LOAD_TRUNCATED_IMAGES = allowed
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            yield
    finally:
        ImageFile.LOAD_TRUNCATED_IMAGES = was_allowed


def _decode_truncated(file: Path, side: int, pixel_range: Sequence[float] | None) -> Decoded:
    with truncated_files(allowed=True):
        decoded = decode_image(file, side, pixel_range)
    return decoded if decoded.pixels is None else decoded._replace(problem="truncated")


def _load(source: Path | Image.Image, pixel_range: Sequence[float] | None) -> tuple[Image.Image, Extremes]:
    if isinstance(source, Image.Image):
        _check_size(source)
        return _to_rgb(ImageOps.exif_transpose(source), pixel_range)
    if not source.is_file():  # a named pipe would block for ever
        raise OSError("not a file")
    with Image.open(source) as image:
        _check_size(image)
        ImageOps.exif_transpose(image, in_place=True)
        return _to_rgb(image, pixel_range)


def _check_size(image: Image.Image) -> None:
    """Raises if the image is too large. The size comes from the file's header, so nothing is decoded yet."""
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(f"{image.width} x {image.height} pixels is over the limit of {MAX_PIXELS:,}")


def _to_rgb(image: Image.Image, pixel_range: Sequence[float] | None) -> tuple[Image.Image, Extremes]:
    extremes = None
    if image.mode.startswith(("I", "F")):
        image, extremes = _to_eight_bits(image, pixel_range)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB"), extremes


def _to_eight_bits(image: Image.Image, pixel_range: Sequence[float] | None) -> tuple[Image.Image, Extremes]:
    is_float = image.mode == "F"
    if is_float and pixel_range is None:
        raise ValueError('floating-point pixels have no known range; set "pixel_range", such as [0, 1]')
    low, high = pixel_range or FULL_RANGE
    values = np.nan_to_num(np.asarray(image, np.float32), nan=low, posinf=high, neginf=low)
    # A range of whole numbers has one more level than its width.
    width = high - low if is_float else high - low + 1
    levels = (values - low) * (256 / width)
    return Image.fromarray(levels.clip(0, 255).astype(np.uint8)), (float(values.min()), float(values.max()))
