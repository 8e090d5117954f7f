"""Image files to RGB pixels."""

import os
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageFile, ImageOps

from domainbed_ext.utils import limits

MAX_PIXELS = limits.IMAGE_PIXELS
# Of files with more than 8 bits, unless `pixel_range` says otherwise.
FULL_RANGE = (0, 65535)
_CHUNK_BYTES = 32 * 2**20


class Decoded(NamedTuple):
    """`pixels` is None for a file that cannot be read, and `problem` then says why."""

    pixels: np.ndarray | None
    original_size: tuple[int, int]
    problem: str = ""
    # The least and the greatest value of a file with more than 8 bits.
    extremes: tuple[float, float] | None = None


def open_rgb(path: Path, pixel_range: Sequence[float] | None = None) -> Image.Image:
    """The image as a viewer shows it: upright, with transparency on white, and `pixel_range` scaled to 8 bits."""
    return _open(path, pixel_range)[0]


def _open(path: Path, pixel_range: Sequence[float] | None) -> tuple[Image.Image, tuple[float, float] | None]:
    if not path.is_file():  # a named pipe would block for ever
        raise OSError("not a file")
    with Image.open(path) as file:
        # From the header, before decoding.
        if file.width * file.height > MAX_PIXELS:
            raise ValueError(f"{file.width} x {file.height} pixels is over the limit of {MAX_PIXELS:,}")
        ImageOps.exif_transpose(file, in_place=True)
        image: Image.Image = file
        extremes = None
        if image.mode == "F" and pixel_range is None:
            raise ValueError('floating-point pixels have no known range; set "pixel_range", such as [0, 1]')
        if image.mode.startswith(("I", "F")):
            low, high = pixel_range or FULL_RANGE
            values = np.nan_to_num(np.asarray(image, np.float32), nan=low, posinf=high, neginf=low)
            extremes = float(values.min()), float(values.max())
            # A range of whole numbers has one more level than its width.
            levels = (values - low) * (256 / (high - low + (image.mode != "F")))
            image = Image.fromarray(levels.clip(0, 255).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB"), extremes


@contextmanager
def truncated_files(allowed: bool) -> Iterator[None]:
    """Pillow's switch is global, so it is set around whole passes, never inside a thread."""
    before, ImageFile.LOAD_TRUNCATED_IMAGES = ImageFile.LOAD_TRUNCATED_IMAGES, allowed
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            yield
    finally:
        ImageFile.LOAD_TRUNCATED_IMAGES = before


def decode_all(
    folder: Path, paths: Sequence[str], side: int, pixel_range: Sequence[float] | None = None
) -> Iterator[Decoded]:
    """Each file resized to side x side as DomainBed's evaluation does. In parallel, with bounded memory."""
    chunk_length = max(1, min(512, _CHUNK_BYTES // (3 * side * side)))
    threads = min(16, os.cpu_count() or 1)
    with ThreadPoolExecutor(threads) as pool:
        for start in range(0, len(paths), chunk_length):
            files = [folder / path for path in paths[start : start + chunk_length]]
            with truncated_files(allowed=False):
                chunk = list(pool.map(lambda file: _decode(file, side, pixel_range), files))
            for file, decoded in zip(files, chunk, strict=True):
                yield decoded if decoded.pixels is not None else _decode_truncated(file, side, pixel_range)


def _decode_truncated(file: Path, side: int, pixel_range: Sequence[float] | None) -> Decoded:
    with truncated_files(allowed=True):
        decoded = _decode(file, side, pixel_range)
    return decoded if decoded.pixels is None else decoded._replace(problem="truncated")


def _decode(file: Path, side: int, pixel_range: Sequence[float] | None) -> Decoded:
    try:
        image, extremes = _open(file, pixel_range)
        return Decoded(np.asarray(image.resize((side, side), Image.Resampling.BILINEAR)), image.size, "", extremes)
    except MemoryError:
        raise
    except Exception as error:  # each of Pillow's codecs has its own types
        reason = "not an image" if isinstance(error, Image.UnidentifiedImageError) else str(error) or repr(error)
        return Decoded(None, (side, side), reason)
