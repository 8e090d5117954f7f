"""Decodes images to RGB pixels."""

import itertools
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageFile, ImageOps
from PIL.ExifTags import Base as Tag

from domainbed_ext.datasets.images import other_types
from domainbed_ext.datasets.images.reading import DEFAULT, FULL_RANGE, Reading
from domainbed_ext.utils import limits

MAX_PIXELS = limits.IMAGE_PIXELS
_CHUNK_BYTES = 32 * 2**20
# The further frames of a phone's JPEG are previews and depth maps, and those of a Photoshop file are its layers.
_FIRST_FRAME_IS_THE_IMAGE = ("MPO", "PSD")
# Values of a TIFF's tags NewSubfileType and PlanarConfiguration.
_PREVIEW_OR_MASK, _BANDS_APART = 0b101, 2
# From this level up, alpha hardly changes a pixel.
_OPAQUE = 240
_OPPOSITE_ORDER = {"L": "B", "B": "L", "N": "B" if sys.byteorder == "little" else "L"}

# Returns the signature of an image at its original size, given its file's format.
Sign = Callable[[Image.Image, str | None], bytes]


@dataclass
class Traits:
    """What a file holds beside its pixels, and what may show that it was not read as it was meant.

    Attributes:
        extremes: The least and the greatest value, if it has more than 8 bits.
        pages: The number of its pages or frames.
        alpha_is_data: Whether the band that is tagged as alpha looks like a measurement, such as infrared.
        format: Pillow's name for the file's type.
    """

    extremes: tuple[float, float] | None = None
    pages: int = 1
    alpha_is_data: bool = False
    format: str | None = None


class Decoded(NamedTuple):
    """One decoded image. `pixels` is None for a file that cannot be read, and `problem` then says why."""

    pixels: np.ndarray | None
    original_size: tuple[int, int]
    problem: str = ""
    traits: Traits = Traits()
    signature: bytes = b""


def open_rgb(source: Path | Image.Image, reading: Reading = DEFAULT) -> Image.Image:
    """Returns the image as a viewer shows it: upright, with transparency on white, and scaled to 8 bits."""
    return _load(source, reading)[0]


def decode_image(
    source: Path | Image.Image, side: int, reading: Reading = DEFAULT, sign: Sign | None = None
) -> Decoded:
    """Returns a file or a PIL image resized to a square, as DomainBed's evaluation does. A PIL image is not changed."""
    try:
        image, traits = _load(source, reading)
        pixels = np.asarray(image.resize((side, side), Image.Resampling.BILINEAR))
        return Decoded(pixels, image.size, "", traits, sign(image, traits.format) if sign else b"")
    except MemoryError:
        raise
    except Image.UnidentifiedImageError:
        return Decoded(None, (side, side), other_types.why_undecodable(str(source)) or "not an image")
    except Exception as error:  # each of Pillow's codecs has its own types
        return Decoded(None, (side, side), str(error) or repr(error))


def decode_all(
    folder: Path, paths: Sequence[str], side: int, reading: Reading = DEFAULT, sign: Sign | None = None
) -> Iterator[Decoded]:
    """Yields each file as `decode_image` gives it. Files are decoded in parallel, a bounded number at a time.

    A truncated file is read as far as possible, and its `problem` says so.
    """
    decode = partial(decode_image, side=side, reading=reading, sign=sign)
    chunk_length = max(1, min(512, _CHUNK_BYTES // (3 * side * side)))
    with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:
        for start in range(0, len(paths), chunk_length):
            files = [folder / path for path in paths[start : start + chunk_length]]
            with truncated_files(allowed=False):
                chunk = list(pool.map(decode, files))
            for file, decoded in zip(files, chunk, strict=True):
                yield decoded if decoded.pixels is not None else _decode_truncated(file, decode)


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


def _decode_truncated(file: Path, decode: Callable[[Path], Decoded]) -> Decoded:
    with truncated_files(allowed=True):
        decoded = decode(file)
    return decoded if decoded.pixels is None else decoded._replace(problem="truncated")


def _load(source: Path | Image.Image, reading: Reading) -> tuple[Image.Image, Traits]:
    traits = Traits()
    if isinstance(source, Image.Image):
        if not _needs_its_file(source):
            _check_size(source)
            traits.format = source.format
            return _to_rgb(ImageOps.exif_transpose(source), reading, traits), traits
        source = Path(source.filename)  # type: ignore[attr-defined]
    if not source.is_file():  # a named pipe would block for ever
        raise OSError("not a file")
    with Image.open(source) as image:
        traits.format = image.format
        if not _has_pages(image):
            return _read_frame(source, image, reading, traits), traits
        frames = _frames_of_pages(image)
    traits.pages = len(frames)
    return _read_pages(source, frames, reading, traits), traits


def _needs_its_file(image: Any) -> bool:
    """Says whether a PIL image is just as it was opened, and its file holds more than loading it would give."""
    is_untouched = getattr(image, "tile", None) and image.filename and not image.tell()
    return bool(is_untouched) and (_has_pages(image) or _has_deep_color(image))


def _check_size(image: Image.Image) -> None:
    """Raises if the image is too large. The size comes from the file's header, so nothing is decoded yet."""
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(f"{image.width} x {image.height} pixels is over the limit of {MAX_PIXELS:,}")


def _has_pages(image: Image.Image) -> bool:
    return image.format not in _FIRST_FRAME_IS_THE_IMAGE and getattr(image, "is_animated", False)


def _frames_of_pages(image: Any) -> list[int]:
    """Returns the numbers of the frames that are images of their own, unlike a TIFF's previews and masks."""
    if image.format != "TIFF":
        return list(range(image.n_frames))
    frames = [0]
    # Pillow cannot seek to a mask, or past it.
    with suppress(EOFError, SyntaxError):
        for frame in itertools.count(1):
            image.seek(frame)
            if not image.tag_v2.get(Tag.NewSubfileType, 0) & _PREVIEW_OR_MASK:
                frames.append(frame)
    return frames


def _read_pages(file: Path, frames: Sequence[int], reading: Reading, traits: Traits) -> Image.Image:
    """Returns the chosen page, or the chosen pages as red, green and blue."""
    pages = reading.pages if reading.pages and len(frames) > 1 else (0,)
    if max(pages) >= len(frames):
        raise ValueError(f"it has the pages 0 to {len(frames) - 1}, and no page {max(pages)}")
    images = []
    for page in pages:
        with Image.open(file) as image:
            image.seek(frames[page])
            images.append(_read_frame(file, image, reading, traits))
    if len(images) == 1:
        return images[0]
    channels = [image.convert("L") for image in images]
    return Image.merge("RGB", [*channels, Image.new("L", channels[0].size)][:3])


def _read_frame(file: Path, image: Any, reading: Reading, traits: Traits) -> Image.Image:
    """Returns the frame at which a file is open, as RGB."""
    _check_size(image)
    if image.format == "TIFF" and len(image.getbands()) == 1 and image.tag_v2.get(Tag.SamplesPerPixel, 1) > 1:
        raise ValueError(other_types.TIFF_BANDS)  # Pillow would read the first band alone
    if image.format == "TIFF" and reading.alpha_band == "ignore":
        # Pillow would divide the colours by a band that is tagged as premultiplied alpha.
        _change_raw_mode(image, lambda mode: mode.replace("RGBa", "RGBA"))
    if _has_deep_color(image):
        image = _read_deep_color(file, image, reading, traits)
    else:
        ImageOps.exif_transpose(image, in_place=True)
    return _to_rgb(image, reading, traits)


def _has_deep_color(image: Any) -> bool:
    if image.mode not in ("RGB", "RGBA") or image.format not in ("PNG", "TIFF"):
        return False
    if image.format == "TIFF":
        return 16 in image.tag_v2.get(Tag.BitsPerSample, ())
    return any(tile.args in ("RGB;16B", "RGBA;16B") for tile in image.tile)


def _read_deep_color(file: Path, image: Any, reading: Reading, traits: Traits) -> Image.Image:
    """Scales 16-bit colour to 8 bits. Pillow keeps a value's upper byte, and in the opposite byte order its lower."""
    if image.format == "TIFF" and image.tag_v2.get(Tag.PlanarConfiguration) == _BANDS_APART:
        if image.info["compression"] == "raw" or reading.pixel_range:
            raise ValueError("its 16-bit bands are stored apart. Save it with interleaved bands, or as a PNG")
        return ImageOps.exif_transpose(image)
    with Image.open(file) as again:
        again.seek(image.tell())
        _change_raw_mode(again, lambda mode: mode[:-1].replace("RGBa", "RGBA") + _OPPOSITE_ORDER[mode[-1]])
        lower = np.asarray(ImageOps.exif_transpose(again))
    pixels = np.array(ImageOps.exif_transpose(image))
    pixels[..., :3] = _to_eight_bits(pixels[..., :3] * np.uint16(256) + lower[..., :3], reading, traits)
    return Image.fromarray(pixels)


def _change_raw_mode(image: Any, change: Callable[[str], str]) -> None:
    """Changes how Pillow will unpack the bytes of a PNG or a TIFF that it has not loaded yet."""
    image.tile = [
        tile._replace(args=change(tile.args) if image.format == "PNG" else (change(tile.args[0]), *tile.args[1:]))
        for tile in image.tile
    ]


def _to_rgb(image: Image.Image, reading: Reading, traits: Traits) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = Image.fromarray(_to_eight_bits(np.asarray(image), reading, traits))
    if image.mode in ("RGBA", "LA"):
        if reading.alpha_band == "ignore":
            return image.convert("RGB")
        traits.alpha_is_data |= _looks_like_data(image.getchannel("A"), traits.format)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _looks_like_data(alpha: Image.Image, file_format: str | None) -> bool:
    """Says whether a band is unlike transparency, which is clear or opaque except at edges, or else is even."""
    counts = alpha.histogram()
    between = counts[1:_OPAQUE]
    # A TIFF's writer tags any further band as alpha, so less is enough to doubt it.
    if file_format == "TIFF":
        return sum(between) > sum(counts[_OPAQUE:])
    return sum(between) > max(sum(counts) / 2, 2 * max(between))


def _to_eight_bits(values: np.ndarray, reading: Reading, traits: Traits) -> np.ndarray:
    low, high = reading.pixel_range or FULL_RANGE
    # A range of whole numbers has one more level than its width.
    width = high - low if values.dtype.kind == "f" else high - low + 1
    values = np.nan_to_num(values.astype(np.float32), nan=low, posinf=high, neginf=low)
    extremes = float(values.min()), float(values.max()), *(traits.extremes or ())
    traits.extremes = min(extremes), max(extremes)
    return ((values - low) * (256 / width)).clip(0, 255).astype(np.uint8)
