"""Baselines, fragments, chosen rows and costs, and the recipe `rivals`."""

import shutil
import string

import pytest
from scipy import stats

import domainbed_ext
from domainbed_ext.reporting.tables.presentation import Presentation
from tests.support.helpers import (
    TINY,
    command,
    compile_latex,
    main_tables,
    records,
)
from tests.support.written_runs import write_row

QUICK = {"command_launcher": "in_process", "skip_confirmation": True, "skip_model_save": True, "n_trials": 1}


def test_a_baseline_gives_each_rows_paired_difference_whatever_its_settings(tmp_path):
    method, baseline = [0.60, 0.66, 0.65], [0.55, 0.58, 0.62]
    for trial in range(3):
        write_row(tmp_path, method[trial], steps=2, algorithm="VAUE", trial_seed=trial)
        write_row(tmp_path, baseline[trial], algorithm="CORAL", trial_seed=trial)
    (table,) = main_tables(tmp_path, look=Presentation(baseline="CORAL"))
    difference = table.rows[1].against_baseline
    interval = [100 * end for end in stats.ttest_rel(method, baseline).confidence_interval()]
    assert [difference.mean - difference.margin, difference.mean + difference.margin] == pytest.approx(interval)
    assert table.rows[0].against_baseline is None and 'difference from "CORAL"' in table.notes[-1]
    assert domainbed_ext.collect(tmp_path, baseline="CORAL").vs_baseline.dropna().iloc[0] == difference.mean


@pytest.fixture(scope="module")
def rivals(data, tmp_path_factory):
    sweep, hparams = tmp_path_factory.mktemp("rivals"), TINY | {"lr_schedule": "cosine"}
    flags = {"recipe": "rivals", "datasets": "ImageFolder", "data_dir": data, "steps": 9, "test_envs": 0}
    assert command("sweep", "launch", output_dir=sweep, hparams=hparams, **flags, **QUICK) == 0
    return sweep


def test_rivals_have_equal_gradient_steps_and_the_control_shares_schedule_and_averaging(rivals):
    (table,) = main_tables(rivals)
    assert len(table.rows) == 11 and {row.runs[0].header.info.gradient_steps for row in table.rows} == {9}
    matched = [row.label for row in table.rows if row.against_control]
    assert matched == ["CMCL", "VAUE", "CMCL with VAUE's alignment"]
    assert any("batch_size 4, averaging ema, lr_schedule cosine" in note for note in table.notes)


def test_a_control_takes_its_methods_averaging_and_not_its_style(data, tmp_path):
    (tmp_path / "mine.toml").write_text(
        'steps = 2\n[[tables]]\ndataset = "ImageFolder"\n'
        '[[rows]]\ncontrol_for = "CORAL"\n[[rows]]\nalgorithm = "CORAL"\n'
        'hparams = { averaging = "sma", sma_start = 1, lr_warmup = 2, style = "dsu", tau = 0.9 }\n'
    )
    flags = {"recipe": tmp_path / "mine.toml", "data_dir": data, "hparams": TINY, "test_envs": 0}
    assert command("sweep", "launch", output_dir=tmp_path / "sweep", **flags, **QUICK) == 0
    control, method = main_tables(tmp_path / "sweep")[0].rows
    expected = {"averaging": "sma", "sma_start": 1, "lr_warmup": 2, "style": "none"}
    assert expected.items() <= control.runs[0].header.hparams.items() and method.against_control


def test_rows_are_chosen_ordered_and_renamed_in_the_notes_too_and_have_their_costs(rivals, said):
    look = Presentation(
        ["VAUE", "SWAD"], {"VAUE": "Ours", "ERM with averaging": "ERM"}, None, ["time", "memory", "parameters"]
    )
    (table,) = main_tables(rivals, look=look)
    assert [row.label for row in table.rows] == ["Ours", "SWAD"] and "Not shown: 9 further rows." in table.notes
    assert any('"ERM" for Ours' in note for note in table.notes) and not any("VAUE" in note for note in table.notes)
    first, last = records(table.rows[1].runs[0].folder)
    assert table.rows[1].costs == {
        "Training (min)": f"{(first['step_time'] + 8 * last['step_time']) / 60:.2f}",
        "Peak memory (GiB)": f"{last['host_gb']:.2f}",
        "Parameters (M)": "0.11",
    }
    assert command("collect_results", input_dir=rivals, baseline="VAU") == 2 and "Did you mean 'VAUE'" in said()


def test_a_fragment_compiles_inside_a_two_column_article(rivals, said):
    flags = {"baseline": "SWAD", "columns": ["time", "parameters"], "rename": ["DSU", f"R{string.punctuation}"]}
    said()
    assert command("collect_results", input_dir=rivals, latex=True, fragment=True, **flags) == 0
    fragment = (rivals / "results_fragment.tex").read_text()
    assert fragment == said() and "documentclass" not in fragment and r"\label{tab:rivals-" in fragment
    (rivals / "paper.tex").write_text(
        r"\documentclass[twocolumn]{article}\usepackage{booktabs,graphicx}"
        r"\begin{document}Text.\input{results_fragment}\end{document}"
    )
    assert "Overfull" not in compile_latex(rivals / "paper.tex")


RECIPE = (
    'steps = 1\nn_trials = 2\n{top}\n[[tables]]\ndataset = "ImageFolder"\n[[rows]]\nalgorithm = "ERM"\n[[rows]]\n{row}'
)


def launch_recipe(home, data, top, row, **flags):
    (home / "mine.toml").write_text(RECIPE.format(top=top, row=row))
    flags |= {"hparams": TINY, "skip_confirmation": True, "command_launcher": "in_process", "keep_models": "none"}
    assert command("sweep", "launch", recipe=home / "mine.toml", data_dir=data, output_dir=home / "sweep", **flags) == 0
    return home / "sweep"


def test_a_baseline_that_is_the_control_has_one_column_and_a_table_can_stand_alone(data, tmp_path, capsys):
    shutil.copytree(data, tmp_path / "data")
    shutil.copytree(data / "art", tmp_path / "data/copy")
    sweep = launch_recipe(tmp_path, tmp_path / "data", "", 'algorithm = "CORAL"', test_envs="copy")
    capsys.readouterr()
    assert command("collect_results", input_dir=sweep, baseline="ERM", latex=True, fragment=True, no_notes=True) == 0
    fragment, warnings = capsys.readouterr()
    assert fragment.count("vs. ") == 1 and "minipage" not in fragment and "Protocol" not in fragment
    assert "Warning:" in warnings and "test images" in warnings
