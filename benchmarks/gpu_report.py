"""For anyone with a GPU: its tests, each fast path's agreement and speed, and the ratio to DomainBed."""

import argparse
import importlib
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

import safetensors.torch
import timm
import torch
from tabulate import tabulate

from benchmarks.scale import make_images
from domainbed_ext import datasets
from domainbed_ext.errors import UserError
from domainbed_ext.runs.arguments import TrainArgs
from domainbed_ext.training import setup
from domainbed_ext.training.autotuning import autotune, verdicts
from domainbed_ext.training.speed import devices
from domainbed_ext.training.speed.settings import SpeedSettings, candidates
from domainbed_ext.training.start.config import RunConfig
from domainbed_ext.utils import files, log
from domainbed_ext.utils.cache_dir import VARIABLE
from domainbed_ext.version import __version__

_ROOT = Path(__file__).parents[1]
# Each part may run until this share of the time has passed, so what one leaves goes to the next.
_TESTS_END, _TRIALS_END, _DOMAINBED_END = 0.3, 0.72, 0.97
_METHODS = ("ERM", "VAUE", "CMCL", "CORAL")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("gpu_report.md"))
    parser.add_argument("--domainbed", type=Path, help="an unchanged checkout, for the ratio to it")
    parser.add_argument("--data_dir", help="holds PACS/ in DomainBed's layout; default: JPEGs that are made up")
    parser.add_argument("--minutes", type=float, default=8, help="what is not done by then is reported as not run")
    parser.add_argument("--pretend", action="store_true", help="on the tests' pretended GPU, with tiny sizes")
    parser.add_argument("--tests", default="", help="a pytest -k expression that picks some of the GPU tests")
    parser.add_argument("--algorithms", nargs="+", default=_METHODS)
    return parser


class Report:
    """Written again after each part, so that an interrupted report keeps what it has."""

    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self._options, self._scratch, self._started = options, scratch, time.monotonic()
        self._device = devices.choose("cuda")
        self._parts: list[str] = []
        self._data_dir = options.data_dir or str(_make_pacs(scratch / "data", 80 if options.pretend else 2000))
        self._best: SpeedSettings | None = None
        self.passed = True

    def write(self) -> None:
        name = devices.describe(self._device)
        self._add(
            f"# GPU report: {name}",
            f"domainbed_ext {__version__}, torch {torch.__version__} (CUDA {torch.version.cuda}), timm "
            f"{timm.__version__}, Python {platform.python_version()}, {os.cpu_count()} CPU cores. The weights are "
            f"random, and the images {'those of PACS' if self._options.data_dir else 'made up'}.",
        )
        if self._options.pretend:
            self._add("**The GPU was pretended.** All ran on a CPU and nothing was compiled: no time here is a GPU's.")
        self._add("## GPU tests", self._tests())
        for algorithm in self._options.algorithms:
            self._add(f"## {algorithm}'s speed settings", self._trial(algorithm))
        self._add("## Against DomainBed", self._against_domainbed())
        self._add(f"This report took {time.monotonic() - self._started:.0f} s.")

    def _add(self, *blocks: str) -> None:
        self._parts += blocks
        log.info("\n\n".join(blocks) + "\n")
        files.write_text(self._options.output, "\n\n".join(self._parts) + "\n")

    def _seconds_until(self, share: float) -> float:
        return self._started + 60 * self._options.minutes * share - time.monotonic()

    def _run(self, words: Sequence[str], share: float) -> tuple[bool, str]:
        # The accuracy test on all of PACS alone would take all the time.
        environment = {name: value for name, value in os.environ.items() if name != "DOMAINBED_EXT_TEST_DATA_DIR"}
        output = self._scratch / "output"
        with output.open("w") as file:
            try:
                command, limit = [sys.executable, *words], max(1, self._seconds_until(share))
                code = subprocess.run(
                    command, cwd=_ROOT, env=environment, stdout=file, stderr=file, timeout=limit
                ).returncode
            except subprocess.TimeoutExpired:
                return False, f"{output.read_text(errors='replace')}\nStopped here: the time was up."
        self.passed &= code == 0
        return code == 0, output.read_text(errors="replace")

    def _tests(self) -> str:
        words = ["-m", "pytest", "-q", "--tb=line", "-p", "no:cacheprovider", "-k", self._options.tests]
        return _as_block(self._run([*words, "tests/training/speed/test_gpu.py"], _TESTS_END)[1])

    def _trial(self, algorithm: str) -> str:
        seconds = self._seconds_until(_TRIALS_END if self._options.domainbed else _DOMAINBED_END)
        if seconds < 20:
            return "Not run: the time was up."
        sizes = {"backbone": "resnet18", "batch_size": 32}
        if self._options.pretend:
            sizes = {"backbone": "convnet", "image_size": 16, "cache_size": 16, "batch_size": 2}
        args = TrainArgs(self._data_dir, "PACS", algorithm, hparams=json.dumps(sizes | {"weights": "random"}))
        parts = setup.prepare(RunConfig.checked(args), self._device)
        options = candidates(parts.algorithm, parts.header.hparams, self._device)
        outcomes = autotune.run(verdicts.request_for(parts, options), seconds)
        passed = [outcome for outcome in outcomes if not outcome.problem]
        if algorithm == "ERM" and passed:
            self._best = min(passed, key=lambda outcome: outcome.seconds_per_step or 0).settings
        rows = [
            [
                str(outcome.settings),
                outcome.problem or "passed",
                *(None if error is None else 100 * error for error in (outcome.loss_error, outcome.update_error)),
                outcome.seconds_per_step and 1000 * outcome.seconds_per_step,
                outcome.seconds_per_step and 3 * parts.header.hparams["batch_size"] / outcome.seconds_per_step,
            ]
            for outcome in outcomes
        ]
        headers = ["Speed settings", "Verdict", "Loss error (%)", "Update error (%)", "ms a step", "Images/s"]
        table = tabulate(rows, headers, "github", floatfmt=["", "", ".2f", ".1f", ",.2f", ",.0f"], missingval="")
        shape = f"3 x {sizes['batch_size']} images of {parts.dataset.input_shape[-1]} px"
        return f"{sizes['backbone']}, {shape}, with augmentation. Errors are relative to the plain settings.\n\n{table}"

    def _against_domainbed(self) -> str:
        if self._options.domainbed is None:
            return "Not run: give --domainbed."
        weights = self._scratch / "resnet18.safetensors"
        safetensors.torch.save_file(timm.create_model("resnet18").state_dict(), weights)
        length, batch = ("2", "1") if self._options.pretend else ("401", "32")
        words = ["-m", "benchmarks.against_domainbed", "--domainbed", str(self._options.domainbed.resolve()), "--quick"]
        words += ["--data_dir", str(Path(self._data_dir).resolve()), "--weights", str(weights), "--steps", length]
        words += ["--batch_size", batch, "--checkpoint_freq", "100"]
        if self._best and not self._options.pretend:
            words += ["--hparams", json.dumps(self._best.as_hparams())]
        succeeded, output = self._run(words, _DOMAINBED_END)
        return output.strip() if succeeded else _as_block(output)


def _make_pacs(root: Path, images: int) -> Path:
    make_images(root / "PACS", images)
    for number, spellings in enumerate(datasets.PACS.DOMAINS):
        (root / "PACS" / f"domain{number}").rename(root / "PACS" / spellings[0])
    return root


def _as_block(output: str) -> str:
    return "\n".join(["```", *output.strip().splitlines()[-30:], "```"])


def _report(options: argparse.Namespace) -> int:
    if options.domainbed and not (options.domainbed / "domainbed" / "algorithms.py").is_file():
        raise UserError(f"{options.domainbed} is not a DomainBed checkout.")
    pretence = (
        importlib.import_module("tests.support.pretend_cuda").pretend_cuda() if options.pretend else nullcontext()
    )
    with tempfile.TemporaryDirectory() as scratch, pretence:
        os.environ[VARIABLE] = str(Path(scratch, "cache"))
        report = Report(options, Path(scratch))
        report.write()
    log.info(f"Wrote {options.output}")
    return 0 if report.passed else 1


if __name__ == "__main__":
    with log.on_console():
        sys.exit(log.exit_code(lambda: _report(make_parser().parse_args()), interruptible=True))
