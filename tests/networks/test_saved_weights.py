"""Models and weights as transformers, timm, PEFT and Lightning save them."""

import argparse
import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import timm
import torch

import domainbed_ext
from domainbed_ext import hparams_registry
from domainbed_ext.errors import UserError
from domainbed_ext.networks import Featurizer
from domainbed_ext.networks.backbones import build
from tests.support import hub_models
from tests.support.helpers import SMALL_RESNET, make_algorithm, picture, records, train

CLASSES = ["cat", "dog", "fox"]


@pytest.fixture
def folder(hub_model, tmp_path):
    return shutil.copytree(hub_model("vit")[3:], tmp_path / "tower")


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("Siglip", {}),
        ("CLIP", {"rescale_factor": 1 / 127.5}),
        ("ViT", {"do_rescale": False, "image_mean": [120, 110, 100], "image_std": [60, 50, 40]}),
        ("ViT", {"do_normalize": False}),
        ("EfficientNet", {"rescale_factor": 1 / 127.5, "rescale_offset": True, "include_top": True}),
    ],
)
def test_the_input_is_normalised_as_the_models_own_processor_does(kind, settings, folder):
    import transformers

    processor = getattr(transformers, f"{kind}ImageProcessor")(do_resize=False, do_center_crop=False, **settings)
    # As transformers 5 saves a whole processor. It wins over the older file beside it.
    (folder / "processor_config.json").write_text(f'{{"image_processor": {processor.to_json_string()}}}')
    hparams, image = hparams_registry.resolve("ERM", "PACS", 0, 0, {"backbone": f"hf:{folder}"}), picture("x")
    ours = (np.asarray(image) / 255 - hparams["pixel_mean"]) / hparams["pixel_std"]
    theirs = processor(image, return_tensors="pt")["pixel_values"][0].permute(1, 2, 0)
    np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_a_model_that_was_trained_on_bgr_gets_bgr_also_when_it_is_loaded_again(data, tmp_path):
    import transformers

    folder, image = tmp_path / "tower", picture("x").resize((32, 32))
    sizes = {"hidden_sizes": [8, 8, 8], "neck_hidden_sizes": [8] * 7, "initializer_range": 0.4}
    tower = transformers.MobileViTModel(transformers.MobileViTConfig(**sizes)).eval()
    processor = transformers.MobileViTImageProcessor(do_resize=False, do_center_crop=False)
    tower.save_pretrained(folder)
    processor.save_pretrained(folder)
    hparams = {"backbone": f"hf:{folder}", "train_last_blocks": 0, "image_size": 32}
    assert train(data, tmp_path / "run", hparams=hparams) == 0
    shutil.rmtree(folder)

    model = domainbed_ext.load_model(tmp_path / "run")
    pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1)[None]
    theirs = tower(**processor(image, return_tensors="pt")).pooler_output
    assert not torch.allclose(tower(pixel_values=pixels / 255).pooler_output, theirs, rtol=1e-2)
    torch.testing.assert_close(
        model.algorithm.featurizer.network(model.normalize(pixels)), theirs, rtol=1e-3, atol=1e-3
    )


@pytest.mark.parametrize(
    ("family", "blocks"), [("dinov3_vit", 1), ("convnext", 1), ("dinov3_convnext", None), ("swin", None), ("regnet", 0)]
)
def test_any_image_model_trains_and_loads_without_its_folder(family, blocks, data, tmp_path):
    folder = hub_models.save(family, tmp_path / "tower")
    hparams = {"backbone": f"hf:{folder}", "train_last_blocks": blocks}
    assert train(data, tmp_path / "run", algorithm="VAUE", steps=2, hparams=hparams) == 0
    assert records(tmp_path / "run")[0]["run"]["cached_prefix"] == (blocks is not None)
    shutil.rmtree(folder)
    model = domainbed_ext.load_model(tmp_path / "run/model.pkl")
    images = model.read_images(sorted(data.glob("art/*/0.png")))
    moved = (model.features(images) - hub_models.reference_features(family, model.normalize(images))).abs().max()
    assert moved < 1e-4 if blocks == 0 else 0 < moved < 0.5


def test_unknown_blocks_are_not_passed_off_as_the_last_one(hub_model):
    with pytest.raises(UserError, match="trains as a whole"):
        make_algorithm("ERM", backbone=hub_model("swin"), train_last_blocks=1)


def test_a_folder_that_timm_wrote_gives_its_network_and_normalisation(tmp_path, caplog):
    from timm.models._hub import save_for_hf

    network, x = timm.create_model("test_resnet", num_classes=0).eval(), torch.randn(2, 3, 32, 32)
    network.pretrained_cfg = network.pretrained_cfg | {"mean": (0.1, 0.2, 0.3)}
    save_for_hf(network, tmp_path, safe_serialization=True)
    torch.testing.assert_close(Featurizer((3, 32, 32), {"backbone": f"hf:{tmp_path}"}).eval()(x), network(x))
    assert build.pixel_statistics(f"hf:{tmp_path}")["pixel_mean"] == [0.1, 0.2, 0.3]
    make_algorithm("ERM", 32, backbone="test_resnet", weights=str(tmp_path / "model.safetensors"))
    given = {"backbone": "test_resnet", "weights": str(tmp_path / "model.safetensors")}
    hparams = hparams_registry.resolve("ERM", "ImageFolder", 0, 0, given)
    assert hparams["pixel_mean"] == [0.1, 0.2, 0.3] and "pixel_mean" not in caplog.text


def test_an_adapter_is_named_before_training_and_the_advice_works(folder, data, tmp_path, said):
    import peft
    import transformers

    def base():
        return transformers.AutoModelForImageClassification.from_pretrained(folder)

    adapted = peft.get_peft_model(base(), peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "adapter")
    peft.PeftModel.from_pretrained(base(), tmp_path / "adapter").merge_and_unload().save_pretrained(tmp_path / "merged")
    x = torch.randn(2, 3, 24, 24)
    merged = Featurizer((3, 24, 24), {"backbone": f"hf:{tmp_path / 'merged'}"}).eval()
    torch.testing.assert_close(merged(x), adapted.eval().vit(x).last_hidden_state[:, 0], rtol=1e-4, atol=1e-4)
    shutil.copytree(tmp_path / "adapter", folder, dirs_exist_ok=True)
    for hparams, message in [
        ({"backbone": f"hf:{tmp_path / 'adapter'}"}, f"is a PEFT adapter for the base model {folder}"),
        ({"backbone": f"hf:{folder}"}, "holds a PEFT adapter beside its model"),
        ({"weights": str(folder / "adapter_model.safetensors")}, "holds LoRA adapters"),
    ]:
        assert train(data, tmp_path / "run", hparams=hparams) == 2
        assert message in (output := said()) and "merge_and_unload" in output
        assert not (tmp_path / "run/results.jsonl").exists()


def test_what_a_folder_says_and_the_run_passes_over_is_named(folder, caplog):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 2}))
    (folder / "preprocessor_config.json").write_text(json.dumps({"size": {"height": 24, "width": 24}}))
    make_algorithm("ERM", backbone=f"hf:{folder}")
    assert '"image_size": 24 would match' in caplog.text and "beyond its config" in caplog.text
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": {"load_in_8bit": True}}))
    with pytest.raises(UserError, match="quantized"):
        make_algorithm("ERM", backbone=f"hf:{folder}")


@pytest.mark.parametrize("key", ["args", "hyper_parameters"], ids=["timm", "Lightning"])
def test_a_checkpoints_own_preprocessing_is_named(key, tmp_path, caplog):
    settings = {"mean": [0.25], "img_size": 48, "data_dir": tmp_path}
    state = {f"model.{name}": value for name, value in timm.create_model("test_resnet").state_dict().items()}
    torch.save(
        {"state_dict": state, key: argparse.Namespace(**settings) if key == "args" else settings}, tmp_path / "w"
    )
    make_algorithm("ERM", 32, backbone="test_resnet", weights=str(tmp_path / "w"), pixel_mean=[0.5] * 3)
    assert '"pixel_mean": [0.25, 0.25, 0.25], "image_size": 48' in caplog.text
    caplog.clear()
    make_algorithm("ERM", 48, backbone="test_resnet", weights=str(tmp_path / "w"))
    assert not caplog.text


@pytest.mark.parametrize(("name", "more"), [("CMCL", {}), ("VAUE", {"lora_rank": 2, "lr": 0.05})])
def test_our_own_models_head_is_dropped_aloud_or_kept(name, more, data, tmp_path, said):
    assert train(data, tmp_path, algorithm=name, steps=3, hparams=SMALL_RESNET | more) == 0
    given = SMALL_RESNET | {"weights": str(tmp_path / "model.pkl"), "lr": 0.0}
    assert train(data, tmp_path / "kept", algorithm=name, steps=1, hparams=given | {"keep_head": True}) == 0
    kept, model = domainbed_ext.load_model(tmp_path / "kept"), domainbed_ext.load_model(tmp_path / "model.pkl")
    x = torch.rand(4, 3, 32, 32)
    torch.testing.assert_close(kept(x), model(x), rtol=1e-3, atol=1e-4)
    assert "head is dropped" not in said()
    other = given | {"nonlinear_classifier": True}
    assert train(data, tmp_path / "new", steps=1, hparams=other) == 0 and 'set "keep_head": true' in said()
    assert train(data, tmp_path / "other", hparams=other | {"keep_head": True}) == 2 and "does not fit ERM" in said()


def test_damaged_weights_are_named(folder, tmp_path):
    state = timm.create_model("test_resnet").state_dict()
    torch.save(state, tmp_path / "zeros.pth")
    safetensors.torch.save_file(state, tmp_path / "ones.safetensors")
    torch.save(hub_models.make("vit").state_dict(), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    for path, byte in [
        (tmp_path / "zeros.pth", 0),
        (tmp_path / "ones.safetensors", 255),
        (folder / "pytorch_model.bin", 0),
    ]:
        with path.open("r+b") as file:
            file.seek(path.stat().st_size // 2)
            file.write(bytes([byte]) * 4096)
        hparams = {"backbone": f"hf:{folder}"} if path.parent == folder else SMALL_RESNET | {"weights": str(path)}
        with pytest.raises(UserError, match="not all numbers" if byte else f"{path.name} is cut off or damaged"):
            Featurizer((3, 32, 32), hparams)
