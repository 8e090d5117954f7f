"""What the commands that use a model write, and what they never write over."""

import json
import shutil

import pytest

import domainbed_ext
from domainbed_ext.inference.exports.export import metadata
from tests.inference.helpers import contents
from tests.support.helpers import ROOT, command

FIXTURES = ROOT / "tests/fixtures"


def test_no_command_writes_over_an_input_or_a_runs_file(project, said):
    (project / "soft.csv").symlink_to("labels.csv")
    (project / "hard.json").hardlink_to("run/results.jsonl")
    (project / "linked").symlink_to("trial")
    (project / "Manifest_0_art.png").symlink_to("data/art/dog/0.png")
    before = contents(project)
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
    assert contents(project) == before


def test_no_command_writes_over_a_sheet_an_image_a_model_or_a_calibration_that_it_was_not_given(project, said):
    shutil.copy("labels.csv", "other.csv")
    shutil.copy("trial/model_best.pkl", "copied.pkl")
    before = contents(project)
    for output in ("other.csv", "copied.pkl", "art.json", "data/photo/cat/1.png"):
        for name in ("predict", "evaluate", "inspect_site"):
            assert command(name, model="run", images="data/art", output=output) == 2 and output in said()
    assert contents(project) == before
    for name, output in (
        ("predict", "a.csv"),
        ("evaluate", "a.json"),
        ("inspect_site", "b.json"),
        ("calibrate", "c.json"),
    ):
        assert [command(name, model="run", images="data/art", output=output) for _ in range(2)] == [0, 0]


def includes(new, old):
    if isinstance(old, dict):
        return all(includes(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(includes, new, old))
    return new == (pytest.approx(old, rel=1e-3, abs=1e-4) if isinstance(old, float) else old)


@pytest.mark.parametrize("version", [2, 3])
def test_scores_and_metadata_keep_every_key_of_each_version(version, tmp_path):
    stored = json.loads((FIXTURES / f"outputs_v{version}.json").read_text())
    run, output = FIXTURES / "v2/calibrated", tmp_path / "scores.json"
    assert command("evaluate", model=run, images=FIXTURES / "v1/animals/art", output=output) == 0
    ours = {"scores": json.loads(output.read_text()), "metadata": metadata(domainbed_ext.load_model(run))}
    for kind, content in stored.items():
        assert content.pop("format_version") == version and ours[kind]["format_version"] == 4
    for step in ("color", "depth"):  # these are sentences
        stored["metadata"]["preprocessing"].pop(step, None)
        assert ours["metadata"]["preprocessing"][step]
    if version == 2:  # it left the default unsaid
        assert stored["metadata"]["preprocessing"].pop("pixel_range") is None
    assert includes(json.loads(json.dumps(ours)), stored)


def test_todays_outputs_are_the_stored_ones(tmp_path, monkeypatch):
    monkeypatch.chdir(FIXTURES / "v1")
    stored, run = FIXTURES / "v4/outputs", FIXTURES / "v3/model"
    flags = {"model": run, "images": stored / "patients.csv", "image_root": FIXTURES / "v1"}
    flags["calibration"] = stored / "calibration.json"
    assert command("evaluate", output=tmp_path / "scores.json", **flags) == 0
    assert command("inspect_site", output=tmp_path / "site.json", **flags) == 0
    for name in ("scores", "site"):
        ours, expected = (json.loads((folder / f"{name}.json").read_text()) for folder in (tmp_path, stored))
        assert ours.keys() == expected.keys(), name
        assert includes(ours, expected), name
