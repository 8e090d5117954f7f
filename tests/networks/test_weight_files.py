"""Backbones' weights from checkpoint files."""

import argparse
import random

import numpy as np
import pytest
import timm
import torch
import torchvision
from torch import nn

from domainbed_ext import hparams_registry
from domainbed_ext.errors import UserError
from domainbed_ext.networks import Featurizer
from tests.support.helpers import (
    SMALL_RESNET,
    assert_same_weights,
    train,
    weights,
)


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


def test_a_resnet_that_was_saved_from_a_sequential_loads_or_its_numbers_are_named(tmp_path):
    resnet, path = torchvision.models.resnet18(), tmp_path / "weights.pth"
    layers = list(resnet.children())[:-1]
    expected = {key: value for key, value in resnet.state_dict().items() if not key.startswith("fc.")}
    with_head = nn.Sequential(*layers, nn.Flatten(), nn.Linear(512, 2))
    for model in (nn.ModuleDict({"backbone": nn.Sequential(*layers), "head": nn.Linear(512, 2)}), with_head):
        torch.save(model.state_dict(), path)
        assert_same_weights(loaded(path, "resnet18"), expected)
    torch.save(nn.Sequential(nn.Identity(), *layers).state_dict(), path)
    with pytest.raises(UserError, match=r"numbered.*\d\.\d\.conv1\.weight"):
        loaded(path, "resnet18")
    torch.save(resnet.state_dict(), path)
    assert_same_weights(loaded(path, "resnet18"), expected)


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


def test_own_data_is_normalised_as_the_weights_were_and_a_benchmark_as_published(state, tmp_path):
    torch.save({"state_dict": state, "args": argparse.Namespace(mean=[0.25], std=[0.5])}, tmp_path / "weights.pth")
    overrides = {"backbone": "test_resnet", "weights": str(tmp_path / "weights.pth")}
    own, published = (hparams_registry.resolve("ERM", name, 0, 0, overrides) for name in ("ImageFolder", "PACS"))
    assert own["pixel_mean"] == [0.25] * 3 != published["pixel_mean"] and own["pixel_std"] == [0.5] * 3
