"""Hyperparameters that are given, refused or without effect."""

import math

import pytest

from domainbed_ext import hparams_registry
from domainbed_ext.errors import UserError
from domainbed_ext.hparam import Hparam
from tests.support.helpers import (
    TINY,
    command,
    records,
    train,
)


def test_domainbeds_recorded_hyperparameters_can_be_passed_back(tmp_path, said):
    recorded = {
        "batch_size": 2,
        "class_balanced": False,
        "data_augmentation": True,
        "dinov2": False,
        "freeze_bn": False,
        "lars": False,
        "linear_steps": 500,
        "lr": 1e-3,
        "nonlinear_classifier": False,
        "resnet18": False,
        "resnet50_augmix": True,
        "resnet_dropout": 0.0,
        "vit": False,
        "vit_attn_tune": False,
        "vit_dropout": 0.0,
    }
    flags = {"dataset": "Debug28", "steps": 1, "output_dir": tmp_path}
    assert command("train", **flags, hparams=recorded | {"vit": True}) == 2 and '"vit"' in said()
    assert command("train", **flags, hparams=recorded) == command("train", **flags, hparams=recorded) == 0
    assert records(tmp_path)[0]["run"]["backbone"] == "mnist_cnn"


@pytest.mark.parametrize(
    ("algorithm", "hparams", "name"),
    [
        ("ERM", {"momentum": 0.5}, "momentum"),
        ("ERM", {"resnet_dropout": 0.5}, "resnet_dropout"),
        ("ERM", {"cache_size": 20}, "cache_size"),
        ("ERM", {"pixel_range": [0, 9]}, "pixel_range"),
        ("ERM", {"lars": True}, "lars"),
        ("ERM", {"averaging": "sma", "ema_rate": 0.1}, "ema_rate"),
        ("CMCL", {"n_outer": 3}, "n_outer"),
        ("CMCL", {"head_lr": 0.1, "head_lr_follows_lr": True}, "head_lr_follows_lr"),
        ("VAUE", {"visual_alignment": False, "tau": 1}, "tau"),
    ],
)
def test_a_setting_without_effect_gets_a_warning(algorithm, hparams, name, data, tmp_path, said):
    assert train(data, tmp_path, steps=1, algorithm=algorithm, hparams=hparams) == 0
    assert any("Warning" in line and f'"{name}"' in line for line in said().splitlines())


@pytest.mark.parametrize(
    ("definition", "valid", "invalid"),
    [
        (Hparam(0.5, low=0, high=1), [0, 1, 0.3], [-0.1, 2, math.nan, True, "0.5", None]),
        (Hparam(0.5), [-3, 1e300], [math.inf, -math.inf, 10**400]),
        (Hparam(None, kind=int, low=0), [None, 0], [-1, 1.0]),
        (Hparam(1, choices=(1, 2)), [2], [3, True, 2.0]),
        (Hparam(0.5, choices=(0.5, 1.0)), [1], [0.7, True]),
        (Hparam("auto", choices=("auto", True)), [True], [1, "on"]),
        (Hparam([1], low=1), [[], [2, 3]], [1, [0], [1.5]]),
    ],
)
def test_a_value_is_checked_for_its_type_its_range_and_its_choices(definition, valid, invalid):
    for value in valid:
        definition.check("gain", value)
    for value in invalid:
        with pytest.raises(UserError, match="gain"):
            definition.check("gain", value)


def test_compile_takes_true_and_false_and_a_refusal_lists_the_choices():
    for value in (True, False, "on", "off"):
        assert hparams_registry.resolve("ERM", "PACS", 0, 0, TINY | {"compile": value})["compile"] == value
    for name, listed in (("compile", '"auto", true, false'), ("precision", '"auto", "bf16"')):
        with pytest.raises(UserError, match=f"{name}.*{listed}"):
            hparams_registry.resolve("ERM", "PACS", 0, 0, TINY | {name: 16})
