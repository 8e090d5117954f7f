"""Soups, ensembles and T3A as rows of a recipe, and the linear probe that gives runs a shared start."""

import copy
import json
import shlex
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression

import domainbed_ext
from domainbed_ext.algorithms import derived
from domainbed_ext.api.models import predict
from domainbed_ext.datasets.loader.batches import RunData
from domainbed_ext.errors import UserError
from domainbed_ext.inference.run_splits import RunSplits
from domainbed_ext.inference.scoring import score_split
from domainbed_ext.runs import metrics
from domainbed_ext.training.init import linear_probe
from tests.support.helpers import (
    SMALL_RESNET,
    TINY,
    command,
    exported_scores,
    main_tables,
    make_folder,
    records,
    run_folders,
    train,
    weights,
)

RECIPE = """
n_trials = 1
n_hparams = 3
steps = 4
checkpoint_freq = 2
[hparams]
head_init = "linear_probe"
[[tables]]
dataset = "ImageFolder"
[[rows]]
algorithm = "ERM"
hparams = { ema_rate = 0.1 }
[[rows]]
algorithm = "VAUE"
[[rows]]
label = "soup"
soup_of = "ERM"
[[rows]]
label = "greedy"
soup_of = "VAUE"
greedy = true
[[rows]]
label = "both"
ensemble_of = ["ERM", "VAUE"]
[[rows]]
label = "T3A"
adapted_from = "ERM"
[[rows]]
adapted_from = "greedy"
"""
IMAGES = torch.rand(5, 3, 16, 16, generator=torch.Generator().manual_seed(0))


def launch_recipe(home, data, text=RECIPE, action="launch", **flags):
    (home / "mine.toml").write_text(text)
    flags = {"hparams": TINY, "command_launcher": "in_process", "test_envs": 0, "skip_confirmation": True} | flags
    return command("sweep", action, recipe=home / "mine.toml", data_dir=data, output_dir=home / "sweep", **flags)


def rows_of(home):
    return {row.label: row for row in main_tables(home / "sweep")[0].rows}


def model(row, number=0):
    return domainbed_ext.load_model(row.runs[number].folder)


@pytest.fixture(scope="module")
def home(data, tmp_path_factory):
    home = tmp_path_factory.mktemp("derived")
    assert launch_recipe(home, data) == 0
    return home


@pytest.fixture
def copied(home, tmp_path):
    return shutil.copytree(home, tmp_path / "copy")


def test_the_probe_is_a_penalised_logistic_regression():
    features = torch.randn(90, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) * 3 + 7
    labels = (features[:, :3] + torch.linspace(-4, 4, 270).view(90, 3).sin()).argmax(1)
    standard = (features - features.mean(0)) / features.var(0).mean().sqrt()
    with_bias = np.c_[standard, np.ones(90)]
    plain = LogisticRegression(C=1 / (90 * 0.01), fit_intercept=False, tol=1e-10).fit(with_bias, labels)
    weight, bias = linear_probe.fit(features, labels, 3)
    np.testing.assert_allclose((features @ weight.T + bias).softmax(1), plain.predict_proba(with_bias), atol=1e-3)


def test_every_method_and_sample_starts_from_one_probe_which_is_fitted_once(data, tmp_path, monkeypatch):
    fits, real = [], linear_probe.fit
    monkeypatch.setattr(linear_probe, "fit", lambda *arguments: fits.append(1) or real(*arguments))
    hparams = {"head_init": "linear_probe", "lr": 0.0}
    for seed, name in enumerate(["ERM", "CMCL", "VAUE", "FACT"]):
        overrides = hparams | ({"head_lr": 0.0} if name == "CMCL" else {})
        assert train(data, tmp_path / name, algorithm=name, seed=seed, trial_seed=7, steps=1, hparams=overrides) == 0
        assert records(tmp_path / name)[0]["env1_in_acc"] == 1
        heads = [value for value in weights(tmp_path / name).values() if value.shape == (3, 64)]
        assert all(torch.equal(head, weights(tmp_path / "ERM")["classifier.weight"]) for head in heads)
    assert len(fits) == 1


@pytest.mark.parametrize("other", [{"precision": "bf16"}, {"cache_size": 24}])
def test_a_probe_is_the_same_whatever_runs_have_filled_the_cache(other, data, tmp_path, monkeypatch):
    hparams = {"head_init": "linear_probe", "precision": "fp32"}
    for cache, name, changes in (("used", "other", other), ("used", "later", {}), ("empty", "alone", {})):
        monkeypatch.setattr(linear_probe, "autotuning_dir", lambda cache=cache: tmp_path / cache)
        assert train(data, tmp_path / name, steps=1, hparams=hparams | changes) == 0
    torch.testing.assert_close(weights(tmp_path / "later"), weights(tmp_path / "alone"), rtol=0, atol=0)


def test_a_uniform_soup_has_the_mean_of_the_selected_weights_that_predict(home):
    rows = rows_of(home)
    parents = [model(rows["ERM"], number).algorithm.average.model.state_dict() for number in range(3)]
    mean = {key: sum(parent[key].double() for parent in parents).float() / 3 for key in parents[0]}
    torch.testing.assert_close(model(rows["soup"]).algorithm.members[0].network.state_dict(), mean)
    assert not torch.equal(parents[0]["1.weight"], parents[1]["1.weight"])


def test_a_greedy_soup_leaves_out_a_run_that_harms_it(copied, data):
    rows = rows_of(copied)
    harmful = rows["VAUE"].rankings[0][0][-1].run.folder
    saved = torch.load(harmful / "model_best.pkl", weights_only=True)
    for key, value in saved["model_dict"].items():
        if key.startswith("average.model.1") and key.endswith("bias"):
            value[0] = 1e4
    torch.save(saved, harmful / "model_best.pkl")
    lines = [json.dumps(r | {"env1_out_acc": 0.0}, sort_keys=True) + "\n" for r in records(harmful)]
    (harmful / "results.jsonl").write_text("".join(lines))
    assert launch_recipe(copied, data) == 0
    (soup,) = rows_of(copied)["greedy"].runs
    assert soup.header.lineage.models < 3 and soup.records[0]["env1_out_acc"] == 1
    assert model(rows_of(copied)["greedy"])(IMAGES).abs().max() < 1000


def test_an_ensemble_averages_the_probabilities_and_the_table_counts_its_models(home):
    rows = rows_of(home)
    each = [model(rows[label], number)(IMAGES).softmax(1) for label in ("ERM", "VAUE") for number in range(3)]
    torch.testing.assert_close(model(rows["both"])(IMAGES).exp(), torch.stack(each).mean(0))
    assert "both takes 6 models" in main_tables(home / "sweep")[0].notes_text
    cells = domainbed_ext.collect(home / "sweep", columns=["steps"]).set_index("row")
    assert cells["Steps per cell"][["ERM", "soup", "both", "T3A on greedy"]].tolist() == [12, 12, 24, 12]
    assert cells.folders["both"] == str(rows["both"].runs[0].folder)


def test_a_recipes_ensemble_answers_as_its_members_do_together(home, data):
    rows = rows_of(home)
    members = [run.folder for label in ("ERM", "VAUE") for run in rows[label].runs]
    pd.testing.assert_frame_equal(predict(rows["both"].runs[0].folder, data / "art"), predict(members, data / "art"))


def derive(parents, name, algorithm="DerivedEnsemble", **flags):
    """Makes a derived run beside its parents, and returns the exit code."""
    data, names = records(parents[0])[0]["args"]["data_dir"], [parent.name for parent in parents]
    return train(data, parents[0].parent / name, algorithm=algorithm, parents=names, steps=1, **flags)


def test_an_ensemble_of_vaue_has_the_mean_mass_and_a_stored_calibration_keeps_its_measure(copied, data, tmp_path):
    members, folder = [run.folder for run in rows_of(copied)["VAUE"].runs], copied / "sweep/vaue"
    assert derive(members, folder.name) == 0
    answers = predict(folder, data / "art")
    pd.testing.assert_frame_equal(answers, predict(members, data / "art"))
    masses = [predict(member, data / "art").uncertainty for member in members]
    np.testing.assert_allclose(answers.uncertainty, np.mean(masses, axis=0), rtol=1e-5)

    assert domainbed_ext.calibrate(folder).uncertainty_measure == "mass"
    domainbed_ext.export(folder, tmp_path / "m.onnx")  # it compares the file's uncertainty with the model's
    file = folder / "model_best.calibration.json"
    stored = json.loads(file.read_text()) | {"format_version": 2}
    del stored["uncertainty_measure"], stored["familiarity"]
    file.write_text(json.dumps(stored))
    answers = predict(folder, data / "art")
    np.testing.assert_allclose(answers.uncertainty, 1 - answers.probability, atol=1e-9)


def test_an_ensemble_matches_its_members_classes_by_name(data, tmp_path, said):
    orders = {"sorted": ["cat", "dog", "fox"], "turned": ["fox", "cat", "dog"], "more": ["cat", "dog", "fox", "owl"]}
    for name, order in orders.items():
        assert train(data, tmp_path / name, hparams={"class_order": order}) == 0
    members = [tmp_path / "sorted", tmp_path / "turned"]
    first, second = (domainbed_ext.load_model(member) for member in members)
    answers = predict(members, data / "art")
    images = first.read_images(answers.path)
    expected = (first.predict(images).probabilities + second.predict(images).probabilities[:, [1, 2, 0]]) / 2
    np.testing.assert_allclose(answers.probability, expected.max(1).values, rtol=1e-5)
    assert derive(members, "both") == 0
    pd.testing.assert_frame_equal(predict(tmp_path / "both", data / "art"), answers)
    accuracy = domainbed_ext.evaluate(members)["art (target)"]["accuracy"]
    assert accuracy == records(tmp_path / "both")[0]["env0_in_acc"]

    assert derive(members, "soup", "DerivedSoup") == 2 and "class_order" in said()
    assert command("evaluate", model=[members[0], tmp_path / "more"]) == 2 and "owl" in said()


@pytest.mark.parametrize("label", ["soup", "both", "T3A"])
def test_a_model_that_was_copied_over_a_parents_is_refused(label, copied, data, said):
    rows = rows_of(copied)
    best, other, _ = (choice.run.folder for choice in rows["ERM"].rankings[0][0])
    shutil.copy(other / "model_best.pkl", best)
    assert derive([best, other], "made", rows[label].runs[0].header.args.algorithm) == 2
    assert str(best / "model_best.pkl") in said()
    if label == "soup":
        with pytest.raises(UserError, match=best.name):
            domainbed_ext.collect(copied / "sweep", images=data)
        shutil.move(best, copied / "aside")
        assert launch_recipe(copied, data) == 0 and all(row.cells[0] for row in rows_of(copied).values())


def test_a_parent_must_have_the_runs_split_and_the_step_that_its_metric_selects(data, tmp_path, said):
    assert train(data, tmp_path / "parent", steps=20, metric="accuracy") == 0
    assert derive([tmp_path / "parent"], "trial", trial_seed=1) == 2 and "another split" in said()
    assert derive([tmp_path / "parent"], "error", metric="calibration_error") == 2 and "--metric accuracy" in said()
    assert derive([tmp_path / "parent"], "accuracy", metric="accuracy") == 0


@pytest.mark.parametrize("supports", [1, 3, None])
@pytest.mark.parametrize("batch_size", [1, 16, 40])
def test_t3a_classifies_each_batch_with_the_images_that_have_come_so_far(supports, batch_size):
    torch.manual_seed(0)
    weight, bias, features = (torch.randn(*shape, dtype=torch.float64) for shape in ([3, 6], [3], [40, 6]))

    def entropy(vector):
        p = (weight @ vector + bias).softmax(0)
        return -(p * p.log()).sum()

    kept, expected = [[row] for row in weight], []
    for batch in features.split(batch_size):
        for z in batch:
            label = (weight @ z + bias).argmax()
            kept[label] = sorted([*kept[label], z], key=entropy)[:supports]
        centres = torch.stack([sum(z / z.norm() for z in vectors) / len(vectors) for vectors in kept])
        expected += [centres / centres.norm(dim=1, keepdim=True) @ z for z in batch]
    actual = derived.Supports(weight, bias, supports).classify(features, features @ weight.T + bias, batch_size)
    torch.testing.assert_close(actual, torch.stack(expected))


@pytest.mark.parametrize("batch_size", [0, 2])
def test_evaluate_gives_the_figures_that_t3a_recorded_while_it_adapted(batch_size, copied):
    (run,) = rows_of(copied)["T3A"].runs
    args, folder = records(run.folder)[0]["args"], run.folder.parent / "again"
    flags = {"algorithm": args["algorithm"], "parents": args["parents"], "seed": args["seed"], "steps": 1}
    hparams = json.loads(args["hparams"]) | {"t3a_batch_size": batch_size}
    assert train(args["data_dir"], folder, hparams=hparams, **flags) == 0
    recorded = records(folder)[0]["env0_in_calibration_error"]
    assert domainbed_ext.evaluate(folder)["art (target)"]["calibration_error"] == pytest.approx(recorded, abs=1e-5)

    # The final prototypes give that figure only if the whole target arrived at once.
    final = score_split(RunSplits(domainbed_ext.load_model(folder)), 0).predictions
    assert (metrics.calibration_error(final) == pytest.approx(recorded, abs=1e-5)) == (batch_size == 0)


def test_t3a_adapts_batch_by_batch_and_a_stored_run_is_marked_as_offline(copied, said):
    (run,) = rows_of(copied)["T3A"].runs
    assert run.header.hparams["t3a_batch_size"] == 32 and not rows_of(copied)["T3A"].is_offline
    (record,) = records(run.folder)
    del record["hparams"]["t3a_batch_size"]
    (run.folder / "results.jsonl").write_text(json.dumps(record, sort_keys=True) + "\n")
    assert command("collect_results", input_dir=copied / "sweep") == 0 and "T3A (offline;" in said()


def test_t3a_sees_the_targets_images_and_never_their_labels_and_is_marked(home, copied, data, monkeypatch, said):
    real, before = RunData.evaluation_batches, model(rows_of(home)["T3A"]).algorithm.prototypes

    def changed(change):
        shutil.rmtree(rows_of(copied)["T3A"].runs[0].folder)
        monkeypatch.setattr(
            RunData,
            "evaluation_batches",
            lambda self, env, *rest: (change(x, y) if env == 0 else (x, y) for x, y in real(self, env, *rest)),
        )
        assert launch_recipe(copied, data) == 0
        return not torch.equal(model(rows_of(copied)["T3A"]).algorithm.prototypes, before)

    assert not changed(lambda x, y: (x, (y + 1) % 3)) and changed(lambda x, y: (x.flip(2), y))
    assert command("collect_results", input_dir=copied / "sweep") == 0 and "T3A (saw the target's images)" in said()


@pytest.mark.parametrize("label", ["greedy", "both", "T3A on greedy"])
def test_a_derived_run_is_scored_and_exported_as_any_other(label, home, tmp_path):
    (run,) = rows_of(home)[label].runs
    assert command("evaluate", model=run.folder, output=tmp_path / "scores.json") == 0
    actual = json.loads((tmp_path / "scores.json").read_text())["domains"]["art (target)"]
    assert actual["calibration_error"] == pytest.approx(records(run.folder)[0]["env0_in_calibration_error"], abs=1e-5)
    expected = model(rows_of(home)[label])(IMAGES)
    for file in (tmp_path / "m.pt2", tmp_path / "m.onnx"):
        assert command("export", model=run.folder, output=file) == 0
    torch.testing.assert_close(exported_scores(tmp_path / "m.pt2", IMAGES), expected)
    torch.testing.assert_close(exported_scores(tmp_path / "m.onnx", IMAGES), expected, atol=1e-4, rtol=1e-4)


def test_it_is_missing_while_a_parent_is_and_made_again_when_one_changes(copied, data, said):
    assert launch_recipe(copied, data) == 0 and "About to launch 0 jobs" in said()
    shutil.rmtree(rows_of(copied)["VAUE"].runs[1].folder)
    missing = [label for label, row in rows_of(copied).items() if row.cells[0] is None]
    assert missing == ["greedy", "both", "T3A on greedy"] and main_tables(copied / "sweep")[0].commands
    assert launch_recipe(copied, data) == 0 and "About to launch 4 jobs" in said()
    assert all(row.cells[0] for row in rows_of(copied).values()) and len(run_folders(copied / "sweep/superseded")) == 3


def test_it_waits_for_its_parents_and_its_command_runs_by_itself(data, tmp_path, said):
    text = RECIPE.partition('[[rows]]\nlabel = "greedy"')[0]
    assert launch_recipe(tmp_path, data, text, command_launcher="dummy", algorithms="ERM", n_hparams=2) == 0
    *parents, soup = [shlex.split(line)[5:] for line in said().splitlines() if line.startswith("Dummy")]
    assert command("train", *soup) == 2 and "made from runs that are not finished" in said()
    assert [command("train", *words) for words in (*parents, soup)] == [0, 0, 0]


def test_rows_that_keep_a_runs_head_have_an_ensemble_and_t3a(home, data, tmp_path):
    start = rows_of(home)["ERM"].runs[0].folder / "model_best.pkl"
    text = f"""
    n_trials = 1
    n_hparams = 2
    steps = 2
    hparams = {{ weights = "{start}", keep_head = true }}
    tables = [{{ dataset = "ImageFolder" }}]
    rows = [{{ algorithm = "ERM" }}, {{ label = "both", ensemble_of = ["ERM"] }}, {{ adapted_from = "ERM" }}]
    """
    assert launch_recipe(tmp_path, data, text) == 0
    rows = rows_of(tmp_path)
    assert len(rows) == 3 and all(row.cells[0] for row in rows.values())
    each = [model(rows["ERM"], number)(IMAGES).softmax(1) for number in range(2)]
    torch.testing.assert_close(model(rows["both"])(IMAGES).exp(), torch.stack(each).mean(0))


def test_a_soups_live_batch_norm_statistics_are_estimated_again_on_the_sources(data, tmp_path):
    text, hparams = (
        RECIPE.partition('[[rows]]\nlabel = "greedy"')[0],
        TINY | SMALL_RESNET | {"freeze_bn": False, "class_balanced": True, "data_augmentation": False},
    )
    assert launch_recipe(tmp_path, data, text, algorithms="ERM", n_hparams=2, hparams=hparams) == 0
    soup = model(rows_of(tmp_path)["soup"])
    stem = copy.deepcopy(soup.algorithm.members[0].featurizer.network)
    maps = stem.conv1(soup.normalize(soup.read_images([*data.glob("photo/*/*"), *data.glob("sketch/*/*")])))
    torch.testing.assert_close(stem.bn1.running_mean, maps.mean((0, 2, 3)), atol=0.1 * maps.std().item(), rtol=0)
    assert stem.bn1.num_batches_tracked == 100


@pytest.mark.parametrize(
    ("old", "new", "flags", "message"),
    [
        ('head_init = "linear_probe"', "", {}, 'head_init = "linear_probe"'),
        ("", "", {"keep_models": "none"}, "--keep_models best"),
        ('soup_of = "ERM"', 'soup_of = "both"', {}, "It must be a trained row, further up"),
        ('adapted_from = "ERM"', 'adapted_from = "both"', {}, "a trained row or a soup"),
        ("ema_rate = 0.1", "image_size = 32", {}, "with the same image_size"),
        ('adapted_from = "ERM"', 'adapted_from = "ERM"\ngreedy = true', {}, "goes with `soup_of`"),
    ],
)
def test_what_cannot_be_derived_is_refused_before_the_launch(old, new, flags, message, data, tmp_path, said):
    assert launch_recipe(tmp_path, data, RECIPE.replace(old, new), **flags) == 2
    assert message in said() and not (tmp_path / "sweep").exists()


def test_parents_whose_models_are_gone_are_refused_before_the_launch(copied, data, said):
    rows = rows_of(copied)
    (rows["ERM"].runs[0].folder / "model_best.pkl").unlink()
    shutil.rmtree(rows["soup"].runs[0].folder)
    assert launch_recipe(copied, data) == 2 and "whose model was not kept" in said()


def test_the_recipe_pacs_soups_fills_its_table(hub_model, tmp_path):
    make_folder(tmp_path / "PACS", ("art_painting", "cartoon", "photo", "sketch"), "abcdefg", per_class=2)
    flags = {"hparams": {"backbone": hub_model("dinov2"), "image_size": 16}, "test_envs": 0, "steps": 2}
    flags |= {"n_trials": 1, "n_hparams": 2, "command_launcher": "in_process", "skip_confirmation": True}
    assert (
        command("sweep", "launch", recipe="pacs_soups", data_dir=tmp_path, output_dir=tmp_path / "sweep", **flags) == 0
    )
    rows = rows_of(tmp_path)
    assert len(rows) == 10 and all(row.cells[0] for row in rows.values())
    accuracy = domainbed_ext.evaluate(rows["VAUE, ensemble"].folders(0)[0])["art_painting (target)"]["accuracy"]
    assert accuracy == records(rows["VAUE, ensemble"].folders(0)[0])[0]["env0_in_acc"]


def test_a_probe_on_imbalanced_data_predicts_the_rare_class(tmp_path, monkeypatch):
    random = torch.Generator().manual_seed(0)
    labels = (torch.arange(1000) < 30).long()
    features = torch.randn(1000, 2, generator=random) + 0.7 * labels[:, None]

    def rare_recall(is_balanced):
        scores = torch.nn.functional.linear(features, *linear_probe.fit(features, labels, 2, is_balanced))
        return scores.argmax(1)[labels == 1].float().mean()

    assert rare_recall(is_balanced=False) < 0.1 and rare_recall(is_balanced=True) > 0.6
    root = make_folder(make_folder(tmp_path / "data"), classes=["cat"], per_class=20)
    balanced, fit = [], linear_probe.fit
    monkeypatch.setattr(linear_probe, "fit", lambda *arguments: balanced.append(arguments[-1]) or fit(*arguments))
    for setting in ("auto", False):
        hparams = {"head_init": "linear_probe", "class_balanced": setting}
        assert train(root, tmp_path / str(setting), steps=1, hparams=hparams) == 0
    assert balanced == [True, False]
