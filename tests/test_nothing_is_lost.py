"""Commands keep their inputs, damage is noticed, and figures say which images they rest on."""

import csv
import json
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import domainbed_ext
from domainbed_ext import files, hparams_registry
from domainbed_ext.cache_dir import cache_dir
from domainbed_ext.datasets import overlap
from domainbed_ext.errors import UserError
from domainbed_ext.inference import exporting, run_splits
from tests.helpers import ROOT, TINY, command, launch, main_tables, make_folder, train, untimed, write_picture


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


def evaluated(**flags):
    assert command("evaluate", **{"model": "run", "output": "scores.json"} | flags) == 0
    with open("scores.json") as file:
        return json.load(file)["domains"]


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


def overwrite(path, byte, length):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(bytes([byte]) * min(length, path.stat().st_size // 2))


@pytest.mark.parametrize("message", ["cut off or damaged", "not all finite"])
def test_a_damaged_model_gives_no_answers(message, here, said):
    path = here / "trial/model_best.pkl"
    if "finite" in message:
        saved = torch.load(path, weights_only=True)
        saved["model_dict"]["classifier.bias"][1] = torch.nan
        torch.save(saved, path)
    else:
        overwrite(path, 0, 65536)
    for name, images in [("predict", "data"), ("evaluate", None), ("calibrate", None), ("export", None)]:
        assert command(name, model="trial", images=images, output="out") == 2 and message in said()
    assert not (here / "out").exists()
    with pytest.raises(UserError, match=message):
        domainbed_ext.load_model("trial").predict(torch.rand(1, 3, 16, 16))


def test_damage_inside_the_cache_is_mended(data, hub_model, tmp_path, monkeypatch, said):
    monkeypatch.setenv("DOMAINBED_EXT_CACHE", str(tmp_path / "cache"))
    cases = [("images*/*/*.u8", 0), ("digests*/*", 255), ("prefixes*/*/rows", 0), ("prefixes*/*/keys", 255)]
    for number, (pattern, byte) in enumerate(cases):
        hparams = {"backbone": hub_model("dinov2"), "train_last_blocks": 1} if number > 1 else {}
        whole, flags = tmp_path / f"whole{number > 1}", {"steps": 1, "hparams": hparams | {"data_placement": "stream"}}
        assert whole.exists() or train(data, whole, **flags) == 0
        overwrite(min(cache_dir().glob(pattern)), byte, 10_000)
        for turn in ("mends", "mended"):
            said()
            assert train(data, tmp_path / f"{turn}{number}", **flags) == 0
            ours, right = (pd.DataFrame(untimed(run)) for run in (tmp_path / f"{turn}{number}", whole))
            pd.testing.assert_frame_equal(ours, right, rtol=1e-5)
            assert byte or ("are damaged" in said()) == (turn == "mends")


def test_the_next_write_clears_what_a_killed_writer_left_and_not_what_a_live_one_holds(tmp_path):
    code = """if True:
        import pathlib, sys
        from domainbed_ext import files
        with files.atomic_file(pathlib.Path(sys.argv[1])):
            print(flush=True), input()"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, tmp_path / "out"], **pipes) as writer:
        writer.stdout.readline()
        (tmp_path / ".mine.partial").touch()
        files.write_text(tmp_path / "out", "first")
        assert len(list(tmp_path.iterdir())) == 3
        writer.kill()
    files.write_text(tmp_path / "out", "second")
    assert sorted(path.name for path in tmp_path.iterdir()) == [".mine.partial", "out"]


def test_control_characters_in_names_stay_text(tmp_path, said):
    root = make_folder(tmp_path / "data", ["two\nlines", "b", "c"], ["\x1b[2Jcat", "dog"])
    odd = write_picture(root / "b/dog/one\rtwo.png")
    assert launch(root, tmp_path / "sweep", test_envs="two\nlines") == 0
    (run,) = (tmp_path / "sweep").glob("*/model_best.pkl")
    assert command("predict", model=run, images=root / "b", output=tmp_path / "out.csv") == 0
    assert command("evaluate", model=run, images=root) == command("collect_results", input_dir=tmp_path / "sweep") == 0
    assert command("inspect_data", dataset="ImageFolder", data_dir=root, output_dir=tmp_path, hparams=TINY) == 0
    output = said() + run.with_name("out.txt").read_text()
    assert "\x1b" not in output and "two\nlines" not in output and r"\x1b[2Jcat" in output
    assert r"of two\nlines" in " ".join(main_tables(tmp_path / "sweep")[0].notes)
    with (tmp_path / "out.csv").open(newline="") as file:
        rows = list(csv.reader(file))
    assert len(rows) == 12 and rows[-1][0] == str(odd)
    assert command("predict", model=run, images=tmp_path / "out.csv", output=tmp_path / "again.csv") == 0


def test_images_that_trained_the_model_are_counted_by_content(here, said):
    shutil.copytree("data/photo", "new")
    scores = evaluated(images="new")["new"]
    assert (scores["trained_on"], scores["validated_on"]) == (24, 6) and "24 of its 30 images trained the" in said()
    assert evaluated(images="data/art")["art"]["trained_on"] == 0
    assert command("calibrate", model="run", images="data", output="all.json") == 0
    assert (
        "48 of the 90 images trained the model" in said()
        and json.loads((here / "all.json").read_text())["images"] == 42
    )

    model, saved = domainbed_ext.load_model("run"), torch.load("run/model_best.pkl", weights_only=True)
    dataset, splits = run_splits.dataset_of(model, model.args)
    seen = {use: torch.from_numpy(found) for use, found in overlap.seen_images(dataset.index, splits, [0]).items()}
    torch.save(saved | {"seen_images": seen}, "listing.pkl")
    torch.save({key: value for key, value in saved.items() if key != "seen_images"}, "earlier.pkl")
    shutil.rmtree("data")
    assert evaluated(model="listing.pkl", images="new")["new"]["trained_on"] == 24
    assert evaluated(model="earlier.pkl", images="new")["new"]["trained_on"] is None and "cannot be checked" in said()


def test_a_few_images_replace_no_fit_and_each_site_may_have_its_own(here, said):
    before = contents(here / "run")
    for number in range(5):
        write_picture(here / f"few/cat/{number}.png")
    assert command("calibrate", model="run", images="few") == 2 and "has 5 images" in said()
    assert contents(here / "run") == before
    assert evaluated(images="few")["few"]["calibrated_on"] == "source validation"
    assert evaluated(images="few", calibration="art.json")["few"]["calibrated_on"] == "art"
    assert command("predict", model="run", images="data/art", calibration="art.json", coverage=0.5, output="o") == 0
    assert pd.read_csv("o").abstain.sum() == 15
    assert command("export", model="trial", calibration="art.json", output="m.pt2") == 2 and "another model" in said()


def test_two_samples_of_one_trial_are_an_ensemble_on_its_splits(here, said):
    models = [domainbed_ext.load_model(run) for run in ("run", "sample")]
    images, labels = map(torch.cat, zip(*run_splits.RunSplits(models[0], None).batches(0), strict=True))
    mean = sum(model.predict(images).probabilities for model in models)
    expected = pd.crosstab(labels.numpy(), mean.argmax(1).numpy()).to_numpy().ravel()
    confusion = evaluated(model=["run", "sample"])["art (target)"]["confusion"]
    assert [count for row in confusion.values() for count in row.values()] == expected[expected > 0].tolist()
    assert command("evaluate", model=["run", "trial"]) == 2 and "their splits differ" in said()


def test_a_class_that_the_model_lacks_is_counted_apart(here, said):
    before = evaluated(images="data")
    for path in ("data/art/owl/0.png", "data/art/owl/1.png", "data/zoo/owl/2.png"):
        write_picture(here / path)
    scores = evaluated(images="data")
    assert scores["art"] == before["art"] | {"unknown_classes": {"owl": 2}} and scores["zoo"]["images"] == 0
    assert "art: 2 further images could not be scored" in said()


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
    low, high = exporting._metadata(model)["preprocessing"]["pixel_range"]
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
    ours = {"scores": json.loads(output.read_text()), "metadata": exporting._metadata(domainbed_ext.load_model(run))}
    for kind, content in stored.items():
        assert content.pop("format_version") == version and ours[kind]["format_version"] == 3
    if version == 2:  # it left the default unsaid
        assert stored["metadata"]["preprocessing"].pop("pixel_range") is None
    assert includes(json.loads(json.dumps(ours)), stored)


def test_compile_takes_true_and_false_and_a_refusal_lists_the_choices():
    for value in (True, False, "on", "off"):
        assert hparams_registry.resolve("ERM", "PACS", 0, 0, TINY | {"compile": value})["compile"] == value
    for name, listed in (("compile", '"auto", true, false'), ("precision", '"auto", "bf16"')):
        with pytest.raises(UserError, match=f"must be one of {listed}"):
            hparams_registry.resolve("ERM", "PACS", 0, 0, TINY | {name: 16})
