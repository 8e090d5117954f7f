"""inspect_site, the pages, and the list of errors."""

import itertools
import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import domainbed_ext
from domainbed_ext.errors import UserError
from domainbed_ext.inference import shift
from domainbed_ext.inference.model import TrainedModel
from tests.support.helpers import command, make_folder, picture, train

ODD = "<b>&\"cat'"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Calibrated, and without its training images."""
    root = tmp_path_factory.mktemp("site")
    data = make_folder(root / "data", classes=(ODD, "dog", "fox"), per_class=40)
    assert train(data, root / "run", steps=30, checkpoint_freq=30, hparams={"averaging": "ema"}) == 0
    assert command("calibrate", model=root / "run") == 0
    shutil.move(data, root / "moved")
    return root / "run"


def site(folder, count, grey=0):
    """Images like the sources', the first of them grey."""
    folder.mkdir()
    for number in range(count):
        image = np.asarray(picture(f"new{number}", number % 3))
        Image.fromarray(image.mean(2).astype(np.uint8) if number < grey else image).save(folder / f"<i>{number}.png")
    return folder


def test_the_discrepancy_is_that_of_the_equation():
    points = np.random.default_rng(0).normal(size=(12, 3))
    width = np.mean([np.sum((a - b) ** 2) for a in points for b in points])

    def mean_kernel(pairs):
        return np.mean([np.exp(-np.sum((a - b) ** 2) / width) for a, b in pairs])

    x, y = points[:5], points[5:]
    within = mean_kernel(itertools.permutations(x, 2)) + mean_kernel(itertools.permutations(y, 2))
    expected = within - 2 * mean_kernel(itertools.product(x, y))
    assert shift.discrepancy(shift.gaussian_kernel(points), 5) == pytest.approx(expected, abs=1e-12)


def test_source_images_are_rarely_taken_for_a_shift_and_others_are():
    random = np.random.default_rng(0)
    centres = random.normal(size=(3, shift.DIMENSIONS))

    def p_value(new_domains):
        domain_of = random.integers(2, size=60)
        features = centres[domain_of] + random.normal(size=(60, shift.DIMENSIONS))
        reference = shift.reference_of(np.ones((60, 1)), np.zeros(60, int), features, domain_of, ["a", "b"])
        return shift.compare(reference, centres[new_domains] + random.normal(size=(20, shift.DIMENSIONS)))

    assert np.mean([p_value(random.integers(2, size=20))[0] < 0.05 for _ in range(100)]) <= 0.1
    of_one = [p_value(np.ones(20, int)) for _ in range(100)]
    assert np.mean([p < 0.05 for p, _ in of_one]) <= 0.1 and {next(iter(found)) for _, found in of_one} == {"b"}
    assert p_value(np.full(20, 2))[0] == 0.001


def test_the_estimate_is_the_share_as_sure_as_the_sources_right_answers():
    random = np.random.default_rng(0)
    known, new = (random.dirichlet(np.full(4, spread), 200) for spread in (0.3, 0.6))
    labels = np.where(random.random(200) < 0.8, known.argmax(1), known.argmin(1))
    reference = shift.reference_of(known, labels, np.zeros((200, shift.DIMENSIONS)), np.zeros(200, int), ["a"])
    assert shift.estimated_accuracy(reference, shift.entropy(known)) == reference.accuracy
    # Garg et al.'s equations 1 and 2, with the negative entropy.
    scores, errors = np.sort((known * np.log(known)).sum(1)), (labels != known.argmax(1)).sum()
    expected = np.mean((new * np.log(new)).sum(1) >= scores[errors - 1 : errors + 1].mean())
    assert shift.estimated_accuracy(reference, shift.entropy(new)) == expected < reference.accuracy


def test_a_report_needs_no_training_images_and_finds_the_odd_ones(run, tmp_path, said):
    like, grey = site(tmp_path / "like", 45), site(tmp_path / "grey", 45, grey=45)
    assert command("inspect_site", model=run, images=grey, output=tmp_path / "report.json") == 0
    shifted, alike = json.loads((tmp_path / "report.json").read_text()), domainbed_ext.inspect_site(run, like)
    assert shifted["shift_p_value"] < 0.05 < alike["shift_p_value"] and "differ from" in said()
    assert shifted["estimated_accuracy"] < alike["estimated_accuracy"] <= 1 and alike["trained_on"] == 0
    assert alike["class_shares"] == pytest.approx(dict.fromkeys([ODD, "dog", "fox"], 1 / 3))
    assert alike["nearest_source"] in ("photo", "sketch")
    first = domainbed_ext.inspect_site(run, site(tmp_path / "mixed", 45, grey=3))["least_familiar"][:3]
    assert sorted(own["path"][-5] for own in first) == ["0", "1", "2"]
    assert domainbed_ext.inspect_site(run, run.parent / "moved/photo")["trained_on"] == 96


def test_each_image_goes_through_the_model_once(run, tmp_path, monkeypatch):
    sizes, forward = [], TrainedModel.forward
    monkeypatch.setattr(TrainedModel, "forward", lambda model, x: sizes.append(len(x)) or forward(model, x))
    monkeypatch.setattr("domainbed_ext.training.speed.optimize.evaluation_batch_size", lambda *_: 16)
    domainbed_ext.inspect_site(run, site(tmp_path / "new", 40))
    assert sizes == [16, 16, 8]


def test_thresholds_from_the_new_site_answer_the_share_asked(run, tmp_path):
    grey, fit, answers = site(tmp_path / "grey", 50, grey=50), tmp_path / "grey.json", tmp_path / "answers.csv"
    before = (run / "model_best.calibration.json").read_bytes()
    assert domainbed_ext.inspect_site(run, grey, save_calibration=fit)["coverage"][1]["reached"] < 0.5
    assert command("predict", model=run, images=grey, output=answers, coverage=0.8, calibration=fit) == 0
    assert pd.read_csv(answers).abstain.mean() == pytest.approx(0.2)
    assert (run / "model_best.calibration.json").read_bytes() == before


def test_what_cannot_give_a_report_says_what_to_do(run, tmp_path):
    with pytest.raises(UserError, match="19 readable images, and a report needs 20"):
        domainbed_ext.inspect_site(run, site(tmp_path / "few", 19))
    images, copy = site(tmp_path / "new", 20), shutil.copytree(run, tmp_path / "run")
    with pytest.raises(UserError, match="also an input"):
        domainbed_ext.inspect_site(run, images, save_calibration=images / "<i>0.png")
    stored = json.loads((copy / "model_best.calibration.json").read_text())
    del stored["reference"], stored["thresholds_from"]
    (copy / "model_best.calibration.json").write_text(json.dumps(stored | {"format_version": 1}))
    assert domainbed_ext.load_model(copy).temperature == stored["temperature"]
    with pytest.raises(UserError, match=r"earlier release.*domainbed-ext calibrate"):
        domainbed_ext.inspect_site(copy, images)
    (copy / "model_best.calibration.json").unlink()
    with pytest.raises(UserError, match=r"has no calibration.*domainbed-ext calibrate"):
        domainbed_ext.inspect_site(copy, images)


@pytest.fixture
def mislabelled(run, tmp_path):
    folder = shutil.copytree(run.parent / "moved/art", tmp_path / "art")
    (folder / "fox/7.png").rename(folder / ODD / "<script>.png")
    return folder


def test_a_wrong_label_heads_the_list_of_errors(run, mislabelled, said):
    assert command("evaluate", model=run, images=mislabelled) == 0 and "<script>.png" in said()
    scores = domainbed_ext.evaluate(run, images=mislabelled)["art"]
    first = scores["errors"][0]
    assert (first["path"], first["label"], first["class"]) == (str(mislabelled / ODD / "<script>.png"), ODD, "fox")
    assert len(scores["errors"]) == round(120 * (1 - scores["accuracy"]))


@pytest.mark.parametrize("script", ["evaluate", "inspect_site"])
def test_a_page_is_self_contained_and_names_stay_text(script, run, mislabelled, tmp_path):
    page = tmp_path / "report.HTML"
    assert command(script, model=run, images=mislabelled, output=page) == 0
    text = page.read_text()
    assert "<script" not in text and ODD not in text and "&lt;b&gt;&amp;" in text and "Trained on" in text
    assert set(re.findall(r'(?:src|href)="([^,"]*)', text)) == {"data:image/png;base64", "data:image/jpeg;base64"}
    assert script == "inspect_site" or "99.2 (95.4 to 99.9)" in text  # Wilson's, for 119 of 120
    assert command(script, model=run, images=mislabelled, output=page, no_thumbnails=True) == 0
    assert "image/jpeg" not in page.read_text()


def test_one_sure_answer_for_all_images_casts_doubt_on_the_estimate(run, tmp_path):
    folder = site(tmp_path / "new", 120)
    assert domainbed_ext.inspect_site(run, folder)["doubts"] == []
    (doubt,) = domainbed_ext.inspect_site(run, [folder / f"<i>{n}.png" for n in range(1, 120, 3)])["doubts"]
    assert "100% of the answers are dog" in doubt
