"""Hyperparameters that are given, refused or without effect."""

import os

import pytest

from domainbed_ext import hparams_registry
from domainbed_ext.errors import UserError
from tests.support.helpers import (
    TINY,
    command,
    records,
    spawn,
    train,
    train_flags,
)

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


def test_compile_takes_true_and_false_and_a_refusal_lists_the_choices():
    for value in (True, False, "on", "off"):
        assert hparams_registry.resolve("ERM", "PACS", 0, 0, TINY | {"compile": value})["compile"] == value
    for name, listed in (("compile", '"auto", true, false'), ("precision", '"auto", "bf16"')):
        with pytest.raises(UserError, match=f"must be one of {listed}"):
            hparams_registry.resolve("ERM", "PACS", 0, 0, TINY | {name: 16})
