"""Runs that differ in a setting or in their search are different rows, with labels that say how."""

import re
import shutil

import pytest

import domainbed_ext
from domainbed_ext import algorithms
from domainbed_ext.hparam import Hparam, log_uniform, one_of
from domainbed_ext.reporting.collect import build_report
from tests.reporting.helpers import first_table, means, notes
from tests.support.helpers import TINY, command, launch, main_tables
from tests.support.written_runs import flat, write_row, write_run


def test_differing_settings_are_separate_labelled_rows_and_protocols_never_share_a_table(tmp_path, said):
    write_row(tmp_path, 0.1)
    write_row(tmp_path, 0.2, steps=2)
    write_row(tmp_path, 0.3, hparams={"resnet18": True})
    write_row(tmp_path, 0.4, holdout_fraction=0.5)
    write_row(tmp_path, 0.5, info={}, hparams={"split": "official"})
    rows = first_table(tmp_path).rows
    assert {row.label: means(row)[-1] for row in rows} == {
        "ERM (1 step, resnet50.tv_in1k)": 10,
        "ERM (2 steps, resnet50.tv_in1k)": 20,
        "ERM (1 step, resnet18.tv_in1k)": 30,
        "ERM (holdout_fraction=0.5, 1 step, resnet50.tv_in1k)": 40,
    }
    official = [table for table in build_report(tmp_path).tables if table.protocol == "official" and table.rows]
    assert [means(table.rows[0])[-1] for table in official] == [50, 50]
    assert command("collect_results", input_dir=tmp_path) == 0
    output = said()
    assert "different backbones" in output and "2 (the default is 5,001)" in output and "official split" in output
    assert "launch without --single_test_envs" in output and " X " not in output


def test_rows_say_their_samples_and_gradient_steps_where_those_differ(data, tmp_path):
    assert launch(data, tmp_path, steps=30, test_envs=0) == 0
    assert launch(data, tmp_path, steps=30, test_envs=0, algorithms="CMCL", n_hparams=2) == 0
    assert [row.label for row in main_tables(tmp_path)[0].rows] == ["ERM [1 sample]", "CMCL [2 samples]"]
    assert set(domainbed_ext.collect(tmp_path, rows=["CMCL [2 samples]"]).row) == {"CMCL [2 samples]"}
    assert re.search(r"Steps: 30 \(the default[^;]*; 30 \(14 gradient steps;", notes(tmp_path))


def test_a_typed_default_is_in_a_search_of_its_own_and_shares_the_first_sample(data, tmp_path, said):
    assert launch(data, tmp_path, test_envs=0, n_hparams=2) == 0
    assert launch(data, tmp_path, test_envs=0, n_hparams=2, hparams=TINY | {"lr": 1e-3}) == 0
    assert "About to launch 1 job" in said()
    assert {row.label: len(row.ranked_runs) for row in main_tables(tmp_path)[0].rows} == {
        "ERM (lr searched)": 2,
        "ERM (lr=0.001)": 2,
    }


def test_a_forks_own_settings_make_rows_of_their_own(tmp_path):
    for number, (arch, mixup) in enumerate([("vit", 0.1), ("vit", 0.2), ("swin", 0.1)]):
        for env in range(4):
            write_run(
                tmp_path, [env], flat(number / 10), hparams={"arch": arch}, mixup=mixup, run_name=f"{number}{env}"
            )
    (table,) = main_tables(tmp_path)
    assert {row.label: round(row.cells[-1].mean) for row in table.rows} == {
        "ERM (arch=vit, mixup=0.1, unknown (arch=vit))": 0,
        "ERM (arch=vit, mixup=0.2, unknown (arch=vit))": 10,
        "ERM (arch=swin, mixup=0.1, unknown (arch=swin))": 20,
    }
    assert "and not compared: run_name" in notes(tmp_path)


def test_a_forks_setting_that_changed_within_a_search_is_not_taken_for_a_sample(tmp_path):
    for env, width in enumerate([1, 1, 2, 2]):
        for sample in range(3):
            write_run(tmp_path, [env], flat(0.5), hparams={"lr": 1 + sample, "width": width}, hparams_seed=sample)
    rows = main_tables(tmp_path)[0].rows
    assert {row.label: [bool(cell) for cell in row.cells] for row in rows} == {
        "ERM (width=1)": [True, True, False, False, False],
        "ERM (width=2)": [False, False, True, True, False],
    }
    assert "The samples differ in lr." in notes(tmp_path)


@pytest.mark.parametrize("with_plans", [True, False])
def test_another_search_range_is_another_row(with_plans, data, tmp_path, own_registries):
    def searched(draw, samples):
        class Ranged(algorithms.ERM):
            @classmethod
            def hparam_space(cls, context):
                return super().hparam_space(context) | {"gain": Hparam(1.0, draw)}

        algorithms.register_algorithm(Ranged)
        assert launch(data, tmp_path, algorithms="Ranged", n_hparams=samples, test_envs=0, steps=1) == 0

    searched(log_uniform(-2, -1), 4)
    if not with_plans:  # as after an earlier release
        shutil.rmtree(tmp_path / "plans")
    searched(one_of(5.0, 6.0), 3)
    rows = {row.label: sorted(run.header.hparams["gain"] for run in row.runs) for row in main_tables(tmp_path)[0].rows}
    latest = rows.pop("Ranged (the latest search) [3 samples]")
    ((label, earlier),) = rows.items()
    assert label.startswith("Ranged (search ") and not build_report(tmp_path).left_out
    assert (latest[0], min(latest[1:]) >= 5, earlier[-1], len(earlier)) == (1, True, 1, 4)


def test_a_value_that_was_searched_is_labelled_so(data, tmp_path):
    for typed in ({}, {"lr": 0.01}):
        assert launch(data, tmp_path, n_hparams=2, test_envs=0, steps=1, hparams=TINY | typed) == 0
    assert {row.label for row in main_tables(tmp_path)[0].rows} == {"ERM (lr searched)", "ERM (lr=0.01)"}
