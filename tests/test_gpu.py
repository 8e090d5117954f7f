"""The tuned GPU paths against the plain one. The PACS test also needs DOMAINBED_EXT_TEST_DATA_DIR."""

import os
import statistics

import pytest
import torch

from domainbed_ext.pipeline.batches import Batch
from domainbed_ext.training import setup, tuning
from domainbed_ext.training.arguments import TrainArgs
from domainbed_ext.training.graphs import GraphedStep
from domainbed_ext.training.stepping import Stepper
from tests.helpers import command, make_algorithm, minibatches, needs_gpu, records, train

pytestmark = needs_gpu
METHODS = ["ERM", "CORAL", "CMCL", "VAUE"]
PLAIN = {"precision": "fp32", "fold_bn": False}
TUNED = {"compile": "on", "cuda_graphs": True}


@pytest.fixture(autouse=True)
def _no_silent_fallback(monkeypatch):
    monkeypatch.setattr(tuning, "_said", set())
    yield
    assert not [message for message in tuning._said if "failed" in message]


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize("path", [{}, {"cuda_graphs": True}, TUNED, {"data_placement": "stream"}])
def test_the_tuned_path_follows_the_plain_one(name, path, data, tmp_path):
    # Compiled code draws other random numbers, so VAUE is compared without alignment.
    own = {"CMCL": {"n_b": 1, "n_c": 1}, "VAUE": {"tau": 0}}.get(name, {})
    shared = {"backbone": "resnet18", "weights": "random", "image_size": 64, "batch_size": 8, "lr": 1e-5} | own
    for label, hparams in (("plain", PLAIN), ("tuned", path)):
        assert train(data, tmp_path / label, algorithm=name, steps=25, checkpoint_freq=6, hparams=shared | hparams) == 0
    plain, tuned = ([record["loss"] for record in records(tmp_path / label)] for label in ("plain", "tuned"))
    assert tuned == pytest.approx(plain, rel=0.05)


def test_random_draws_differ_from_step_to_step_under_replay():
    model = make_algorithm("VAUE", 32, tau=1, lr=0, cuda_graphs=True)
    tuning.tune(model, model.hparams, torch.device("cuda"))
    batch = Batch(*(torch.cat(parts).cuda() for parts in zip(*minibatches(0, side=32), strict=True)))
    step = GraphedStep(lambda stage, given: model.step(stage, given.inputs, given.labels, [4, 4, 4]))
    losses = [step("train", batch)["loss"].item() for _ in range(12)]
    assert step._graphs and len(set(losses[4:])) == 8


@pytest.mark.parametrize("name", METHODS)
def test_steps_never_wait_for_the_gpu(name, data):
    args = TrainArgs(str(data), "ImageFolder", name, hparams='{"backbone": "convnet", "data_augmentation": true}')
    run = setup.build_run(args, *setup.resolve(args), torch.device("cuda"))
    stepper = Stepper(run.algorithm, run.data, 2, 40)
    try:
        for step, batch in enumerate(run.data.training_batches(run.sources, 0, range(40))):
            torch.cuda.set_sync_debug_mode("error" if step >= 20 else "default")
            stepper(batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert stepper.take_means()["loss"] > 0


@pytest.mark.skipif("DOMAINBED_EXT_TEST_DATA_DIR" not in os.environ, reason="needs all of PACS")
def test_accuracy_on_pacs_is_the_same_within_seed_noise(tmp_path):
    accuracies = []
    for label, hparams in (("plain", PLAIN), ("tuned", TUNED)):
        flags = {"dataset": "PACS", "data_dir": os.environ["DOMAINBED_EXT_TEST_DATA_DIR"], "steps": 601}
        for seed in range(3):
            folder = tmp_path / f"{label}{seed}"
            assert (
                command(
                    "train", **flags, seed=seed, output_dir=folder, hparams={"backbone": "resnet18.a1_in1k"} | hparams
                )
                == 0
            )
        lasts = [records(tmp_path / f"{label}{seed}")[-1] for seed in range(3)]
        accuracies.append([statistics.fmean(last[f"env{env}_out_acc"] for env in (1, 2, 3)) for last in lasts])
    noise = (sum(map(statistics.variance, accuracies)) / 3) ** 0.5
    assert abs(statistics.fmean(accuracies[0]) - statistics.fmean(accuracies[1])) < max(3 * noise, 0.01)
