"""The time and the memory that a Parquet file of images takes to be unpacked and indexed. It is one row group.

python -m benchmarks.parquet_images --gigabytes 2
"""

import argparse
import io
import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

# These are the first steps of `train`, in its order.
_INDEX = """
import resource, sys, time
from domainbed_ext import datasets
peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
started = time.perf_counter()
datasets.list_domains("Manifest", sys.argv[1])
import domainbed_ext.training.session  # as train does at this point
index = datasets.Manifest.build_index(sys.argv[1], {})
print(f"{sum(map(len, index.domains)):,} images in {time.perf_counter() - started:.0f} s, at most {peak():.2f} GB")
"""


def _write(path: Path, gigabytes: float, side: int) -> None:
    """Writes noise with Arrow's default pages. Bytes after the end of each JPEG make the images differ."""
    import pyarrow
    import pyarrow.parquet

    random, jpeg = np.random.default_rng(0), io.BytesIO()
    Image.fromarray(random.integers(256, size=(side, side, 3), dtype=np.uint8)).save(jpeg, "JPEG", quality=90)
    count = int(gigabytes * 1e9 / jpeg.tell())
    batches = []
    for start in range(0, count, 1024):
        numbers = range(start, min(start + 1024, count))
        rows = {
            "image": [{"bytes": jpeg.getvalue() + number.to_bytes(4), "path": f"{number}.jpg"} for number in numbers],
            "domain": [f"site{number % 3}" for number in numbers],
            "label": [number % 7 for number in numbers],
        }
        batches.append(pyarrow.RecordBatch.from_pydict(rows))
    pyarrow.parquet.write_table(pyarrow.Table.from_batches(batches), path, row_group_size=count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=2)
    parser.add_argument("--side", type=int, default=340, help="An image of 340 px takes 100 KB, and of 1060 px 1 MB.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "images.parquet")
        # A child inherits its parent's peak of memory, so this process must stay small.
        writer = multiprocessing.Process(target=_write, args=(path, options.gigabytes, options.side))
        writer.start()
        writer.join()
        print(f"{path.stat().st_size / 1e9:.2f} GB of Parquet:", end=" ", flush=True)
        environment = os.environ | {"DOMAINBED_EXT_CACHE": str(Path(folder, "cache"))}
        subprocess.run([sys.executable, "-c", _INDEX, path], env=environment, check=True)


if __name__ == "__main__":
    main()
