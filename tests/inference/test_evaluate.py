"""The command evaluate, and its function."""

import itertools
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy import stats

import domainbed_ext
from domainbed_ext.algorithms import ERM
from domainbed_ext.api.models import calibrate
from domainbed_ext.api.site import evaluate
from domainbed_ext.errors import UserError
from domainbed_ext.inference.commands.evaluate import error_auroc
from domainbed_ext.inference.reports import intervals
from domainbed_ext.inference.run_splits import RunSplits
from domainbed_ext.runs.metrics import Predictions
from tests.inference.helpers import evaluated, predicted, write_sheet
from tests.support.helpers import (
    METHODS,
    ROOT,
    command,
    main_tables,
    make_folder,
    records,
    train,
    write_picture,
)


@pytest.mark.parametrize("name", METHODS)
def test_the_saved_model_gives_the_tables_accuracy(name, runs, tmp_path):
    choice = main_tables(runs / name)[0].rows[0].rankings[0][0][0]
    scores = evaluated(tmp_path, runs / name)
    assert scores["art (target)"]["accuracy"] == choice.test
    assert (
        np.mean([scores[f"{source} (source validation)"]["accuracy"] for source in ("photo", "sketch")])
        == choice.validation
    )
    assert domainbed_ext.load_model(runs / name).step == choice.step


def test_when_validation_peaks_mid_run_the_peak_is_what_is_kept(data, tmp_path, monkeypatch):
    real, steps = ERM.step, itertools.count()
    # From step 12 on it learns wrong labels.
    monkeypatch.setattr(
        ERM, "step", lambda self, stage, x, y, sizes: real(self, stage, x, (y + (next(steps) >= 12)) % 3, sizes)
    )
    assert train(data, tmp_path / "run", steps=30, checkpoint_freq=1) == 0
    choice = main_tables(tmp_path / "run")[0].rows[0].rankings[0][0][0]
    last = records(tmp_path / "run")[-1]
    assert choice.step < 29 and choice.test != last["env0_in_acc"]
    assert evaluated(tmp_path, tmp_path / "run")["art (target)"]["accuracy"] == choice.test
    assert evaluated(tmp_path, tmp_path / "run" / "model.pkl")["art (target)"]["accuracy"] == last["env0_in_acc"]


def test_evaluate_on_labelled_folders(runs, data, tmp_path, said):
    table = predicted(tmp_path, runs / "CMCL", data / "art")
    right = table["class"] == [path.split("/")[-2] for path in table["path"]]
    everything = evaluated(tmp_path, runs / "CMCL", images=data)
    assert list(everything) == ["art", "photo", "sketch"] and everything["art"]["accuracy"] == right.mean()
    shutil.copytree(data / "art" / "fox", tmp_path / "few" / "Fox")
    assert evaluated(tmp_path, runs / "CMCL", images=tmp_path / "few")["few"]["class_accuracy"] == {
        "fox": right[10:].mean()
    }
    write_picture(tmp_path / "few" / "dogs" / "0.png")
    assert command("evaluate", model=runs / "CMCL", images=tmp_path / "few") == 0 and "Did you mean 'dog'" in said()


def test_the_error_auroc_follows_its_definition():
    random = np.random.default_rng(0)
    confidence = np.append(random.uniform(0.2, 1, 300), 1.0)
    correct = random.random(301) < confidence**2
    doubt = (1 - confidence).round(1)
    pairs = [(wrong > right) + (wrong == right) / 2 for wrong in doubt[~correct] for right in doubt[correct]]
    assert error_auroc(doubt, correct) == pytest.approx(np.mean(pairs))
    assert error_auroc(doubt, np.ones(301, bool)) is None


def test_two_samples_of_one_trial_are_an_ensemble_on_its_splits(project, said):
    models = [domainbed_ext.load_model(run) for run in ("run", "sample")]
    paths = RunSplits(models[0]).paths(0)
    images, labels = models[0].read_images(paths), np.array([path.split("/")[-2] for path in paths])
    mean = sum(model.predict(images).probabilities for model in models)
    expected = pd.crosstab(labels, mean.argmax(1).numpy()).to_numpy().ravel()
    confusion = evaluate(["run", "sample"])["art (target)"]["confusion"]
    assert [count for row in confusion.values() for count in row.values()] == expected[expected > 0].tolist()
    assert command("evaluate", model=["run", "trial"]) == 2 and "their splits differ" in said()


def test_a_class_that_the_model_lacks_is_counted_apart(project, said):
    before = evaluated(project, "run", images="data")
    for path in ("data/art/owl/0.png", "data/art/owl/1.png", "data/zoo/owl/2.png"):
        write_picture(project / path)
    scores = evaluated(project, "run", images="data")
    assert scores["art"] == before["art"] | {"unknown_classes": {"owl": 2}} and scores["zoo"]["images"] == 0
    assert "owl (2 images)" in said()


def test_a_dataframe_scores_as_its_sheet_does(project):
    assert evaluate("run", pd.read_csv("labels.csv")) == evaluate("run", "labels.csv")
    with pytest.raises(UserError, match="--data_dir"):
        evaluate("run", pd.read_csv("labels.csv"), data_dir="labels.csv")


def test_images_that_trained_a_member_are_left_out_whatever_they_are_called(project, said):
    shutil.copytree("data/photo", "new")
    scores = evaluated(project, "run", images="new")["new"]
    assert [scores[key] for key in ("images", "trained_on", "validated_on")] == [6, 24, 6] and " 24 " in said()
    assert scores["accuracy"] == evaluate("run")["photo (source validation)"]["accuracy"]
    assert evaluate("run", "new", score_trained_images=True)["new"]["images"] == 30
    assert evaluate("run", "data/art")["art"]["trained_on"] == 0
    assert calibrate("run", "data", output="all.json").images == 90 - 48

    validated = [set(RunSplits(domainbed_ext.load_model(run)).paths(1)) for run in ("run", "trial")]
    assert evaluate(["run", "trial"], "data")["photo"]["images"] == len(set.intersection(*validated)) < 6
    for path in validated[0]:
        (project / "new" / path.partition("photo/")[2]).unlink()
    shutil.rmtree("data")
    for name in ("evaluate", "calibrate"):
        assert command(name, model="run", images="new") == 2 and "24 images" in said()


def reencode(folder, target):
    """Saves the PNG files below a folder again, so that their bytes differ."""
    for file in folder.rglob("*.png"):
        copy = (target / file.relative_to(folder)).with_suffix(".jpg")
        copy.parent.mkdir(parents=True, exist_ok=True)
        Image.open(file).save(copy, quality=95, subsampling=0)
    return target


def test_copies_of_the_images_that_trained_a_model_or_its_parent_are_left_out(project):
    copies = reencode(project / "data/photo", project / "copies")
    make_folder(project / "later", domains=["north", "south"])
    assert train("later", "child", init_from="run", steps=1) == 0
    shutil.rmtree("data")
    for run in ("run", "child"):
        scores = evaluate(run, copies)["copies"]
        assert (scores["images"], scores["trained_on"]) == (6, 24)


def test_changed_data_moves_no_training_image_into_the_runs_validation_split(project):
    trained = {str(path) for path in project.glob("data/photo/*/*")}
    trained -= {str(project / path) for path in RunSplits(domainbed_ext.load_model("run")).paths(1)}
    write_picture(project / "data/photo/cat/00.png")
    write_sheet(project)
    paths = RunSplits(domainbed_ext.load_model("run")).paths(1)
    assert len(paths) < 6 and trained.isdisjoint(str(project / path) for path in paths)


@pytest.mark.parametrize("version", ["v1", "v3"])
def test_an_older_models_data_shows_the_copies_of_its_images(version, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "tests/fixtures/v1/animals", "animals")
    stored = ROOT / "tests/fixtures" / version / "model"
    of_copies = evaluate(stored, reencode(tmp_path / "animals/photo", tmp_path / "new"))["new"]
    assert of_copies["trained_on"] == evaluate(stored, "animals/photo")["photo"]["trained_on"] > 0


def test_a_model_that_lists_no_images_is_checked_against_its_data(tmp_path, monkeypatch, said):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "tests/fixtures/v1/animals", "animals")
    shutil.copytree("animals/photo", "new")
    stored = ROOT / "tests/fixtures/v1/model"
    scores = evaluate(stored, "new")["new"]
    assert scores["trained_on"] > 0 and scores["validated_on"] == scores["images"]
    shutil.rmtree("animals")
    assert evaluated(tmp_path, stored, images="new")["new"]["trained_on"] is None and "cannot be checked" in said()


@pytest.fixture
def patients(tmp_path, monkeypatch):
    """Trains a run on two images of each patient, and returns the rows of the patients' third images."""
    monkeypatch.chdir(tmp_path)
    make_folder(tmp_path / "data", per_class=15)
    rows = write_sheet(tmp_path)
    rows["patient"] = rows.index // 3
    is_new = rows.index % 3 == 2
    rows[~is_new].to_csv("labels.csv", index=False)
    assert train("labels.csv", "run", dataset="Manifest", steps=2, hparams={"group_column": "patient"}) == 0
    return rows[is_new]


def test_new_images_of_the_patients_that_trained_the_model_are_left_out(patients, tmp_path):
    patients.to_csv("new.csv", index=False)
    scores = evaluated(tmp_path, "run", images="new.csv")
    counts = {name: (s["groups"], s["trained_on"], s["group_trained_on"]) for name, s in scores.items()}
    assert counts == {"art": (15, 0, 0), "photo": (3, 0, 12), "sketch": (3, 0, 12)}
    assert evaluate("run", patients, group_column="")["photo"]["images"] == 15
    assert calibrate("run", patients, output="new.json").images == 45 - 24
    assert evaluate("run")["photo (source validation)"]["groups"] == 3

    (tmp_path / "labels.csv").unlink()
    assert evaluated(tmp_path, "run", images="new.csv") == scores


def test_a_pages_intervals_count_groups(patients, tmp_path):
    evaluate("run", patients, output="page.html")
    assert "count groups" in (tmp_path / "page.html").read_text()

    # Ten images of each of 20 patients, which are all right or all wrong, tell no more than 20 images do.
    groups = np.arange(200) // 10
    predictions = Predictions(groups % 2, np.tile([0.9, 0.1], (200, 1)))
    for resampled_groups, independent_count in ((groups, 20), (None, 200)):
        interval = intervals.metric_intervals(predictions, resampled_groups)["accuracy"]
        assert interval[1:] == pytest.approx(stats.binomtest(independent_count // 2, independent_count).proportion_ci())
