"""What users stored with each format still opens. Releases 0.1.0, 0.2.0 and 0.3.0 wrote tests/fixtures/v1 to v3."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import domainbed_ext
from tests.support.helpers import ROOT, command, launch, main_tables, records, run_folders, train


@pytest.fixture(autouse=True, params=["v1", "v2", "v3"])
def _in_a_copy(request, tmp_path, monkeypatch):
    """The stored paths are relative. The copy has new times, as a user's would. Images and recipe are the same."""
    fixtures = ROOT / "tests/fixtures"
    shutil.copytree(fixtures / "v1/animals", tmp_path / "animals", copy_function=shutil.copyfile)
    shutil.copyfile(fixtures / "v1/mine.toml", tmp_path / "mine.toml")
    shutil.copytree(fixtures / request.param, tmp_path, copy_function=shutil.copyfile, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def launch_recipe(output):
    flags = {"skip_model_save": True, "skip_confirmation": True, "command_launcher": "in_process"}
    return command("sweep", "launch", recipe="mine.toml", data_dir="animals", output_dir=output, **flags)


def test_a_sweep_and_its_plans_give_the_same_cells(said):
    assert command("sweep", "status", output_dir="sweep") == 0 and "15 jobs: 15 done." in said()
    assert command("collect_results", input_dir="sweep", csv=True) == 0
    columns = ["table", "row", "column", "accuracy", "trials", "vs_control"]
    pd.testing.assert_frame_equal(*(pd.read_csv(path)[columns] for path in ("sweep/results.csv", "expected/cells.csv")))


def test_launched_again_nothing_trains_and_no_table_is_added(said):
    assert launch("animals", "sweep", algorithms=["ERM", "CMCL"], skip_model_save=True) == 0
    assert launch_recipe("sweep") == 0
    assert said().count("About to launch 0 jobs") == 2 and len(run_folders("sweep")) == 15
    assert command("collect_results", input_dir="sweep", csv=True) == 0
    assert len(pd.read_csv("sweep/results.csv")) == len(pd.read_csv("expected/cells.csv"))


@pytest.mark.parametrize("flags", [{"checkpoint_freq": 1}, {"steps": 3}, {"holdout_fraction": 0.4}])
def test_other_flags_are_other_runs(flags, said):
    assert launch("animals", "sweep", command_launcher="dummy", **flags) == 0 and "About to launch 3 jobs" in said()


def test_a_later_launch_adds_to_the_stored_runs_rows():
    assert launch("animals", "sweep", n_trials=2) == 0
    recipe, plain = main_tables("sweep")
    assert [(row.label, row.cells[0].trials) for row in plain.rows] == [("ERM", 2), ("CMCL", 1)]
    assert len(recipe.rows) == 3 and "different data" not in plain.notes_text


def test_a_recipe_gives_the_same_jobs():
    assert launch_recipe("again") == 0

    def losses(sweep):
        runs = [records(folder) for folder in run_folders(sweep)]
        by_recipe = [run for run in runs if run[0]["args"]["checkpoint_freq"]]
        return {(run[0]["args"]["seed"], run[0]["hparams"].get("tau")): [r["loss"] for r in run] for run in by_recipe}

    ours, stored = losses("again"), losses("sweep")
    assert len(ours) == 9 and ours == {job: pytest.approx(curve, rel=1e-3) for job, curve in stored.items()}


def test_a_model_predicts_the_same():
    assert command("predict", model="model", images="animals/art", output="predictions.csv") == 0
    pd.testing.assert_frame_equal(pd.read_csv("predictions.csv"), pd.read_csv("expected/predictions.csv"), rtol=1e-3)
    assert domainbed_ext.load_model("model").class_names == ["cat", "dog", "fox"]


def test_a_model_is_scored_on_its_own_splits_without_a_warning(said):
    assert command("evaluate", model="model") == 0
    output = said()
    assert "art (target)" in output and "Warning" not in output


def test_an_interrupted_run_resumes_to_the_unbroken_runs_records(said):
    hparams = {"n_b": 1, "n_c": 1, "data_augmentation": True}
    assert train("animals", "interrupted", algorithm="CMCL", steps=9, checkpoint_freq=4, hparams=hparams) == 0
    assert "Resuming after step 4" in said()
    unbroken = pd.read_json("expected/unbroken.jsonl", lines=True)
    resumed = pd.DataFrame(records("interrupted"))
    columns = [name for name in unbroken if name.endswith(("step", "loss", "_gap", "_acc"))]
    pd.testing.assert_frame_equal(resumed[columns], unbroken[columns], rtol=1e-3, check_dtype=False)
    assert domainbed_ext.load_model("interrupted").step in (0, 4, 8)


@pytest.mark.parametrize("_in_a_copy", ["v3"], indirect=True)
def test_a_halved_sweep_with_a_soup_and_a_calibrations_reference():
    assert command("collect_results", input_dir="derived", csv=True) == 0
    columns = ["row", "column", "accuracy", "folders"]
    pd.testing.assert_frame_equal(*(pd.read_csv(p)[columns] for p in ("derived/results.csv", "expected/derived.csv")))
    stored, report = json.loads(Path("expected/site.json").read_text()), domainbed_ext.inspect_site("model", "animals")
    assert stored.keys() - report.keys() == {"format_version"}
    assert report["source_distances"] == pytest.approx(stored["source_distances"], abs=1e-3)
    assert report["confident_share"] == pytest.approx(stored["estimated_accuracy"])


@pytest.mark.parametrize("_in_a_copy", ["v3"], indirect=True)
def test_a_calibration_without_the_flag_says_how_to_get_it_and_replaces_a_stored_report(said):
    flags = {"model": "model", "images": "animals", "output": "expected/site.json"}
    assert command("inspect_site", **flags) == 0 and "domainbed-ext calibrate" in said()
    assert json.loads(Path("expected/site.json").read_text())["unfamiliar_share"] is None
    assert command("calibrate", model="model") == command("inspect_site", **flags) == 0
    assert 0 <= json.loads(Path("expected/site.json").read_text())["unfamiliar_share"] < 1
