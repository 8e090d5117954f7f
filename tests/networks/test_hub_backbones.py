"""Hugging Face's models as backbones."""

import json
import shutil

import pytest
import safetensors.torch
import torch

import domainbed_ext
from domainbed_ext import hparams_registry
from domainbed_ext.networks import Featurizer, class_token
from tests.support import hub_models
from tests.support.helpers import command, launch, make_algorithm, train


@pytest.mark.parametrize("side", [24, 16])
@pytest.mark.parametrize("family", hub_models.FAMILIES + hub_models.LATER_FAMILIES + hub_models.WHOLE)
def test_the_features_are_the_models_own_at_any_size(family, side, hub_model):
    algorithm = make_algorithm("ERM", side, backbone=hub_model(family)).eval()
    x = torch.randn(3, 3, side, side)
    torch.testing.assert_close(algorithm.featurizer(x), hub_models.reference_features(family, x), rtol=1e-4, atol=1e-5)
    assert (algorithm.hparams["pixel_mean"], algorithm.hparams["pixel_std"]) == (hub_models.MEAN, hub_models.STD)


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("family", ["dinov2", "dinov2_with_registers", "vit", "clip", "test_vit"])
def test_the_class_token_alone_gives_the_whole_blocks_features_and_gradients(family, rank, hub_model, monkeypatch):
    backbone = {"backbone": family, "weights": "random"} if family == "test_vit" else {"backbone": hub_model(family)}
    x, results = torch.randn(3, 3, 32, 32, dtype=torch.float64), []
    for tokens_left in ("one", "all"):
        torch.manual_seed(0)
        featurizer = hub_models.shaken(Featurizer((3, 32, 32), backbone | {"train_last_blocks": 2, "lora_rank": rank}))
        features = featurizer.double()(x)
        trained = [parameter for parameter in featurizer.parameters() if parameter.requires_grad]
        results.append([features, *torch.autograd.grad(features.sin().sum(), trained, materialize_grads=True)])
        assert (featurizer.network.forward_features(x).shape[1] == 1) == (tokens_left == "one")
        monkeypatch.setattr(class_token, "shorten_last_block", lambda network: None)
        # Otherwise the next featurizer would be a copy of the shortened one.
        monkeypatch.setattr("domainbed_ext.networks.featurizer._last_frozen", {})
    torch.testing.assert_close(*results, rtol=1e-7, atol=1e-9)


def test_a_block_whose_other_tokens_are_read_stays_whole(hub_model):
    for backbone in ({"backbone": hub_model("siglip")}, {"backbone": "test_vit2", "weights": "random"}):
        network = Featurizer((3, 32, 32), backbone | {"train_last_blocks": 1}).network
        assert network.forward_features(torch.zeros(1, 3, 32, 32)).shape[1] > 1


def test_a_saved_model_needs_neither_the_hub_nor_the_folder(data, tmp_path):
    folder = hub_models.save("dinov2", tmp_path / "tower")
    hparams = {"backbone": f"hf:{folder}", "train_last_blocks": 1, "lora_rank": 2, "lr": 0.05}
    assert train(data, tmp_path / "run", algorithm="VAUE", hparams=hparams, checkpoint_freq=9) == 0
    shutil.rmtree(folder)
    run = tmp_path / "run/model.pkl"
    assert command("predict", model=run, images=data / "art", output=tmp_path / "out.csv") == 0
    assert command("evaluate", model=run) == command("export", model=run, output=tmp_path / "m.pt2") == 0
    model, program, x = domainbed_ext.load_model(run), torch.export.load(tmp_path / "m.pt2"), torch.rand(5, 3, 16, 16)
    assert any("lora_B" in key and value.any() for key, value in model.state_dict().items())
    assert not any("lora" in key for key in program.state_dict)
    torch.testing.assert_close(program.module()(x), model(x), rtol=1e-4, atol=1e-5)


def test_a_model_is_known_by_its_content_and_not_its_folder(data, hub_model, tmp_path, said):
    def launch_with(folder):
        hparams = {"backbone": f"hf:{folder}", "image_size": 16, "batch_size": 2, "train_last_blocks": 0}
        assert launch(data, tmp_path / "sweep", test_envs=0, hparams=hparams) == 0
        return said()

    assert "launch 1 job" in launch_with(hub_model("vit")[3:])
    assert "launch 0 jobs" in launch_with(shutil.copytree(hub_model("vit")[3:], tmp_path / "copy"))
    assert "launch 1 job" in launch_with(hub_models.save("vit", tmp_path / "copy", seed=1))


def test_a_models_own_code_is_never_run(data, hub_model, tmp_path, said):
    folder = shutil.copytree(hub_model("dinov2")[3:], tmp_path / "tower")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = json.loads((folder / "config.json").read_text())
    config["auto_map"] = {"AutoModel": "own.Model", "AutoConfig": "own.Config"}
    for kind, code in (("dinov2", 0), ("own_kind", 2)):
        (folder / "config.json").write_text(json.dumps(config | {"model_type": kind}))
        assert train(data, tmp_path / kind, steps=1, hparams={"backbone": f"hf:{folder}"}) == code
    assert "own code is never run" in said() and not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("no folder", "config.json, as save_pretrained writes it"),
        ("no weights", "has no weights"),
        ("cut off", "cannot be loaded"),
        ("a tensor short", "lack 1 tensor"),
        ("bad config", "cannot be read as JSON"),
    ],
)
def test_a_faulty_model_is_named(fault, message, data, hub_model, tmp_path, said):
    folder = shutil.copytree(hub_model("dinov2")[3:], tmp_path / "tower")
    file = folder / "model.safetensors"
    state = {key: value.clone() for key, value in safetensors.torch.load_file(file).items() if key != "layernorm.bias"}
    {
        "no folder": lambda: shutil.rmtree(folder),
        "no weights": file.unlink,
        "cut off": lambda: file.write_bytes(file.read_bytes()[:-100]),
        "a tensor short": lambda: safetensors.torch.save_file(state, file),
        "bad config": lambda: (folder / "config.json").write_text("{"),
    }[fault]()
    assert train(data, tmp_path / "run", hparams={"backbone": f"hf:{folder}"}) == 2 and message in said()


def test_the_defaults_suit_what_trains(hub_model):
    def resolved(algorithm, **given):
        hparams = hparams_registry.resolve(algorithm, "PACS", 0, 0, {"backbone": hub_model("dinov2")} | given)
        return hparams | {"steps": hparams_registry.default_steps(algorithm, "PACS", hparams)}

    parts = [{}, {"train_last_blocks": 1}, {"train_last_blocks": 0}, {"lora_rank": 4}]
    assert [resolved("CMCL", **given)["lr"] for given in parts] == [1e-5, 1e-4, 1e-3, 1e-3]
    assert [resolved("ERM", **given)["data_augmentation"] for given in parts] == [True, False, False, True]
    assert resolved("ERM", train_last_blocks=1, cached_views=2)["data_augmentation"]
    assert resolved("CMCL", train_last_blocks=0)["head_lr_follows_lr"]
    assert [resolved(name, train_last_blocks=1)["steps"] for name in ("ERM", "VAUE", "CMCL")] == [1001, 1001, 143 * 15]


@pytest.mark.parametrize("style", ["vaue", "mixstyle", "dsu", "efdmix"])
def test_a_style_part_moves_the_patch_tokens_alone(style, hub_model):
    hparams = {"backbone": hub_model("dinov2_with_registers"), "train_last_blocks": 1, "tau": 1, "align_after": [1]}
    algorithm, seen = make_algorithm("ERM", style=style, **hparams), []
    assert algorithm.aligned_stages == ["blocks.1"]
    algorithm.featurizer.network.blocks[2].layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    x = torch.randn(16, 3, 16, 16)
    algorithm.eval().featurizer(x), algorithm.train().featurizer(x)
    assert torch.equal(seen[0][:, :5], seen[1][:, :5]) and not torch.allclose(seen[0][:, 5], seen[1][:, 5], atol=1e-5)
