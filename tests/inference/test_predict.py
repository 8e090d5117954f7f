"""The command predict, and its function."""

import re

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import domainbed_ext
from domainbed_ext.api.models import predict
from domainbed_ext.datasets.images import decoding
from domainbed_ext.errors import UserError
from domainbed_ext.inference.model import TrainedModel
from domainbed_ext.training.speed import optimize
from tests.inference.helpers import predicted
from tests.support.helpers import TINY, command, make_folder, picture, train, write_picture


@pytest.mark.parametrize("name", ["ERM", "VAUE"])
def test_predict_writes_what_the_module_gives(name, runs, data, tmp_path):
    table = predicted(tmp_path, runs / name, data / "art")
    assert list(table.columns) == ["path", "class", "probability", "uncertainty"] and len(table) == 15
    model = domainbed_ext.load_model(runs / name)
    scores = model(model.read_images(table["path"])).detach().double()
    top = scores.softmax(1).max(1)
    assert list(table["class"]) == [model.class_names[label] for label in top.indices]
    expected = 3 / scores.exp().sum(1) if name == "VAUE" else 1 - top.values
    np.testing.assert_allclose(table[["probability", "uncertainty"]].T, [top.values, expected], rtol=1e-3)


def test_an_ensemble_averages_probabilities_across_image_sizes(runs, data, tmp_path, said):
    assert train(data, tmp_path / "large", hparams={"image_size": 32}) == 0
    members = [runs / "VAUE", tmp_path / "large"]
    table = predicted(tmp_path, members, data / "art")
    models = [domainbed_ext.load_model(run) for run in members]
    mean = sum(model.predict(model.read_images(table["path"])).probabilities for model in models) / 2
    np.testing.assert_allclose(table["probability"], mean.amax(1), rtol=1e-4)
    np.testing.assert_allclose(table["uncertainty"], 1 - mean.amax(1), rtol=1e-3)
    assert train(make_folder(tmp_path / "other", classes=("a", "b")), tmp_path / "two") == 0
    assert command("predict", model=[runs / "ERM", tmp_path / "two"], images=data, output=tmp_path / "out.csv") == 2
    assert "fox" in said().splitlines()[-1]


def test_predict_names_bad_files_and_keeps_names_as_text(runs, tmp_path, said, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_picture(tmp_path / '=cmd, "x".png')
    (tmp_path / "bad.jpg").touch()
    (tmp_path / "out.csv").write_text("earlier")
    images = ['=cmd, "x".png', "bad.jpg"]
    assert command("predict", model=runs / "ERM", images=images, output="out.csv") == 2
    assert "bad.jpg cannot be decoded" in said() and (tmp_path / "out.csv").read_text() == "earlier"
    assert list(predicted(tmp_path, runs / "ERM", images, skip_bad_files=True)["path"]) == ['\'=cmd, "x".png']


def test_predict_returns_the_users_rows_with_the_answers_added(project):
    header, rows = ["id", "File name", "class", "lat"], [["007", "data\\photo\\dog\\1", "=x", "-33.9"]]
    rows += [["2", "gone.png", "", ""], ["3", "data/art/cat/0.png", "é, b", "NA"], rows[0]]
    pd.DataFrame(rows, columns=header).to_csv("new.csv", sep=";", index=False, encoding="cp1252")
    flags = {"model": "run", "output": "out.csv", "skip_bad_files": True, "encoding": "cp1252"}
    assert command("predict", images=["new.csv", "data/photo/dog/1.png"], **flags) == 0
    table = pd.read_csv("out.csv", dtype=str, keep_default_na=False)
    assert list(table) == [*header, "path", "predicted_class", "probability", "uncertainty", "unfamiliar", "abstain"]
    assert table[header][:4].replace("'=x", "=x").to_numpy().tolist() == rows and table["class"][0] == "'=x"
    assert table.probability[1] == "" and float(table.probability[0]) == pytest.approx(float(table.probability[4]))


def test_predict_holds_one_batch_of_images_at_a_time(runs, data, monkeypatch):
    events, decode_all, forward = [], decoding.decode_all, TrainedModel.forward

    def watched_decode(folder, paths, *arguments):
        events.append(("decoded", len(paths)))
        return decode_all(folder, paths, *arguments)

    def watched_forward(model, images):
        events.append(("scored", len(images)))
        return forward(model, images)

    monkeypatch.setattr(optimize, "evaluation_batch_size", lambda *_: 20)
    monkeypatch.setattr(decoding, "decode_all", watched_decode)
    monkeypatch.setattr(TrainedModel, "forward", watched_forward)
    assert len(predict(runs / "ERM", data)) == 45
    assert events == [(event, size) for size in (20, 20, 5) for event in ("decoded", "scored")]


def test_a_notebooks_result_images_and_table_get_the_answers_of_the_files(data, tmp_path):
    flags = {"dataset": "ImageFolder", "data_dir": data, "steps": 2, "hparams": TINY}
    result = domainbed_ext.train(output_dir=tmp_path / "run", **flags)
    of_files = predict(result, data / "art", output=tmp_path / "out.csv")
    pd.testing.assert_frame_equal(of_files, pd.read_csv(tmp_path / "out.csv"), check_dtype=False)
    answers = of_files.drop(columns="path")

    pictures = [Image.open(path) for path in of_files.path]
    pd.testing.assert_frame_equal(predict(result, pictures), answers, check_dtype=False)
    pd.testing.assert_frame_equal(predict(result, pictures[0]), answers[:1], check_dtype=False, rtol=1e-4)

    rows = pd.DataFrame({"path": of_files.path, "age": range(15)}).set_axis(range(100, 115))
    table = predict(result, rows)
    pd.testing.assert_frame_equal(table[["path", "age"]], rows)
    assert table.probability.tolist() == answers.probability.tolist() and list(rows) == ["path", "age"]


@pytest.mark.parametrize(
    ("images", "cause"),
    [([], "empty"), ([picture("a"), "b.png"], "mixes"), (np.zeros((2, 16, 16, 3)), "load_model"), (7, "int")],
)
def test_what_is_no_image_is_refused(images, cause, runs):
    with pytest.raises(UserError, match=cause):
        predict(runs / "ERM", images)


def test_the_command_needs_an_output(runs, data, said):
    with pytest.raises(SystemExit):
        command("predict", model=runs / "ERM", images=data)
    assert "--output" in said()


@pytest.mark.parametrize("name", ["predict", "evaluate", "calibrate", "inspect_site"])
def test_images_that_train_refuses_get_no_answer_and_the_advice_works(name, project, said):
    for file in list(project.glob("data/*/*/*.png")):
        twelve_bits = np.asarray(Image.open(file).convert("L"), np.uint16) * 16
        (project / "deep" / file.parent.relative_to(project / "data")).mkdir(parents=True, exist_ok=True)
        Image.fromarray(twelve_bits).save(project / "deep" / file.relative_to(project / "data"))
    assert train("deep", "refused") == 2 and "nearly constant" in said()

    flags = {"model": "run", "images": "deep/art", "output": "out"}
    assert command(name, **flags) == 2 and not (project / "out").exists()
    advice = re.search(r"--pixel_range (\d+) (\d+)", said())
    assert command(name, pixel_range=list(advice.groups()), **flags) == 0 and "constant" not in said()


def test_constant_images_are_answered_only_if_they_are_meant(runs):
    black = Image.new("RGB", (16, 16))
    with pytest.raises(UserError, match="--allow_constant_images"):
        predict(runs / "ERM", black)
    assert len(predict(runs / "ERM", black, allow_constant_images=True)) == 1
    with pytest.raises(UserError, match="--pixel_range"):
        predict(runs / "ERM", black, pixel_range=[255, 0])
