"""The graph path on the pretended GPU, where it can be compared bit for bit."""

import pytest
import torch

from domainbed_ext import algorithms
from domainbed_ext.pipeline.batches import Batch
from domainbed_ext.training.speed.cuda_graphs import GraphedStep
from tests.helpers import METHODS, assert_same_weights, records, short_cycle, train, weights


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


def test_a_failing_capture_leaves_nothing_behind(gpu, data, tmp_path, monkeypatch, said):
    real, stream = algorithms.CMCL.step, gpu.stream

    def reading_back(self, stage, *batch):
        values = real(self, stage, *batch)
        return values if stage != "C" else values | {"loss": values["loss"] + 0 * values["loss"].item()}

    monkeypatch.setattr(algorithms.CMCL, "step", reading_back)
    train_both_ways(data, tmp_path, "CMCL", short_cycle("CMCL"))
    assert said().count("Warning: Capturing a CUDA graph failed") == 1
    assert gpu.stream is stream and not gpu.generator.capturing
    assert records(tmp_path / "True")[-1]["run"]["speed"]["cuda_graphs"] is False
