"""What short runs need: no scoring of the first step, and intervals for a table of one trial."""

import base64
import json
import math

import numpy as np
import pytest

from domainbed_ext import algorithms
from domainbed_ext.reporting import image_intervals
from domainbed_ext.sweeping import planner
from domainbed_ext.sweeping.jobs import in_launch_order
from domainbed_ext.sweeping.request import Request
from tests.helpers import TINY, assert_same_weights, command, launch, main_tables, records, run_folders, train, weights


def test_the_first_step_need_not_be_scored(data, tmp_path, said):
    assert train(data, tmp_path / "usual") == train(data, tmp_path / "short", hparams={"score_first_step": False}) == 0
    assert [[r["step"] for r in records(tmp_path / name)] for name in ("usual", "short")] == [[0, 2, 4], [2, 4]]
    assert_same_weights(weights(tmp_path / "usual"), weights(tmp_path / "short"))
    assert train(data, tmp_path / "short") == 0 and "already done" in said()
    assert train(data, tmp_path / "one", steps=1, hparams={"score_first_step": False}) == 0


def test_pacs_cpu_gives_each_row_a_thousand_gradient_steps_and_finishes_a_target_before_the_next():
    (plan,), _ = planner.make_plans(Request.of({"recipe": ["pacs_cpu"], "data_dir": "data"}))
    cycle = {"variant": "cmcl", "n_a": 1, "n_b": 8, "n_c": 6}
    assert {algorithms.get_algorithm_class(j.args.algorithm).gradient_steps(j.steps, cycle) for j in plan.jobs} == {
        1000
    }
    assert [job.args.test_envs for job in in_launch_order(plan.jobs)] == [[env] for env in range(4) for _ in range(3)]


def test_one_trial_gets_an_interval_over_the_targets_images(data, tmp_path, said):
    assert launch(data, tmp_path, algorithms=["ERM", "CORAL"], hparams=TINY | {"lr": 1e-4}) == 0
    (table,) = main_tables(tmp_path)
    found, variances = table.rows[1].against_control, []
    for env in range(3):
        correct = []
        for row in table.rows:
            choice = row.rankings[env][0][0]
            (record,) = (r for r in records(choice.run.folder) if r["step"] == choice.step)
            correct.append(np.unpackbits(np.frombuffer(base64.b64decode(record[f"env{env}_in_answers"]), "u1"))[:12])
            assert correct[-1].mean() == pytest.approx(choice.test)
        gained, lost = (correct[1] > correct[0]).sum() + 0.5, (correct[1] < correct[0]).sum() + 0.5
        variances.append((gained + lost - (gained - lost) ** 2 / 14) / 14**2)
        assert found.by_target[env] == pytest.approx(
            (100 * (gained - lost) / 12, 196 * variances[-1] ** 0.5, True), 1e-4
        )
    assert found.margin is None and found.image_margin == pytest.approx(196 * math.sqrt(sum(variances)) / 3, 1e-4)
    assert command("collect_results", input_dir=tmp_path) == 0
    output = said()
    assert ", images only)" in output and "leaves out the seed's share" in output and "paired by image" in output

    for folder in run_folders(tmp_path):  # as earlier releases wrote them
        lines = [{key: value for key, value in r.items() if "answers" not in key} for r in records(folder)]
        (folder / "results.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    assert command("collect_results", input_dir=tmp_path) == 0 and "unpaired" in said()


def test_the_paired_interval_covers_the_true_difference():
    gained, lost, _ = np.random.default_rng(0).multinomial(300, [0.07, 0.04, 0.89], 4000).T
    margins = 1.96 * np.sqrt(image_intervals._paired_variance((gained - lost) / 300, gained + lost, 300))
    assert (np.abs((gained - lost) / 300 - 0.03) <= margins).mean() == pytest.approx(0.95, abs=0.015)


def test_a_table_says_how_swad_differs_from_its_authors_code(data, tmp_path):
    assert launch(data, tmp_path, algorithms="SWAD", test_envs=0) == 0
    assert any("authors' code" in note for note in main_tables(tmp_path)[0].notes)
