"""Small datasets, and the commands run in this process."""

import errno
import hashlib
import importlib
import json
import math
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from torch.optim.optimizer import register_optimizer_step_post_hook

from domainbed_ext import algorithms, datasets, hparams_registry
from domainbed_ext.command_launchers import Launcher, register_launcher
from domainbed_ext.reporting.collect import build_report
from domainbed_ext.runs.arguments import TrainArgs
from domainbed_ext.training import setup
from domainbed_ext.training.checkpoint import random_state
from domainbed_ext.training.start.config import RunConfig
from domainbed_ext.training.stepper import Stepper

ROOT = Path(__file__).parents[2]
SHARED = ROOT.parent / "shared" / "data"
# The ConvNet at 16 px, with tiny batches.
TINY = {"backbone": "convnet", "image_size": 16, "batch_size": 4}
# The smallest of timm's ResNets, whose batch norm can be folded.
SMALL_RESNET = {"backbone": "test_resnet", "weights": "random", "image_size": 32}
# Taken before any test's plugin registers its own.
METHODS = algorithms.swept_by_default()
BASELINES = ["MixStyle", "DSU", "EFDMix", "SWAD"]
TIMINGS = ("step_time", "eval_time", "elapsed", "host_gb", "includes_startup", "args")

needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the reference data is not beside the checkout")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


def unpack_shared(name, target):
    with tarfile.open(SHARED / name) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(target)
    return target


def picture(key, label=0, size=(20, 20)):
    """Noise that depends on `key` alone, brightest in the channel of its class."""
    random = np.random.default_rng(list(hashlib.md5(os.fsencode(key)).digest()))
    pixels = random.integers(130, size=(size[1], size[0], 3), dtype=np.uint8)
    pixels[..., label % 3] += 110
    return Image.fromarray(pixels)


def write_picture(path, key=None, label=0, size=(20, 20)):
    path.parent.mkdir(parents=True, exist_ok=True)
    picture(key or path.name, label, size).save(path)
    return path


def make_folder(root, domains=("art", "photo", "sketch"), classes=("cat", "dog", "fox"), per_class=5):
    for domain in domains:
        for label, name in enumerate(classes):
            for number in range(per_class):
                write_picture(root / domain / name / f"{number}.png", f"{domain}{name}{number}", label)
    return root


def words(flags):
    found = []
    for name, value in flags.items():
        values = [] if value is True else value if isinstance(value, list) else [value]
        if value is not None:
            found += [f"--{name}", *(json.dumps(v) if isinstance(v, dict) else str(v) for v in values)]
    return found


def command(script, *positional, **flags):
    """The exit code of a command, run in this process."""
    return importlib.import_module(f"domainbed_ext.scripts.{script}").main([*map(str, positional), *words(flags)])


def spawn(script, *positional, **flags):
    line = [sys.executable, "-m", f"domainbed_ext.scripts.{script}", *positional, *words(flags)]
    # As from a terminal: tests that a shell started in the background would pass on an ignored SIGINT.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        return subprocess.Popen(
            line, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, start_new_session=True
        )
    finally:
        signal.signal(signal.SIGINT, before)


def python(code, *arguments):
    done = subprocess.run([sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def train_flags(data, output, **flags):
    defaults = {"dataset": "ImageFolder", "data_dir": data, "output_dir": output, "steps": 5, "checkpoint_freq": 2}
    return defaults | flags | {"hparams": TINY | flags.get("hparams", {})}


def train(data, output, **flags):
    return command("train", **train_flags(data, output, **flags))


def sweep_flags(data, output, **flags):
    defaults = {"datasets": "ImageFolder", "data_dir": data, "output_dir": output, "algorithms": "ERM", "steps": 2}
    defaults |= {"n_trials": 1, "n_hparams": 1, "single_test_envs": True, "skip_confirmation": True, "hparams": TINY}
    return defaults | {"command_launcher": "in_process"} | flags


def launch(data, output, **flags):
    return command("sweep", "launch", **sweep_flags(data, output, **flags))


@register_launcher("in_process")
class InProcess(Launcher):
    def launch(self, jobs):
        for job in jobs:
            job.run()


def records(folder):
    return [json.loads(line) for line in (Path(folder) / "results.jsonl").read_text().splitlines()]


def untimed(folder):
    return [{key: value for key, value in record.items() if key not in TIMINGS} for record in records(folder)]


def weights(folder, name="model.pkl"):
    return torch.load(Path(folder) / name, weights_only=True)["model_dict"]


def exported_scores(file, images):
    if file.suffix == ".pt2":
        return torch.export.load(file).module()(images)
    import onnxruntime

    return torch.from_numpy(onnxruntime.InferenceSession(file).run(["scores"], {"images": images.numpy()})[0])


def assert_same_weights(first, second):
    assert first.keys() == second.keys()
    assert [name for name in first if not torch.equal(first[name], second[name])] == []


@contextmanager
def interrupted_after(steps):
    """A run inside ends as on a full disk, once it has taken this many steps."""
    real, calls = Stepper.__call__, iter(range(10**6))

    def step(*arguments):
        if next(calls) >= steps:
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(*arguments)

    with mock.patch.object(Stepper, "__call__", step):
        yield


def assert_resumes_exactly(data, folder, **flags):
    flags = {"steps": 8, "checkpoint_freq": 3} | flags
    assert train(data, folder / "whole", **flags) == 0
    with interrupted_after(5):
        assert train(data, folder / "run", **flags) == 1
    assert train(data, folder / "run", **flags) == 0 and "Resuming after step 3" in (folder / "run/out.txt").read_text()
    assert untimed(folder / "run") == untimed(folder / "whole")
    assert_same_weights(weights(folder / "run"), weights(folder / "whole"))


def assert_takes_averaging_and_a_schedule(name, domains=3, **hparams):
    """Against the mean of the states, and the cosine, as they are written down. Averaging must leave training alone."""

    def run(**addons):
        algorithm, states, rates = make_algorithm(name, domains=domains, **hparams | addons).train(), [], []
        algorithm.set_length(4)
        statistics = [(key, value) for key, value in algorithm.named_buffers() if ".running_" in key]
        own = [*algorithm.named_parameters(), *statistics]

        def note_rate(optimizer, *_):
            rates[-1].append(float(optimizer.param_groups[0]["lr"]))

        with register_optimizer_step_post_hook(note_rate):
            for step in range(4):
                random_state.seed_everything(step)
                rates.append([])
                algorithm.update(minibatches(step, [8] * domains))
                states.append({key: value.detach().clone() for key, value in own})
        return algorithm.eval(), states, rates

    (plain, states, rates), x = run(), minibatches(9, [8])[0][0]
    averaged = run(averaging="sma", sma_start=1)[0]

    @torch.no_grad()
    def scores(predict):
        torch.manual_seed(0)  # MTL's draws random numbers
        return predict(x)

    assert torch.equal(scores(averaged.predict_online), scores(plain.predict))
    for key, tensor in plain.state_dict().items():
        if key in states[0]:
            tensor.copy_(sum(each[key] for each in states) / 4)
    torch.testing.assert_close(scores(averaged.predict), scores(plain.predict), rtol=1e-4, atol=1e-5)
    expected = [[rate * (1 + math.cos(math.pi * step / 4)) / 2 for rate in own] for step, own in enumerate(rates)]
    assert all(rates) and run(lr_schedule="cosine")[2] == [pytest.approx(own, rel=1e-5) for own in expected]


def run_folders(sweep_dir):
    return sorted(path.parent for path in Path(sweep_dir).glob("*/results.jsonl"))


def main_tables(sweep_dir, **options):
    """Those of single datasets, under training-domain validation."""
    tables = build_report(Path(sweep_dir), **options).tables
    return [table for table in tables if table.rule.startswith("training") and not table.is_summary]


def make_algorithm(name, side=16, domains=3, classes=5, seed=0, **overrides):
    hparams = hparams_registry.resolve(
        name, "ImageFolder", 0, 0, {"backbone": "convnet", "image_size": side} | overrides
    )
    torch.manual_seed(seed)
    return algorithms.get_algorithm_class(name)((3, side, side), classes, domains, hparams)


def short_cycle(name):
    """Settings under which a few steps reach every stage and every random part."""
    space = hparams_registry.space(name, "ImageFolder")
    return {key: 1 for key in ("n_b", "n_c", "tau") if key in space}


def open_run(data, algorithm, device="cpu", **overrides):
    args = TrainArgs(str(data), "ImageFolder", algorithm, hparams=json.dumps(TINY | overrides))
    return setup.prepare(RunConfig.checked(args), torch.device(device)).open()


def minibatches(seed, sizes=(4, 4, 4), side=16, classes=5, dtype=torch.float32):
    random = torch.Generator().manual_seed(seed)
    return [
        (
            torch.randn(size, 3, side, side, generator=random, dtype=dtype),
            torch.randint(classes, (size,), generator=random),
        )
        for size in sizes
    ]


def index_of(dataset, root, **overrides):
    hparams = hparams_registry.resolve("ERM", dataset, 0, 0, {"backbone": "convnet"} | overrides)
    return datasets.get_dataset_class(dataset).build_index(os.fspath(root), hparams)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def compile_latex(path):
    """pdflatex's log. The test skips where there is no TeX."""
    if shutil.which("pdflatex") is None:
        pytest.skip("no pdflatex")
    line = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "-no-shell-escape", path.name]
    done = subprocess.run(line, cwd=path.parent, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout[-2000:]
    return done.stdout


def fill_the_disk_at_write(monkeypatch, number):
    real, calls = os.fsync, iter(range(1, 10**6))

    def fsync(descriptor):
        if next(calls) == number:
            raise OSError(errno.ENOSPC, "No space left on device")
        real(descriptor)

    monkeypatch.setattr(os, "fsync", fsync)
