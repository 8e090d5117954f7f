"""Stored plans: their typed options, and those of earlier formats."""

import json
import shlex
import shutil

import pytest

import domainbed_ext
from domainbed_ext.sweeping.planning import plans
from tests.support.helpers import ROOT, TINY, command, main_tables, run_folders
from tests.sweeping.support import ERM_RECIPE, launch_recipe, plan_of, sweep_from_python

FIXTURES = ROOT / "tests/fixtures"


def store_as_format_3(sweep_dir, flags):
    """Rewrites the sweep's one plan as a format 3 launch with these words would have stored it."""
    (path,) = (sweep_dir / "plans").iterdir()
    content = json.loads(path.read_text())
    del content["options"]
    path.write_text(json.dumps(content | {"format_version": 3, "flags": flags}))


@pytest.mark.parametrize("stored_as_words", [False, True])
def test_the_fill_command_works_after_a_launch_with_switches_that_are_off(stored_as_words, data, tmp_path):
    recipe, sweep_dir = tmp_path / "mine.toml", tmp_path / "sweep"
    recipe.write_text(f"n_trials = 1\nsteps = 1\n{ERM_RECIPE}")
    options = {"halving": False, "skip_model_save": False, "log_to": [], "command_launcher": "in_process"}
    domainbed_ext.sweep(sweep_dir, recipe=recipe, data_dir=data, hparams=TINY, **options)
    if stored_as_words:
        words = ["--recipe", str(recipe), "--data_dir", str(data), "--hparams", json.dumps(TINY)]
        store_as_format_3(sweep_dir, [*words, "--skip_model_save", "False", "--halving", "False"])
    assert plans.load_all(sweep_dir)[0].options["halving"] is False

    shutil.rmtree(run_folders(sweep_dir)[0])
    (line,) = main_tables(sweep_dir)[0].commands
    assert command("sweep", *shlex.split(line)[3:], command_launcher="in_process", skip_confirmation=True) == 0
    assert len(run_folders(sweep_dir)) == 3 and not main_tables(sweep_dir)[0].commands


@pytest.mark.parametrize("stored_as_words", [False, True])
def test_a_single_source_that_is_off_is_not_read_as_on(stored_as_words, data, tmp_path):
    sweep_from_python(data, tmp_path, single_source=False, folds=2)
    if stored_as_words:
        store_as_format_3(tmp_path, ["--single_source", "False", "--folds", "2"])
    (plan,) = plans.load_all(tmp_path)
    assert plan.single_source is False
    assert set(domainbed_ext.collect(tmp_path).row) == {"ERM"}


def test_the_words_of_an_older_plan_become_typed_options(tmp_path):
    plans.save(plan_of("demo"), tmp_path)
    words = ["--recipe", "a", "b", "--data_dir=-x=y", "--steps", "7", "--holdout_fraction", "0.1", "--skip_model_save"]
    store_as_format_3(tmp_path, [*words, "--hparams", '{"lr": 1}', "--folds", "2", "--test_envs"])
    (plan,) = plans.load_all(tmp_path)
    assert plan.folds == 2 and plan.options == {
        "recipe": ["a", "b"],
        "data_dir": "-x=y",
        "steps": 7,
        "holdout_fraction": 0.1,
        "skip_model_save": True,
        "hparams": '{"lr": 1}',
        "folds": 2,
        "test_envs": [],
    }


def test_a_format_3_plan_with_shared_seeds_keeps_them(data, tmp_path, said):
    recipe = f'n_trials = 1\nsteps = 1\n{ERM_RECIPE}[[rows]]\nalgorithm = "CORAL"\n'
    assert launch_recipe(recipe, data, tmp_path) == 0
    store_as_format_3(tmp_path / "sweep", ["--recipe", str(tmp_path / "mine.toml"), "--test_envs", "0"])
    said()
    assert launch_recipe(recipe, data, tmp_path, n_trials=2) == 0 and "About to launch 2 jobs" in said()
    assert [plan.shares_seeds for plan in plans.load_all(tmp_path / "sweep")] == [True, True]


@pytest.mark.parametrize("version", ["v1", "v2", "v3"])
def test_the_plans_of_every_release_open_whole(version, caplog):
    by_recipe = {plan.recipe: plan for plan in plans.load_all(FIXTURES / version / "sweep")}
    assert by_recipe["mine"].options == {"recipe": ["mine.toml"], "data_dir": "animals", "skip_model_save": True}
    assert by_recipe[None].options["n_hparams"] == 1 and by_recipe[None].options["single_test_envs"] is True
    (table,) = by_recipe["mine"].tables
    assert [row.setting.algorithm for row in table.rows] == ["VAUE", "ERM", "VAUE"] and table.data.sizes
    assert not by_recipe["mine"].shares_seeds and not caplog.messages


def test_the_plan_of_format_4_opens_whole_and_has_the_jobs_of_its_recipe(monkeypatch):
    monkeypatch.chdir(FIXTURES / "v4")
    (stored,) = plans.load_all(FIXTURES / "v4/planned")
    assert stored.options == {"recipe": ["mine.toml"], "data_dir": "../v1/animals", "folds": 3, "halving": False}
    planned = plan_of("mine.toml", data_dir="../v1/animals", folds=3)
    assert [job.args for job in stored.jobs] == [job.args for job in planned.jobs] and stored.shares_seeds
    assert [row.jobs for row in stored.tables[0].rows] == [row.jobs for row in planned.tables[0].rows]


def test_a_plan_of_format_4_keeps_its_grids_and_its_wording(monkeypatch):
    monkeypatch.chdir(FIXTURES / "v4")
    (stored,) = plans.load_all(FIXTURES / "v4/searched")
    planned = plan_of("searched/grid.toml", data_dir="../v1/animals", test_envs=[0])
    assert [(job.args, job.point) for job in stored.jobs] == [(job.args, job.point) for job in planned.jobs]
    (table,) = stored.tables
    method, control, *varied = table.rows
    assert [method.sample_of(stored.jobs[place]) for place in method.jobs] == [0, 1, 2, 3]
    assert (control.control_for, control.grid) == ("CORAL", {"lr": [0.001, 0.003]})
    assert [row.varied for row in varied] == [("freeze_bn", False), ("optimizer", "sgd")]
    assert table.wording.recipe_caption.label == "tab:animals"
    assert table.wording.quoted[0].figures == [(50, None), (60, None), (70, None), (60, None)]


def test_a_plan_with_an_option_of_the_wrong_type_is_skipped_with_a_warning(tmp_path, caplog):
    plan = plan_of("demo")
    plan.options["folds"] = "two"
    plans.save(plan, tmp_path)
    assert plans.load_all(tmp_path) == [] and "demo-" in caplog.text


def test_a_stored_plan_does_not_depend_on_the_order_of_sets(tmp_path):
    plans.save(plan_of("demo"), tmp_path)
    (stored,) = (tmp_path / "plans").iterdir()
    chosen = [row["setting"]["chosen"] for row in json.loads(stored.read_text())["tables"][0]["rows"]]
    assert max(map(len, chosen)) > 3 and chosen == [sorted(names) for names in chosen]
