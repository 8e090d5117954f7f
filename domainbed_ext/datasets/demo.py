"""DemoDigits: four digit domains made with no download. A demo, not a benchmark.

The handwriting is the UCI optical digits set (Alpaydin and Kaynak 1998) as scikit-learn ships it, the
photos are scikit-learn's samples, and the fonts are matplotlib's.
"""

import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from filelock import FileLock
from PIL import Image, ImageDraw, ImageFont

from domainbed_ext.cache_dir import demo_dir
from domainbed_ext.datasets import folders
from domainbed_ext.datasets.base import ImageDataset, digits_space
from domainbed_ext.datasets.index import Index
from domainbed_ext.hparam import Hparams, Space

SIDE = 32
_FONTS = [
    "DejaVuSans", "DejaVuSans-Bold", "DejaVuSans-Oblique", "DejaVuSansMono", "DejaVuSansMono-Bold",
    "DejaVuSerif", "DejaVuSerif-Bold", "STIXGeneralBol", "cmss10", "cmtt10",
]  # fmt: skip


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
                Image.fromarray((255 * pixels.clip(0, 1)).round().astype(np.uint8)).save(path)
            staging.rename(home)
    return home


def _images() -> Iterator[tuple[str, int, str, np.ndarray]]:
    import matplotlib
    from sklearn.datasets import load_digits, load_sample_images

    random = np.random.RandomState(0)
    handwriting, photos = load_digits(), load_sample_images().images
    # Dealt out, so that no handwritten digit is in two domains.
    for turn, number in enumerate(random.permutation(len(handwriting.images))):
        stroke = _placed(Image.fromarray((handwriting.images[number] * 255 / 16).astype(np.uint8)), 28, 28, random)
        domain = DemoDigits.ENVIRONMENTS[turn % 3]
        if domain == "plain":
            pixels = stroke.repeat(3, axis=2)
        elif domain == "photo":
            pixels = np.abs(_patch(photos[random.randint(len(photos))], random) - stroke)
        else:
            paper = random.uniform(0.75, 1, 3) + random.normal(0, 0.05, (SIDE, SIDE, 1))
            pixels = paper + stroke * (random.uniform(0, 0.4, 3) - paper)
        yield domain, int(handwriting.target[number]), f"hand{number:04d}", pixels

    fonts = [ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts", "ttf", f"{n}.ttf"), 64) for n in _FONTS]
    for number in range(600):
        glyph = Image.new("L", (96, 96))
        font = fonts[random.randint(len(fonts))]
        ImageDraw.Draw(glyph).text((48, 48), str(number % 10), 255, font, anchor="mm", stroke_width=2)
        glyph = glyph.rotate(random.uniform(-10, 10), Image.Resampling.BILINEAR)
        stroke = _placed(glyph.crop(glyph.getbbox()), random.randint(16, 22), random.randint(25, 29), random)
        back, front = random.permutation([random.uniform(0, 0.45, 3), random.uniform(0.55, 1, 3)])
        yield "print", number % 10, f"font{number:04d}", back + stroke * (front - back)


def _placed(mask: Image.Image, width: int, height: int, random: np.random.RandomState) -> np.ndarray:
    """The stroke, near the middle of a blank (SIDE, SIDE, 1) canvas."""
    canvas = Image.new("L", (SIDE, SIDE))
    corner = ((SIDE - width) // 2 + random.randint(-1, 2), (SIDE - height) // 2 + random.randint(-1, 2))
    canvas.paste(mask.resize((width, height), Image.Resampling.BICUBIC), corner)
    return np.asarray(canvas)[..., None] / 255


def _patch(photo: np.ndarray, random: np.random.RandomState) -> np.ndarray:
    top, left = (random.randint(length - SIDE) for length in photo.shape[:2])
    return photo[top : top + SIDE, left : left + SIDE] / 255
