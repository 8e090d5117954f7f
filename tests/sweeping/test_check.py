"""`sweep check`, and the report for a GPU."""

import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from domainbed_ext.sweeping import timing
from domainbed_ext.training.speed.settings import SpeedSettings
from tests.support.helpers import ROOT, TINY, command, launch, open_run, sweep_flags
from tests.sweeping.support import pretend_measurements, sweep_from_python


@pytest.mark.parametrize("kept", ["all", "best"])
def test_the_disk_space_is_estimated_and_nothing_is_written(kept, data, tmp_path):
    sweep_dir = tmp_path / "sweep"
    options = {"algorithms": ["ERM", "CMCL"], "keep_models": kept, "n_hparams": 2, "test_envs": 0}
    cost = sweep_from_python(data, sweep_dir, command="check", **options).cost
    assert not sweep_dir.exists() and cost.seconds > 0 and cost.host_bytes > 10**8

    assert launch(data, sweep_dir, **options) == 0
    used = sum(path.stat().st_size for path in sweep_dir.rglob("*") if path.is_file())
    assert cost.disk_bytes == pytest.approx(used, rel=0.05)
    assert sweep_from_python(data, sweep_dir, command="check", **options).cost.seconds == 0


@pytest.mark.parametrize(("parallel_jobs", "jobs_in_a_row"), [(1, 3), (3, 1)])
def test_the_time_counts_every_step_and_every_image_scored(parallel_jobs, jobs_in_a_row, data, tmp_path, monkeypatch):
    pretend_measurements(monkeypatch, timing.Measurement(4, start_seconds=1000, step_seconds=100, image_seconds=1))
    options = {"steps": 6, "checkpoint_freq": 4, "command_launcher": "local", "parallel_jobs": parallel_jobs}
    cost = sweep_from_python(data, tmp_path, command="check", **options).cost
    # Each of the three jobs scores all 45 images at steps 0, 4 and 5.
    assert cost.seconds == jobs_in_a_row * (1000 + 6 * 100 + 3 * 45)


def test_scoring_is_timed_once_cudnn_has_chosen_its_kernels(gpu, data, monkeypatch):
    run, clock, shapes = open_run(data, "ERM", "cuda"), SimpleNamespace(now=0.0), set()
    run.apply_speed(SpeedSettings(), "")

    def tick(module, inputs):
        images = len(inputs[0])
        clock.now += 0.001 * images
        if images not in shapes:
            clock.now += 100
        shapes.add(images)

    run.algorithm.network.register_forward_pre_hook(tick)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    assert timing.time_scoring(run)[0] == pytest.approx(0.001)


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
