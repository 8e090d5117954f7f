"""Other people's runs, forks and weights."""

import argparse
import json
import os
import random

import numpy as np
import pytest
import timm
import torch

from domainbed_ext.errors import UserError
from domainbed_ext.networks import Featurizer
from domainbed_ext.reporting.collecting import collect
from tests.helpers import (
    SMALL_RESNET,
    assert_same_weights,
    command,
    main_tables,
    records,
    spawn,
    train,
    train_flags,
    weights,
)
from tests.test_reporting import flat, write_run


def rewrite(folder, change):
    lines = [json.dumps(change(record) or record) + "\n" for record in records(folder)]
    (folder / "results.jsonl").write_text("".join(lines))


@pytest.mark.parametrize("steps", [1000, None])
def test_domainbeds_runs_from_before_2021_count(steps, tmp_path):
    for env in range(4):
        folder = write_run(tmp_path, [env], flat(0.5, 10))
        rewrite(folder, lambda r: r.update(step=100 * r["step"], args=r["args"] | {"steps": steps}))
    assert not collect(tmp_path).left_out and main_tables(tmp_path)[0].rows[0].cells[-1].mean == 50


def test_deleting_is_never_advised_for_runs_that_we_did_not_write(tmp_path, said):
    cut, swad = (write_run(tmp_path, [env], flat(0.5, 3)) for env in (0, 1))
    (cut / "results.jsonl").write_text((cut / "results.jsonl").read_text()[:-30])
    rewrite(swad, lambda record: record["args"].update(test_envs=[[0], [1]]))
    (swad / "done").unlink()
    assert command("collect_results", input_dir=tmp_path) == command("sweep", "status", output_dir=tmp_path) == 0
    output = said()
    assert "2 unreadable runs" in output and "at `$.test_envs[0]`" in output and "elete" not in output


def test_no_record_gives_a_traceback(tmp_path, said):
    chance, odd = random.Random(0), [None, "x", -1, 9, 0.5, True, [], [[0]], [7], {}, {"a": 1}, float("nan"), "drop"]
    for number in range(150):
        (sweep := tmp_path / str(number)).mkdir()
        folder, _ = (write_run(sweep, [env], flat(0.5, 2), {} if number % 3 == 0 else None) for env in (0, 1))
        section, value = chance.choice([None, None, "args", "args", "hparams", "run"]), chance.choice(odd)
        name = chance.choice(sorted(records(folder)[0].get(section, records(folder)[0])))

        def change(record, section=section, name=name, value=value):
            owner = record.get(section, record)
            owner.pop(name) if value == "drop" else owner.update({name: value})

        rewrite(folder, change)
        assert command("collect_results", input_dir=sweep) in (0, 2), (section, name, value)
        assert command("sweep", "status", output_dir=sweep) in (0, 2), (section, name, value)


FORK = {
    "__init__.py": "",
    "networks.py": """
def Featurizer(input_shape, hparams):
    return hparams["arch"]
class ResNet: pass
""",
    "hparams_registry.py": """
def default_hparams(algorithm, dataset):
    return {"lr": 0.01, "batch_size": 4, "arch": "vit", "gain": 1.0, "vit": False, "lars": False}
def random_hparams(algorithm, dataset, seed):
    return default_hparams(algorithm, dataset)
""",
    "algorithms.py": """
import torch
from domainbed import networks
ALGORITHMS = []
def get_algorithm_class(name):
    return globals()[name]
class Unlisted(torch.nn.Module):
    def __init__(self, input_shape, num_classes, num_domains, hparams):
        super().__init__()
        self.gain, self.featurizer = hparams["gain"], networks.Featurizer(input_shape, hparams)
        self.classifier = torch.nn.Linear(self.featurizer.n_outputs, num_classes)
    def update(self, minibatches, unlabeled=None):
        return {"loss": self.gain}
    def predict(self, x):
        return self.classifier(self.featurizer(x))
""",
}


def test_a_forks_unlisted_class_runs_and_its_choice_of_backbone_is_not_dropped_unseen(data, tmp_path, monkeypatch):
    (tmp_path / "domainbed").mkdir()
    for name, text in FORK.items():
        (tmp_path / "domainbed" / name).write_text(text)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}{os.pathsep}{os.environ['PYTHONPATH']}")
    process = spawn("train", **train_flags(data, tmp_path / "run", algorithm="Unlisted", hparams={"gain": 3}))
    output = process.communicate()[0]
    assert process.returncode == 0 and records(tmp_path / "run")[0]["loss"] == 3, output
    assert "so arch has no effect on Unlisted here. The backbone is convnet" in output


def test_domainbeds_recorded_hyperparameters_can_be_passed_back(tmp_path, said):
    recorded = {
        "batch_size": 2,
        "class_balanced": False,
        "data_augmentation": True,
        "dinov2": False,
        "freeze_bn": False,
    }
    recorded |= {"lars": False, "linear_steps": 500, "lr": 1e-3, "nonlinear_classifier": False, "resnet18": False}
    recorded |= {
        "resnet50_augmix": True,
        "resnet_dropout": 0.0,
        "vit": False,
        "vit_attn_tune": False,
        "vit_dropout": 0.0,
    }
    flags = {"dataset": "Debug28", "steps": 1, "output_dir": tmp_path}
    assert command("train", **flags, hparams=recorded | {"vit": True}) == 2 and 'transformer in "backbone"' in said()
    assert command("train", **flags, hparams=recorded) == command("train", **flags, hparams=recorded) == 0
    assert records(tmp_path)[0]["run"]["backbone"] == "mnist_cnn"


@pytest.mark.parametrize(
    ("flags", "warning"),
    [
        ({"hparams": {"momentum": 0.5}}, '"momentum" has no effect without "optimizer": "sgd"'),
        ({"hparams": {"resnet_dropout": 0.5}}, '"resnet_dropout" has no effect without a timm or hf: backbone'),
        ({"hparams": {"cache_size": 20}}, '"cache_size" has no effect without "data_augmentation"'),
        ({"hparams": {"split_dir": "lists"}}, '"split_dir" has no effect'),
        ({"hparams": {"pixel_range": [0, 9]}}, '"pixel_range" has no effect'),
        ({"hparams": {"lars": True}}, '"lars" has no effect'),
        ({"algorithm": "CMCL", "hparams": {"n_outer": 3}}, '"n_outer" has no effect beside --steps'),
        ({"algorithm": "VAUE", "hparams": {"visual_alignment": False, "tau": 1}}, '"tau" has no effect'),
    ],
)
def test_a_setting_without_effect_gets_a_warning(flags, warning, data, tmp_path, said):
    assert train(data, tmp_path, steps=1, **flags) == 0 and warning in said()


@pytest.fixture(scope="module")
def state():
    return timm.create_model("test_resnet").state_dict()


def prefixed(prefix, state, factor=1):
    return {prefix + key: factor * value for key, value in state.items()}


def loaded(path, backbone="test_resnet", side=32):
    return Featurizer((3, side, side), {"backbone": backbone, "weights": str(path)}).network.state_dict()


@pytest.mark.parametrize(
    "form",
    [
        lambda s: {"state_dict": s, "args": argparse.Namespace(lr=0.1), "epoch": 3, "metric": np.float64(0.5)},
        lambda s: {"state_dict": prefixed("", s, 2), "state_dict_ema": s},
        lambda s: {"state_dict": prefixed("module.encoder_k.", s, 2) | prefixed("module.encoder_q.", s)},
        lambda s: {"model": s, "optimizer": {"state": {0: {"step": torch.ones(1)}}}},
        lambda s: prefixed("_orig_mod.module.", s),
        lambda s: {"model_dict": prefixed("featurizer.network.", s) | prefixed("network.0.network.", s)},
    ],
    ids=["timm", "timm's average", "MoCo", "model", "compiled", "DomainBed"],
)
def test_checkpoints_as_training_scripts_save_them(form, state, tmp_path):
    torch.save(form(state), tmp_path / "weights.pth")
    assert_same_weights(loaded(tmp_path / "weights.pth"), {k: v for k, v in state.items() if not k.startswith("fc.")})


@pytest.mark.parametrize("hparams", [SMALL_RESNET, {"backbone": "convnet"}])
def test_our_own_model_gives_the_backbone_that_it_predicts_with(hparams, data, tmp_path):
    assert train(data, tmp_path, algorithm="VAUE", steps=2, hparams=hparams) == 0
    prefix = "average.model.0.network."
    averaged = {key.removeprefix(prefix): value for key, value in weights(tmp_path).items() if key.startswith(prefix)}
    assert_same_weights(loaded(tmp_path / "model.pkl", hparams["backbone"]), averaged)


def test_timm_converts_the_keys_that_it_knows(tmp_path):
    state = timm.create_model("test_convnext", num_classes=0).state_dict()
    renamed = {
        "stem.": "downsample_layers.0.",
        "head.norm.": "norm.",
        "conv_dw": "dwconv",
        "mlp.fc": "pwconv",
        "blocks.": "",
    }
    renamed = {f"stages.{n}.downsample.": f"downsample_layers.{n}." for n in (1, 2, 3)} | renamed
    original = dict(state)
    for ours, theirs in renamed.items():
        original = {key.replace(ours, theirs): value for key, value in original.items()}
    torch.save({"model": original}, tmp_path / "original.pth")
    assert_same_weights(loaded(tmp_path / "original.pth", "test_convnext", 64), state)


def test_weights_that_do_not_load_get_their_true_cause(state, tmp_path):
    torch.save({"state_dict": state, "config": random.Random()}, tmp_path / "objects.pth")
    (tmp_path / "pointer.pth").write_text("version https://git-lfs.github.com/spec/v1\n")
    torch.save({"epoch": 3}, tmp_path / "empty.pth")
    torch.save({key: value for key, value in state.items() if "layer4" not in key}, tmp_path / "part.pth")
    causes = {
        "objects": "Python objects .random.Random",
        "pointer": "Git LFS",
        "empty": "no tensors",
        "part": "missing.*layer4",
    }
    for name, cause in causes.items():
        with pytest.raises(UserError, match=cause):
            loaded(tmp_path / f"{name}.pth")


def test_export_does_not_write_one_format_under_anothers_name(tmp_path, said):
    assert command("export", model=tmp_path, output=tmp_path / "m.tflite") == 2
    assert "Name it .pt2" in said() and not (tmp_path / "m.tflite").exists()
