"""The fast paths against the plain one, on a CPU. test_gpu.py has those that need a GPU."""

import copy

import numpy as np
import pytest
import torch

from domainbed_ext.pipeline import augment
from domainbed_ext.training import tuning
from tests.helpers import make_algorithm, minibatches, records, train, untimed

CPU = torch.device("cpu")
METHODS = ["ERM", "CORAL", "CMCL", "VAUE"]


def short_cycle(name):
    return {"n_b": 1, "n_c": 1} if name == "CMCL" else {"tau": 1} if name == "VAUE" else {}


@pytest.mark.parametrize("backbone", ["resnet18", "resnet14t"])
@pytest.mark.parametrize("frozen", [True, False])
def test_folded_batch_norm_gives_the_same_scores_and_gradients(backbone, frozen):
    plain = make_algorithm("ERM", 32, backbone=backbone, weights="random", freeze_bn=frozen).double()
    for module in plain.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            for tensor in (module.weight, module.bias, module.running_mean, module.running_var):
                tensor.data.uniform_(0.5, 1)
    tuned = copy.deepcopy(plain)
    tuning.tune(tuned, plain.hparams, CPU)
    assert not any(type(module) is torch.nn.BatchNorm2d for module in tuned.featurizer.network.layer2.modules())
    batch = minibatches(0, (2, 2), 32, dtype=torch.float64)
    assert tuned.update(batch) == pytest.approx(plain.update(batch))
    torch.testing.assert_close(*({name: p.grad for name, p in model.named_parameters()} for model in (tuned, plain)))
    assert tuned.state_dict().keys() == plain.state_dict().keys()


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 0.05)])
def test_the_tuned_path_follows_the_plain_one(name, precision, tolerance):
    plain, tuned = (make_algorithm(name, precision=precision, lr=1e-4, **short_cycle(name)) for _ in range(2))
    tuning.tune(tuned, tuned.hparams, CPU)
    seen = []
    tuned.featurizer.network.blocks[1].register_forward_hook(lambda module, x, out: seen.append(out.dtype))
    for step in range(4):
        losses = []
        for model in (plain, tuned):
            torch.manual_seed(step)
            losses.append(model.update(minibatches(step))["loss"])
        assert losses[1] == pytest.approx(losses[0], rel=tolerance)
    assert set(seen) == {torch.bfloat16 if precision == "bf16" else torch.float32}
    assert tuned.predict(minibatches(0)[0][0]).dtype == torch.float32
    assert tuned.optimizer.param_groups[0]["fused"]


@pytest.mark.parametrize("name", METHODS)
def test_a_step_reads_nothing_back_and_keeps_to_its_device(name):
    """Meta tensors have no values, so `.item()` or a branch on one fails, as does mixing in a CPU tensor."""
    model = make_algorithm(name, ema_rate=0.1, **short_cycle(name)).to("meta")
    prepare = augment.Preprocessor(16, [0.5] * 3, [0.5] * 3).to("meta")
    pixels = torch.empty(6, 16, 16, 3, dtype=torch.uint8, device="meta")
    draws = torch.from_numpy(augment.draw(np.random.default_rng(0), np.full((6, 2), 16))).to("meta")
    for _ in range(3):
        values = model.step(model.next_stage(), prepare(pixels, draws), pixels[:, 0, 0, 0].long(), [2, 2, 2])
        assert all(value.is_meta for value in values.values())


def test_a_gpu_without_bf16_goes_on_in_full_precision_and_says_so_once(monkeypatch, said):
    monkeypatch.setattr(tuning, "_said", set())
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: False)
    assert [tuning.precision({"precision": "auto"}, torch.device("cuda")) for _ in range(2)] == ["fp32", "fp32"]
    assert said().count("no bf16") == 1


def test_a_failing_compiler_changes_nothing_and_is_reported_once(data, tmp_path, monkeypatch, said):
    def broken(function, **options):
        raise RuntimeError("no compiler")

    monkeypatch.setattr(tuning, "_said", set())
    monkeypatch.setattr(torch, "compile", broken)
    for mode in ("off", "on"):
        assert (
            train(
                data, tmp_path / mode, algorithm="VAUE", hparams={"compile": mode, "data_augmentation": True, "tau": 1}
            )
            == 0
        )
    assert said().count("Compiling failed") == 1
    assert [r["loss"] for r in untimed(tmp_path / "on")] == [r["loss"] for r in untimed(tmp_path / "off")]


def test_the_traced_backbone_and_augmentation_follow_the_plain_ones(data, tmp_path, monkeypatch, said):
    """Traced whole, forward and backward, but without generating code, which would take minutes."""
    real = torch.compile
    monkeypatch.setattr(tuning, "_said", set())
    monkeypatch.setattr(
        torch, "compile", lambda function, **options: real(function, backend="aot_eager", fullgraph=True, **options)
    )
    for mode in ("off", "on"):
        assert (
            train(
                data, tmp_path / mode, algorithm="VAUE", hparams={"compile": mode, "data_augmentation": True, "tau": 1}
            )
            == 0
        )
    assert "Compiling failed" not in said()
    assert [r["loss"] for r in records(tmp_path / "on")] == pytest.approx(
        [r["loss"] for r in records(tmp_path / "off")], rel=1e-3
    )


def test_automatic_compiling_is_for_long_gpu_runs():
    model, gpu = make_algorithm("ERM"), torch.device("cuda")
    cases = [(gpu, 5001), (gpu, 200), (CPU, 5001)]
    assert [tuning.wants_compiling(model, {"compile": "auto"}, *case) for case in cases] == [True, False, False]
    assert not tuning.wants_compiling(model, model.hparams, gpu, 5001)
    assert not tuning.uses_graphs(model, model.hparams, gpu)


@pytest.fixture
def traces(monkeypatch):
    """The graphs that the compiler is handed, starting from none, as in a new worker."""
    found, real = [], torch.compile
    torch.compiler.reset()

    def backend(graph, example_inputs):
        found.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", lambda function, **options: real(function, backend=backend, **options))
    return found


def test_a_workers_later_job_never_runs_code_compiled_for_another_network(data, tmp_path, traces):
    jobs = [("ERM", {}), ("VAUE", {"tau": 1}), ("VAUE", {"tau": 1, "align_after": [2]}), ("ERM", {})]
    for number, (name, own) in enumerate(jobs):
        losses = []
        for mode in ("off", "on"):
            folder = tmp_path / f"{number}{mode}"
            assert train(data, folder, algorithm=name, hparams={"compile": mode, "image_size": 32} | own) == 0
            losses.append([record["loss"] for record in records(folder)])
        assert losses[1] == pytest.approx(losses[0], rel=1e-4), (name, own)
    assert len(traces) == 3


def test_a_worker_compiles_for_every_batch_size_and_for_each_once(traces):
    for size in [*range(2, 14), 2, 13]:
        model = make_algorithm("VAUE")
        tuning.tune(model, model.hparams, CPU)
        tuning.compile_backbones(model, torch.zeros(size, 3, 16, 16))
    assert len(traces) == 12
