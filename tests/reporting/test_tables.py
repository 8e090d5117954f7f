import io
import math
import shlex
import shutil

import pandas as pd
import pytest
from PIL import Image
from scipy import stats

from domainbed_ext.reporting.collect import collect
from domainbed_ext.reporting.render import figures
from domainbed_ext.reporting.tables.presentation import Presentation
from domainbed_ext.runs import selection
from domainbed_ext.runs.folder import read_records
from tests.support.helpers import (
    ROOT,
    TINY,
    command,
    compile_latex,
    launch,
    make_folder,
    python,
    records,
    run_folders,
    untimed,
)
from tests.support.written_runs import flat, write_row, write_run


def first_table(sweep):
    return collect(sweep).tables[0]


def means(row):
    return [cell and round(cell.mean, 6) for cell in row.cells]


def test_each_rule_chooses_as_domainbeds_does(tmp_path):
    write_run(
        tmp_path,
        [0],
        [([0.9, 0.5, 0.5, 0.5], [0.1] * 4), ([0.1, 0.8, 0.8, 0.8], [0.2] * 4), ([0.3, 0.8, 0.8, 0.8], [0.3] * 4)],
    )
    write_run(
        tmp_path, [0], [([0.1, 0.6, 0.6, 0.6], [0.4] * 4)] * 2 + [([0.4, 0.1, 0.1, 0.1], [0.5] * 4)], hparams_seed=1
    )
    for other in (1, 2, 3):
        write_run(tmp_path, [0, other], [([0] * 4, [score] * 4) for score in (0.9, 0.2, 0.2)])
    chosen = {
        table.rule: table.rows[0].cells[0].mean
        for table in collect(tmp_path).tables
        if table.title.startswith("Dataset")
    }
    assert [chosen[rule.name] for rule in selection.RULES] == pytest.approx([20, 10, 50])


@pytest.mark.parametrize(("validation", "expected"), [("mean", 10), ("pooled", 20)])
def test_pooled_validation_weighs_domains_by_their_images(tmp_path, validation, expected):
    checkpoints = [([0, 0.5, 0.9, 0.9], [0.1] * 4), ([0, 0.7, 0.6, 0.6], [0.2] * 4)]
    write_run(tmp_path, [0], checkpoints, {"validation_counts": [5, 100, 10, 10]}, {"validation": validation})
    assert first_table(tmp_path).rows[0].cells[0].mean == pytest.approx(expected)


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
    official = [table for table in collect(tmp_path).tables if table.protocol == "official" and table.rows]
    assert [means(table.rows[0])[-1] for table in official] == [50, 50]
    assert command("collect_results", input_dir=tmp_path) == 0
    output = said()
    assert "different backbones" in output and "2 (the default is 5,001)" in output and "official split" in output
    assert "launch without --single_test_envs" in output and " X " not in output


def test_runs_that_cannot_count_are_named_and_no_partial_average_is_shown(tmp_path, said):
    cut, unfinished, diverged, _ = write_row(tmp_path, 0.5, steps=2)
    (cut / "results.jsonl").write_text((cut / "results.jsonl").read_text()[:-20])
    (unfinished / "done").unlink()
    (diverged / "results.jsonl").write_text(
        (diverged / "results.jsonl").read_text().replace('"loss": 1.0', '"loss": NaN')
    )
    repeated = write_run(tmp_path, [3], flat(0.9, 2), seed=5)
    twice, short = (write_run(tmp_path, [env], flat(0.9, 2), trial_seed=1) for env in (0, 1))
    (twice / "results.jsonl").write_text((twice / "results.jsonl").read_text() * 2)
    (short / "results.jsonl").write_text((short / "results.jsonl").read_text().splitlines()[0])
    report = collect(tmp_path)
    assert {run.folder: run.problem for run in report.left_out} == {
        cut.name: "unreadable",
        unfinished.name: "unfinished",
        diverged.name: "diverged",
        repeated.name: "repeated",
        twice.name: "unreadable",
        short.name: "unreadable",
    }
    assert means(report.tables[0].rows[0]) == [None, None, None, 50, None] and means(report.tables[1].rows[0]) == [
        None,
        None,
    ]
    assert command("collect_results", input_dir=tmp_path) == 0
    assert f"{cut.name} (results.jsonl: line 2 is cut off" in said()


def test_the_quick_way_to_read_records_gives_what_the_plain_one_does():
    for folder in run_folders(ROOT / "tests/fixtures/v2/sweep"):
        (header, whole), (same, quick) = read_records(folder), read_records(folder, "macro_f1")
        others = ("balanced_accuracy", "worst_class_accuracy", "calibration_error")
        assert same == header and quick == [{k: v for k, v in r.items() if not k.endswith(others)} for r in whole]


def test_an_earlier_table_is_never_emptied(tmp_path, said):
    (tmp_path / "results.txt").write_text("earlier")
    assert command("collect_results", input_dir=tmp_path) == 2 and "holds no runs" in said()
    assert command("collect_results", input_dir=tmp_path, auto_lr=True) == 2 and "--auto_lr" in said()
    assert (tmp_path / "results.txt").read_text() == "earlier"


def test_a_cell_with_fewer_trials_says_so(tmp_path, said):
    write_row(tmp_path, 0.5)
    write_run(tmp_path, [0], flat(0.7), trial_seed=1)
    assert command("collect_results", input_dir=tmp_path) == 0
    output = said()
    assert f"60.0 +/- {10 / math.sqrt(2):.1f}  50.0 (1 trial)" in output and "Trials: 1 to 2" in output


@pytest.mark.parametrize(("sources", "target", "warns"), [(0.14, 0.5, True), (0.4, 0.5, False), (0.5, 0.01, False)])
def test_a_run_that_learnt_nothing_counts_and_is_named_on_its_sources_alone(tmp_path, sources, target, warns):
    write_row(tmp_path, 0.5, algorithm="VAUE")
    write_run(tmp_path, [1], [([sources, target, sources, sources], [target] * 4)])
    write_run(tmp_path, [0], [([0.1] * 4, [0.1] * 4)], algorithm="VAUE", hparams_seed=1)  # a draw that lost
    table, averages = collect(tmp_path).tables[:2]
    assert means(table.rows[0])[1] == 100 * target
    warnings = [note for note in table.notes if note.startswith("Warning")]
    assert len(warnings) == warns == ("the table of PACS hold here too" in averages.notes[-1])
    assert all(
        "1 run that" in note and "\nERM [1 sample] (target C, trial 0: 14.0% against 50.0%)" in note
        for note in warnings
    )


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
    assert command("collect_results", input_dir=tmp_path, latex=True) == 0
    output = said()
    assert "+10.0 (one trial)" in output and "No finished ERM row" in output
    assert r"\textbf{90.0 $\pm$ 0.0}" in output and r"\underline{63.7" in output


def test_the_command_under_an_empty_cell_fills_it(tmp_path, said):
    root, sweep = make_folder(tmp_path / "data"), tmp_path / "my sweep"
    assert launch(root, sweep, test_envs=0, n_hparams=2, checkpoint_freq=1) == 0
    (line,) = first_table(sweep).commands
    said()
    assert command("sweep", *shlex.split(line)[3:], skip_confirmation=True, command_launcher="in_process") == 0
    assert "About to launch 4 jobs" in said()
    table = first_table(sweep)
    assert all(table.rows[0].cells) and not table.commands


def test_list_top_hparams_gives_the_winner_and_the_command_that_repeats_it(data, tmp_path, said):
    assert launch(data, tmp_path / "sweep", test_envs=1, n_hparams=3, steps=6, checkpoint_freq=2) == 0
    winner = first_table(tmp_path / "sweep").rows[0].rankings[1][0][0]
    said()
    assert (
        command(
            "list_top_hparams", input_dir=tmp_path / "sweep", dataset="ImageFolder", algorithm="ERM", test_env="photo"
        )
        == 0
    )
    _, choice, settings, folder, again, *_ = said().splitlines()
    assert (
        f"step {winner.step}:" in choice
        and f"lr={winner.run.header.hparams['lr']}" in settings
        and str(winner.run.folder) in folder
    )
    assert command("train", *shlex.split(again)[5:], output_dir=tmp_path / "again") == 0
    assert untimed(tmp_path / "again") == untimed(winner.run.folder)
    assert (
        command("list_top_hparams", input_dir=tmp_path / "sweep", dataset="ImageFolder", algorithm="ERM", test_env=7)
        == 2
    )


def test_awkward_names_stay_text_in_every_format(tmp_path, said):
    domains = ["=1+1 $x^{2$ #~\\", "R&D 50%", "[art_painting] <b>|é写真"]
    root, sweep = make_folder(tmp_path / "<i>&_", domains), tmp_path / "sweep_1"
    assert launch(root, sweep, algorithms=["ERM", "VAUE"]) == 0
    shutil.rmtree(run_folders(sweep)[0])
    assert command("collect_results", input_dir=sweep, latex=True, markdown=True, html=True, csv=True) == 0
    page = (sweep / "results.html").read_text()
    assert "R&amp;D 50%" in page and "&lt;b&gt;|é写真" in page and "<i>" not in page
    assert "data:image/png" in page and "http" not in page and "5 done, 1 not started" in page
    assert r"\[art\_painting\] \<b\>\|é写真" in (sweep / "results.md").read_text()
    cells = pd.read_csv(io.StringIO((sweep / "results.csv").read_text()))
    assert list(cells["column"][:3]) == [f"'{domains[0]}", *domains[1:]] and cells["accuracy"].dtype == float
    vaue = [folder for folder in run_folders(sweep) if records(folder)[0]["args"]["algorithm"] == "VAUE"]
    assert command("plot", "curves", runs=vaue, output=tmp_path / "curves.png") == 0
    assert Image.open(tmp_path / "curves.png").format == "PNG" and (tmp_path / "curves.pdf").exists()
    header, scored = read_records(vaue[0])
    curves = [line.get_ydata().tolist() for line in figures.averaging_curves(vaue[:1]).axes[0].lines]
    sources = [env for env in range(3) if env not in header.args.test_envs]
    assert curves == [
        pytest.approx([50 * sum(record[f"{model}env{env}_out_acc"] for env in sources) for record in scored])
        for model in ("online_", "")
    ]
    assert "Missing character" not in compile_latex(sweep / "results.tex")


def test_reporting_does_not_import_torch(data, tmp_path):
    assert launch(data, tmp_path, hparams=TINY, test_envs=0) == 0
    code = """if True:
        import sys
        from domainbed_ext.scripts import collect_results, list_top_hparams, sweep
        assert collect_results.main(["--input_dir", sys.argv[1], "--html", "--latex"]) == 0
        assert sweep.main(["status", "--output_dir", sys.argv[1]]) == 0
        print("torch" in sys.modules)"""
    assert python(code, tmp_path).endswith("False\n")


@pytest.mark.parametrize(
    "table", sorted(ROOT.glob("results/*/results.*")), ids=lambda path: f"{path.parent.name}/{path.name}"
)
def test_every_committed_table_is_rebuilt_from_the_committed_records(table, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # the commands under a table name its folder
    copy = shutil.copytree(
        table.parent, table.parent.relative_to(ROOT), ignore=shutil.ignore_patterns("*.pkl", table.name)
    )
    flag = {".txt": {}, ".md": {"markdown": True}, ".tex": {"latex": True}, ".csv": {"csv": True}}[table.suffix]
    if table.parent.name == "pacs_soups":
        flag |= {"replay_halving": True, "columns": ["steps"]}
    assert command("collect_results", input_dir=copy, **flag) == 0
    assert (copy / table.name).read_text() == table.read_text()


def test_labels_that_read_as_lists_can_be_told_apart_in_the_notes(tmp_path):
    write_row(tmp_path, 0.5, info={"precision": "bf16"})
    for algorithm in ("CORAL", "VAUE"):
        write_row(tmp_path, 0.6, algorithm=algorithm, info={"precision": "fp32"})
    assert "fp32 for CORAL, VAUE." in " ".join(first_table(tmp_path).notes)
    renamed = collect(tmp_path, look=Presentation(rename={"VAUE": "VAUE, ours"})).tables[0]
    assert 'fp32 for "CORAL", "VAUE, ours".' in " ".join(renamed.notes)
    renamed = collect(tmp_path, look=Presentation(rename={"ERM": "A and B", "CORAL": "C and D"})).tables[0]
    assert 'bf16 for A and B; fp32 for "C and D", "VAUE".' in " ".join(renamed.notes)


def test_data_that_two_formats_fingerprint_differently_is_named_once(tmp_path):
    write_row(tmp_path, 0.5, info={})
    write_row(tmp_path, 0.6, algorithm="CORAL", info={"format_version": 2, "fingerprint": "g", "size_fingerprint": "f"})
    (note,) = [note for note in first_table(tmp_path).notes if note.startswith("Data:")]
    assert "Data: 36 images in 4 domains, fingerprint g (4 of 8 runs recorded only its classes and file sizes)." in note
