"""A table holds the runs that were asked for, and states only what their records show."""

import csv
import json
import random
import re
import shutil

import pytest

import domainbed_ext
from domainbed_ext.reporting.collect import collect
from domainbed_ext.reporting.render import latex, text_formats
from domainbed_ext.reporting.tables.table import Report
from tests.support import layouts
from tests.support.helpers import TINY, command, compile_latex, launch, main_tables, make_folder, write_picture
from tests.support.written_runs import flat, write_row, write_run

QUICK = {"command_launcher": "in_process", "skip_confirmation": True, "skip_model_save": True}


def notes(sweep_dir):
    return "\n".join(main_tables(sweep_dir)[0].notes)


def test_one_target_of_a_recipe_has_no_average_and_later_launches_complete_its_table(tmp_path):
    root, sweep = layouts.build(tmp_path / "data", "PACS", "dassl"), tmp_path / "sweep"
    flags = QUICK | {"recipe": "cmcl_table2", "data_dir": root, "steps": 1, "n_trials": 1, "hparams": TINY}
    assert command("sweep", "launch", output_dir=sweep, test_envs="photo", algorithms="CMCL", **flags) == 0
    (table,) = collect(sweep).tables
    assert [bool(cell) for cell in table.rows[0].cells] == [False, False, True, False, False]
    assert table.rows[0].against_paper is None and "there is no average" in notes(sweep) and not table.commands
    assert command("sweep", "launch", output_dir=sweep, test_envs="sketch", algorithms="CORAL", **flags) == 0
    (table,) = collect(sweep).tables
    (line,) = table.commands
    assert "--test_envs" not in line and [row.label for row in table.rows[:2]] == ["CORAL", "CMCL"]
    assert command("sweep", "launch", output_dir=sweep, algorithms=["CORAL", "CMCL"], **flags) == 0
    (table,) = collect(sweep).tables
    assert all(all(row.cells) for row in table.rows[:2]) and table.rows[1].against_paper is not None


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
        return {
            text_formats.as_text(Report(0, 0, [table], [])).replace(str(sweep), "") for table in collect(sweep).tables
        }

    alone = set()
    for number, flags in enumerate(launches):
        flags |= QUICK | {"data_dir": data, "test_envs": chance.choice([0, 0, 1])}
        for sweep in (tmp_path / "mixed", tmp_path / f"alone{number}"):
            assert command("sweep", "launch", output_dir=sweep, **flags) == 0
        alone |= texts(tmp_path / f"alone{number}")
    assert texts(tmp_path / "mixed") == alone


def test_rows_say_their_draws_and_gradient_steps_where_those_differ(data, tmp_path):
    assert launch(data, tmp_path, steps=30, test_envs=0) == 0
    assert launch(data, tmp_path, steps=30, test_envs=0, algorithms="CMCL", n_hparams=2) == 0
    assert [row.label for row in main_tables(tmp_path)[0].rows] == ["ERM [1 sample]", "CMCL [2 samples]"]
    assert set(domainbed_ext.collect(tmp_path, rows=["CMCL [2 draws]"]).row) == {"CMCL [2 samples]"}
    assert re.search(r"Steps: 30 \(the default[^;]*; 30 \(14 gradient steps;", notes(tmp_path))


def test_a_typed_default_is_in_a_search_of_its_own_and_shares_the_first_draw(data, tmp_path, said):
    assert launch(data, tmp_path, test_envs=0, n_hparams=2) == 0
    assert launch(data, tmp_path, test_envs=0, n_hparams=2, hparams=TINY | {"lr": 1e-3}) == 0
    assert "About to launch 1 job" in said()
    assert {row.label: len(row.shown) for row in main_tables(tmp_path)[0].rows} == {
        "ERM (lr searched)": 2,
        "ERM (lr=0.001)": 2,
    }


@pytest.mark.parametrize(
    ("name", "layout", "flags", "expected"),
    [
        ("OfficeHome", "domainbed", {}, "a seeded split with 10% for validation, in place of the official one"),
        ("OfficeHome", "dassl", {}, "official split, tested on all of the target. "),
        ("VLCS", "dassl", {}, "tested on all of the target (Dassl tests on its test/ folder alone)"),
        ("miniDomainNet", "dassl", {}, "tested on the target's own test list"),
        ("PACS", "dassl", {"split": None, "uda_holdout_fraction": 0.5}, "tested on 40% of the target"),
    ],
)
def test_the_protocol_is_the_one_that_ran(name, layout, flags, expected, tmp_path):
    root = layouts.build(tmp_path / "data", name, layout)
    assert launch(root, tmp_path / "sweep", datasets=name, test_envs=0, **{"split": "official"} | flags) == 0
    assert expected in notes(tmp_path / "sweep")


def test_what_a_forks_records_do_not_show_is_unknown(tmp_path):
    for folder in write_row(tmp_path, 0.5):
        (folder / "results.jsonl").write_text((folder / "results.jsonl").read_text().replace('"resnet18": false, ', ""))
    assert "Data: unknown. Test images: unknown.\nBackbone: unknown. Precision: unknown." in notes(tmp_path)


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


def test_a_forks_setting_that_changed_within_a_search_is_not_taken_for_a_draw(tmp_path):
    for env, width in enumerate([1, 1, 2, 2]):
        for draw in range(3):
            write_run(tmp_path, [env], flat(0.5), hparams={"lr": 1 + draw, "width": width}, hparams_seed=draw)
    rows = main_tables(tmp_path)[0].rows
    assert {row.label: [bool(cell) for cell in row.cells] for row in rows} == {
        "ERM (width=1)": [True, True, False, False, False],
        "ERM (width=2)": [False, False, True, True, False],
    }
    assert "The samples differ in lr." in notes(tmp_path)


@pytest.mark.parametrize("hparams, has_tau", [({}, True), ({"align_min_side": 99}, False)])
def test_samples_are_not_said_to_differ_in_what_has_no_effect(data, tmp_path, hparams, has_tau):
    assert launch(data, tmp_path, algorithms=["VAUE"], test_envs=0, n_hparams=2, hparams=TINY | hparams) == 0
    (named,) = re.findall(r"The samples differ in (.*)\.", notes(tmp_path))
    assert "lr" in named and "resnet_dropout" not in named and ("tau" in named) == has_tau


def test_precisions_that_share_a_row_are_noted(data, tmp_path):
    for env, precision in enumerate(["bf16", "fp32"]):
        assert launch(data, tmp_path, test_envs=env, hparams=TINY | {"precision": precision}) == 0
    assert "Precision: bf16 and fp32." in notes(tmp_path) and "not all in the same precision" in notes(tmp_path)


@pytest.mark.parametrize("mixed, named", [(["CORAL", "ERM"], "ERM, CORAL"), (["CORAL", "ERM", "VAUE"], "each row")])
def test_rows_of_mixed_precision_share_one_warning(tmp_path, mixed, named):
    for algorithm in ("ERM", "CORAL", "VAUE"):
        for env, precision in enumerate(["fp32", "bf16" if algorithm in mixed else "fp32"]):
            write_run(tmp_path, [env], flat(0.5), {"precision": precision}, algorithm=algorithm)
    assert re.findall("the runs of (.*) were not all in the same precision", notes(tmp_path)) == [named]


def test_target_images_that_a_source_has_are_counted(tmp_path, said):
    root = make_folder(tmp_path / "data", ["b", "c"])
    shutil.copytree(root / "b", root / "a")
    assert launch(root, tmp_path / "sweep") == 0
    assert "12 of the target a's 12 test images are in a source" in notes(tmp_path / "sweep")
    assert "target c's" not in notes(tmp_path / "sweep")
    said()
    assert command("inspect_data", dataset="ImageFolder", data_dir=root, output_dir=tmp_path, hparams=TINY) == 0
    assert "15 of the target a's 15 test images are in a source" in said()


def test_classes_that_no_source_has_and_the_test_sizes_stand_under_the_table(tmp_path):
    root = make_folder(tmp_path / "data")
    (root / "art" / "dog").rename(root / "art" / "dogs")
    write_picture(root / "video" / "cat" / "only.png")
    assert launch(root, tmp_path / "sweep") == 0
    assert "the target art has classes that no source trains on: dogs." in notes(tmp_path / "sweep")
    assert "Test images: 12 of art, 12 of photo, 12 of sketch, 1 of video." in notes(tmp_path / "sweep")


def test_a_plans_lines_add_up_and_name_the_backbones_and_the_quoted_rows(tmp_path, said):
    assert (
        command(
            "sweep",
            "launch",
            recipe="vaue_table2",
            output_dir=tmp_path,
            command_launcher="dummy",
            skip_confirmation=True,
        )
        == 0
    )
    output = said()
    lines = re.findall(r"PACS, (resnet\d+).* = (\d+) jobs", output)
    assert sum(int(count) for _, count in lines) == 96 and "96 jobs: 96 not started" in output
    assert [name for name, _ in lines] == ["resnet18"] * 4 + ["resnet50"] * 4 and output.count("only quoted") == 2


def test_runs_that_may_have_failed_to_train_are_a_list(tmp_path):
    write_row(tmp_path, 0.5, algorithm="VAUE")
    for env in (0, 1):
        write_run(tmp_path, [env], [([0.1] * 4, [0.1] * 4)])
    report = collect(tmp_path)
    assert (
        text_formats.as_text(report).count("\n  - ERM (target")
        == text_formats.as_markdown(report).count("\n  - ERM (target")
        == 4
    )
    (tmp_path / "results.tex").write_text(latex.as_latex(report))
    assert latex.as_latex(report).count(r"\item ERM (target") == 4 and compile_latex(tmp_path / "results.tex")


def test_control_characters_in_names_stay_text(tmp_path, said):
    root = make_folder(tmp_path / "data", ["two\nlines", "b", "c"], ["\x1b[2Jcat", "dog"])
    odd = write_picture(root / "b/dog/one\rtwo.png")
    assert launch(root, tmp_path / "sweep", test_envs="two\nlines") == 0
    (run,) = (tmp_path / "sweep").glob("*/model_best.pkl")
    assert command("predict", model=run, images=root / "b", output=tmp_path / "out.csv") == 0
    assert command("evaluate", model=run, images=root) == command("collect_results", input_dir=tmp_path / "sweep") == 0
    assert command("inspect_data", dataset="ImageFolder", data_dir=root, output_dir=tmp_path, hparams=TINY) == 0
    output = said() + run.with_name("out.txt").read_text()
    assert "\x1b" not in output and "two\nlines" not in output and r"\x1b[2Jcat" in output
    assert r"of two\nlines" in " ".join(main_tables(tmp_path / "sweep")[0].notes)
    with (tmp_path / "out.csv").open(newline="") as file:
        rows = list(csv.reader(file))
    assert len(rows) == 12 and rows[-1][0] == str(odd)
    assert command("predict", model=run, images=tmp_path / "out.csv", output=tmp_path / "again.csv") == 0
