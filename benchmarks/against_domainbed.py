"""ERM on PACS with DomainBed's train and with ours: same machine, data, weights, batch, steps and evaluations."""

import argparse
import itertools
import json
import os
import sys
import tempfile
from pathlib import Path

import huggingface_hub
import torch
from tabulate import tabulate

from benchmarks import steps
from benchmarks.measuring import Usage, measure
from domainbed_ext import hparam
from domainbed_ext.runs import selection
from domainbed_ext.runs.arguments import TrainArgs
from domainbed_ext.runs.storage import run_folder
from domainbed_ext.training.speed.settings import SWITCHES
from domainbed_ext.utils.cache_dir import VARIABLE

_SOURCES = 3


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--domainbed", type=Path, required=True, help="an unchanged checkout")
    parser.add_argument("--data_dir", required=True, help="holds PACS/ in DomainBed's layout")
    parser.add_argument("--backbone", default="resnet18.a1_in1k", help="a timm resnet18 or resnet50")
    parser.add_argument("--weights", help="its model.safetensors, for a machine with no network")
    parser.add_argument("--batch_size", type=int, default=32, help="per source domain")
    parser.add_argument("--steps", type=int, default=5001)
    parser.add_argument("--checkpoint_freq", type=int, default=300)
    parser.add_argument("--hparams", help="""for our runs alone, such as '{"precision": "fp32"}'""")
    parser.add_argument("--quick", action="store_true", help="one run of ours, with compiled code from the usual cache")
    options = parser.parse_args()
    if not (options.domainbed / "domainbed" / "algorithms.py").is_file():
        parser.error(f"{options.domainbed} is not a DomainBed checkout")
    if options.backbone.split(".")[0] not in ("resnet18", "resnet50") or options.steps < 2:
        parser.error("DomainBed has resnet18 and resnet50 alone, and a rate takes at least two steps")
    return options


def figures(
    folder: Path, usage: Usage, images_per_step: int, images: int, evaluation_seconds: float | None
) -> dict[str, float]:
    header, records = run_folder.read_records(folder)
    # The first step pays for start-up, which the whole-process time shows.
    spans = [(later["step"] - earlier["step"], later["step_time"]) for earlier, later in itertools.pairwise(records)]
    # A GPU's next steps capture graphs, and move the data onto it.
    spans = spans[1:] if torch.cuda.is_available() and len(spans) > 1 else spans
    evaluation_seconds = evaluation_seconds or sum(record["eval_time"] for record in records)
    last = records[-1]
    return {
        "Whole process (s)": usage.seconds,
        "Training (images/s)": images_per_step * sum(n for n, _ in spans) / sum(n * each for n, each in spans),
        "Evaluation (images/s)": images * len(records) / evaluation_seconds,
        "Peak host memory (GB)": usage.host_gb,
        "Peak GPU memory (GiB)": last["mem_gb"],
        "Final source validation (%)": 100 * selection.validation_scores(header, [last])[0],
        "Final target accuracy (%)": 100 * last["env0_in_acc"],
    }


def main() -> None:
    options = parse_options()
    weights = options.weights or huggingface_hub.hf_hub_download(f"timm/{options.backbone}", "model.safetensors")
    shared = {"batch_size": options.batch_size, "freeze_bn": True, "resnet50_augmix": False}
    ours = json.dumps(
        shared | {"backbone": options.backbone, "weights": weights} | hparam.parse_overrides(options.hparams)
    )
    theirs = json.dumps(shared | {"resnet18": options.backbone.startswith("resnet18")})
    flags = ["--data_dir", options.data_dir, "--dataset", "PACS", "--algorithm", "ERM", "--test_envs", "0"]
    flags += ["--steps", str(options.steps), "--checkpoint_freq", str(options.checkpoint_freq)]
    images_per_step = _SOURCES * options.batch_size

    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        # Empty caches of decoded images and of compiled code: our first run is cold, and our second warm.
        if not options.quick:
            os.environ.update({VARIABLE: str(scratch / "cache"), "TORCHINDUCTOR_CACHE_DIR": str(scratch / "inductor")})
        path = [str(options.domainbed), str(Path(__file__).parents[1])]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(path)}
        our_run = ["-m", "domainbed_ext.scripts.train", *flags, "--hparams", ours]
        their_run = ["-m", "benchmarks.run_domainbed", options.backbone, weights, str(scratch / "times"), *flags]
        commands = {"warm": our_run, "DomainBed": [*their_run, "--hparams", theirs]}
        commands = commands if options.quick else {"cold": our_run} | commands
        columns = {}
        for name, command in commands.items():
            usage = measure(
                [sys.executable, *command, "--output_dir", str(scratch / name)], environment, scratch / "log"
            )
            info = run_folder.read_records(scratch / next(iter(commands)))[0].info
            images = sum(info.counts)
            evaluation = sum(json.loads((scratch / "times").read_text())) if name == "DomainBed" else None
            columns[name] = figures(scratch / name, usage, images_per_step, images, evaluation)
        chosen = json.loads(ours) | {name: value for name, value in info.speed.items() if name != "reason"}
        args = TrainArgs(options.data_dir, "PACS", hparams=json.dumps(chosen))
        functions = {"bare": steps.step_function(args, bare=True), "whole": steps.step_function(args, bare=False)}
        # In turns, since a machine's speed drifts by more than the two differ.
        seconds = steps.median_times(functions, 5, 50 if torch.cuda.is_available() else 1)

    rows: list[list[object]] = []
    for name, reference in columns["DomainBed"].items():
        warm = columns["warm"][name]
        ratio = None if "%" in name or not reference else reference / warm if "(s)" in name else warm / reference
        rows.append([name, reference, columns.get("cold", {}).get(name), warm, ratio])
    rows.append(["Bare step (images/s)", None, None, images_per_step / seconds["bare"], None])
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else f"{os.cpu_count()} CPU cores"
    print(
        f"{device}, torch {torch.__version__}, {options.backbone}, {images:,} images, "
        f"{_SOURCES} x {options.batch_size} a step, {options.steps:,} steps\n"
        f"Our speed settings: {chosen['precision']}, {', '.join(f'{n}={chosen[n]}' for n in SWITCHES)}\n"
    )
    print(
        tabulate(rows, ["", "DomainBed", "Ours, cold", "Ours, warm", "Ratio"], "github", floatfmt=",.2f", missingval="")
    )
    print("\nThe ratio is warm over DomainBed's, but for time, where it is the speed-up.")
    print(f"Training runs at {seconds['bare'] / seconds['whole']:.0%} of the bare step's rate.")


if __name__ == "__main__":
    main()
