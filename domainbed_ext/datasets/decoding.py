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

# Checked from the header, before decoding. A 150-megapixel image takes 600 MB to decode.
MAX_PIXELS = 150_000_000
_CHUNK_BYTES = 32 * 2**20


class Decoded(NamedTuple):
    """`pixels` is None for a file that cannot be read, and `problem` then says why."""

    pixels: np.ndarray | None
    original_size: tuple[int, int]
    problem: str = ""


def open_rgb(path: Path) -> Image.Image:
    """The image as a viewer shows it: upright, with transparency on white, and 16 bits scaled to 8."""
    with Image.open(path) as file:
        if file.width * file.height > MAX_PIXELS:
            raise ValueError(f"{file.width} x {file.height} pixels is over the limit of {MAX_PIXELS:,}")
        ImageOps.exif_transpose(file, in_place=True)
        image: Image.Image = file
        if image.mode == "F":
            raise ValueError("floating-point pixels have no known range; save it with 8 or 16 bits")
        if image.mode.startswith("I"):
            image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")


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


def decode_all(folder: Path, paths: Sequence[str], side: int) -> Iterator[Decoded]:
    """Each file resized to side x side as DomainBed's evaluation does. In parallel, with bounded memory."""
    chunk_length = max(1, min(512, _CHUNK_BYTES // (3 * side * side)))
    threads = min(16, os.cpu_count() or 1)
    with ThreadPoolExecutor(threads) as pool:
        for start in range(0, len(paths), chunk_length):
            files = [folder / path for path in paths[start : start + chunk_length]]
            with truncated_files(allowed=False):
                chunk = list(pool.map(lambda file: _decode(file, side), files))
            for file, decoded in zip(files, chunk, strict=True):
                yield decoded if decoded.pixels is not None else _decode_truncated(file, side)


def _decode_truncated(file: Path, side: int) -> Decoded:
    with truncated_files(allowed=True):
        decoded = _decode(file, side)
    return decoded if decoded.pixels is None else decoded._replace(problem="truncated")


def _decode(file: Path, side: int) -> Decoded:
    try:
        image = open_rgb(file)
        return Decoded(np.asarray(image.resize((side, side), Image.Resampling.BILINEAR)), image.size)
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        reason = "not an image" if isinstance(error, Image.UnidentifiedImageError) else str(error)
        return Decoded(None, (side, side), reason)
