"""The rows of a trial share their seed."""

import torch

from domainbed_ext import algorithms
from domainbed_ext.utils.seeding import seed_hash
from tests.support.helpers import ROOT, assert_same_weights, main_tables, records, run_folders, weights
from tests.sweeping.support import launch_recipe, plan_of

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


def test_a_method_that_equals_erm_ties_with_its_control_exactly(data, tmp_path, own_registries):
    algorithms.register_algorithm(Copy)
    assert launch_recipe(RECIPE, data, tmp_path) == 0
    control, method = main_tables(tmp_path / "sweep")[0].rows
    assert (method.against_control.mean, method.against_control.margin) == (0, 0)
    for trial in range(2):
        assert_same_weights(*(weights(row.folders(0)[trial]) for row in (control, method)))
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
