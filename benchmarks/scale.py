"""How indexing and caching grow with the images, and planning and collecting with the runs. Makes its own data."""

import argparse
import io
import json
import os
import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image
from tabulate import tabulate

from benchmarks.measuring import fresh, measure
from domainbed_ext import hparam
from domainbed_ext.datasets import ImageFolder, Manifest
from domainbed_ext.datasets.images import digests
from domainbed_ext.runs import folder as run_folder
from domainbed_ext.runs.arguments import TrainArgs
from domainbed_ext.runs.header import RunHeader
from domainbed_ext.runs.records import Record
from domainbed_ext.sweeping.planning import plans
from domainbed_ext.utils.cache_dir import VARIABLE

_MODULE = [sys.executable, "-m"]


def make_images(root: Path, count: int, side: int = 256) -> None:
    """Four domains and ten classes of JPEGs."""
    random, files = np.random.default_rng(0), []
    for _ in range(50):
        content = io.BytesIO()
        Image.fromarray(random.integers(256, size=(32, 32, 3), dtype=np.uint8)).resize((side, side)).save(
            content, "JPEG"
        )
        files.append(content.getvalue())
    for number in range(count):
        path = root / f"domain{number % 4}" / f"class{number // 4 % 10}" / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(files[number % len(files)])


def open_images(root: str, side: int) -> None:
    """What a run does with its data before the first step, in a process of its own."""
    from domainbed_ext.datasets.loader import image_cache

    started = time.perf_counter()
    index = ImageFolder.build_index(root, {})
    indexed = time.perf_counter()
    image_cache.open_domains("ImageFolder", index.domains, min(side, 224))
    digests.content_fingerprint(index, with_parts=False)
    print("\n" + json.dumps([indexed - started, time.perf_counter() - indexed]))


def images(scratch: Path, counts: list[int], side: int) -> None:
    rows = []
    for count in counts:
        make_images(fresh(scratch / "images"), count, side)
        environment = os.environ | {VARIABLE: str(fresh(scratch / "cache"))}
        for start in ("first", "second"):
            command = [*_MODULE, __spec__.name, "open", str(scratch / "images"), "--side", str(side)]
            usage = measure(command, environment, scratch / "log")
            indexing, caching = json.loads((scratch / "log").read_text().splitlines()[-1])
            rows.append([count, start, indexing, caching, usage.seconds, usage.host_gb])
    headers = ["Images", "Start", "Indexing (s)", "Caching (s)", "Whole process (s)", "Peak memory (GB)"]
    print(tabulate(rows, headers, "github", floatfmt=".2f", intfmt=","))


def manifest(scratch: Path, count: int) -> None:
    """With groups of ten. Indexing opens no image, so the files are empty."""
    rows = ["path,label,domain,group"]
    for number in range(count):
        path = Path(f"images/{number // 1000}/{number}.jpg")
        (scratch / path.parent).mkdir(parents=True, exist_ok=True)
        (scratch / path).touch()
        rows.append(f"{path},class{number % 100},site{number // 10 % 4},patient{number // 10}")
    (scratch / "labels.csv").write_text("\n".join(rows))
    before = _cpu_seconds_of_children()
    usage = measure([*_MODULE, __spec__.name, "index", str(scratch / "labels.csv")], os.environ, scratch / "log")
    cpu = _cpu_seconds_of_children() - before
    print(f"{count:,} rows: {usage.seconds:.1f} s ({cpu:.1f} s of CPU) and {usage.host_gb:.2f} GB, whole process")


def _cpu_seconds_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def runs(scratch: Path) -> None:
    """10,000 jobs. One is trained, and its 18 checkpoints are copied with other accuracies to all the rest."""
    os.environ[VARIABLE] = str(scratch / "cache")
    environment, log, sweep = os.environ, scratch / "log", scratch / "sweep"
    launch = [*_MODULE, "domainbed_ext.scripts.sweep", "launch", "--datasets", "DemoDigits", "--steps", "18"]
    launch += ["--checkpoint_freq", "1", "--skip_confirmation", "--skip_model_save"]
    one = ["--algorithms", "ERM", "--n_trials", "1", "--n_hparams", "1", "--test_envs", "0"]
    measure([*launch, *one, "--output_dir", str(scratch / "one")], environment, log)
    (job,) = plans.load_all(scratch / "one")[0].jobs
    records = [
        json.loads(line) for line in (scratch / "one" / job.folder / run_folder.RECORDS).read_text().splitlines()
    ]

    launch += ["--n_trials", "5", "--n_hparams", "50", "--command_launcher", "dummy", "--output_dir", str(sweep)]
    rows = [["Plan, nothing done", measure(launch, environment, log).seconds]]
    _fill(sweep, records)
    rows.append(["Plan, all done", measure(launch, environment, log).seconds])
    for name, words in (
        ("Status", ["sweep", "status", "--output_dir"]),
        ("Collect", ["collect_results", "--input_dir"]),
    ):
        command = [*_MODULE, f"domainbed_ext.scripts.{words[0]}", *words[1:], str(sweep)]
        rows.append([name, measure(command, environment, log).seconds])
    print(tabulate(rows, [f"{len(list(sweep.glob('*/done'))):,} jobs", "Whole process (s)"], "github", floatfmt=".1f"))


def _fill(sweep: Path, records: list[Record]) -> None:
    """With the plan, and the header that each job would write."""
    from domainbed_ext.api import sweeps as api
    from domainbed_ext.sweeping.launching import Survey
    from domainbed_ext.training.config import RunConfig

    flags = {"datasets": "DemoDigits", "steps": 18, "checkpoint_freq": 1, "n_trials": 5, "n_hparams": 50}
    survey = Survey(api.sweep_request(flags | {"skip_model_save": True})[0], sweep, needs_data=True)
    plans.save(survey.plans[0], sweep)
    random, info = np.random.default_rng(0), RunHeader.from_fields(records[0], sweep).info
    assert info is not None
    for job in survey.missing:
        args: TrainArgs = job.args
        config = RunConfig.of(args)
        info.drawn = sorted(config.setting.drawn or ())
        fields = RunHeader(args, config.hparams, info).as_fields()
        varied = [r | {key: random.random() for key in r if key.startswith("env")} | fields for r in records]
        folder = fresh(sweep / job.folder)
        (folder / run_folder.RECORDS).write_text("".join(json.dumps(r, sort_keys=True) + "\n" for r in varied))
        (folder / run_folder.DONE).write_text("done")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("images", "manifest", "runs", "open", "index"))
    parser.add_argument("values", nargs="*", default=["10000", "100000"], help="the counts of images or rows")
    parser.add_argument("--side", type=int, default=256, help="of the images; they are cached at up to 224 px")
    options = parser.parse_args()
    if options.what == "open":
        open_images(options.values[0], options.side)
        return
    if options.what == "index":
        Manifest.build_index(options.values[0], hparam.defaults(Manifest.hparam_space()))
        return
    with tempfile.TemporaryDirectory() as scratch:
        if options.what == "images":
            images(Path(scratch), [int(count) for count in options.values], options.side)
        elif options.what == "manifest":
            for count in options.values:
                manifest(fresh(Path(scratch) / "listed"), int(count))
        else:
            runs(Path(scratch))


if __name__ == "__main__":
    main()
