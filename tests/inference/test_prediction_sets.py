"""Conformal prediction sets, from calibrate --error_rate."""

import json
import math
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest

import domainbed_ext
from domainbed_ext import calibrate, predict
from domainbed_ext.errors import UserError
from domainbed_ext.inference.site.prediction_sets import conformal_quantile, labels_needed
from tests.inference.helpers import contents, empty_frames, predicted
from tests.support.helpers import command


@pytest.mark.parametrize("rate", ["0.01", "0.05", "0.1", "0.3", "0.7"])
def test_the_quantile_is_the_finite_sample_one(rate):
    for count in range(1, 220):
        margins = np.random.default_rng(count).random(count)
        expected = [*sorted(margins), math.inf][math.ceil((count + 1) * (1 - Fraction(rate))) - 1]
        assert conformal_quantile(margins, np.arange(count), float(rate)) == expected
        assert (count >= labels_needed(float(rate))) == math.isfinite(expected)


def test_the_promise_holds_for_an_image_of_a_new_group():
    random, covered = np.random.default_rng(0), []
    for _ in range(2000):
        levels, groups = random.random(10), np.repeat(np.arange(10), random.integers(1, 20, size=10))
        # The images of a group are alike, and a new one is uniform in [0, 1], so the quantile is its coverage.
        covered.append(conformal_quantile(levels[groups] + 1e-3 * random.random(len(groups)), groups, 0.2))
    assert np.mean(covered) == pytest.approx(9 / 11, abs=0.01)


@pytest.fixture
def site(project):
    """The target's rows. A third of the labels are changed, so that the model makes errors."""
    rows = pd.read_csv("labels.csv").query("domain == 'art'").reset_index(drop=True)
    rows.loc[::3, "label"] = np.roll(rows.label[::3], 3)
    return rows


def true_class_margins(rows):
    model = domainbed_ext.load_model("run")
    scores = model(model.read_images(rows.path)).detach().double().numpy()
    return [max(row) - row[model.class_names.index(label)] for row, label in zip(scores, rows.label, strict=True)]


def test_the_sets_hold_the_promised_number_of_true_classes_wherever_the_model_answers(site, project):
    fitted = calibrate("run", site, error_rate=0.2, output="sets.json")
    assert fitted.prediction_sets.margin == pytest.approx(sorted(true_class_margins(site))[24], abs=1e-5)
    answers = predict("run", site, calibration="sets.json")
    assert sum(label in names for label, names in zip(site.label, answers.prediction_set, strict=True)) >= 25
    assert answers.prediction_set.str[0].equals(answers["class"]) and answers.set_size.min() < 3
    written = predicted(project, "run", "data/art", calibration="sets.json")
    assert written.prediction_set.map(json.loads).tolist() == answers.prediction_set.tolist()
    assert (predict("run", empty_frames(), calibration="sets.json").set_size == 3).all()

    model = domainbed_ext.load_model("run", calibration="sets.json")
    prediction = model.predict(model.read_images(site.path))
    assert prediction.prediction_set.sum(1).tolist() == answers.set_size.tolist()


def test_the_least_familiar_images_promise_nothing(site):
    with pytest.raises(UserError, match="--to_label"):
        calibrate("run", site.assign(chosen_as="least familiar"), error_rate=0.2)


def test_a_class_that_the_model_lacks_is_an_error_of_the_sets(site):
    margins = sorted(true_class_margins(site[2:]))
    site.loc[:1, "label"] = "owl"
    assert calibrate("run", site, error_rate=0.2).prediction_sets.margin == pytest.approx(margins[24], abs=1e-5)
    with pytest.raises(UserError, match="2 of the 30"):
        calibrate("run", site, error_rate=0.05)


def test_too_few_labels_are_refused_with_the_number_that_is_enough(site, project):
    before = contents(project / "run")
    cases = [
        (site[:18], "19 labelled images"),
        (site.assign(patient_id=site.index // 2), "19 groups"),
        ("data/photo", "30 images that trained"),
    ]
    for images, cause in cases:
        with pytest.raises(UserError, match=cause):
            calibrate("run", images, error_rate=0.05)
    assert contents(project / "run") == before
    fitted = calibrate("run", site[:19], error_rate=0.05)
    assert fitted.prediction_sets.margin == pytest.approx(max(true_class_margins(site[:19])), abs=1e-5)


@pytest.mark.parametrize(("rate", "images"), [(0.05, None), (5, "data/art"), (0, "data/art"), ("nan", "data/art")])
def test_an_error_rate_that_cannot_hold_is_refused(rate, images, project, said):
    assert command("calibrate", model="run", images=images, error_rate=rate) == 2 and "error_rate" in said()
