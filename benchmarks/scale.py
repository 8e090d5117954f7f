"""Measures how indexing and caching grow with the images, and how planning and collecting grow with the runs.

Each measurement makes its own data, and runs in a process of its own.
"""

import argparse
import io
import json
import os
import resource
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
from PIL import Image
from tabulate import tabulate

from benchmarks.measuring import fresh, measure
from domainbed_ext import hparam
from domainbed_ext.datasets import ImageFolder, Manifest
from domainbed_ext.datasets.images import digests
from domainbed_ext.runs.header import RunHeader
from domainbed_ext.runs.storage import run_folder
from domainbed_ext.utils.cache_dir import VARIABLE
from domainbed_ext.utils.options import as_flags

_DISTINCT_IMAGES = 50
_EVERY_JOB = {"datasets": ["DemoDigits"], "steps": 18, "checkpoint_freq": 1, "skip_model_save": True}
_ONE_JOB = _EVERY_JOB | {"algorithms": ["ERM"], "n_trials": 1, "n_hparams": 1, "test_envs": [0]}
_TEN_THOUSAND_JOBS = _EVERY_JOB | {"n_trials": 5, "n_hparams": 50}


class ProcessCost(NamedTuple):
    seconds: float
    cpu_seconds: float
    host_gb: float


def run_module(module: str, words: Sequence[object], log: Path) -> ProcessCost:
    """Runs a module in a new process, with its output going to `log`, and returns what the process cost."""
    cpu_before = _cpu_seconds_of_children()
    usage = measure([sys.executable, "-m", module, *map(str, words)], os.environ, log)
    return ProcessCost(usage.seconds, _cpu_seconds_of_children() - cpu_before, usage.host_gb)


def _cpu_seconds_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def make_images(root: Path, count: int, side: int = 256) -> None:
    """Writes JPEGs in four domains of ten classes."""
    random = np.random.default_rng(0)
    contents = []
    for _ in range(_DISTINCT_IMAGES):
        noise = Image.fromarray(random.integers(256, size=(32, 32, 3), dtype=np.uint8))
        content = io.BytesIO()
        noise.resize((side, side)).save(content, "JPEG")
        contents.append(content.getvalue())
    for number in range(count):
        path = root / f"domain{number % 4}" / f"class{number // 4 % 10}" / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(contents[number % len(contents)])


def open_images(root: str, side: int) -> None:
    """Does what a run does with its data before the first step, and prints the seconds of indexing and of caching."""
    from domainbed_ext.datasets.loader import image_cache  # imports torch

    started = time.perf_counter()
    index = ImageFolder.build_index(root, {})
    indexed = time.perf_counter()
    image_cache.open_domains("ImageFolder", index.domains, min(side, 224))
    digests.content_fingerprint(index, with_parts=False)
    print("\n" + json.dumps([indexed - started, time.perf_counter() - indexed]))


def measure_images(scratch: Path, counts: list[int], side: int) -> None:
    """Prints what it costs to open a folder of images, with an empty cache and then with a full one."""
    images, log = scratch / "images", scratch / "log"
    rows = []
    for count in counts:
        make_images(fresh(images), count, side)
        fresh(Path(os.environ[VARIABLE]))
        for start in ("first", "second"):
            cost = run_module(__spec__.name, ["open", images, "--side", side], log)
            indexing, caching = json.loads(log.read_text().splitlines()[-1])
            rows.append([count, start, indexing, caching, cost.seconds, cost.host_gb])
    headers = ["Images", "Start", "Indexing (s)", "Caching (s)", "Whole process (s)", "Peak memory (GB)"]
    print(tabulate(rows, headers, "github", floatfmt=".2f", intfmt=","))


def measure_manifest(scratch: Path, count: int) -> None:
    """Prints what it costs to index a manifest with groups of ten. Indexing opens no image, so the files are empty."""
    lines = ["path,label,domain,group"]
    for number in range(count):
        path = Path(f"images/{number // 1000}/{number}.jpg")
        (scratch / path.parent).mkdir(parents=True, exist_ok=True)
        (scratch / path).touch()
        lines.append(f"{path},class{number % 100},site{number // 10 % 4},patient{number // 10}")
    (scratch / "labels.csv").write_text("\n".join(lines))
    seconds, cpu_seconds, host_gb = run_module(__spec__.name, ["index", scratch / "labels.csv"], scratch / "log")
    print(f"{count:,} rows: {seconds:.1f} s ({cpu_seconds:.1f} s of CPU) and {host_gb:.2f} GB, whole process")


def measure_runs(scratch: Path) -> None:
    """Prints what the commands cost on a sweep of 10,000 jobs. Only one job is really trained."""
    sweep_dir = scratch / "sweep"

    def run_script(name: str, *words: object) -> list[float]:
        cost = run_module(f"domainbed_ext.scripts.{name}", words, scratch / "log")
        return [cost.seconds, cost.cpu_seconds]

    run_script("sweep", "launch", *as_flags(_ONE_JOB), "--skip_confirmation", "--output_dir", scratch / "one")
    (records_file,) = (scratch / "one").glob(f"*/{run_folder.RECORDS}")

    plan = ["launch", *as_flags(_TEN_THOUSAND_JOBS), "--skip_confirmation", "--command_launcher", "dummy"]
    seconds = {"Plan, nothing done": run_script("sweep", *plan, "--output_dir", sweep_dir)}
    job_count = fill_sweep(sweep_dir, records_file.parent)
    seconds["Plan, all done"] = run_script("sweep", *plan, "--output_dir", sweep_dir)
    seconds["Status"] = run_script("sweep", "status", "--output_dir", sweep_dir)
    seconds["Collect"] = run_script("collect_results", "--input_dir", sweep_dir)
    rows = [[name, *values] for name, values in seconds.items()]
    print(tabulate(rows, [f"{job_count:,} jobs", "Whole process (s)", "CPU (s)"], "github", floatfmt=".1f"))


def fill_sweep(sweep_dir: Path, trained_run: Path) -> int:
    """Writes the large sweep's plan, and gives each job a trained run's records with random scores. Counts the jobs."""
    from domainbed_ext.sweeping.planning import plans
    from domainbed_ext.sweeping.planning.request import Request
    from domainbed_ext.sweeping.survey import Survey
    from domainbed_ext.training.start.config import RunConfig

    survey = Survey(Request.of(_TEN_THOUSAND_JOBS), sweep_dir)
    plans.save(survey.plans[0], sweep_dir)
    trained_header, records = run_folder.read_records(trained_run)
    score_keys = [key for key in records[0] if key.startswith("env")]
    random = np.random.default_rng(0)
    for job in survey.missing:
        config = RunConfig.of(job.args)
        info = msgspec.structs.replace(trained_header.info, drawn=sorted(config.setting.drawn or ()))
        header_fields = RunHeader(job.args, config.hparams, info).as_fields()
        lines = []
        for record in records:
            scores = {key: random.random() for key in score_keys}
            lines.append(json.dumps(record | scores | header_fields, sort_keys=True) + "\n")
        # The package's own writers wait for the disk, which would take most of the time here.
        folder = fresh(sweep_dir / job.folder)
        (folder / run_folder.RECORDS).write_text("".join(lines))
        (folder / run_folder.DONE).write_text("done")
    return len(survey.missing)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    # `open` and `index` are what the measured processes run, and their one value is a path.
    parser.add_argument("what", choices=("images", "manifest", "runs", "open", "index"))
    parser.add_argument("values", nargs="*", default=["10000", "100000"], help="The numbers of images or of rows.")
    parser.add_argument("--side", type=int, default=256, help="The images' side. They are cached at up to 224 px.")
    options = parser.parse_args()
    if options.what == "open":
        open_images(options.values[0], options.side)
        return
    if options.what == "index":
        Manifest.build_index(options.values[0], hparam.defaults(Manifest.hparam_space()))
        return

    counts = [int(count) for count in options.values]
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        os.environ[VARIABLE] = str(scratch / "cache")
        if options.what == "images":
            measure_images(scratch, counts, options.side)
        elif options.what == "manifest":
            for count in counts:
                measure_manifest(fresh(scratch / "listed"), count)
        else:
            measure_runs(scratch)


if __name__ == "__main__":
    main()
