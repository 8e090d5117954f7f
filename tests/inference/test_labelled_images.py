"""Scoring a model on labelled images."""

import json
import shutil

import pandas as pd
import pytest
import torch

import domainbed_ext
from domainbed_ext.datasets.checks import overlap
from domainbed_ext.inference import predict, run_splits
from tests.support.helpers import (
    command,
    make_folder,
    train,
    write_picture,
)


def test_predict_keeps_no_more_than_a_batch(data, tmp_path, monkeypatch):
    assert train(data, tmp_path) == 0
    monkeypatch.setattr(predict.optimize, "evaluation_batch_size", lambda *_: 4)
    real, written = predict.combine, []

    def watched(models, scores):
        written.append(len(scores[0]))
        return real(models, scores)

    batches_read, real_line = [], predict.csv_line
    monkeypatch.setattr(predict, "combine", watched)
    monkeypatch.setattr(predict, "csv_line", lambda cells: batches_read.append(len(written)) or real_line(cells))
    assert command("predict", model=tmp_path, images=data, output=tmp_path / "out.csv") == 0
    assert batches_read[1:] == [1 + row // 4 for row in range(45)]
    assert len((tmp_path / "out.csv").read_text().splitlines()) == 46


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
