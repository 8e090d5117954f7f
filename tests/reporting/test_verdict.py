"""The recipe that chooses a method, and the end of its table."""

import json
import shlex

import pytest

from domainbed_ext import algorithms
from domainbed_ext.runs import selection
from domainbed_ext.runs.storage.run_folder import read_records
from domainbed_ext.sweeping.planning.planner import make_plans
from domainbed_ext.sweeping.planning.request import Request
from domainbed_ext.training.start.config import RunConfig
from tests.reporting.helpers import launch_two_rows
from tests.support.helpers import TINY, command, compile_latex, main_tables, make_folder, records, run_folders, train

TWO_ROWS = """format_version = 2
recommend = true
steps = 1
[[tables]]
[[rows]]
algorithm = "ERM"
[[rows]]
algorithm = "CORAL"
"""


def launch_on_folders(recipe, data, output, **flags):
    flags |= {"datasets": "ImageFolder", "hparams": TINY, "skip_confirmation": True, "command_launcher": "in_process"}
    return command("sweep", "launch", recipe=recipe, data_dir=data, output_dir=output, **flags)


@pytest.mark.parametrize(("per_class", "batch_size", "steps"), [(5, 16, 100), (25, 2, 120)])
def test_the_length_fits_the_data_and_is_the_same_for_every_row(per_class, batch_size, steps, tmp_path):
    flags = {
        "recipe": ["compare"],
        "datasets": ["ImageFolder"],
        "data_dir": str(make_folder(tmp_path, per_class=per_class)),
    }
    (plan,), _ = make_plans(Request.of(flags | {"hparams": json.dumps(TINY | {"batch_size": batch_size})}))
    assert len(plan.jobs) == 36
    for job in plan.jobs:
        config = RunConfig.of(job.args)
        hparams, length = config.hparams, config.steps
        assert algorithms.get_algorithm_class(job.args.algorithm).gradient_steps(length, hparams) == steps
        assert hparams["train_last_blocks"] is None  # the ConvNet has no pretrained weights to freeze


def test_the_table_ends_with_the_command_that_trains_its_choice_on_all_domains(data, tmp_path, said):
    sweep = tmp_path / "my compare"
    assert launch_on_folders("compare", data, sweep, steps=2, n_trials=1) == 0
    (table,) = main_tables(sweep)
    assert not table.verdict.commands and not any(row.optimistic for row in table.rows)
    assert launch_on_folders("compare", data, sweep, steps=2, n_trials=2) == 0
    said()
    assert command("collect_results", input_dir=sweep, latex=True, markdown=True, html=True, csv=True) == 0
    (table,) = main_tables(sweep)
    (chosen,) = [row for row in table.rows if row.optimistic]
    assert chosen.cells[-1].mean == max(row.cells[-1].mean for row in table.rows)
    for suffix in ("tex", "md", "html", "csv"):
        text = (sweep / f"results.{suffix}").read_text()
        assert "optimistic" in text and "on all domains" in text
    assert command("train", *shlex.split(table.verdict.commands[0])[3:]) == 0
    final, compared = records(tmp_path / "my compare_final")[-1], records(chosen.ranked_runs[0].folder)[-1]
    assert final["args"]["test_envs"] == [] and (final["hparams"], final["step"]) == (
        compared["hparams"],
        compared["step"],
    )
    compile_latex(sweep / "results.tex")


@pytest.fixture(scope="module")
def two_rows(data, tmp_path_factory):
    home = tmp_path_factory.mktemp("two_rows")
    (home / "two.toml").write_text(TWO_ROWS)
    assert launch_on_folders(home / "two.toml", data, home / "sweep", keep_models="none") == 0
    return home / "sweep"


@pytest.mark.parametrize(
    ("gains", "message"),
    [
        ([0.20, 0.25, 0.22], "CORAL beats ERM"),
        ([0.30, -0.1, 0.22], "No difference between rows is beyond the noise"),
        ([0.05, 0.05, 0.05], "No difference between rows is beyond the noise"),  # under one image of twelve
    ],
)
def test_a_difference_counts_only_beyond_the_noise(gains, message, two_rows):
    for run in run_folders(two_rows):
        (record,) = records(run)
        args = record["args"]
        gain = gains[args["trial_seed"]] * (args["algorithm"] == "CORAL")
        record[f"env{args['test_envs'][0]}_in_acc"] = 0.5 + gain
        (run / "results.jsonl").write_text(json.dumps(record, sort_keys=True) + "\n")
    (table,) = main_tables(two_rows)
    assert message in table.verdict.text and [row.optimistic for row in table.rows] == [False, True]


def test_with_two_domains_the_methods_that_need_two_sources_are_left_out(tmp_path):
    data = make_folder(tmp_path / "data", ("a", "b"))
    assert launch_on_folders("compare", data, tmp_path / "sweep", steps=1, n_trials=2) == 0
    (table,) = main_tables(tmp_path / "sweep")
    assert [row.label for row in table.rows if row.runs] == ["ERM with averaging", "CORAL"]
    assert "provisional" not in table.verdict.text and "on all domains" in table.verdict.text


def test_a_tiny_site_is_named_and_does_not_decide_the_recommendation(tmp_path, said):
    data = make_folder(tmp_path / "data", ("a", "b"), per_class=20)
    make_folder(data, ["tiny"], per_class=2)
    sweep = launch_two_rows(tmp_path, data, "recommend = true", 'algorithm = "CORAL"')
    assert "few validation images of tiny (1) count as a whole domain" in said()
    for run in run_folders(sweep):
        (record,) = records(run)
        (target,), coral = record["args"]["test_envs"], record["args"]["algorithm"] == "CORAL"
        record[f"env{target}_in_acc"] = float(coral) if target == 2 else 0.9 - 0.1 * coral
        (run / "results.jsonl").write_text(json.dumps(record, sort_keys=True) + "\n")
    (table,) = main_tables(sweep)
    assert table.rows[1].cells[-1].mean > table.rows[0].cells[-1].mean
    assert "tiny (5) are left out of this choice" in table.verdict.text and "To train ERM" in table.verdict.text
    assert "few test images of tiny (5)" in table.notes_text

    assert train(data, tmp_path / "pooled", hparams={"validation": "pooled"}) == 0
    assert selection.few_validation_images(read_records(tmp_path / "pooled")[0]) is None


def test_with_a_handful_of_images_in_all_nothing_is_recommended(tmp_path):
    data = make_folder(tmp_path / "data", ("a", "b"), per_class=2)
    (table,) = main_tables(launch_two_rows(tmp_path, data, "recommend = true", 'algorithm = "CORAL"'))
    assert "too few to recommend" in table.verdict.text and not table.verdict.commands
