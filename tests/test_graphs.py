"""The graph path on a CPU, with a stand-in for CUDA's graphs. test_gpu.py runs the real ones."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from domainbed_ext.training import tuning
from tests.helpers import assert_same_weights, records, train, weights


def storages(values):
    return {leaf.untyped_storage().data_ptr(): leaf for leaf in tree_leaves(values) if torch.is_tensor(leaf)}


class RecordedGraph(TorchDispatchMode):
    """As in CUDA: capturing changes nothing, and a replay repeats the operations on the same memory, without Python."""

    replays = 0

    def __init__(self):
        super().__init__()
        self.operations, self.before = [], {}

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        inputs = storages((args, kwargs))
        for address, tensor in inputs.items():
            if address not in self.before:
                self.before[address] = tensor.untyped_storage(), tensor.untyped_storage().clone()
        result = operation(*args, **kwargs)
        if operation._schema.is_mutable or storages(result).keys() - inputs.keys():  # else a view
            self.operations.append((operation, args, kwargs, result))
        return result

    @torch.no_grad()
    def replay(self):
        RecordedGraph.replays += 1
        for operation, args, kwargs, result in self.operations:
            for kept, new in zip(tree_leaves(result), tree_leaves(operation(*args, **kwargs)), strict=True):
                if torch.is_tensor(kept):
                    kept.data.copy_(new)


@contextmanager
def capture(graph, pool, stream, capture_error_mode):
    with torch.random.fork_rng(devices=[]), graph:
        yield
    for storage, content in graph.before.values():
        storage.copy_(content)


@pytest.fixture(autouse=True)
def _stand_in(monkeypatch):
    stream = SimpleNamespace(wait_stream=lambda other: None)
    replacements = {"CUDAGraph": RecordedGraph, "graph": capture, "graph_pool_handle": tuple, "stream": nullcontext}
    for name, value in (replacements | {"Stream": lambda: stream, "current_stream": lambda: stream}).items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(tuning, "uses_graphs", lambda algorithm, hparams, device: hparams["cuda_graphs"])
    monkeypatch.setattr(tuning, "_said", set())
    monkeypatch.setattr(RecordedGraph, "replays", 0)


def train_both_ways(data, tmp_path, name, own):
    for graphs in (False, True):
        hparams = {"cuda_graphs": graphs, "data_augmentation": True} | own
        assert train(data, tmp_path / str(graphs), algorithm=name, steps=21, checkpoint_freq=7, hparams=hparams) == 0
    plain, graphed = ([record["loss"] for record in records(tmp_path / str(graphs))] for graphs in (False, True))
    assert graphed == plain
    assert_same_weights(weights(tmp_path / "True"), weights(tmp_path / "False"))


@pytest.mark.parametrize(
    ("name", "own", "stages"),
    [
        ("ERM", {"optimizer": "sgd", "lr": 0.01, "ema_rate": 0.1}, 1),
        ("CORAL", {"data_placement": "stream"}, 1),
        ("CMCL", {"n_b": 2, "n_c": 1}, 3),
        ("VAUE", {"tau": 1}, 1),
    ],
)
def test_replayed_steps_equal_plain_ones_bit_for_bit(name, own, stages, data, tmp_path):
    """So nothing that changes from step to step, such as a batch, a count or a random draw, is frozen at capture."""
    train_both_ways(data, tmp_path, name, own)
    assert RecordedGraph.replays == 21 - 3 * stages


def test_a_failing_capture_changes_nothing_and_is_reported_once(data, tmp_path, monkeypatch, said):
    @contextmanager
    def failing(*arguments, **options):
        with capture(*arguments, **options):
            yield
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(torch.cuda, "graph", failing)
    train_both_ways(data, tmp_path, "CMCL", {"n_b": 2, "n_c": 1})
    assert RecordedGraph.replays == 0 and said().count("Capturing a CUDA graph failed") == 1
