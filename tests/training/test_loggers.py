"""Logging to TensorBoard and Weights & Biases with the real libraries, and the advice for a missing extra."""

import importlib.util
import json

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from domainbed_ext.training.hooks import builtin, loggers
from tests.support.helpers import ROOT, TINY, command, launch, records, train, untimed


@pytest.fixture
def offline(tmp_path, monkeypatch):
    import wandb

    settings = {"MODE": "offline", "ERROR_REPORTING": "false"}
    for name, value in (settings | {f"{kind}_DIR": str(tmp_path) for kind in ("CONFIG", "CACHE", "DATA")}).items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    yield
    wandb.teardown()


def tensorboard_curve(folder, name):
    return [(point.step, point.value) for point in EventAccumulator(str(folder / "tensorboard")).Reload().Scalars(name)]


def wandb_curve(file, name):
    """Returns the points in an offline run's file, which has a header of 7 bytes and then LevelDB's log format."""
    from wandb.proto.wandb_internal_pb2 import Record

    content = file.read_bytes()
    at, pending, points = 7, b"", []
    while at + 7 <= len(content):
        # A block's last bytes are padding if no chunk's header fits in them.
        left_in_block = -at % 32768
        if 0 < left_in_block < 7:
            at += left_in_block
            continue
        size, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
        pending, at = pending + content[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):  # whole, or the last part
            items, pending = Record.FromString(pending).history.item, b""
            values = {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}
            if values:
                points.append((values["_step"], values[name]))
    return points


def test_a_resumed_run_continues_its_curves(offline, data, tmp_path, monkeypatch):
    real, run = builtin.Checkpoints.on_checkpoint, tmp_path / "run"

    def interrupt(self, trainer):
        if trainer.step == 4:  # after the loggers, and before the files
            raise KeyboardInterrupt
        real(self, trainer)

    flags = {"algorithm": "VAUE", "steps": 7, "log_to": ["tensorboard", "wandb"]}
    with monkeypatch.context() as patch:
        patch.setattr(builtin.Checkpoints, "on_checkpoint", interrupt)
        assert train(data, run, **flags) == 130
    assert train(data, run, **flags) == 0
    losses = [(record["step"], record["loss"]) for record in records(run)]
    assert tensorboard_curve(run, "loss") == [(step, pytest.approx(loss)) for step, loss in losses]
    validation = [(record["env1_out_acc"] + record["env2_out_acc"]) / 2 for record in records(run)]
    assert [value for _, value in tensorboard_curve(run, "source_validation")] == pytest.approx(validation)
    files = sorted(run.glob("wandb/offline-run-*/*.wandb"))
    assert len({file.name for file in files}) == 1
    assert [wandb_curve(file, "loss") for file in files] == [losses[:3], losses[2:]]
    assert train(data, tmp_path / "plain", **flags | {"log_to": None}) == 0
    assert untimed(run) == untimed(tmp_path / "plain")


@pytest.mark.parametrize("failing", ["open", "write", "close"])
def test_a_loggers_failure_is_a_warning(failing, data, tmp_path, monkeypatch, said):
    def fail(*arguments, **keywords):
        raise ConnectionError("no answer")

    monkeypatch.setattr(loggers.TensorBoard, failing, fail)
    assert train(data, tmp_path, log_to="tensorboard") == 0 and (tmp_path / "done").exists()
    assert said().count("ConnectionError('no answer')") == 1


def test_the_flag_is_no_part_of_a_runs_identity(data, tmp_path, said):
    assert launch(data, tmp_path, test_envs=0, log_to="tensorboard") == 0
    assert len(list(tmp_path.glob("*/tensorboard/events*"))) == 1
    assert launch(data, tmp_path, test_envs=0) == 0 and "About to launch 0 jobs" in said()


@pytest.mark.parametrize("extra", ["tensorboard", "wandb", "onnx", "hf", "lora", "slurm"])
def test_a_missing_extra_gives_the_command_that_installs_it_before_any_work(
    extra, data, hub_model, tmp_path, monkeypatch, said
):
    flags = {
        "hf": {"hparams": {"backbone": hub_model("vit")}},
        "lora": {"hparams": TINY | {"backbone": hub_model("vit"), "lora_rank": 2}},
        "slurm": {"command_launcher": "slurm"},
    }.get(extra, {"log_to": extra})
    module = {"onnx": "onnxruntime", "hf": "transformers", "lora": "peft", "slurm": "submitit"}.get(extra, extra)
    real = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *rest: None if name == module else real(name, *rest))
    if extra == "onnx":
        assert command("export", model=ROOT / "tests/fixtures/v1/model", output=tmp_path / "m.onnx") == 2
    else:
        assert launch(data, tmp_path / "sweep", **flags) == 2
    assert f'pip install ".[{extra}]"' in said() and not any(tmp_path.iterdir())
    assert f"\n{extra} =" in (ROOT / "setup.cfg").read_text()
