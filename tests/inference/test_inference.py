import itertools
import json
import shutil
import sys

import numpy as np
import pandas as pd
import pytest
import torch

import domainbed_ext
from domainbed_ext.algorithms import ERM, register_algorithm
from domainbed_ext.inference import evaluate
from domainbed_ext.inference.model import predict_together
from domainbed_ext.reporting.collect import collect
from tests.support.helpers import METHODS, command, exported_scores, make_folder, python, records, train, write_picture


@pytest.fixture(scope="module")
def runs(data, tmp_path_factory):
    home = tmp_path_factory.mktemp("runs")
    for name in METHODS:
        assert train(data, home / name, algorithm=name, steps=16, checkpoint_freq=1) == 0
    return home


def predictions(tmp_path, model, images, **flags):
    assert command("predict", model=model, images=images, output=tmp_path / "out.csv", **flags) == 0
    return pd.read_csv(tmp_path / "out.csv")


def evaluated(tmp_path, model, **flags):
    assert command("evaluate", model=model, output=tmp_path / "scores.json", **flags) == 0
    return json.loads((tmp_path / "scores.json").read_text())["domains"]


@pytest.mark.parametrize("name", METHODS)
def test_the_saved_model_gives_the_tables_accuracy(name, runs, tmp_path):
    choice = collect(runs / name).tables[0].rows[0].rankings[0][0][0]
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
    choice = collect(tmp_path / "run").tables[0].rows[0].rankings[0][0][0]
    last = records(tmp_path / "run")[-1]
    assert choice.step < 29 and choice.test != last["env0_in_acc"]
    assert evaluated(tmp_path, tmp_path / "run")["art (target)"]["accuracy"] == choice.test
    assert evaluated(tmp_path, tmp_path / "run" / "model.pkl")["art (target)"]["accuracy"] == last["env0_in_acc"]


def test_exported_programs_give_the_same_scores_without_this_package(runs, data, tmp_path):
    resnet = {"backbone": "resnet10t", "weights": "random", "image_size": 32}
    assert train(data, tmp_path / "resnet", algorithm="VAUE", steps=1, hparams=resnet) == 0
    for run in [*(runs / name for name in METHODS), tmp_path / "resnet"]:
        assert command("export", model=run, output=tmp_path / f"{run.name}.pt2") == 0
        model = domainbed_ext.load_model(run)
        images = model.read_images(sorted(data.rglob("0.png")))
        torch.save([images, model(images).detach()], tmp_path / f"{run.name}.expected")
    code = """if True:
        import json, pathlib, sys, torch
        sys.modules["domainbed_ext"] = sys.modules["timm"] = None
        for path in pathlib.Path(sys.argv[1]).glob("*.pt2"):
            extra = {"model.json": ""}
            program = torch.export.load(path, extra_files=extra).module()
            images, scores = torch.load(path.with_suffix(".expected"), weights_only=True)
            for count in (1, 9):
                torch.testing.assert_close(program(images[:count]), scores[:count], atol=1e-4, rtol=1e-4)
            print(*json.loads(extra["model.json"])["class_names"])"""
    assert python(code, tmp_path) == "cat dog fox\n" * 5


def test_a_program_that_disagrees_with_the_model_is_not_written(data, tmp_path, own_registries, said):
    @register_algorithm
    class Counting(ERM):
        calls = 0

        def predict(self, x):
            self.calls += 1  # tracing freezes it
            return self.network(x) + self.calls

    assert train(data, tmp_path, algorithm="Counting", steps=1) == 0
    (tmp_path / "m.pt2").write_text("earlier")
    assert command("export", model=tmp_path, output=tmp_path / "m.pt2") == 2
    assert "differ from the model's by 1 in a batch of 3" in said() and (tmp_path / "m.pt2").read_text() == "earlier"


def test_a_program_for_one_batch_size_is_not_written(data, tmp_path, own_registries, said):
    @register_algorithm
    class Sized(ERM):
        def predict(self, x):
            return self.network(x) + torch.ones(len(x), 1)

    assert train(data, tmp_path, algorithm="Sized", steps=1) == 0
    assert command("export", model=tmp_path, output=tmp_path / "m.pt2") == 2
    assert "one batch size alone" in said() and not (tmp_path / "m.pt2").exists()


def test_a_predict_that_adapts_and_samples_is_exported_as_it_was_trained(data, tmp_path, own_registries):
    @register_algorithm
    class Centring(ERM):
        def __init__(self, input_shape, num_classes, *args):
            super().__init__(input_shape, num_classes, *args)
            self.register_buffer("centre", torch.zeros(num_classes))

        def predict(self, x):
            scores = torch.nn.functional.dropout(self.network(x) + 1, 0.3)
            return scores - self.centre.lerp_(scores.mean(0), 0.5)

    assert train(data, tmp_path, algorithm="Centring", steps=1) == 0
    assert command("export", model=tmp_path, output=tmp_path / "m.pt2") == 0
    model = domainbed_ext.load_model(tmp_path)
    images = model.read_images(sorted(data.rglob("0.png")))
    torch.manual_seed(1)
    found = exported_scores(tmp_path / "m.pt2", images)
    torch.manual_seed(1)
    torch.testing.assert_close(found, model(images), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["ERM", "VAUE"])
def test_predict_writes_what_the_module_gives(name, runs, data, tmp_path):
    table = predictions(tmp_path, runs / name, data / "art")
    assert list(table.columns) == ["path", "class", "probability", "uncertainty"] and len(table) == 15
    model = domainbed_ext.load_model(runs / name)
    scores = model(model.read_images(table["path"])).detach().double()
    top = scores.softmax(1).max(1)
    assert list(table["class"]) == [model.class_names[label] for label in top.indices]
    expected = 3 / scores.exp().sum(1) if name == "VAUE" else 1 - top.values
    np.testing.assert_allclose(table[["probability", "uncertainty"]].T, [top.values, expected], rtol=1e-3)


def test_tiny_uncertainties_keep_their_digits(runs):
    model = domainbed_ext.load_model(runs / "ERM")
    model.forward = lambda images: torch.tensor([[80.0, 0.0, 0.0]])
    assert predict_together([model], [None]).uncertainty.item() == pytest.approx(2 * np.exp(-80), rel=1e-9, abs=0)


def test_an_ensemble_averages_probabilities_across_image_sizes(runs, data, tmp_path, said):
    assert train(data, tmp_path / "large", hparams={"image_size": 32}) == 0
    members = [runs / "VAUE", tmp_path / "large"]
    table = predictions(tmp_path, members, data / "art")
    models = [domainbed_ext.load_model(run) for run in members]
    mean = sum(model.predict(model.read_images(table["path"])).probabilities for model in models) / 2
    np.testing.assert_allclose(table["probability"], mean.amax(1), rtol=1e-4)
    np.testing.assert_allclose(table["uncertainty"], 1 - mean.amax(1), rtol=1e-3)
    assert train(make_folder(tmp_path / "other", classes=("a", "b")), tmp_path / "two") == 0
    assert command("predict", model=[runs / "ERM", tmp_path / "two"], images=data, output=tmp_path / "out.csv") == 2
    assert "different classes" in said()


def test_predict_names_bad_files_and_keeps_names_as_text(runs, tmp_path, said, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_picture(tmp_path / '=cmd, "x".png')
    (tmp_path / "bad.jpg").touch()
    (tmp_path / "out.csv").write_text("earlier")
    images = ['=cmd, "x".png', "bad.jpg"]
    assert command("predict", model=runs / "ERM", images=images, output="out.csv") == 2
    assert "bad.jpg cannot be decoded" in said() and (tmp_path / "out.csv").read_text() == "earlier"
    assert list(predictions(tmp_path, runs / "ERM", images, skip_bad_files=True)["path"]) == ['\'=cmd, "x".png']


def test_evaluate_on_labelled_folders(runs, data, tmp_path, said):
    table = predictions(tmp_path, runs / "CMCL", data / "art")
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
    assert evaluate.error_auroc(doubt, correct) == pytest.approx(np.mean(pairs))
    assert evaluate.error_auroc(doubt, np.ones(301, bool)) is None


@pytest.mark.parametrize("figure", ["tsne", "uncertainty"])
def test_figures_from_weights(figure, runs, tmp_path):
    assert command("plot", figure, runs=[runs / "ERM", runs / "VAUE"], output=tmp_path / "figure") == 0
    assert (tmp_path / "figure.pdf").read_bytes().startswith(b"%PDF") and (
        tmp_path / "figure.png"
    ).stat().st_size > 10_000


def test_what_is_no_model_is_explained(runs, data, tmp_path, said):
    assert train(data, tmp_path / "bare", skip_model_save=True) == 0
    (tmp_path / "cut.pkl").write_bytes((runs / "ERM" / "model.pkl").read_bytes()[:1000])
    cases = {tmp_path / "bare": "--skip_model_save", runs: "not a run's folder", tmp_path / "cut.pkl": "damaged"}
    for path, message in cases.items():
        assert command("evaluate", model=path) == 2 and message in said()


def test_a_model_of_a_plugin_names_it_and_does_not_import_it(runs, tmp_path, said):
    saved = torch.load(runs / "ERM" / "model_best.pkl", weights_only=True)
    saved["args"] |= {"algorithm": "Ours", "plugins": ["this"]}
    torch.save(saved, tmp_path / "model.pkl")
    assert command("evaluate", model=tmp_path / "model.pkl") == 2
    assert "trained with --plugins this" in said() and "this" not in sys.modules
