"""`sweep check`, and the report for a GPU."""

import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from domainbed_ext.api import sweeps as api
from domainbed_ext.sweeping import estimate
from tests.support.helpers import ROOT, TINY, command, launch, sweep_flags


@pytest.mark.parametrize("kept", ["all", "best"])
def test_the_disk_space_is_foretold_and_nothing_is_written(kept, data, tmp_path):
    flags = sweep_flags(
        data, tmp_path / "sweep", algorithms=["ERM", "CMCL"], keep_models=kept, n_hparams=2, test_envs=0
    )
    sweep_dir = flags.pop("output_dir")
    request, launcher = api.sweep_request(flags)
    cost = estimate.check(request, sweep_dir, launcher)
    assert not sweep_dir.exists() and cost.seconds > 0 and cost.host_bytes > 10**8
    assert command("sweep", "launch", output_dir=sweep_dir, **flags) == 0
    assert cost.disk_bytes == pytest.approx(
        sum(p.stat().st_size for p in sweep_dir.rglob("*") if p.is_file()), rel=0.05
    )
    assert estimate.check(request, sweep_dir, launcher).seconds == 0


def test_the_time_counts_every_step_and_every_image_scored(data, tmp_path, monkeypatch):
    rates = estimate._Rates(
        4, start_seconds=1000, step_seconds=100, image_seconds=1, saving_seconds=0, model_bytes=0, record_bytes=0
    )
    real = estimate._measure
    monkeypatch.setattr(estimate, "_measure", lambda *arguments: (real(*arguments)[0], rates))
    flags = sweep_flags(data, None, steps=6, checkpoint_freq=4, command_launcher="local", parallel_jobs=3)
    del flags["output_dir"]
    request, launcher = api.sweep_request(flags)
    monkeypatch.setattr(estimate, "time", SimpleNamespace(perf_counter=lambda: 0.0))  # the worker's start is free
    assert estimate.check(request, tmp_path, launcher).seconds == 1000 + 6 * 100 + 3 * 45


def test_what_is_wrong_is_named(data, tmp_path, said, monkeypatch):
    root = shutil.copytree(data, tmp_path / "data")
    (root / "art" / "cat" / "empty.jpg").touch()
    for action in ("check", "launch"):
        assert command("sweep", action, **sweep_flags(root, tmp_path / "sweep")) == 2
        assert "art/cat/empty.jpg (not an image)" in said() and not (tmp_path / "sweep").exists()
    assert launch(data, tmp_path / "warm_cache", test_envs=0, hparams=TINY) == 0
    usage = shutil.disk_usage(data)._replace(free=10**6)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert command("sweep", "check", **sweep_flags(data, tmp_path / "sweep")) == 2 and "--keep_models" in said()


def test_the_gpu_report_runs_to_its_end_and_says_that_the_gpu_was_pretended(tmp_path):
    words = ["--pretend", "--output", tmp_path / "report.md", "--algorithms", "ERM", "--tests", "draws_differ"]
    done = subprocess.run([sys.executable, "-m", "benchmarks.gpu_report", *words], cwd=ROOT, capture_output=True)
    assert done.returncode == 0, done.stdout + done.stderr
    report = (tmp_path / "report.md").read_text()
    assert "**The GPU was pretended.**" in report and "1 passed" in report and "This report took" in report
    assert report.count("| passed ") == 4 and "bf16, compiled, CUDA graphs" in report
