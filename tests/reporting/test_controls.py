"""The differences from a matched control and from a baseline."""

import re

import pytest
from scipy import stats

import domainbed_ext
from domainbed_ext.reporting.tables.note import NoteKind
from domainbed_ext.reporting.tables.presentation import Presentation
from tests.reporting.helpers import QUICK, first_table
from tests.support.helpers import TINY, command, launch, main_tables
from tests.support.written_runs import write_row, write_run


def test_the_difference_from_the_matched_control_has_a_paired_t_interval(tmp_path, said):
    method, control = [0.60, 0.66, 0.65], [0.55, 0.58, 0.62]
    for trial in range(3):
        write_row(tmp_path, 0.1, trial_seed=trial)
        matched = {"hparams": {"ema_rate": 0.001}, "trial_seed": trial}
        write_row(tmp_path, control[trial], steps=2, **matched)
        write_row(tmp_path, method[trial], steps=2, algorithm="VAUE", **matched)
        write_row(tmp_path, 0.9, steps=3, algorithm="CMCL", **matched)
    write_row(tmp_path, 0.2, algorithm="CORAL")
    rows = {row.label: row.against_control for row in first_table(tmp_path).rows}
    low, high = stats.ttest_rel(method, control).confidence_interval()
    assert (rows["VAUE"].mean - rows["VAUE"].margin, rows["VAUE"].mean + rows["VAUE"].margin) == pytest.approx(
        (100 * low, 100 * high)
    )
    assert (rows["VAUE"].control, rows["CORAL"].control, rows["CMCL"]) == (
        "ERM (ema_rate=0.001, 2 steps)",
        "ERM (ema_rate=0.0, 1 step)",
        None,
    )
    legend = first_table(tmp_path).notes_text
    assert '"ERM (ema_rate=0.001, 2 steps)" for VAUE' in legend and '"ERM (ema_rate=0.0, 1 step)" for CORAL' in legend
    assert command("collect_results", input_dir=tmp_path, latex=True) == 0
    output = said()
    assert "+10.0 (one trial)" in output and "No finished ERM row" in output
    assert r"\textbf{90.0 $\pm$ 0.0}" in output and r"\underline{63.7" in output


def test_a_control_that_lacks_a_target_is_named_as_the_nearest_and_gives_no_difference(tmp_path):
    matched = {"hparams": {"ema_rate": 0.001}, "steps": 2}
    write_row(tmp_path, 0.1)
    write_row(tmp_path, 0.6, algorithm="VAUE", **matched)
    write_row(tmp_path, 0.5, **matched)[0].joinpath("done").unlink()
    table = first_table(tmp_path)
    assert not any(row.against_control for row in table.rows)
    assert '"ERM (ema_rate=0.001, 2 steps)", where none of the method\'s trials is finished.' in table.notes_text


def test_one_trial_gets_a_difference_and_no_interval(data, tmp_path, said):
    assert launch(data, tmp_path, algorithms=["ERM", "CORAL"], hparams=TINY | {"lr": 1e-4}) == 0
    (table,) = main_tables(tmp_path)
    control, method = table.rows
    assert method.against_control.mean == pytest.approx(method.cells[-1].mean - control.cells[-1].mean)
    said()
    assert command("collect_results", input_dir=tmp_path, baseline="ERM") == 0
    output = said()
    assert "(one trial)" in output and " to +" not in output and "95%" not in output


def test_a_baseline_gives_each_rows_paired_difference_whatever_its_settings(tmp_path):
    method, baseline = [0.60, 0.66, 0.65], [0.55, 0.58, 0.62]
    for trial in range(3):
        write_row(tmp_path, method[trial], steps=2, algorithm="VAUE", trial_seed=trial)
        write_row(tmp_path, baseline[trial], algorithm="CORAL", trial_seed=trial)
    (table,) = main_tables(tmp_path, presentation=Presentation(baseline="CORAL"))
    difference = table.rows[1].against_baseline
    interval = [100 * end for end in stats.ttest_rel(method, baseline).confidence_interval()]
    assert [difference.mean - difference.margin, difference.mean + difference.margin] == pytest.approx(interval)
    assert table.rows[0].against_baseline is None and 'difference from "CORAL"' in table.notes_text
    assert domainbed_ext.collect(tmp_path, baseline="CORAL").vs_baseline.dropna().iloc[0] == difference.mean


def test_a_control_takes_its_methods_averaging_and_not_its_style(data, tmp_path):
    (tmp_path / "mine.toml").write_text(
        'steps = 2\n[[tables]]\ndataset = "ImageFolder"\n'
        '[[rows]]\ncontrol_for = "CORAL"\n[[rows]]\nalgorithm = "CORAL"\n'
        'hparams = { averaging = "sma", sma_start = 1, lr_warmup = 2, style = "dsu", tau = 0.9 }\n'
    )
    flags = {"recipe": tmp_path / "mine.toml", "data_dir": data, "hparams": TINY, "test_envs": 0}
    assert command("sweep", "launch", output_dir=tmp_path / "sweep", n_trials=1, **flags, **QUICK) == 0
    control, method = main_tables(tmp_path / "sweep")[0].rows
    expected = {"averaging": "sma", "sma_start": 1, "lr_warmup": 2, "style": "none"}
    assert expected.items() <= control.runs[0].header.hparams.items() and method.against_control


def test_a_baseline_is_called_a_control_only_for_the_rows_that_it_matches(tmp_path):
    write_row(tmp_path, 0.5)
    write_row(tmp_path, 0.6, algorithm="CORAL")
    write_row(tmp_path, 0.7, algorithm="VAUE", steps=2)
    (table,) = main_tables(tmp_path, presentation=Presentation(baseline="ERM"))
    assert "matched control for CORAL." in table.notes_text


def test_without_a_control_the_note_names_what_differs_in_the_nearest_erm_row(tmp_path):
    write_row(tmp_path, 0.5, hparams={"lr": 0.5, "batch_size": 8}, steps=2)
    write_row(tmp_path, 0.5, hparams={"lr": 0.25, "batch_size": 4})
    write_row(tmp_path, 0.6, hparams={"lr": 0.125, "batch_size": 4, "mmd_gamma": 3}, algorithm="CORAL")
    ((item,),) = (note.items for note in first_table(tmp_path).notes if "CORAL" in note.text and note.items)
    difference = item.partition("where")[2]
    assert "lr is 0.25, not 0.125" in difference and not re.search("batch_size|mmd_gamma|steps", difference)


def test_a_row_that_trains_nothing_has_a_mean_over_its_trials_and_no_error(tmp_path):
    for trial, score in enumerate([0.5, 0.75]):
        for algorithm, steps in (("ERM", 1), ("ZeroShot", 0)):
            for env in range(4):
                info, given = {"gradient_steps": steps}, {"algorithm": algorithm, "trial_seed": trial}
                write_run(tmp_path, [env], [([score] * 4, [score] * 4)], info, **given)
    trained, untrained = (row.cells[0] for row in first_table(tmp_path).rows)
    assert trained.mean == untrained.mean == 62.5 and untrained.trials == 2
    assert trained.error > 0 and untrained.error is None


def test_a_row_that_trains_nothing_is_not_said_to_fail_to_be_short_or_to_lack_a_control(tmp_path):
    for sample in range(2):
        write_row(tmp_path, 0.5, steps=2, info={}, hparams_seed=sample)
    for env in range(4):
        info = {"gradient_steps": 0, "default_steps": 9}
        write_run(tmp_path, [env], [([0.1] * 4, [0.1] * 4)], info, algorithm="ZeroShot")
    table = first_table(tmp_path)
    assert [row.label for row in table.rows] == ["ERM", "ZeroShot"] and not table.commands
    cautions = [note.body for note in table.notes if note.kind < NoteKind.PROTOCOL]
    assert "ZeroShot" not in "".join(cautions) and "default is" not in table.notes_text
