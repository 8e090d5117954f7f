"""DemoDigits: four digit domains made with no download. A demo, not a benchmark.

The handwriting is the UCI optical digits set (Alpaydin and Kaynak 1998) as scikit-learn ships it. All else is integer
arithmetic on NumPy's frozen `RandomState`, with no font, codec or filter, so the files are the same on every machine.
"""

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
    """The images, as <domain>/<digit>/<number>.png in the cache. Made on first use."""
    home = demo_dir()
    home.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(home.with_suffix(".lock")):
        if not home.exists():
            staging = home.with_suffix(".partial")
            shutil.rmtree(staging, ignore_errors=True)
            for domain, digit, name, pixels in _images():
                path = staging / domain / str(digit) / f"{name}.png"
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(_png(pixels))
            staging.rename(home)
    return home


def _images() -> Iterator[tuple[str, int, str, np.ndarray]]:
    from sklearn.datasets import load_digits

    random, handwriting = np.random.RandomState(0), load_digits()
    # Dealt out, so that no handwritten digit is in two domains.
    for turn, number in enumerate(random.permutation(len(handwriting.images))):
        stroke = _placed(_resized(handwriting.images[number].astype(np.int64) * 255 // 16, 28, 28), random)
        domain = DemoDigits.ENVIRONMENTS[turn % 3]
        if domain == "plain":
            back, front = np.zeros(3, np.int64), np.full(3, 255)
        elif domain == "photo":  # blotches of colour stand in for a photograph
            back = np.stack([_resized(random.randint(0, 190, (5, 5)), SIDE, SIDE) for _ in range(3)], axis=2)
            front = random.randint(190, 256, 3)
        else:
            back = random.randint(190, 256, 3) + random.randint(-20, 21, (SIDE, SIDE, 1))
            front = random.randint(0, 100, 3)
        # Either may be the dark one. A contrast that no source shows would leave its score to chance.
        if domain != "plain" and random.randint(2):
            back, front = 255 - back, 255 - front
        yield domain, int(handwriting.target[number]), f"hand{number:04d}", back + stroke * (front - back) // 255

    glyphs = 255 * (np.array([list(map(list, line.split())) for line in _PRINTED.strip().splitlines()]) == "#")
    for number in range(600):
        glyph = _resized(np.pad(glyphs[:, number % 10], 1), random.randint(32, 37), random.randint(20, 27))
        bold, slant = (glyph[3:-3] * random.randint(5, 9) // 4).clip(max=255), random.randint(-2, 3)
        stroke = _placed(np.stack([np.roll(row, (slant * (14 - y) + 7) // 14) for y, row in enumerate(bold)]), random)
        back, front = random.permutation([random.randint(0, 115, 3), random.randint(140, 256, 3)])
        yield "print", number % 10, f"font{number:04d}", back + stroke * (front - back) // 255


def _resized(levels: np.ndarray, height: int, width: int) -> np.ndarray:
    """Bilinear, in 256ths of a pixel."""
    for length in (height, width):
        centres = 256 * len(levels) * (2 * np.arange(length) + 1) // (2 * length) - 128
        below, share = np.divmod(centres.clip(0, 256 * (len(levels) - 1)), 256)
        levels = (levels[below].T * (256 - share) + levels[(below + 1) % len(levels)].T * share) // 256
    return levels


def _placed(mask: np.ndarray, random: np.random.RandomState) -> np.ndarray:
    """The stroke, near the middle of a blank (SIDE, SIDE, 1) canvas."""
    canvas = np.zeros((SIDE, SIDE, 1), np.int64)
    top, left = ((SIDE - length) // 2 + random.randint(-1, 2) for length in mask.shape)
    canvas[top : top + mask.shape[0], left : left + mask.shape[1], 0] = mask
    return canvas


def _png(pixels: np.ndarray) -> bytes:
    """Uncompressed, since the fingerprint is of the files' bytes, and those differ between versions of zlib."""
    rows = b"".join(b"\0" + row.tobytes() for row in pixels.clip(0, 255).astype(np.uint8))
    stored = b"\x78\x01\x01" + struct.pack("<2H", len(rows), len(rows) ^ 0xFFFF) + rows
    header = struct.pack(">2I5B", SIDE, SIDE, 8, 2, 0, 0, 0)
    chunks = b"IHDR" + header, b"IDAT" + stored + struct.pack(">I", zlib.adler32(rows)), b"IEND"
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)
