"""The ONNX export, run by onnxruntime."""

import json
import sys

import numpy as np
import onnxruntime
import pytest
import torch

import domainbed_ext
from domainbed_ext import algorithms
from domainbed_ext.inference.exports import onnx_export
from domainbed_ext.inference.exports.check import make_examples
from domainbed_ext.inference.exports.outputs import WithAllOutputs
from tests.support.helpers import (
    ROOT,
    SMALL_RESNET,
    command,
    exported_scores,
    make_folder,
    train,
)

BACKBONES = {
    "convnet": lambda hub_model: {},
    "resnet": lambda hub_model: SMALL_RESNET,
    "dinov2": lambda hub_model: {"backbone": hub_model("dinov2"), "train_last_blocks": 1},
    "lora": lambda hub_model: {"backbone": hub_model("dinov2"), "lora_rank": 2},
}
# An export is a backbone and then a method's head, and each conversion takes seconds. So these pairs have every method
# and every backbone. VAUE is on the ResNet because it puts its visual alignment inside that network.
PAIRS = [("ERM", "convnet"), ("CORAL", "convnet"), ("CMCL", "dinov2"), ("VAUE", "resnet"), ("VAUE", "lora")]


@pytest.mark.parametrize(("name", "backbone"), PAIRS)
def test_onnxruntime_gives_what_predict_gives(name, backbone, data, hub_model, tmp_path):
    site = make_folder(tmp_path.with_name(f"{tmp_path.name}_site"), domains=["new"], per_class=7)
    assert train(data, tmp_path, algorithm=name, steps=3, hparams=BACKBONES[backbone](hub_model)) == 0
    assert command("calibrate", model=tmp_path, images=site, error_rate=0.3) == 0
    assert command("export", model=tmp_path, output=tmp_path / "m.onnx") == 0
    session, model = onnxruntime.InferenceSession(tmp_path / "m.onnx"), domainbed_ext.load_model(tmp_path)
    names = [output.name for output in session.get_outputs()]
    assert names == ["scores", "probabilities", "uncertainty", "unfamiliar", "prediction_set"]
    pictures = model.read_images(sorted(data.glob("*/*/*.png")))
    noise = torch.rand(model.input_shape, generator=torch.Generator().manual_seed(0))
    frames = torch.stack([noise, torch.zeros_like(noise), torch.ones_like(noise)])
    assert model.predict(frames).unfamiliar.all() and not model.predict(pictures).unfamiliar.all()
    for images in (pictures[:1], torch.cat([pictures, frames])):
        prediction = model.predict(images)
        expected = [model(images).detach(), *prediction, prediction.unfamiliar, prediction.prediction_set]
        for ours, theirs in zip(expected, session.run(None, {"images": images.numpy()}), strict=True):
            np.testing.assert_allclose(theirs, ours, atol=1e-4, rtol=1e-4)
    about = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
    assert about["class_names"] == ["cat", "dog", "fox"] and about["input_shape"] == list(images.shape[1:])
    assert about["temperature"] == model.temperature and "[0, 1]" in about["preprocessing"]["values"]
    assert about["uncertainty_thresholds"]["0.8"] == model.calibration.threshold(0.8)
    assert about["outputs"] == names and about["error_rate"] == 0.3
    content = (tmp_path / "m.onnx").read_bytes()
    assert not any(str(place).encode() in content for place in (ROOT, sys.prefix, tmp_path.parent))


@pytest.mark.parametrize("suffix", ["onnx", "pt2"])
def test_an_own_predict_is_exported_with_its_averaged_adapters(suffix, data, hub_model, tmp_path, own_registries):
    @algorithms.register_algorithm
    class Sharpened(algorithms.ERM):
        def predict(self, x):
            return 2 * self.network(x)

        def get_extra_state(self):
            return {"not": "a tensor"}

        def set_extra_state(self, state):
            pass

    hparams = BACKBONES["lora"](hub_model) | {"averaging": "sma", "sma_start": 1, "lr": 0.05}
    assert train(data, tmp_path, algorithm="Sharpened", hparams=hparams) == 0
    last, file = tmp_path / "model.pkl", tmp_path / f"m.{suffix}"
    assert command("export", model=last, output=file) == 0
    model = domainbed_ext.load_model(last)
    images = model.read_images(sorted(data.glob("art/*/0.png")))
    torch.testing.assert_close(exported_scores(file, images), model(images), atol=1e-4, rtol=1e-4)


def test_evidence_beyond_the_range_of_exp_stays_finite(runs):
    model = domainbed_ext.load_model(runs / "VAUE").requires_grad_(False)
    for name, parameter in model.algorithm.average.model[1].named_parameters():
        if name.endswith("bias"):
            parameter.copy_(torch.tensor([900.0, -900.0, 899.0]).expand_as(parameter))
    exported = WithAllOutputs(model)
    content = onnx_export.convert(exported, {"outputs": ["scores", "probabilities", "uncertainty"]})
    assert onnx_export.check(content, make_examples(exported)) < 1e-3


def test_a_file_that_disagrees_with_the_model_is_not_written(tmp_path, monkeypatch, said):
    real = onnx_export.convert

    def convert(model, metadata):
        model.model.preprocessor = None
        return real(model, metadata)

    monkeypatch.setattr(onnx_export, "convert", convert)
    (tmp_path / "m.onnx").write_text("earlier")
    assert command("export", model=ROOT / "tests/fixtures/v1/model", output=tmp_path / "m.onnx") == 2
    assert "differ from the model's" in said() and (tmp_path / "m.onnx").read_text() == "earlier"
