"""DemoDigits, whose four domains of digits need no download. It is a demo, and no benchmark.

The handwriting is the UCI optical digits set (Alpaydin and Kaynak 1998) as scikit-learn ships it. All else is integer
arithmetic on NumPy's frozen `RandomState`, with no font, codec or filter, so the files are the same on every machine.
"""

import itertools
import shutil
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from filelock import FileLock

from domainbed_ext.datasets import folders
from domainbed_ext.datasets.base import ImageDataset, digits_space
from domainbed_ext.datasets.index import Index
from domainbed_ext.hparam import Hparams, Space
from domainbed_ext.utils.cache_dir import demo_dir

SIDE = 32
_PRINTED = """
    .###. ..#.. .###. ####. ...#. ##### ..##. ##### .###. .###.
    #...# .##.. #...# ....# ..##. #.... .#... ....# #...# #...#
    #...# ..#.. ....# ....# .#.#. ####. #.... ...#. #...# #...#
    #...# ..#.. ...#. .###. #..#. ....# ####. ...#. .###. .####
    #...# ..#.. ..#.. ....# ##### ....# #...# ..#.. #...# ....#
    #...# ..#.. .#... ....# ...#. #...# #...# ..#.. #...# ...#.
    .###. .###. ##### ####. ...#. .###. .###. ..#.. .###. .##..
"""


class DemoDigits(ImageDataset):
    N_STEPS = 301
    CHECKPOINT_FREQ = 100
    INPUT_SHAPE = (3, SIDE, SIDE)
    ENVIRONMENTS = ["plain", "photo", "ink", "print"]

    @classmethod
    def hparam_space(cls) -> Space:
        return super().hparam_space() | digits_space()

    @classmethod
    def build_index(cls, root: str | None, hparams: Hparams) -> Index:
        home = demo_folder()
        return folders.index_folders([(name, home / name) for name in cls.ENVIRONMENTS])


def demo_folder() -> Path:
    """Returns the folder in the cache that holds <domain>/<digit>/<name>.png. The first call makes the images."""
    home = demo_dir()
    home.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(home.with_suffix(".lock")):
        if not home.exists():
            staging = home.with_suffix(".partial")
            shutil.rmtree(staging, ignore_errors=True)
            random = np.random.RandomState(0)
            for name, pixels in itertools.chain(_handwritten_digits(random), _printed_digits(random)):
                path = staging / name
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(_png(pixels))
            staging.rename(home)
    return home


def _handwritten_digits(random: np.random.RandomState) -> Iterator[tuple[str, np.ndarray]]:
    """Yields each image's path and pixels. The digits go to the first three domains in turn, so none is in two."""
    from sklearn.datasets import load_digits

    handwriting = load_digits()
    for turn, number in enumerate(random.permutation(len(handwriting.images))):
        levels = handwriting.images[number].astype(np.int64) * 255 // 16
        stroke = _placed(_resized(levels, 28, 28), random)
        domain = DemoDigits.ENVIRONMENTS[turn % 3]
        yield f"{domain}/{handwriting.target[number]}/hand{number:04d}.png", _painted(stroke, *_colours(domain, random))


def _colours(domain: str, random: np.random.RandomState) -> tuple[np.ndarray, np.ndarray]:
    """Returns the background and the colour of the stroke."""
    if domain == "plain":
        return np.zeros(3, np.int64), np.full(3, 255)
    if domain == "photo":  # blotches of colour stand in for a photograph
        background = np.stack([_resized(random.randint(0, 190, (5, 5)), SIDE, SIDE) for _ in range(3)], axis=2)
        foreground = random.randint(190, 256, 3)
    else:
        background = random.randint(190, 256, 3) + random.randint(-20, 21, (SIDE, SIDE, 1))
        foreground = random.randint(0, 100, 3)
    # Either may be the dark one. A contrast that no source shows would leave a target's score to chance.
    if random.randint(2):
        return 255 - background, 255 - foreground
    return background, foreground


def _printed_digits(random: np.random.RandomState) -> Iterator[tuple[str, np.ndarray]]:
    """Yields the path and pixels of each image of the domain `print`, in a random size, weight and slant."""
    rows = [[list(glyph_row) for glyph_row in line.split()] for line in _PRINTED.strip().splitlines()]
    glyphs = 255 * (np.array(rows) == "#")
    for number in range(600):
        digit = number % 10
        glyph = _resized(np.pad(glyphs[:, digit], 1), random.randint(32, 37), random.randint(20, 27))
        bold = (glyph[3:-3] * random.randint(5, 9) // 4).clip(max=255)
        slant = random.randint(-2, 3)
        slanted = np.stack([np.roll(row, (slant * (14 - y) + 7) // 14) for y, row in enumerate(bold)])
        stroke = _placed(slanted, random)
        background, foreground = random.permutation([random.randint(0, 115, 3), random.randint(140, 256, 3)])
        yield f"print/{digit}/font{number:04d}.png", _painted(stroke, background, foreground)


def _painted(stroke: np.ndarray, background: np.ndarray, foreground: np.ndarray) -> np.ndarray:
    return background + stroke * (foreground - background) // 255


def _resized(levels: np.ndarray, height: int, width: int) -> np.ndarray:
    """Returns the levels resized bilinearly, with positions in 256ths of a pixel."""
    for length in (height, width):
        centres = 256 * len(levels) * (2 * np.arange(length) + 1) // (2 * length) - 128
        below, share = np.divmod(centres.clip(0, 256 * (len(levels) - 1)), 256)
        levels = (levels[below].T * (256 - share) + levels[(below + 1) % len(levels)].T * share) // 256
    return levels


def _placed(mask: np.ndarray, random: np.random.RandomState) -> np.ndarray:
    """Returns the stroke near the middle of a blank (SIDE, SIDE, 1) canvas."""
    canvas = np.zeros((SIDE, SIDE, 1), np.int64)
    top, left = ((SIDE - length) // 2 + random.randint(-1, 2) for length in mask.shape)
    canvas[top : top + mask.shape[0], left : left + mask.shape[1], 0] = mask
    return canvas


def _png(pixels: np.ndarray) -> bytes:
    """Returns an uncompressed PNG file. The fingerprint is of the bytes, which would differ between zlib's versions."""
    rows = b"".join(b"\0" + row.tobytes() for row in pixels.clip(0, 255).astype(np.uint8))
    # A zlib stream of one stored block: its header, the length and its complement, the data, and a checksum.
    lengths = struct.pack("<2H", len(rows), len(rows) ^ 0xFFFF)
    stream = b"\x78\x01\x01" + lengths + rows + struct.pack(">I", zlib.adler32(rows))
    header = struct.pack(">2I5B", SIDE, SIDE, 8, 2, 0, 0, 0)  # RGB with 8 bits a channel
    return b"\x89PNG\r\n\x1a\n" + _png_chunk(b"IHDR", header) + _png_chunk(b"IDAT", stream) + _png_chunk(b"IEND", b"")


def _png_chunk(kind: bytes, content: bytes) -> bytes:
    return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))
