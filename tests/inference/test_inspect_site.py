"""The command inspect_site, and its function."""

import json
import shutil

import pandas as pd
import pytest
from PIL import Image

import domainbed_ext
from domainbed_ext.api.site import inspect_site
from domainbed_ext.errors import UserError
from domainbed_ext.inference.model import TrainedModel
from domainbed_ext.training.speed import optimize
from tests.inference.helpers import MARKUP_NAME, empty_frames, write_site
from tests.support.helpers import command


def test_a_report_needs_no_training_images_and_finds_the_odd_ones(deployed, tmp_path, said):
    like, grey = write_site(tmp_path / "like", 45), write_site(tmp_path / "grey", 45, grey=45)
    assert command("inspect_site", model=deployed, images=grey, output=tmp_path / "report.json") == 0
    shifted, alike = json.loads((tmp_path / "report.json").read_text()), inspect_site(deployed, like)
    assert shifted["shift_p_value"] < 0.05 < alike["shift_p_value"] and "differ from" in said()
    assert shifted["estimated_accuracy"] is None and "unknown" in shifted["verdict"]
    assert shifted["confident_share"] < alike["confident_share"] == alike["estimated_accuracy"]
    assert shifted["unfamiliar_share"] > 0.9 and alike["accuracy_interval"] is None and alike["trained_on"] == 0
    assert alike["class_shares"] == pytest.approx(dict.fromkeys([MARKUP_NAME, "dog", "fox"], 1 / 3))
    assert alike["nearest_source"] in ("photo", "sketch")
    first = inspect_site(deployed, write_site(tmp_path / "mixed", 45, grey=3))["least_familiar"][:3]
    assert sorted(image["path"][-5] for image in first) == ["0", "1", "2"]


def test_equally_unfamiliar_images_are_not_listed_in_the_order_of_their_files(deployed):
    listed = inspect_site(deployed, empty_frames()[2:] * 40)["least_familiar"]
    assert len({image["distance"] for image in listed}) == 1
    assert {int(image["path"].removeprefix("image ")) // 20 for image in listed[:10]} == {0, 1}


def test_images_that_trained_the_model_set_no_threshold(deployed, tmp_path):
    photo, saved = deployed.parent / "moved/photo", tmp_path / "photo.json"
    assert inspect_site(deployed, photo, save_calibration=saved)["trained_on"] == 96
    assert (
        domainbed_ext.evaluate(deployed, photo, calibration=saved, coverage=0.5)["photo"]["coverage"][0]["reached"]
        == 0.5
    )
    with pytest.raises(UserError, match="--save_calibration"):
        inspect_site(deployed, photo / "dog", save_calibration=saved)


def test_each_image_goes_through_the_model_once(deployed, tmp_path, monkeypatch):
    sizes, forward = [], TrainedModel.forward
    monkeypatch.setattr(TrainedModel, "forward", lambda model, x: sizes.append(len(x)) or forward(model, x))
    monkeypatch.setattr(optimize, "evaluation_batch_size", lambda *_: 16)
    inspect_site(deployed, write_site(tmp_path / "new", 40))
    assert sizes == [16, 16, 8]


@pytest.mark.parametrize(("grey", "abstaining"), [(2, 0.2), (50, 1)])
def test_thresholds_from_the_site_answer_the_share_asked_but_no_unfamiliar_image(grey, abstaining, deployed, tmp_path):
    site, fit = write_site(tmp_path / "new", 50, grey=grey), tmp_path / "new.json"
    before = (deployed / "model_best.calibration.json").read_bytes()
    report = inspect_site(deployed, site, save_calibration=fit)
    answers = domainbed_ext.predict(deployed, site, coverage=0.8, calibration=fit)
    assert answers.abstain.mean() == pytest.approx(abstaining) and answers.abstain[answers.unfamiliar].all()
    assert answers.unfamiliar.mean() == report["unfamiliar_share"] >= grey / 50
    assert (deployed / "model_best.calibration.json").read_bytes() == before


def test_what_cannot_give_a_report_says_what_to_do(deployed, tmp_path):
    with pytest.raises(UserError, match="19 readable images"):
        inspect_site(deployed, write_site(tmp_path / "few", 19))
    images, copy = write_site(tmp_path / "new", 20), shutil.copytree(deployed, tmp_path / "run")
    with pytest.raises(UserError, match="<i>0"):
        inspect_site(deployed, images, save_calibration=images / "<i>0.png")
    stored = json.loads((copy / "model_best.calibration.json").read_text())
    del stored["reference"], stored["thresholds_from"], stored["uncertainty_measure"]
    (copy / "model_best.calibration.json").write_text(json.dumps(stored | {"format_version": 1}))
    assert domainbed_ext.load_model(copy).temperature == stored["temperature"]
    with pytest.raises(UserError, match=r"earlier release.*domainbed-ext calibrate"):
        inspect_site(copy, images)
    (copy / "model_best.calibration.json").unlink()
    with pytest.raises(UserError, match=r"has no calibration.*domainbed-ext calibrate"):
        inspect_site(copy, images)


def test_one_sure_answer_for_all_images_is_doubted(deployed, tmp_path):
    folder = write_site(tmp_path / "new", 120)
    assert inspect_site(deployed, folder)["doubts"] == []
    (doubt,) = inspect_site(deployed, [folder / f"<i>{n}.png" for n in range(1, 120, 3)])["doubts"]
    assert "100% of the answers are dog" in doubt


def test_pil_images_and_a_dataframe_give_the_report_of_their_files(deployed, tmp_path):
    files = sorted(write_site(tmp_path / "new", 30, grey=3).iterdir())
    of_files = inspect_site(deployed, files)
    of_table = inspect_site(deployed, pd.DataFrame({"path": map(str, files)}))
    assert of_table | {key: of_files[key] for key in ("site", "verdict")} == of_files

    of_pictures = inspect_site(deployed, map(Image.open, files), output=tmp_path / "page.html", thumbnails=True)
    for key in ("shift_p_value", "confident_share", "class_shares"):
        assert of_pictures[key] == of_files[key]
    number = int(of_pictures["least_familiar"][0]["path"].removeprefix("image "))
    assert str(files[number]) == of_files["least_familiar"][0]["path"]
    assert (tmp_path / "page.html").read_text().count("image/jpeg") == 24


def test_a_report_and_its_calibration_name_no_folder_above_the_site(deployed, tmp_path):
    report = inspect_site(deployed, write_site(tmp_path / "new", 20), save_calibration=tmp_path / "new.json")
    assert report["site"] == "new" and str(tmp_path) not in (tmp_path / "new.json").read_text()
