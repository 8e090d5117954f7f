"""The GPU's paths against the plain one: on a real GPU where there is one, and else on the pretended one.

The PACS test needs a real one, and DOMAINBED_EXT_TEST_DATA_DIR.
"""

import os
import statistics
from contextlib import nullcontext

import pytest
import torch

from domainbed_ext.training.autotuning.measure import Probe
from domainbed_ext.training.speed.settings import SpeedSettings
from domainbed_ext.training.stepper import Stepper
from tests.support.helpers import METHODS, SMALL_RESNET, command, needs_gpu, open_run, records, short_cycle, train
from tests.support.pretend_cuda import pretend_cuda

PLAIN = {"precision": "fp32", "fold_bn": False, "compile": "off", "cuda_graphs": False}
FAST = {"fold_bn": True, "compile": "on", "cuda_graphs": True}


@pytest.fixture(autouse=True)
def _gpu():
    with nullcontext() if torch.cuda.is_available() else pretend_cuda():
        yield


@pytest.mark.parametrize("name", METHODS)
def test_the_fast_paths_follow_the_plain_one(name, data, tmp_path):
    shared = SMALL_RESNET | {"lr": 1e-5} | short_cycle(name)
    paths = {"plain": PLAIN, "fp16": {"precision": "fp16", "data_placement": "device"}, "fast": FAST}
    losses = {}
    for label, hparams in paths.items():
        assert (
            train(data, tmp_path / label, algorithm=name, steps=13, checkpoint_freq=12, hparams=shared | hparams) == 0
        )
        found = records(tmp_path / label)
        # Or it fell back to another path.
        assert hparams.items() <= found[-1]["run"]["speed"].items() and found[-1]["run"]["device"] != "CPU"
        losses[label] = [record["loss"] for record in found]
    assert losses["fp16"] == pytest.approx(losses["plain"], rel=0.05)
    assert losses["fast"] == pytest.approx(losses["plain"], rel=0.05)


def test_random_draws_differ_from_step_to_step_under_replay(data):
    probe = Probe(open_run(data, "VAUE", "cuda", tau=1), SpeedSettings(cuda_graphs=True))
    probe.warm_up()
    states = []
    for _ in range(2):
        probe.warm_up()
        states.append(torch.cuda.get_rng_state())
    assert not torch.equal(*states)


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize(
    "path",
    [SpeedSettings("bf16"), SpeedSettings("fp16", data_placement="device"), SpeedSettings("fp16", cuda_graphs=True)],
    ids=str,
)
def test_steps_never_wait_for_the_gpu(name, path, data):
    if path.precision == "bf16" and not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("this GPU has no bf16")
    run = open_run(data, name, "cuda", data_augmentation=True, **short_cycle(name))
    run.apply_speed(path, "")
    stepper = Stepper(run.algorithm, run.data, 2, path)
    try:
        for step, batch in enumerate(run.data.training_batches(run.sources, 0, range(15))):
            torch.cuda.set_sync_debug_mode("error" if step >= 12 else "default")
            stepper(batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert stepper.take_means()["loss"] > 0


@needs_gpu
@pytest.mark.skipif("DOMAINBED_EXT_TEST_DATA_DIR" not in os.environ, reason="needs all of PACS")
def test_accuracy_on_pacs_is_the_same_within_seed_noise(tmp_path):
    accuracies = []
    for label, hparams in (("plain", PLAIN), ("fast", FAST)):
        flags = {"dataset": "PACS", "data_dir": os.environ["DOMAINBED_EXT_TEST_DATA_DIR"], "steps": 601}
        flags["hparams"] = {"backbone": "resnet18.a1_in1k"} | hparams
        for seed in range(3):
            assert command("train", **flags, seed=seed, output_dir=tmp_path / f"{label}{seed}") == 0
        lasts = [records(tmp_path / f"{label}{seed}")[-1] for seed in range(3)]
        accuracies.append([statistics.fmean(last[f"env{env}_out_acc"] for env in (1, 2, 3)) for last in lasts])
    noise = (sum(map(statistics.variance, accuracies)) / 3) ** 0.5
    assert abs(statistics.fmean(accuracies[0]) - statistics.fmean(accuracies[1])) < max(3 * noise, 0.01)
