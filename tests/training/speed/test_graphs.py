"""The graph path on the pretended GPU, where it can be compared bit for bit."""

import json
import random
import weakref

import pytest
import torch

from domainbed_ext import algorithms
from domainbed_ext.datasets.loader.batches import Batch
from domainbed_ext.runs.arguments import TrainArgs
from domainbed_ext.sweeping.jobs import Job
from domainbed_ext.sweeping.launchers.local import Local
from domainbed_ext.training.speed.cuda_graphs import GraphedStep
from domainbed_ext.training.speed.settings import SpeedSettings
from domainbed_ext.training.stepper import Stepper
from domainbed_ext.utils.garbage import collector_paused
from tests.support.helpers import (
    BASELINES,
    METHODS,
    TINY,
    assert_same_weights,
    make_algorithm,
    open_run,
    records,
    short_cycle,
    train,
    train_flags,
    weights,
)
from tests.support.pretend_cuda import EXCLUSIVE_VARIABLE


def train_both_ways(data, tmp_path, name, own):
    for graphs in (False, True):
        hparams = {"cuda_graphs": graphs, "data_augmentation": True, "precision": "fp32"} | own
        assert train(data, tmp_path / str(graphs), algorithm=name, steps=15, checkpoint_freq=7, hparams=hparams) == 0
    plain, graphed = ([record["loss"] for record in records(tmp_path / str(graphs))] for graphs in (False, True))
    assert graphed == plain
    assert_same_weights(weights(tmp_path / "True"), weights(tmp_path / "False"))


@pytest.mark.parametrize("name", METHODS)
def test_replayed_steps_equal_plain_ones_bit_for_bit(name, gpu, data, tmp_path):
    """So nothing that changes from step to step, such as a batch, a count or a random draw, is frozen at capture."""
    sgd = {"optimizer": "sgd", "lr": 0.01, "ema_rate": 0.1} if name == "ERM" else {}
    train_both_ways(data, tmp_path, name, short_cycle(name) | sgd)
    assert gpu.replays == 15 - (9 if name == "CMCL" else 3)


@pytest.mark.parametrize(
    ("stages", "replayed"),
    [
        ("ABBBBABBBBABB", "...........BB"),
        ("AAAAABBBAB", "...AA...AB"),
        ("I" + "A" * 101, "." * 100 + "AA"),
    ],
    ids=["a rare stage", "a late stage", "a stage that never comes again"],
)
def test_no_plain_step_runs_beside_a_graph(stages, replayed, gpu):
    batch = Batch(torch.zeros(1, device="cuda"), torch.zeros(1, device="cuda"))
    step, seen = GraphedStep(lambda stage, given: {"loss": given.inputs + 1}), ""
    for stage in stages:
        before = gpu.replays
        step(stage, batch)
        seen += stage if gpu.replays > before else "."
        assert gpu.replays > before or not step._graphs
    assert seen == replayed


FAULTY = {"algorithm": "Faulty", "plugins": "tests.support.faulty_plugin", "steps": 6, "checkpoint_freq": 2}


def test_after_a_failed_capture_the_run_goes_on_in_another_process(gpu, data, tmp_path, said):
    """The plugin's step asserts that no capture has failed in its process."""
    stream = gpu.stream
    for graphs in (False, True):
        hparams = {"fault": "capture", "cuda_graphs": graphs, "precision": "fp32"}
        assert train(data, tmp_path / str(graphs), **FAULTY, hparams=hparams) == 0
    assert_same_weights(weights(tmp_path / "True"), weights(tmp_path / "False"))
    assert said().count("Warning: Capturing a CUDA graph failed") == 1
    assert gpu.stream is stream and not gpu.generator.capturing
    assert records(tmp_path / "True")[-1]["run"]["speed"]["cuda_graphs"] is False
    assert "Resuming after step 2" in (tmp_path / "True/out.txt").read_text()


def test_a_worker_whose_capture_failed_is_replaced_so_that_an_exclusive_gpu_is_free(data, tmp_path, monkeypatch):
    monkeypatch.setenv(EXCLUSIVE_VARIABLE, str(tmp_path / "gpu.lock"))
    hparams = TINY | {"fault": "capture", "cuda_graphs": True, "precision": "fp32"}
    flags = FAULTY | {
        "plugins": ["tests.support.pretend_from_now_on", "tests.support.faulty_plugin"],
        "hparams": hparams,
    }
    args = TrainArgs.from_dict(
        train_flags(str(data), str(tmp_path / "run"), **flags) | {"hparams": json.dumps(hparams)}
    )
    Local().launch([Job(args, "run", "", 6)])
    assert (tmp_path / "run/done").exists() and not records(tmp_path / "run")[-1]["run"]["speed"]["cuda_graphs"]


class RampedInNextStage(algorithms.ERM):
    weight = 0.0

    def next_stage(self):
        self.weight += 0.1
        return "train"

    def step(self, stage, x, y, sizes):
        loss = self.weight * torch.nn.functional.cross_entropy(self.network(x), y)
        algorithms.descend(loss, self.optimizer)
        return {"loss": loss.detach()}


class DrawsInAHelper(algorithms.CMCL):
    def _divisor(self, terms):
        return super()._divisor(terms) * (1 + (random.random() < 0.5))


@pytest.mark.parametrize("plugin", [RampedInNextStage, DrawsInAHelper])
def test_a_step_that_is_not_declared_replayable_gets_no_graph(plugin, gpu, data, tmp_path, own_registries, said):
    algorithms.register_algorithm(plugin)
    train_both_ways(data, tmp_path, plugin.__name__, short_cycle(plugin.__name__))
    assert not gpu.replays and "STEP_IS_REPLAYABLE" in said()


def test_the_built_in_steps_are_replayable_and_so_is_a_subclass_that_only_changes_defaults():
    assert all(make_algorithm(name).step_is_replayable() for name in [*METHODS, *BASELINES, "FACT", "SAGM"])


def test_a_steppers_graphs_are_free_as_soon_as_it_is_dropped(gpu, data):
    run, path = open_run(data, "ERM", "cuda", averaging="ema"), SpeedSettings(cuda_graphs=True)
    run.apply_speed(path, "")
    stepper = Stepper(run.algorithm, run.data, 2, path)
    for batch in run.data.training_batches(run.sources, 0, range(4)):
        stepper(batch)
    graph = weakref.ref(stepper._step._graphs["train"][0])
    with collector_paused():
        del stepper
        assert graph() is None
