"""The flag for unfamiliar images."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.spatial import distance
from torch import nn

import domainbed_ext
from domainbed_ext import calibrate, evaluate, inspect_site, predict
from domainbed_ext.errors import UserError
from domainbed_ext.inference.run_splits import RunSplits
from domainbed_ext.inference.site import familiarity, projected_features
from domainbed_ext.utils.log import warn_once
from tests.inference.helpers import empty_frames, write_site
from tests.support.helpers import ROOT, command


def with_statistics(projected):
    return np.hstack([projected, np.full((len(projected), 3), 0.2)])


def flagged(flag, features):
    return familiarity.judge([flag], torch.from_numpy(features))[0].numpy()


# With the smaller spread the features are nearly equal, as a weak model's are.
@pytest.mark.parametrize("spread", [0.1, 1e-3])
def test_the_unfamiliarity_is_the_mean_distance_to_the_five_nearest_other_images(spread):
    known, new = np.split(0.12 + spread * np.random.default_rng(0).normal(size=(60, 64)), [40])
    stored = known.astype(np.float16).astype(float)

    def points(features):
        centred = features - stored.mean(0)
        return centred / np.sqrt(np.linalg.norm(centred, axis=1, keepdims=True) + 1e-3)

    flag = familiarity.fit(with_statistics(known), np.arange(40), "")
    nearest = np.sort(distance.cdist(points(np.vstack([known, new])), points(stored)), axis=1)
    expected = np.concatenate([nearest[:40, 1:6].mean(1), nearest[40:, :5].mean(1)])
    values = flag.unfamiliarity(torch.from_numpy(with_statistics(np.vstack([known, new]))))
    np.testing.assert_allclose(values, expected, rtol=1e-4)
    assert flag.threshold == pytest.approx(np.sort(expected[:40])[37:39].mean(), rel=1e-4)


def test_a_varied_domain_does_not_hide_an_unknown_class_in_a_uniform_one():
    random = np.random.default_rng(0)
    class_means = random.normal(size=(4, 64))

    def draw(labels, scale):
        return with_statistics(scale * (class_means[labels] + 0.5 * random.normal(size=(len(labels), 64))))

    labels = np.arange(300) % 3
    flag = familiarity.fit(np.vstack([draw(labels, 0.1), draw(labels, 0.05)]), np.arange(600), "")
    assert flagged(flag, draw(np.full(100, 3), 0.05)).mean() > 0.9
    # A style that exaggerates the known ones is flagged too.
    assert flagged(flag, draw(labels, 0.3)).all()


@pytest.mark.parametrize("group_size", [1, 6])
def test_the_flag_marks_a_twentieth_of_fresh_images_also_of_new_groups(group_size):
    random, groups = np.random.default_rng(0), np.arange(3000) // group_size

    def draw():
        return with_statistics(0.1 * random.normal(size=(3000, 64))[groups] + 0.04 * random.normal(size=(3000, 64)))

    known = draw()
    flag = familiarity.fit(known, groups, "")
    assert flagged(flag, draw()).mean() == pytest.approx(0.05, abs=0.025)
    assert group_size > 1 or flagged(flag, known).sum() == 150


@pytest.mark.parametrize("side", [28, 224])
def test_blank_and_noise_frames_are_flagged_even_if_their_features_are_familiar(side):
    generator = torch.Generator().manual_seed(0)
    smooth = nn.functional.interpolate(torch.rand(80, 3, 4, 4, generator=generator), side, mode="bilinear")
    frames = np.array([frame.resize((side, side), Image.Resampling.BILINEAR) for frame in empty_frames(224)])
    # Thin lines on white are rough too, but are no noise.
    drawing = torch.ones(1, 3, side, side)
    drawing[..., [side // 4, side // 2]] = 0
    images = torch.cat([smooth, drawing, torch.from_numpy(frames).permute(0, 3, 1, 2) / 255])
    features = np.hstack([np.zeros((len(images), 64)), familiarity.pixel_statistics(images)])
    is_flagged = flagged(familiarity.fit(features[:40], np.arange(40), ""), features)
    assert is_flagged[81:].all() and not is_flagged[:81].any()


def test_wide_features_are_folded_so_that_the_projection_stays_small():
    x = torch.rand(3, 5000, generator=torch.Generator().manual_seed(0))
    folded = x[:, :2048] + x[:, 2048:4096] + nn.functional.pad(x[:, 4096:], (0, 1144))
    ours, expected = (
        projected_features.with_projected_features(nn.Identity(), nn.Identity(), rows, fold).features
        for rows, fold in ((x, True), (folded, False))
    )
    torch.testing.assert_close(ours, expected)


def test_predict_flags_a_twentieth_of_the_validation_images_and_abstains_on_them(deployed):
    model = domainbed_ext.load_model(deployed)
    splits = RunSplits(model, str(deployed.parent / "moved"))
    paths = [path for env in (1, 2) for path in splits.paths(env)]
    answers = predict(deployed, paths)
    assert answers.unfamiliar.sum() == len(paths) // 20 > 0 and answers.abstain.equals(answers.unfamiliar)
    assert predict(deployed, paths, coverage=1).abstain.equals(answers.unfamiliar)
    assert predict(deployed, paths, coverage=0.75).abstain.mean() == 0.25
    prediction = model.predict(model.read_images(paths))
    assert prediction.unfamiliar.tolist() == answers.unfamiliar.tolist() and prediction.prediction_set is None
    assert (prediction.uncertainty == 1).equal(prediction.unfamiliar)


def test_empty_frames_are_flagged_and_not_refused(project):
    frames = [*empty_frames(), Image.new("I;16", (20, 20))]
    for number, frame in enumerate(frames):
        frame.save(f"{number}.png")
        assert predict("run", f"{number}.png").abstain.all()
    calibrate("trial")
    for members in (["run", "trial"], ["sample", "run"]):
        assert predict(members, frames).unfamiliar.all() and predict(members, "data/photo").unfamiliar.mean() < 0.3
    model = domainbed_ext.load_model("run")
    assert model.predict(model.read_images(["0.png"])).unfamiliar.all()
    with pytest.raises(UserError, match="--allow_constant_images"):
        predict("sample", "0.png")  # it has no calibration, and so no flag


def test_no_calibration_of_a_site_loosens_the_flag(deployed, tmp_path):
    site = tmp_path / "site"
    site.mkdir()
    write_site(site / "dog", 30, grey=20)
    expected = predict(deployed, site).unfamiliar
    assert expected.sum() >= 20
    inspect_site(deployed, site, save_calibration=tmp_path / "unlabelled.json")
    calibrate(deployed, site, output=tmp_path / "labelled.json")
    stored = json.loads((tmp_path / "labelled.json").read_text())
    (tmp_path / "earlier.json").write_text(json.dumps({key: stored[key] for key in stored.keys() - {"familiarity"}}))
    for name in ("unlabelled", "labelled", "earlier"):
        flags = {"calibration": tmp_path / f"{name}.json", "coverage": 0.99}
        answers = predict(deployed, site, **flags)
        assert answers.unfamiliar.equals(expected) and answers.abstain[expected].all()
        assert evaluate(deployed, site, **flags)["site"]["coverage"][0]["reached"] == (~answers.abstain).mean()

    # Without the sources, only the site's own images can be familiar.
    bare = shutil.copy(deployed / "model_best.pkl", tmp_path)
    assert calibrate(bare, site).familiarity.fitted_on == "site" and predict(bare, empty_frames()).unfamiliar.all()


def test_a_site_gets_the_flag_of_the_sources_even_if_they_were_not_calibrated(project):
    assert calibrate("trial", "data/art", output="site.json").familiarity == calibrate("trial").familiarity


def test_a_stored_calibration_says_how_to_get_the_flag(tmp_path, monkeypatch, said):
    monkeypatch.chdir(ROOT / "tests/fixtures/v1")
    warn_once.cache_clear()
    run = shutil.copytree("../v2/calibrated", tmp_path / "run")
    assert command("predict", model=run, images="animals/art", output=tmp_path / "out.csv") == 0
    assert "calibrate --model" in said() and "unfamiliar" not in (tmp_path / "out.csv").read_text()
    assert command("calibrate", model=run, data_dir="animals") == 0 and "unfamiliar" in predict(run, "animals/art")
