"""The temperature, the thresholds for abstaining, and the commands that use them."""

import math
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import confusion_matrix

import domainbed_ext
from domainbed_ext.api.models import calibrate
from domainbed_ext.api.site import evaluate
from domainbed_ext.inference import calibration
from domainbed_ext.inference.run_splits import RunSplits
from tests.inference.helpers import contents, evaluated
from tests.support.helpers import ROOT, command, make_folder, train, write_picture


def log_loss(scores, labels, temperature):
    return -sum(
        row[label] / temperature - math.log(sum(math.exp(score / temperature) for score in row))
        for row, label in zip(scores.tolist(), labels, strict=True)
    )


@pytest.mark.parametrize("true", [0.3, 1, 4])
def test_the_temperature_is_the_one_of_the_greatest_likelihood(true):
    random = np.random.default_rng(0)
    logits = 2 * random.normal(size=(2000, 4))
    labels = (logits + random.gumbel(size=logits.shape)).argmax(1)
    fitted = calibration.fit_temperature(true * logits, labels)
    below, at, above = (log_loss(true * logits, labels, fitted * factor) for factor in (0.9999, 1, 1.0001))
    assert at < min(below, above) and fitted == pytest.approx(true, rel=0.1)


def test_scores_that_say_nothing_or_everything_end_at_a_bound():
    scores = 1e4 * np.eye(2)
    assert calibration.fit_temperature(scores, np.array([1, 0])) == calibration.TEMPERATURE_BOUNDS[1]
    assert calibration.fit_temperature(scores / 1e4, np.array([0, 1])) == calibration.TEMPERATURE_BOUNDS[0]


@pytest.mark.parametrize("images", [1, 7, 100, 2500])
def test_a_threshold_answers_the_fewest_images_that_make_the_share(images):
    uncertainty = np.random.default_rng(images).random(images)
    quantiles = calibration.uncertainty_quantiles(uncertainty)
    fitted = calibration.Calibration("", 1, quantiles, images, "", None, None, "probability")
    for percent in range(1, 101):
        assert (uncertainty <= fitted.threshold(percent / 100)).sum() == -(-percent * images // 100)


@pytest.fixture(scope="module")
def noisy(tmp_path_factory):
    """Two of the classes look alike, so that there are errors."""
    root = make_folder(tmp_path_factory.mktemp("noisy") / "data", classes=("a", "b", "c", "d"), per_class=15)
    for name in ("ERM", "VAUE"):
        assert train(root, root.parent / name, algorithm=name, steps=25, checkpoint_freq=24) == 0
    return root


def copy_of(noisy, name, tmp_path):
    return shutil.copytree(noisy.parent / name, tmp_path / name)


def test_calibrate_reads_the_source_validation_images_alone(noisy, tmp_path):
    run = copy_of(noisy, "ERM", tmp_path)
    model = domainbed_ext.load_model(run)
    paths = [path for env in (1, 2) for path in RunSplits(model).paths(env)]
    images = model.read_images(paths)
    labels = np.array([model.class_names.index(path.split("/")[-2]) for path in paths])
    with torch.no_grad():
        expected = calibration.fit_temperature(model(images).double().numpy(), labels)
    assert command("calibrate", model=run) == 0
    calibrated = domainbed_ext.load_model(run)
    assert calibrated.calibration.images == 24 and calibrated.temperature == pytest.approx(expected, rel=0.05)
    plain = (model(images).detach().double() / calibrated.temperature).softmax(1)
    torch.testing.assert_close(calibrated.predict(images).probabilities, plain)
    assert calibrate(run) == calibrated.calibration  # it is fitted to the raw scores again


@pytest.mark.parametrize("name", ["ERM", "VAUE"])
def test_predict_abstains_at_the_coverage_and_evaluate_reports_what_was_reached(name, noisy, tmp_path, said):
    run = copy_of(noisy, name, tmp_path)
    before = evaluated(tmp_path, run, images=noisy, score_trained_images=True)
    assert command("calibrate", model=run, images=noisy / "art") == 0
    scores = evaluated(tmp_path, run, images=noisy, coverage=[1, 0.8], score_trained_images=True)
    assert "Confusion matrix of photo" in said()
    for domain in ("art", "photo"):
        assert command("predict", model=run, images=noisy / domain, coverage=0.8, output=tmp_path / "out.csv") == 0
        rows = pd.read_csv(tmp_path / "out.csv").assign(true=lambda rows: rows.path.str.split("/").str[-2])
        answers, surest = rows[~rows.abstain], rows.nsmallest(48, "uncertainty")
        assert answers.uncertainty.max() < rows[rows.abstain].uncertainty.min() and (
            len(answers) == 48 or domain != "art"
        )
        whole, part = scores[domain]["coverage"]
        assert whole["reached"] == 1 and whole["accuracy"] == scores[domain]["accuracy"] == before[domain]["accuracy"]
        assert part == {
            "asked": 0.8,
            "reached": len(answers) / 60,
            "accuracy": (answers["class"] == answers.true).mean(),
            "accuracy_of_surest": (surest["class"] == surest.true).mean(),
        }
        assert scores[domain]["uncalibrated_error"] == before[domain]["calibration_error"]
        counts = [[scores[domain]["confusion"][true].get(taken, 0) for taken in "abcd"] for true in "abcd"]
        assert counts == confusion_matrix(rows.true, rows["class"], labels=list("abcd")).tolist()


def test_a_coverage_or_a_calibration_that_cannot_hold_is_refused(noisy, tmp_path, said):
    run = copy_of(noisy, "ERM", tmp_path)

    def refused(message, model=run, **flags):
        code = command("predict", model=model, images=noisy / "art", output=tmp_path / "out.csv", **flags)
        return code == 2 and message in said() and not (tmp_path / "out.csv").exists()

    assert refused("calibrate --model", coverage=0.8)
    assert command("calibrate", model=run) == 0
    assert refused("such as 0.8, not 80", coverage=80) and refused("takes one model", [run, run], coverage=0.8)
    file = run / "model_best.calibration.json"
    whole = file.read_bytes().rstrip()
    for cut in np.random.default_rng(0).integers(len(whole), size=4):
        file.write_bytes(whole[:cut])
        assert refused("Run calibrate again")
    file.write_bytes(whole)
    shutil.copy(noisy.parent / "VAUE/model_best.pkl", run)
    assert refused("fitted to another model") and command("calibrate", model=run) == 0


def test_changed_data_has_no_validation_images_to_trust(noisy, tmp_path, said):
    moved = shutil.copytree(noisy, tmp_path / "data")
    (moved / "photo/a/0.png").unlink()
    assert command("calibrate", model=copy_of(noisy, "ERM", tmp_path), data_dir=moved) == 2
    assert "Give --images" in said()


def test_a_few_images_replace_no_fit_and_each_site_may_have_its_own(project, said):
    before = contents(project / "run")
    for number in range(5):
        write_picture(project / f"few/cat/{number}.png")
    assert command("calibrate", model="run", images="few") == 2 and "has 5 images" in said()
    assert contents(project / "run") == before
    assert evaluate("run", "few")["few"]["calibrated_on"] == "source validation"
    assert evaluate("run", "few", calibration="art.json")["few"]["calibrated_on"] == "art"
    assert command("predict", model="run", images="data/art", calibration="art.json", coverage=0.5, output="o") == 0
    assert pd.read_csv("o").abstain.sum() == 15
    assert command("export", model="trial", calibration="art.json", output="m.pt2") == 2 and "another model" in said()


def test_a_sites_calibration_is_a_file_of_its_own(project, said):
    before = contents(project / "run")
    for site in ("north", "south"):
        make_folder(project / site, domains=[site], per_class=7)
        (project / site / site).rename(project / site / "images")
        assert command("calibrate", model="run", images=f"{site}/images") == 0
    after = contents(project / "run")
    new_files = after.keys() - before.keys()
    assert before.items() <= after.items() and len(new_files) == 2
    output = said()
    for file in new_files:
        assert file.name in output and domainbed_ext.load_model("run", calibration=file).calibration.images == 21

    # A model without a calibration takes the site's, which outlasts a later fit to the sources.
    of_site = calibrate("trial", "north/images")
    assert domainbed_ext.load_model("trial").calibration == of_site != calibrate("trial")
    (file,) = project.glob("trial/model_best.images*")
    assert domainbed_ext.load_model("trial", calibration=file).calibration == of_site
    assert calibrate("trial", "north/images", output="trial/model_best.calibration.json") == of_site
    assert domainbed_ext.load_model("trial").calibration == of_site
    file.unlink()
    assert calibrate("trial") != domainbed_ext.load_model("trial", calibration=file).calibration == of_site


def test_a_stored_calibration_and_a_stored_hub_model_predict_the_same(tmp_path):
    fixtures = ROOT / "tests/fixtures"
    flags = {"images": fixtures / "v1/animals/art", "coverage": 0.5, "output": tmp_path / "out.csv"}
    assert command("predict", model=fixtures / "v2/calibrated", **flags) == 0
    ours, stored = (
        pd.read_csv(path).drop(columns="path") for path in (flags["output"], fixtures / "v2/expected/abstaining.csv")
    )
    pd.testing.assert_frame_equal(ours, stored, rtol=1e-3)
