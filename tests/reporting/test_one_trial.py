"""What short runs need: no scoring of the first step, and no interval in a table of one trial."""

import pytest

from domainbed_ext import algorithms
from domainbed_ext.sweeping.jobs import in_launch_order
from domainbed_ext.sweeping.planning import planner
from domainbed_ext.sweeping.planning.request import Request
from tests.support.helpers import TINY, assert_same_weights, command, launch, main_tables, records, train, weights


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


def test_one_trial_gets_a_difference_and_no_interval(data, tmp_path, said):
    assert launch(data, tmp_path, algorithms=["ERM", "CORAL"], hparams=TINY | {"lr": 1e-4}) == 0
    (table,) = main_tables(tmp_path)
    control, method = table.rows
    assert method.against_control.mean == pytest.approx(method.cells[-1].mean - control.cells[-1].mean)
    said()
    assert command("collect_results", input_dir=tmp_path, baseline="ERM") == 0
    output = said()
    assert "(one trial)" in output and " to +" not in output and "95%" not in output


def test_a_table_says_how_swad_differs_from_its_authors_code(data, tmp_path):
    assert launch(data, tmp_path, algorithms="SWAD", test_envs=0) == 0
    assert any("authors' code" in note for note in main_tables(tmp_path)[0].notes)
