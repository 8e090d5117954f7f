"""What the commands that use a model write, and what they never write over."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import domainbed_ext
from domainbed_ext.errors import UserError
from domainbed_ext.inference.exports import export
from tests.support.helpers import ROOT, command, make_folder, train


def test_a_model_scales_uint8_images_and_refuses_other_ranges(data, tmp_path):
    assert train(data, tmp_path) == 0
    model, pixels = domainbed_ext.load_model(tmp_path), torch.randint(256, (3, 3, 16, 16), dtype=torch.uint8)
    torch.testing.assert_close(model.predict(pixels), model.predict(pixels / 255))
    for wrong in (pixels.float(), (pixels / 255 - 0.45) / 0.22):
        with pytest.raises(UserError, match=r"floats in \[0, 1\]"):
            model.predict(wrong)


def test_export_does_not_write_one_format_under_anothers_name(tmp_path, said):
    assert command("export", model=tmp_path, output=tmp_path / "m.tflite") == 2
    assert "Name it .pt2" in said() and not (tmp_path / "m.tflite").exists()


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    home = tmp_path_factory.mktemp("trained")
    images = sorted(make_folder(home / "data", per_class=10).glob("*/*/*"))
    rows = [{"path": file.relative_to(home), "label": file.parent.name, "domain": file.parts[-3]} for file in images]
    pd.DataFrame(rows).to_csv(home / "labels.csv", index=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        for name, flags in {"run": {}, "sample": {"seed": 1, "hparams_seed": 1}, "trial": {"trial_seed": 1}}.items():
            assert train("labels.csv", name, dataset="Manifest", steps=2, keep_models="best", **flags) == 0
        assert command("calibrate", model="run") == 0
        assert command("calibrate", model="run", images="data/art", output="art.json") == 0
    return home


@pytest.fixture
def here(trained, tmp_path, monkeypatch):
    """The runs' paths are relative, so they follow the copy."""
    monkeypatch.chdir(shutil.copytree(trained, tmp_path / "copy"))
    return tmp_path / "copy"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_no_command_writes_over_an_input_or_a_runs_file(here, said):
    (here / "soft.csv").symlink_to("labels.csv")
    (here / "hard.json").hardlink_to("run/results.jsonl")
    (here / "linked").symlink_to("trial")
    (here / "Manifest_0_art.png").symlink_to("data/art/dog/0.png")
    before = contents(here)
    outputs = ["labels.csv", "soft.csv", "hard.json", "run/model_best.pkl", "linked/done", "run/resume.pkl"]
    for output in [*outputs, "data/photo/cat/1.png", "trial/model_best.calibration.json"]:
        for name, images in [("predict", "labels.csv"), ("evaluate", "labels.csv"), ("calibrate", None)]:
            assert command(name, model="run", images=images, output=output) == 2, (name, output)
            assert "would be lost" in said()
    refused = [
        *(command("export", model="run", output=output) for output in outputs),
        command("evaluate", model="run", calibration="art.json", output="art.json"),
        command("evaluate", model="run", output="data/art/fox/2.png"),
        command("plot", "uncertainty", runs="run", output="data/art/cat/0"),
        command("inspect_data", dataset="Manifest", data_dir="labels.csv", output_dir="."),
    ]
    assert set(refused) == {2} and said().count("would be lost") == len(refused)
    assert contents(here) == before


def test_predict_returns_the_users_rows_with_the_answers_added(here):
    header, rows = ["id", "File name", "class", "lat"], [["007", "data\\photo\\dog\\1", "=x", "-33.9"]]
    rows += [["2", "gone.png", "", ""], ["3", "data/art/cat/0.png", "é, b", "NA"], rows[0]]
    pd.DataFrame(rows, columns=header).to_csv("new.csv", sep=";", index=False, encoding="cp1252")
    flags = {"model": "run", "output": "out.csv", "skip_bad_files": True, "encoding": "cp1252"}
    assert command("predict", images=["new.csv", "data/photo/dog/1.png"], **flags) == 0
    table = pd.read_csv("out.csv", dtype=str, keep_default_na=False)
    assert list(table) == [*header, "path", "predicted_class", "probability", "uncertainty"]
    assert table[header][:4].replace("'=x", "=x").to_numpy().tolist() == rows and table["class"][0] == "'=x"
    assert table.probability[1] == "" and float(table.probability[0]) == pytest.approx(float(table.probability[4]))


def test_an_exports_metadata_leads_from_a_16_bit_file_to_the_input(here):
    model, values = domainbed_ext.load_model("run"), np.arange(0, 65536, 256, dtype=np.uint16).reshape(16, 16) + 200
    Image.fromarray(values).save("deep.png")
    low, high = export._metadata(model)["preprocessing"]["pixel_range"]
    stated = np.floor(256 * (values.astype(float) - low) / (high - low + 1)) / 255
    np.testing.assert_allclose(model.read_images(["deep.png"])[0, 0], stated, atol=1e-6)


def includes(new, old):
    if isinstance(old, dict):
        return all(includes(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(includes, new, old))
    return new == (pytest.approx(old, rel=1e-3, abs=1e-4) if isinstance(old, float) else old)


@pytest.mark.parametrize("version", [2, 3])
def test_scores_and_metadata_keep_every_key_of_each_version(version, tmp_path):
    fixtures = ROOT / "tests/fixtures"
    stored = json.loads((fixtures / f"outputs_v{version}.json").read_text())
    run, output = fixtures / "v2/calibrated", tmp_path / "scores.json"
    assert command("evaluate", model=run, images=fixtures / "v1/animals/art", output=output) == 0
    ours = {"scores": json.loads(output.read_text()), "metadata": export._metadata(domainbed_ext.load_model(run))}
    for kind, content in stored.items():
        assert content.pop("format_version") == version and ours[kind]["format_version"] == 3
    if version == 2:  # it left the default unsaid
        assert stored["metadata"]["preprocessing"].pop("pixel_range") is None
    assert includes(json.loads(json.dumps(ours)), stored)
