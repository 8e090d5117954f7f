"""The fast paths against the plain one, on a CPU. test_gpu.py has those that need a GPU."""

import copy

import numpy as np
import pytest
import torch

from domainbed_ext.datasets.loader import augment
from domainbed_ext.training.autotuning.measure import Probe
from domainbed_ext.training.speed import devices, optimize
from domainbed_ext.training.speed.settings import SpeedSettings, candidates, without_autotuning
from tests.support.helpers import METHODS, make_algorithm, minibatches, open_run, records, short_cycle, train, untimed

CPU = torch.device("cpu")


@pytest.mark.parametrize("backbone", ["resnet18", "resnet14t"])
@pytest.mark.parametrize("frozen", [True, False])
def test_folded_batch_norm_gives_the_same_scores_and_gradients(backbone, frozen):
    plain = make_algorithm("ERM", 32, backbone=backbone, weights="random", freeze_bn=frozen, fold_bn=True).double()
    for module in plain.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            for tensor in (module.weight, module.bias, module.running_mean, module.running_var):
                tensor.data.uniform_(0.5, 1)
    tuned = copy.deepcopy(plain)
    optimize.apply(tuned, without_autotuning(tuned, tuned.hparams, CPU), CPU)
    assert not any(type(module) is torch.nn.BatchNorm2d for module in tuned.featurizer.network.layer2.modules())
    batch = minibatches(0, (2, 2), 32, dtype=torch.float64)
    assert tuned.update(batch) == pytest.approx(plain.update(batch))
    torch.testing.assert_close(*({name: p.grad for name, p in model.named_parameters()} for model in (tuned, plain)))
    assert tuned.state_dict().keys() == plain.state_dict().keys()


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 0.05)])
def test_the_tuned_path_follows_the_plain_one(name, precision, tolerance):
    plain, tuned = (make_algorithm(name, precision=precision, lr=1e-4, **short_cycle(name)) for _ in range(2))
    optimize.apply(tuned, without_autotuning(tuned, tuned.hparams, CPU), CPU)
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


def test_a_gpu_without_the_bf16_asked_for_goes_on_in_full_precision_and_says_so_once(monkeypatch, caplog):
    monkeypatch.setattr(devices, "native_precisions", lambda device: ["fp16", "fp32"])
    assert [devices.precision("bf16", torch.device("cuda"), True) for _ in range(2)] == ["fp32", "fp32"]
    assert caplog.text.count("no bf16") == 1


def test_a_failing_compiler_changes_nothing_and_is_reported_once(data, tmp_path, monkeypatch, said):
    def broken(function, **options):
        raise RuntimeError("no compiler")

    monkeypatch.setattr(torch, "compile", broken)
    for mode in ("off", "on"):
        assert (
            train(
                data, tmp_path / mode, algorithm="VAUE", hparams={"compile": mode, "data_augmentation": True, "tau": 1}
            )
            == 0
        )
    assert said().count("Warning: Compiling failed") == 1
    assert [r["loss"] for r in untimed(tmp_path / "on")] == [r["loss"] for r in untimed(tmp_path / "off")]


def test_the_traced_backbone_and_augmentation_follow_the_plain_ones(data, tmp_path, monkeypatch, said):
    """Traced whole, forward and backward, but without generating code, which would take minutes."""
    real = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda function, options, **rest: real(function, backend="aot_eager", fullgraph=True, **rest)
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


def test_only_the_switches_that_are_auto_and_apply_are_tried(gpu):
    def tried(device, backbone="test_resnet", **typed):
        model = make_algorithm("ERM", 32, backbone=backbone, weights="random", precision="fp32", **typed)
        return [str(path)[6:] for path in candidates(model, model.hparams, torch.device(device))]

    assert len(set(tried("cuda"))) == 8 and tried("cuda")[0] == "plain"
    assert tried("cpu") == ["plain", "folded batch norm"] and tried("cpu", "convnet") == ["plain"]
    assert tried("cuda", compile="on", fold_bn=False) == ["compiled", "compiled, CUDA graphs"]


@pytest.fixture
def traces(monkeypatch):
    """The graphs that the compiler is handed, starting from none, as in a new worker."""
    found, real = [], torch.compile
    torch.compiler.reset()

    def backend(graph, example_inputs):
        found.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", lambda function, options, **rest: real(function, backend=backend, **rest))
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


def test_a_worker_compiles_for_every_batch_size_and_for_each_once(data, traces):
    for size in [*range(2, 12), 2, 11]:
        Probe(open_run(data, "ERM", batch_size=size), SpeedSettings(compile=True)).warm_up()
    assert len(traces) == 10
