"""A recipe's table holds the runs that its launches asked for."""

import json
import random
from dataclasses import replace

import pytest

from domainbed_ext import algorithms
from domainbed_ext.reporting.collect import build_report
from domainbed_ext.reporting.render.text import as_text
from domainbed_ext.reporting.tables.presentation import Presentation
from domainbed_ext.sweeping.jobs import in_launch_order
from domainbed_ext.sweeping.planning.planner import make_plans
from domainbed_ext.sweeping.planning.request import Request
from tests.reporting.helpers import QUICK, copy_of_results, notes, write_planned_runs
from tests.support import layouts
from tests.support.helpers import TINY, command, run_folders


def test_one_target_of_a_recipe_has_no_average_and_later_launches_complete_its_table(tmp_path):
    root, sweep = layouts.build(tmp_path / "data", "PACS", "dassl"), tmp_path / "sweep"
    flags = QUICK | {"recipe": "cmcl_table2", "data_dir": root, "steps": 1, "n_trials": 1, "hparams": TINY}
    assert command("sweep", "launch", output_dir=sweep, test_envs="photo", algorithms="CMCL", **flags) == 0
    (table,) = build_report(sweep).tables
    assert [bool(cell) for cell in table.rows[0].cells] == [False, False, True, False, False]
    assert table.rows[0].against_paper is None and "there is no average" in notes(sweep) and not table.commands
    assert command("sweep", "launch", output_dir=sweep, test_envs="sketch", algorithms="CORAL", **flags) == 0
    (table,) = build_report(sweep).tables
    (line,) = table.commands
    assert "--test_envs" not in line and [row.label for row in table.rows[:2]] == ["CORAL", "CMCL"]
    assert command("sweep", "launch", output_dir=sweep, algorithms=["CORAL", "CMCL"], **flags) == 0
    (table,) = build_report(sweep).tables
    assert all(all(row.cells) for row in table.rows[:2]) and table.rows[1].against_paper is not None


def test_a_launch_whose_missing_runs_another_covers_has_no_command_of_its_own(tmp_path):
    def commands_after(**options):
        write_planned_runs("cmcl_table2", tmp_path, lambda args: 0.5 if args.test_envs == [0] else None, **options)
        return build_report(tmp_path).tables[0].commands

    commands_after(test_envs=["1"])
    assert len(commands_after(test_envs=["2"])) == 2
    commands_after()
    (line,) = commands_after(test_envs=["3"])
    assert "--test_envs" not in line


def write_recipe(path, random_state):
    rows = random_state.sample(
        ['algorithm = "ERM"', 'algorithm = "CORAL"', 'algorithm = "ERM"\nlabel = "slow"\nhparams = { lr = 1e-4 }'], 2
    )
    hparams = "".join(f"{name} = {json.dumps(value)}\n" for name, value in TINY.items())
    top = f"steps = 2\nn_trials = {random_state.randint(1, 2)}\nn_hparams = {random_state.randint(1, 2)}\n"
    path.write_text(
        f'{top}[hparams]\n{hparams}[[tables]]\ndataset = "ImageFolder"\n'
        + "".join(f"[[rows]]\n{row}\n" for row in rows)
    )
    return path


@pytest.mark.parametrize("seed", range(4))
def test_in_any_mixture_of_launches_each_table_is_that_of_its_launch_alone(seed, data, tmp_path):
    chance = random.Random(seed)
    launches = [{"recipe": write_recipe(tmp_path / f"r{n}.toml", chance)} for n in range(2)]
    search = {"datasets": "ImageFolder", "algorithms": ["ERM", "CORAL"], "steps": 2, "hparams": TINY, "n_trials": 1}
    launches.append(search | {"n_hparams": chance.randint(1, 3)})
    chance.shuffle(launches)

    def texts(sweep):
        report = build_report(sweep)
        blocks = (as_text(replace(report, tables=[table])).partition("--------")[2] for table in report.tables)
        return {block.replace(str(sweep), "") for block in blocks}

    alone = set()
    for number, flags in enumerate(launches):
        flags |= QUICK | {"data_dir": data, "test_envs": chance.choice([0, 0, 1])}
        for sweep in (tmp_path / "mixed", tmp_path / f"alone{number}"):
            assert command("sweep", "launch", output_dir=sweep, **flags) == 0
        alone |= texts(tmp_path / f"alone{number}")
    assert texts(tmp_path / "mixed") == alone


def test_pacs_cpu_gives_each_row_a_thousand_gradient_steps_and_finishes_a_target_before_the_next():
    (plan,), _ = make_plans(Request.of({"recipe": ["pacs_cpu"], "data_dir": "data"}))
    cycle = {"variant": "cmcl", "n_a": 1, "n_b": 8, "n_c": 6}
    assert {algorithms.get_algorithm_class(j.args.algorithm).gradient_steps(j.steps, cycle) for j in plan.jobs} == {
        1000
    }
    assert [job.args.test_envs for job in in_launch_order(plan.jobs)] == [[env] for env in range(4) for _ in range(3)]


def test_a_replayed_halving_is_compared_with_the_paper_by_its_own_average(tmp_path):
    sweep = copy_of_results("pacs_soups", tmp_path)
    for path in (sweep / "plans").glob("*.json"):
        plan = json.loads(path.read_text())
        plan["tables"][0]["quoted"] = "pacs_resnet18"
        for row in plan["tables"][0]["rows"]:
            row["quoted_as"] = "VAUE"
        path.write_text(json.dumps(plan))
    rows = {row.name: row for row in build_report(sweep, presentation=Presentation(replay_halving=True)).tables[0].rows}
    halved, quoted = rows["VAUE, halved"], rows["VAUE (quoted)"]
    assert halved.against_paper == halved.cells[-1].mean - quoted.cells[-1].mean != rows["VAUE"].against_paper


def test_of_two_runs_that_differ_only_in_their_seed_the_latest_counts_and_the_other_is_named(data, tmp_path):
    recipe, sweep, folders = tmp_path / "mine.toml", tmp_path / "sweep", []
    for version in (4, 3):
        recipe.write_text(
            f'format_version = {version}\n[[tables]]\ndataset = "ImageFolder"\n[[rows]]\nalgorithm = "CORAL"'
        )
        flags = QUICK | {"data_dir": data, "hparams": TINY, "steps": 1, "n_trials": 1, "test_envs": 0}
        assert command("sweep", "launch", recipe=recipe, output_dir=sweep, **flags) == 0
        folders += [folder for folder in run_folders(sweep) if folder not in folders]
    report, (earlier, latest) = build_report(sweep), folders
    assert report.tables[0].rows[0].folders(0) == [latest]
    assert [run.folder for run in report.left_out] == [earlier.name]
