"""A method and its control differ in the method alone: they share a seed, and the settings are those that were asked."""

import json
import shutil

import pytest
import torch

from domainbed_ext import algorithms, hparams_registry
from domainbed_ext.run_config import RunConfig
from domainbed_ext.seeding import seed_hash
from domainbed_ext.sweeping import recipes
from domainbed_ext.sweeping.planner import make_plans
from domainbed_ext.sweeping.request import Request
from tests.helpers import (
    ROOT,
    TINY,
    assert_same_weights,
    command,
    interrupted_after,
    main_tables,
    records,
    run_folders,
    train,
    untimed,
    weights,
)

RECIPE = """
n_trials = 2
steps = 6
[[tables]]
dataset = "ImageFolder"
[[rows]]
control_for = "Copy"
[[rows]]
algorithm = "Copy"
"""


class Copy(algorithms.ERM):
    def step(self, stage, x, y, sizes):
        loss = torch.nn.functional.cross_entropy(self.network(x), y)
        algorithms.descend(loss, self.optimizer)
        return {"loss": loss.detach()}


def launch_recipe(text, data, home):
    (home / "mine.toml").write_text(text)
    flags = {"hparams": TINY, "test_envs": 0, "skip_confirmation": True, "command_launcher": "in_process"}
    return command("sweep", "launch", recipe=home / "mine.toml", data_dir=data, output_dir=home / "sweep", **flags)


def plan_of(recipe, **flags):
    (plan,), _ = make_plans(Request.of({"recipe": [str(recipe)], "data_dir": "data"} | flags))
    return plan


def hparams_by_row(plan):
    return {row.label: RunConfig.of(plan.jobs[row.jobs[0]].args).hparams for row in plan.tables[0].rows}


def test_a_method_that_equals_erm_ties_with_its_control_exactly(data, tmp_path, own_registries):
    algorithms.register_algorithm(Copy)
    assert launch_recipe(RECIPE, data, tmp_path) == 0
    control, method = main_tables(tmp_path / "sweep")[0].rows
    assert (method.against_control.mean, method.against_control.margin) == (0, 0)
    for trial in range(2):
        assert_same_weights(*(weights(row.rankings[0][trial][0].run.folder) for row in (control, method)))
    assert len({run.header.args.seed for run in method.runs}) == 2


def test_a_stored_sweep_keeps_its_seeds_when_its_recipe_takes_the_new_format(data, tmp_path, own_registries, said):
    algorithms.register_algorithm(Copy)
    assert launch_recipe(f"format_version = 3\n{RECIPE}", data, tmp_path) == 0
    assert launch_recipe(f"format_version = 4\n{RECIPE}".replace("n_trials = 2", "n_trials = 3"), data, tmp_path) == 0
    output = said()
    assert "About to launch 2 jobs" in output and "keeps those seeds" in output
    for args in (records(folder)[0]["args"] for folder in run_folders(tmp_path / "sweep")):
        assert args["seed"] == seed_hash("ImageFolder", args["algorithm"], [0], 0, args["trial_seed"])


def test_format_4_gives_every_row_the_seed_that_domainbed_gives_erm():
    plan = plan_of(ROOT / "tests/fixtures/v4/mine.toml", data_dir=str(ROOT / "tests/fixtures/v1/animals"))
    assert len({job.args.algorithm for job in plan.jobs}) > 1
    assert all(job.args.seed == seed_hash("ImageFolder", "ERM", job.args.test_envs, 0, 0) for job in plan.jobs)


@pytest.mark.parametrize("name", recipes.builtin_names())
def test_a_built_in_recipe_shares_seeds_and_does_not_score_the_training_splits(name):
    recipe = recipes.load(name)
    assert recipe.shares_seeds and recipe.hparams["score_train_splits"] is False


def test_digits4_has_the_rows_and_settings_of_cmcls_first_table(tmp_path):
    for domain in ("mnist", "mnist_m", "svhn", "syn_drawn"):
        (tmp_path / domain).mkdir()
    ours, papers = (plan_of(name, data_dir=str(tmp_path)).tables[0].rows for name in ("digits4", "cmcl_table1"))
    assert [(row.label, row.setting.values) for row in ours] == [(row.label, row.setting.values) for row in papers]
    assert [row.setting.values["steps"] for row in ours] == [5001, 5001, 28_000, 60_000]


@pytest.mark.parametrize(
    ("flags", "warms_up"),
    [
        ({}, False),
        ({"steps": 200}, True),
        ({"hparams": '{"n_outer": 10}'}, True),
        ({"steps": 70_000}, False),
        ({"steps": 200, "hparams": '{"ema_warmup": false}'}, False),
    ],
)
def test_a_shortened_papers_recipe_warms_its_averages_up(flags, warms_up):
    plan = plan_of("cmcl_table1", **flags)
    found = {label: hparams["ema_warmup"] for label, hparams in hparams_by_row(plan).items()}
    assert found == {"ERM": False, "CORAL": False, "ERM matched to CMCL": warms_up, "CMCL": warms_up}
    assert any("warm-up" in text for text in plan.tables[0].departures) == warms_up


@pytest.mark.parametrize(
    ("given", "rate"),
    [
        ({}, 0.02),
        ({"head_lr": 1e-5}, 1e-5),
        ({"head_lr": 0.3}, 0.3),
        ({"head_lr": 1e-5, "head_lr_follows_lr": True}, 1e-5),
    ],
)
def test_a_head_lr_that_is_given_is_used_on_a_partly_frozen_backbone(given, rate):
    given = TINY | {"train_last_blocks": 1, "lr": 0.02} | given
    resolved = hparams_registry.resolve("CMCL", "ImageFolder", 0, 0, given)
    for hparams in [resolved] if "head_lr_follows_lr" in given else [resolved, given]:
        assert algorithms.CMCL((3, 16, 16), 3, 2, hparams).head_optimizer.param_groups[0]["lr"] == rate


def as_release_3_stored_it(folder):
    """For a run that was told not to divide Eq. 16, which is what that release did unasked."""

    def strip(fields):
        typed = json.loads(fields["args"]["hparams"])
        del typed["divide_moment_loss"], fields["hparams"]["divide_moment_loss"]
        fields["args"]["hparams"], fields["run"]["package_version"] = json.dumps(typed), "0.3.0"
        fields["run"]["chosen"].remove("divide_moment_loss")
        return fields

    stripped = "".join(json.dumps(strip(record), sort_keys=True) + "\n" for record in records(folder))
    (folder / "results.jsonl").write_text(stripped)


def test_a_run_that_began_before_eq_16_was_divided_resumes_as_it_began(data, tmp_path):
    hparams = {"optimizer": "sgd", "lr": 0.05, "lambda_mean": 5.0, "n_b": 1, "n_c": 1}
    flags = {"algorithm": "CMCL", "steps": 8, "checkpoint_freq": 3}
    assert train(data, tmp_path / "whole", **flags, hparams=hparams | {"divide_moment_loss": False}) == 0
    assert train(data, tmp_path / "today", **flags, hparams=hparams) == 0
    with interrupted_after(5):
        assert train(data, tmp_path / "run", **flags, hparams=hparams | {"divide_moment_loss": False}) == 1
    as_release_3_stored_it(tmp_path / "run")
    shutil.copytree(tmp_path / "run", tmp_path / "other")
    assert train(data, tmp_path / "run", **flags, hparams=hparams) == 0
    whole, resumed, today = ([r["loss"] for r in untimed(tmp_path / name)] for name in ("whole", "run", "today"))
    assert resumed == whole != today
    assert train(data, tmp_path / "other", **flags, hparams=hparams | {"divide_moment_loss": True}) == 2
