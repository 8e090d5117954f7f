"""What a first run meets on other people's machines."""

import configparser
import json
import math
import os

import pytest
import torch
from torch.overrides import TorchFunctionMode

import domainbed_ext
from domainbed_ext import algorithms
from domainbed_ext.datasets.loader import stores
from domainbed_ext.networks import cut
from domainbed_ext.networks.styles import alignment
from domainbed_ext.reporting.tables.costs import COSTS
from domainbed_ext.runs import run as runs
from domainbed_ext.sweeping import slurm_queue
from domainbed_ext.training.speed import devices, optimize
from domainbed_ext.training.speed.settings import SpeedSettings, fallback_after
from domainbed_ext.training.stepper import Stepper
from tests.support import layouts
from tests.support.helpers import (
    METHODS,
    ROOT,
    SMALL_RESNET,
    TINY,
    assert_same_weights,
    command,
    fill_the_disk_at_write,
    launch,
    make_algorithm,
    make_folder,
    minibatches,
    open_run,
    records,
    run_folders,
    short_cycle,
    train,
    weights,
)
from tests.support.pretend_cuda import pretend_cuda


def losses(folder):
    return [record["loss"] for record in records(folder)]


def test_the_pretended_gpu_finds_mixed_devices_and_waits(gpu):
    there = torch.ones(2, device="cuda")
    with pytest.raises(RuntimeError, match="two devices"):
        there + torch.ones(2)
    torch.cuda.set_sync_debug_mode("error")
    for wait in (there.sum().item, there.cpu, lambda: torch.ones(2).cuda(), lambda: there[there > 0]):
        with pytest.raises(RuntimeError, match="waited"):
            wait()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"is_available": lambda: False}, "cannot use it, most likely because the driver is older"),
        ({"get_arch_list": lambda: ["sm_75", "sm_90", "compute_120"]}, "no kernels for the pretended GPU (sm_80)"),
    ],
)
def test_an_unusable_gpu_stops_the_run_unless_the_cpu_is_asked_for(fault, message, gpu, data, tmp_path, said):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in fault.items():
            patch.setattr(torch.cuda, name, value)
        assert train(data, tmp_path / "run") == launch(data, tmp_path / "run", command_launcher="local") == 2
        output = said()
        assert output.count(message) == output.count("--device cpu") == 2 and not (tmp_path / "run").exists()
        assert devices.choose("cpu").type == "cpu"


@pytest.mark.parametrize("built", [["sm_80"], ["sm_86"], ["compute_75"], ["gfx90a"]])
def test_kernels_for_an_earlier_gpu_of_the_generation_or_ptx_will_do(built):
    with pretend_cuda((8, 9)), pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "get_arch_list", lambda: built)
        assert devices.choose().type == "cuda"


@pytest.mark.parametrize(("device", "message"), [("cuda", "finds no GPU"), ("mps", "'mps' is not supported")])
def test_a_device_that_is_not_there_is_named(device, message, data, tmp_path, said):
    assert train(data, tmp_path / "run", device=device) == 2 and message in said()


@pytest.mark.parametrize(("capability", "expected"), [(8, "bf16"), (7, "fp16"), (6, "fp32")])
def test_precision_follows_the_gpu(capability, expected, data, tmp_path):
    with pretend_cuda((capability, 0)):
        assert train(data, tmp_path / "ours", steps=1) == 0
        assert train(data, tmp_path / "theirs", steps=1, algorithm="Faulty", plugins="tests.support.faulty_plugin") == 0
    assert records(tmp_path / "ours")[0]["run"]["precision"] == expected
    # Nothing says that the plugin's steps go through the loss scaler.
    assert records(tmp_path / "theirs")[0]["run"]["precision"] == expected.replace("fp16", "fp32")


@pytest.mark.parametrize(("native", "expected"), [(True, "bf16"), (False, "fp32")])
def test_precision_follows_the_cpu(native, expected, data, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: native)
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: True)
    assert train(data, tmp_path, steps=1) == 0 and records(tmp_path)[0]["run"]["precision"] == expected


@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_fp16_skips_a_step_that_overflows_and_then_follows_fp32(optimizer):
    plain, half = (make_algorithm("ERM", optimizer=optimizer) for _ in range(2))
    optimize.apply(half, SpeedSettings("fp16"), torch.device("cpu"))
    scaler = optimize.loss_scaler(half)
    scaler.load_state_dict(scaler.state_dict() | {"scale": 2.0**40, "backoff_factor": 2.0**-30})
    half.update(minibatches(0))
    assert_same_weights(half.state_dict(), plain.state_dict())
    assert scaler.get_scale() == 1024
    for step in range(4):
        assert half.update(minibatches(step)) == pytest.approx(plain.update(minibatches(step)), rel=0.01)


def test_the_loss_scale_resumes(data, tmp_path, monkeypatch):
    monkeypatch.setattr(optimize, "_FIRST_LOSS_SCALE", 2.0**20)
    flags = {"steps": 9, "hparams": {"precision": "fp16"}}
    assert train(data, tmp_path / "whole", **flags) == 0
    with monkeypatch.context() as patch:
        fill_the_disk_at_write(patch, 7)
        assert train(data, tmp_path / "run", **flags) == 1
    assert train(data, tmp_path / "run", **flags) == 0
    assert_same_weights(weights(tmp_path / "run"), weights(tmp_path / "whole"))


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize("frozen", [True, False])
def test_activation_checkpointing_changes_nothing(name, frozen, data, tmp_path):
    hparams = SMALL_RESNET | short_cycle(name) | {"freeze_bn": frozen}
    for on in (False, True):
        own = hparams | {"activation_checkpointing": on}
        assert train(data, tmp_path / str(on), algorithm=name, steps=3, hparams=own) == 0
    assert losses(tmp_path / "True") == losses(tmp_path / "False")
    assert_same_weights(weights(tmp_path / "True"), weights(tmp_path / "False"))


def test_activation_checkpointing_keeps_less():
    def kept_bytes(path):
        model, sizes = make_algorithm("ERM", 64, backbone="resnet18", weights="random"), []
        optimize.apply(model, path, torch.device("cpu"))
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes) or t, lambda t: t):
            model.featurizer(torch.zeros(8, 3, 64, 64))
        return sum(sizes)

    assert kept_bytes(SpeedSettings(activation_checkpointing=True)) < 0.4 * kept_bytes(SpeedSettings())


@pytest.mark.parametrize("shortages", [1, 2, 3])
def test_out_of_memory_a_run_streams_then_recomputes_and_only_then_stops(shortages, gpu, data, tmp_path, said):
    hparams = {"data_placement": "device", "precision": "fp32"}
    assert train(data, tmp_path / "whole", hparams=hparams) == 0
    real, calls, batches = algorithms.ERM.step, iter(range(99)), set()

    def step(self, stage, x, y, sizes):
        batches.add(len(x))
        values = real(self, stage, x, y, sizes)
        if 3 <= next(calls) < 3 + shortages:
            raise torch.OutOfMemoryError
        return values

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(algorithms.ERM, "step", step)
        code = train(data, tmp_path / "run", hparams=hparams)
    if shortages == 3:
        assert code == 2 and 'lower "batch_size"' in said() and (tmp_path / "run" / "resume.pkl").exists()
        return
    speed = records(tmp_path / "run")[-1]["run"]["speed"]
    assert (code, batches) == (0, {8})
    assert (speed["data_placement"], speed["activation_checkpointing"]) == ("stream", shortages == 2)
    assert losses(tmp_path / "run") == losses(tmp_path / "whole")


@pytest.mark.parametrize(("free", "resident"), [(2**30, True), (2**15, False)])
def test_data_moves_to_the_gpu_only_into_what_training_leaves_free(free, resident, gpu, data):
    stores.release_resident()
    run = open_run(data, "ERM", "cuda")
    run.apply_speed(SpeedSettings(), "")
    batches = run.data.training_batches(run.sources, 0, range(70))
    next(batches)
    assert not run.data.uses_device_memory
    gpu.free_bytes = free
    last = list(batches)[-1]
    assert run.data.uses_device_memory == resident
    (streamed,) = open_run(data, "ERM", "cuda").data.training_batches(run.sources, 0, range(69, 70))
    assert torch.equal(last.inputs, streamed.inputs)


def test_an_alignment_that_does_not_fire_costs_a_gpu_nothing(gpu, monkeypatch):
    aligned = []
    monkeypatch.setattr(alignment, "align_styles", lambda maps, *_: aligned.append(1) or maps)
    hook, maps = alignment.VisualAlignment(0.1, False), torch.ones(4, 2, 8, 8, device="cuda")
    torch.manual_seed(0)
    torch.cuda.set_sync_debug_mode("error")
    for _ in range(400):
        hook(torch.nn.Identity(), (), maps)
    assert abs(len(aligned) - 40) < 4 * math.sqrt(36)


def test_jobs_are_submitted_without_the_settings_of_the_launchs_own_allocation(monkeypatch):
    for name in ("SLURM_JOB_ID", "SLURM_MEM_PER_NODE", "CUDA_VISIBLE_DEVICES", "SLURM_CONF", "SBATCH_ACCOUNT"):
        monkeypatch.setenv(name, "7")
    with slurm_queue._outside_the_allocation():
        assert {name for name, value in os.environ.items() if value == "7"} == {"SLURM_CONF", "SBATCH_ACCOUNT"}
    assert os.environ["SLURM_JOB_ID"] == "7"


def test_the_file_that_copies_of_pacs_have_broken_is_left_out_with_a_note(tmp_path, said):
    layouts.build(tmp_path, "PACS", "domainbed")
    dogs = tmp_path / "PACS" / "sketch" / "dog"
    dogs.mkdir(exist_ok=True)
    (dogs / "n02103406_4068-1.png").write_bytes(b"broken")
    flags = {"datasets": "PACS", "test_envs": 0}
    assert launch(tmp_path, tmp_path / "sweep", **flags) == 0 and "Left out, as Dassl does" in said()
    (dogs / "other.png").touch()
    assert launch(tmp_path, tmp_path / "second", **flags) == 2
    assert "1 file cannot be decoded" in said() and not (tmp_path / "second").exists()


class NoFloat64(TorchFunctionMode):
    """As Apple's MPS, for all tensors that were not moved by `.cpu()` or computed from such."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        if name == "__get__" and function.__self__.__name__ == "is_mps":
            return True
        assert name != "double" or getattr(args[0], "moved", False), "MPS has no float64"
        result = function(*args, **kwargs or {})
        if name == "cpu":
            result.moved = True
        return result


def test_a_model_predicts_on_a_device_without_float64(data, tmp_path):
    assert train(data, tmp_path, algorithm="VAUE") == 0
    model, images = domainbed_ext.load_model(tmp_path), torch.rand(3, 3, 16, 16)
    with NoFloat64():
        there = model.predict(images)
    torch.testing.assert_close(there, model.predict(images))


@pytest.mark.parametrize(
    ("kept", "files"), [("all", ["model.pkl", "model_best.pkl"]), ("best", ["model_best.pkl"]), ("none", [])]
)
def test_keep_models(kept, files, data, tmp_path):
    assert launch(data, tmp_path, test_envs=0, keep_models=kept) == 0
    assert sorted(path.name for path in tmp_path.glob("*/*.pkl")) == files
    (run,) = tmp_path.glob("*/done")
    assert command("evaluate", model=run.parent) == (0 if files else 2)


@pytest.mark.parametrize(
    "message",
    [
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "FIND was unable to find an engine to execute this computation after trying 0 plans.",
    ],
)
def test_cudnns_words_for_a_lack_of_memory_lead_to_a_leaner_path(message):
    assert fallback_after(RuntimeError(message), SpeedSettings(), data_on_device=False).activation_checkpointing


def test_features_that_are_cached_as_fp32_are_computed_without_tf32(gpu, hub_model, tmp_path, monkeypatch):
    seen, real = [], cut.Cut.frozen_output
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True, raising=False)
    monkeypatch.setattr(cut.Cut, "frozen_output", lambda *a: seen.append(torch.backends.cudnn.allow_tf32) or real(*a))
    hparams = {"backbone": hub_model("dinov2"), "train_last_blocks": 1, "precision": "fp32", "image_size": 18}
    open_run(make_folder(tmp_path, domains="ab"), "ERM", "cuda", **hparams)
    assert set(seen) == {False} and torch.backends.cudnn.allow_tf32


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
