"""What a first run meets on a GPU, on a cluster, or on another operating system."""

import configparser
import json

import pytest
import torch

from domainbed_ext.errors import UserError
from domainbed_ext.pipeline import stores
from domainbed_ext.reporting.presenting import COSTS
from domainbed_ext.runs import run as runs
from domainbed_ext.sweeping import slurm_queue
from domainbed_ext.training.stepping import Stepper
from tests.helpers import ROOT, TINY, command, launch, open_run, python, records, run_folders, train
from tests.pretend_cuda import pretend_cuda


def test_the_oldest_timm_is_one_that_can_fetch_weights_beside_our_extras():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    floors = dict(line.split(">=") for line in setup["options"]["install_requires"].split())
    assert tuple(map(int, floors["timm"].split("."))) >= (1, 0, 21)


def test_an_error_that_may_be_cudnns_is_logged_and_both_causes_are_named(gpu, data, tmp_path, monkeypatch):
    def fail(*arguments):
        raise RuntimeError("GET was unable to find an engine to execute this computation")

    monkeypatch.setattr(Stepper, "take", fail)
    assert train(data, tmp_path) == 2
    reason = (tmp_path / "failed").read_text()
    assert "unable to find an engine" in reason and "too little memory" in reason and "LD_LIBRARY_PATH" in reason
    assert "unable to find an engine" in (tmp_path / "err.txt").read_text().splitlines()[0]


def test_a_cudnn_that_cannot_be_loaded_is_refused_before_even_a_short_run(gpu, data, tmp_path, monkeypatch, said):
    def version():
        raise RuntimeError("cuDNN version incompatibility")

    with monkeypatch.context() as patch:
        patch.setattr(torch.backends.cudnn, "version", version)
        assert train(data, tmp_path / "run") == launch(data, tmp_path / "sweep", command_launcher="local") == 2
    assert said().count("cuDNN version incompatibility") == 2 and not any(tmp_path.iterdir())


def test_the_cost_columns_leave_out_resident_data_and_start_up(gpu, data, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "max_memory_allocated", lambda *_: 2**20 + stores.resident_bytes())
        assert train(data, tmp_path, steps=71, checkpoint_freq=66, hparams={"batch_size": 1}) == 0
    lines = records(tmp_path)
    assert lines[-1]["mem_gb"] > 2**-10
    for record, seconds in zip(lines, (300.0, 2.0, 0.6), strict=True):
        record["step_time"] = seconds
    (tmp_path / "results.jsonl").write_text("".join(json.dumps(line, sort_keys=True) + "\n" for line in lines))
    run = runs.load(tmp_path)[0]
    assert COSTS["memory"].value_of(run) == 2**-10 and COSTS["time"].value_of(run) == pytest.approx(0.71)


def test_the_host_stays_a_few_streamed_batches_ahead_of_the_gpu(gpu, data):
    run = open_run(data, "ERM", "cuda")
    ahead = [step - gpu.events_awaited for step, _ in enumerate(run.data.training_batches(run.sources, 0, range(30)))]
    assert ahead[10:] == [4] * 20


def test_a_soup_has_the_precision_of_its_parents_on_a_gpu_without_bf16(data, tmp_path):
    (tmp_path / "mine.toml").write_text(
        'n_trials = 1\nn_hparams = 2\nsteps = 1\n[hparams]\nhead_init = "linear_probe"\n[[tables]]\n'
        'dataset = "ImageFolder"\n[[rows]]\nalgorithm = "ERM"\n[[rows]]\nsoup_of = "ERM"\n'
        '[[rows]]\nalgorithm = "SAGM"\n[[rows]]\nsoup_of = "SAGM"\n'
    )
    flags = {"hparams": TINY, "test_envs": 0, "skip_confirmation": True, "command_launcher": "in_process"}
    with pretend_cuda((7, 0)):
        assert (
            command("sweep", "launch", recipe=tmp_path / "mine.toml", data_dir=data, output_dir=tmp_path, **flags) == 0
        )
    found = {}
    for record in (records(folder)[0] for folder in run_folders(tmp_path)):
        trained = record["hparams"].get("derived_from", record["args"]["algorithm"]).split()[0]
        found.setdefault(trained, []).append(record["run"]["precision"])
    assert found == {"ERM": ["fp16"] * 3, "SAGM": ["fp32"] * 3}


def test_results_are_collected_without_the_modules_that_windows_lacks(data, tmp_path):
    assert launch(data, tmp_path, test_envs=0) == 0
    # The libraries have their own ways on Windows, so only this package's imports are refused.
    code = """
import builtins, sys
usual = builtins.__import__
def refusing(name, scope=None, *rest, **options):
    if name in ("fcntl", "resource") and scope["__name__"].startswith("domainbed_ext"):
        raise ImportError(name)
    return usual(name, scope, *rest, **options)
builtins.__import__ = refusing
from domainbed_ext.scripts import collect_results, sweep
assert sweep.main(["status", "--output_dir", sys.argv[1]]) == 0
sys.exit(collect_results.main(["--input_dir", sys.argv[1]]))
"""
    python(code, tmp_path)
    assert "ERM" in (tmp_path / "results.txt").read_text()


@pytest.mark.parametrize(
    "text", ["qos=long exclusive gpus-per-node=a100:1", "--qos long --exclusive --gpus-per-node='a100:1'"]
)
def test_options_for_sbatch_are_read_in_either_spelling(text):
    assert slurm_queue.sbatch_parameters(text) == {"qos": "long", "exclusive": True, "gpus_per_node": "a100:1"}


@pytest.mark.parametrize("text", ["-C a100", "array=1-3", "comment='open", "comment='a\nb'"])
def test_options_that_sbatch_cannot_be_given_are_refused(text):
    with pytest.raises(UserError, match="--slurm_options"):
        slurm_queue.sbatch_parameters(text)
