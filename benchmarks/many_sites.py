"""The time of a step with `domains_per_batch`, on few sites and on many.

python -m benchmarks.many_sites
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from tabulate import tabulate

from benchmarks.steps import step_function
from domainbed_ext.runs.arguments import TrainArgs


def _write_sites(root: Path, sites: int) -> str:
    random = np.random.default_rng(0)
    for site in range(sites):
        for image in range(10):
            (folder := root / f"site{site:03}" / str(image % 2)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(random.integers(256, size=(32, 32, 3), dtype=np.uint8)).save(folder / f"{image}.png")
    return str(root)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sites", type=int, nargs=2, default=[20, 200])
    parser.add_argument("--rounds", type=int, default=7)
    options, rows = parser.parse_args(), []
    hparams = json.dumps({"backbone": "convnet", "batch_size": 16, "domains_per_batch": 4})
    with tempfile.TemporaryDirectory() as name:
        roots = [_write_sites(Path(name, str(sites)), sites) for sites in options.sites]
        for algorithm in ("ERM", "CORAL", "CMCL", "VAUE"):
            takes = [step_function(TrainArgs(root, "ImageFolder", algorithm, hparams=hparams), False) for root in roots]
            # In turns, and over whole cycles of CMCL's stages.
            seconds = zip(*([take(15) for take in takes] for _ in range(options.rounds)), strict=True)
            few, many = (1000 * statistics.median(own) for own in seconds)
            rows.append([algorithm, few, many, many / few])
    print(tabulate(rows, ["", *(f"{sites} sites (ms)" for sites in options.sites), "Ratio"], floatfmt=".2f"))


if __name__ == "__main__":
    main()
