"""Measures what finding copies costs beside indexing and caching, and how well it tells copies from other images.

python -m benchmarks.copies cost 10000 100000
python -m benchmarks.copies accuracy data/digits4
"""

import argparse
import io
import os
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image
from tabulate import tabulate

from domainbed_ext import hparams_registry
from domainbed_ext.datasets import ImageFolder, folders, groups
from domainbed_ext.datasets.checks import copies, signatures
from domainbed_ext.datasets.images.digests import all_digests
from domainbed_ext.utils import cache_dir

# Small images are the quickest to cache, so the search's share is the largest with them.
_SIDE = 32
_TIMED_SIGNATURES = 2000
_QUALITIES = (90, 75, 50, 30)
_RE_ENCODED = 1000


def jpeg(image: Image.Image, quality: int = 90) -> bytes:
    content = io.BytesIO()
    image.save(content, "JPEG", quality=quality)
    return content.getvalue()


def picture(random: np.random.Generator) -> Image.Image:
    return Image.fromarray(random.integers(256, size=(8, 8, 3), dtype=np.uint8)).resize((_SIDE, _SIDE))


def seconds(action: Callable[[], object]) -> float:
    started = time.process_time()
    action()
    return time.process_time() - started


def measure_cost(count: int, all_equal: bool, folder: Path) -> list[object]:
    """Returns a row of the table. Equal images differ in a last byte, or their digests would spare the search."""
    random = np.random.default_rng(0)
    first = jpeg(picture(random))
    for number in range(count):
        file = folder / f"data/site{number % 2}/class{number // 2 % 10}/{number}.jpg"
        if number < 20:
            file.parent.mkdir(parents=True)
        file.write_bytes(first + str(number).encode() if all_equal else jpeg(picture(random)))
    os.environ[cache_dir.VARIABLE] = str(folder / "cache")
    hparams = hparams_registry.resolve("ERM", "ImageFolder", 0, 0, {"image_size": _SIDE, "backbone": "convnet"})

    started = time.process_time()
    dataset = ImageFolder(str(folder / "data"), [], hparams)
    domains = dataset.index.domains
    all_digests(domains)
    described = groups.signatures_of(dataset)
    caching = time.process_time() - started
    # The signatures are taken while the images are cached, so their part of that is timed on a sample.
    sample = picture(random)
    signing = (
        count / _TIMED_SIGNATURES * seconds(lambda: [signatures.signature(sample) for _ in range(_TIMED_SIGNATURES)])
    )
    searching = seconds(lambda: groups.related_sets(domains, described))
    later = seconds(lambda: groups.related_sets(domains, groups.signatures_of(dataset)))

    tracemalloc.start()
    set_count = len(np.unique(copies.number_copies(described)))
    megabytes = tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()
    share = f"{(signing + searching) / (caching - signing):.0%}"
    kind = "all equal" if all_equal else "distinct"
    return [f"{count:,} {kind}", set_count, caching - signing, signing, searching, share, later, megabytes]


def report_cost(options: argparse.Namespace) -> None:
    """Prints the CPU time and the memory for so many distinct images, and for so many equal ones."""
    import scipy.sparse.csgraph  # noqa: F401  (imports are not timed)

    import domainbed_ext.datasets.images.torch_dataset  # noqa: F401

    rows = []
    for count in options.counts:
        for all_equal in (False, True):
            with tempfile.TemporaryDirectory() as folder:
                rows.append(measure_cost(count, all_equal, Path(folder)))
    times = ["Indexing and caching (s)", "Signatures (s)", "Search (s)", "Added", "A later run (s)"]
    print(tabulate(rows, ["Images", "Sets", *times, "Search's memory (MB)"], "github", floatfmt=".2f", intfmt=","))


def signatures_of(contents: list[bytes]) -> np.ndarray:
    images = (Image.open(io.BytesIO(content)) for content in contents)
    rows = b"".join(signatures.signature(image.convert("RGB"), image.format) for image in images)
    return np.frombuffer(rows, np.uint8).reshape(len(contents), -1)


def report_accuracy(options: argparse.Namespace) -> None:
    """Prints how many of a folder's images are taken for copies, and how many re-encoded copies are found."""
    files = [file.path for _, file in folders.files_below(options.folder) if folders.is_image(file.name)]
    contents = list(dict.fromkeys(Path(file).read_bytes() for file in files))
    originals = signatures_of(contents)
    merged = len(contents) - len(np.unique(copies.number_copies(originals)))
    print(f"{merged:,} of {len(contents):,} files with different bytes are taken for a copy of another.")
    chosen = np.random.default_rng(0).permutation(len(contents))[:_RE_ENCODED]
    images = [Image.open(io.BytesIO(contents[position])).convert("RGB") for position in chosen]
    for quality in _QUALITIES:
        added = signatures_of([jpeg(image, quality) for image in images])
        numbers = copies.number_copies(np.concatenate([originals, added]))
        print(
            f"JPEG quality {quality}: {np.mean(numbers[len(contents) :] == numbers[chosen]):.1%} of copies are found."
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    subcommands = parser.add_subparsers(required=True)
    cost = subcommands.add_parser("cost")
    cost.add_argument("counts", type=int, nargs="*", default=[10_000, 100_000])
    cost.set_defaults(run=report_cost)
    accuracy = subcommands.add_parser("accuracy")
    accuracy.add_argument("folder", type=Path)
    accuracy.set_defaults(run=report_accuracy)
    options = parser.parse_args()
    options.run(options)


if __name__ == "__main__":
    main()
