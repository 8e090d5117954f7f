"""What cropping from the cache costs: the same crops from the cached square, and by Pillow from the original."""

import argparse
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from tabulate import tabulate

from domainbed_ext.datasets.images import decoding
from domainbed_ext.datasets.images.transform import DOMAINBED
from domainbed_ext.datasets.listing import list_images
from domainbed_ext.datasets.loader import augment

_SIDE = 224


def compare(image: Image.Image, cache_size: int, random: np.random.Generator) -> tuple[float, float]:
    """The mean difference in 8-bit levels, and the share of the edge strength that is kept."""
    draws = augment.draw(random, np.array([image.size]), DOMAINBED)
    draws[:, augment.FLIP], draws[:, augment.FACTORS], draws[:, augment.GRAYSCALE] = 0, (1, 1, 1, 0), 0
    left, top, width, height = (draws[0, augment.BOX] * np.tile(image.size, 2)).round().astype(int)
    crop = image.crop((left, top, left + width, top + height))
    exact = np.asarray(crop.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR), float)
    cached = torch.tensor(np.asarray(image.resize((cache_size, cache_size), Image.Resampling.BILINEAR)))
    ours = 255 * augment.augment(cached[None], torch.from_numpy(draws), _SIDE)[0].permute(1, 2, 0).numpy()
    edges = [sum(np.abs(np.diff(pixels, axis=axis)).mean() for axis in (0, 1)) for pixels in (ours, exact)]
    return np.abs(ours - exact).mean(), edges[0] / edges[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, nargs="+")
    parser.add_argument("--cache_sizes", type=int, nargs="+", default=[224, 320, 448])
    parser.add_argument("--crops", type=int, default=200)
    options = parser.parse_args()
    paths, rows = list_images(options.images).paths, []
    for size in options.cache_sizes:
        random = np.random.default_rng(0)
        pairs = [compare(decoding.open_rgb(Path(path)), size, random) for path in random.choice(paths, options.crops)]
        rows.append([size, *np.mean(pairs, axis=0)])
    print(
        tabulate(
            rows,
            ["cache_size", "Mean difference (of 255)", "Edge strength kept"],
            "github",
            floatfmt=["", ".2f", ".0%"],
        )
    )


if __name__ == "__main__":
    main()
