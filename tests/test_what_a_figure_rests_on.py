"""No verdict comes from a handful of images, and no cell from another search than its label says."""

import json
import shutil

import pytest

from domainbed_ext import algorithms
from domainbed_ext.hparam import Hparam, log_uniform, one_of
from domainbed_ext.reporting import figures
from domainbed_ext.reporting.collecting import collect
from domainbed_ext.runs import selection
from domainbed_ext.runs.folder import read_records
from tests.helpers import (
    TINY,
    command,
    launch,
    main_tables,
    make_folder,
    records,
    run_folders,
    spawn,
    sweep_flags,
    train,
)

RECIPE = (
    'steps = 1\nn_trials = 2\n{top}\n[[tables]]\ndataset = "ImageFolder"\n[[rows]]\nalgorithm = "ERM"\n[[rows]]\n{row}'
)


def launch_recipe(home, data, top, row, **flags):
    (home / "mine.toml").write_text(RECIPE.format(top=top, row=row))
    flags |= {"hparams": TINY, "skip_confirmation": True, "command_launcher": "in_process", "keep_models": "none"}
    assert command("sweep", "launch", recipe=home / "mine.toml", data_dir=data, output_dir=home / "sweep", **flags) == 0
    return home / "sweep"


def test_a_tiny_site_is_named_and_does_not_decide_the_recommendation(tmp_path, said):
    data = make_folder(tmp_path / "data", ("a", "b"), per_class=20)
    make_folder(data, ["tiny"], per_class=2)
    sweep = launch_recipe(tmp_path, data, "recommend = true", 'algorithm = "CORAL"')
    assert "few validation images of tiny (1) count as a whole domain" in said()
    for run in run_folders(sweep):
        (record,) = records(run)
        (target,), coral = record["args"]["test_envs"], record["args"]["algorithm"] == "CORAL"
        record[f"env{target}_in_acc"] = float(coral) if target == 2 else 0.9 - 0.1 * coral
        (run / "results.jsonl").write_text(json.dumps(record, sort_keys=True) + "\n")
    (table,) = main_tables(sweep)
    assert table.rows[1].cells[-1].mean > table.rows[0].cells[-1].mean
    assert "tiny (5) are left out of this choice" in table.verdict.text and "To train ERM" in table.verdict.text
    assert "few test images of tiny (5)" in " ".join(table.notes)

    assert train(data, tmp_path / "pooled", hparams={"validation": "pooled"}) == 0
    assert selection.few_validation_images(read_records(tmp_path / "pooled")[0]) is None


def test_with_a_handful_of_images_in_all_nothing_is_recommended(tmp_path):
    data = make_folder(tmp_path / "data", ("a", "b"), per_class=2)
    (table,) = main_tables(launch_recipe(tmp_path, data, "recommend = true", 'algorithm = "CORAL"'))
    assert "too few to recommend" in table.verdict.text and not table.verdict.commands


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
    assert label.startswith("Ranged (search ") and not collect(tmp_path).left_out
    assert (latest[0], min(latest[1:]) >= 5, earlier[-1], len(earlier)) == (1, True, 1, 4)


def test_a_value_that_was_searched_is_labelled_so(data, tmp_path):
    for typed in ({}, {"lr": 0.01}):
        assert launch(data, tmp_path, n_hparams=2, test_envs=0, steps=1, hparams=TINY | typed) == 0
    assert {row.label for row in main_tables(tmp_path)[0].rows} == {"ERM (lr searched)", "ERM (lr=0.01)"}


def test_the_sensitivity_figure_shows_the_cells_and_its_legend_only_what_is_drawn(data, tmp_path):
    sweep = launch_recipe(
        tmp_path, data, "", 'algorithm = "CORAL"\nvary = { mmd_gamma = [0.1, 10] }', test_envs="photo"
    )
    (panel,) = figures.sensitivity(sweep).axes
    assert [text.get_text() for text in panel.get_legend().get_texts()] == ["photo"]
    cells = [row.cells[1].mean for row in main_tables(sweep)[0].rows[1:]]
    assert panel.containers[0].lines[0].get_xydata().tolist() == [[0.1, cells[0]], [10, cells[1]]]


def test_a_baseline_that_is_the_control_has_one_column_and_a_table_can_stand_alone(data, tmp_path, capsys):
    shutil.copytree(data, tmp_path / "data")
    shutil.copytree(data / "art", tmp_path / "data/copy")
    sweep = launch_recipe(tmp_path, tmp_path / "data", "", 'algorithm = "CORAL"', test_envs="copy")
    capsys.readouterr()
    assert command("collect_results", input_dir=sweep, baseline="ERM", latex=True, fragment=True, no_notes=True) == 0
    fragment, warnings = capsys.readouterr()
    assert fragment.count("vs. ") == 1 and "minipage" not in fragment and "Protocol" not in fragment
    assert "Warning:" in warnings and "test images" in warnings


def test_a_launch_ends_without_a_word_of_leaked_semaphores(data, tmp_path):
    process = spawn("sweep", "launch", **sweep_flags(data, tmp_path, command_launcher="local", test_envs=0))
    assert "semaphore" not in process.communicate()[0] and process.returncode == 0


def test_the_advice_for_a_damaged_model_works(data, tmp_path, said):
    assert train(data, tmp_path) == 0
    whole = (tmp_path / "model_best.pkl").read_bytes()
    (tmp_path / "model_best.pkl").write_bytes(whole[:5000])
    assert command("evaluate", model=tmp_path) == 2 and "run its train command again" in said()
    assert train(data, tmp_path) == command("evaluate", model=tmp_path) == 0 and "already done" not in said()
