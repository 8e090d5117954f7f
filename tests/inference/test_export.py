"""The export as a `torch.export` program, and the metadata of both formats."""

import numpy as np
import torch
from PIL import Image

import domainbed_ext
from domainbed_ext.algorithms import ERM, register_algorithm
from domainbed_ext.api.models import export
from domainbed_ext.inference.exports.export import metadata
from tests.support.helpers import (
    METHODS,
    command,
    exported_scores,
    python,
    train,
)


def test_exported_programs_give_the_same_scores_without_this_package(runs, data, tmp_path):
    resnet = {"backbone": "resnet10t", "weights": "random", "image_size": 32}
    assert train(data, tmp_path / "resnet", algorithm="VAUE", steps=1, hparams=resnet) == 0
    for run in [*(runs / name for name in METHODS), tmp_path / "resnet"]:
        assert command("export", model=run, output=tmp_path / f"{run.name}.pt2") == 0
        model = domainbed_ext.load_model(run)
        images = model.read_images(sorted(data.rglob("0.png")))
        torch.save([images, model(images).detach()], tmp_path / f"{run.name}.expected")
    code = """if True:
        import json, pathlib, sys, torch
        sys.modules["domainbed_ext"] = sys.modules["timm"] = None
        for path in pathlib.Path(sys.argv[1]).glob("*.pt2"):
            extra = {"model.json": ""}
            program = torch.export.load(path, extra_files=extra).module()
            images, scores = torch.load(path.with_suffix(".expected"), weights_only=True)
            for count in (1, 9):
                torch.testing.assert_close(program(images[:count]), scores[:count], atol=1e-4, rtol=1e-4)
            print(*json.loads(extra["model.json"])["class_names"])"""
    assert python(code, tmp_path) == "cat dog fox\n" * 5


def test_a_program_that_disagrees_with_the_model_is_not_written(data, tmp_path, own_registries, said):
    @register_algorithm
    class Counting(ERM):
        calls = 0

        def predict(self, x):
            self.calls += 1  # tracing freezes it
            return self.network(x) + self.calls

    assert train(data, tmp_path, algorithm="Counting", steps=1) == 0
    (tmp_path / "m.pt2").write_text("earlier")
    assert command("export", model=tmp_path, output=tmp_path / "m.pt2") == 2
    assert "differ from the model's by 1 in a batch of 3" in said() and (tmp_path / "m.pt2").read_text() == "earlier"


def test_a_program_for_one_batch_size_is_not_written(data, tmp_path, own_registries, said):
    @register_algorithm
    class Sized(ERM):
        def predict(self, x):
            return self.network(x) + torch.ones(len(x), 1)

    assert train(data, tmp_path, algorithm="Sized", steps=1) == 0
    assert command("export", model=tmp_path, output=tmp_path / "m.pt2") == 2
    assert "one batch size alone" in said() and not (tmp_path / "m.pt2").exists()


def test_a_predict_that_adapts_and_samples_is_exported_as_it_was_trained(data, tmp_path, own_registries):
    @register_algorithm
    class Centring(ERM):
        def __init__(self, input_shape, num_classes, *args):
            super().__init__(input_shape, num_classes, *args)
            self.register_buffer("centre", torch.zeros(num_classes))

        def predict(self, x):
            scores = torch.nn.functional.dropout(self.network(x) + 1, 0.3)
            return scores - self.centre.lerp_(scores.mean(0), 0.5)

    assert train(data, tmp_path, algorithm="Centring", steps=1) == 0
    assert export(tmp_path, tmp_path / "m.pt2") == tmp_path / "m.pt2"
    model = domainbed_ext.load_model(tmp_path)
    images = model.read_images(sorted(data.rglob("0.png")))
    torch.manual_seed(1)
    exported = exported_scores(tmp_path / "m.pt2", images)
    torch.manual_seed(1)
    torch.testing.assert_close(exported, model(images), atol=1e-4, rtol=1e-4)


def test_export_does_not_write_one_format_under_anothers_name(tmp_path, said):
    assert command("export", model=tmp_path, output=tmp_path / "m.tflite") == 2
    assert "Name it .pt2" in said() and not (tmp_path / "m.tflite").exists()


def test_an_exports_metadata_leads_from_a_16_bit_file_to_the_input(project):
    model, values = domainbed_ext.load_model("run"), np.arange(0, 65536, 256, dtype=np.uint16).reshape(16, 16) + 200
    Image.fromarray(values).save("deep.png")
    low, high = metadata(model)["preprocessing"]["pixel_range"]
    stated = np.floor(256 * (values.astype(float) - low) / (high - low + 1)) / 255
    np.testing.assert_allclose(model.read_images(["deep.png"])[0, 0], stated, atol=1e-6)
