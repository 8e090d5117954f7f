"""Which runs a cell selects, and which runs are left out."""

import math
import shlex
import shutil

import pytest

from domainbed_ext.reporting.collect import build_report
from domainbed_ext.runs import selection
from domainbed_ext.runs.storage.run_folder import read_records
from tests.reporting.helpers import first_table, means
from tests.support.helpers import (
    ROOT,
    assert_same_weights,
    command,
    launch,
    make_folder,
    records,
    run_folders,
    train,
    weights,
)
from tests.support.written_runs import flat, write_row, write_run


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
        for table in build_report(tmp_path).tables
        if table.title.startswith("Dataset")
    }
    assert [chosen[rule.name] for rule in selection.RULES] == pytest.approx([20, 10, 50])


@pytest.mark.parametrize(("validation", "expected"), [("mean", 10), ("pooled", 20)])
def test_pooled_validation_weighs_domains_by_their_images(tmp_path, validation, expected):
    checkpoints = [([0, 0.5, 0.9, 0.9], [0.1] * 4), ([0, 0.7, 0.6, 0.6], [0.2] * 4)]
    write_run(tmp_path, [0], checkpoints, {"validation_counts": [5, 100, 10, 10]}, {"validation": validation})
    assert first_table(tmp_path).rows[0].cells[0].mean == pytest.approx(expected)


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
    report = build_report(tmp_path)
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


def test_a_cell_with_fewer_trials_says_so(tmp_path, said):
    write_row(tmp_path, 0.5)
    write_run(tmp_path, [0], flat(0.7), trial_seed=1)
    assert command("collect_results", input_dir=tmp_path) == 0
    output = said()
    assert f"60.0 +/- {10 / math.sqrt(2):.1f}  50.0 (1 trial)" in output and "Trials: 1 to 2" in output


def test_the_first_step_need_not_be_scored(data, tmp_path, said):
    assert train(data, tmp_path / "usual") == train(data, tmp_path / "short", hparams={"score_first_step": False}) == 0
    assert [[r["step"] for r in records(tmp_path / name)] for name in ("usual", "short")] == [[0, 2, 4], [2, 4]]
    assert_same_weights(weights(tmp_path / "usual"), weights(tmp_path / "short"))
    assert train(data, tmp_path / "short") == 0 and "already done" in said()
    assert train(data, tmp_path / "one", steps=1, hparams={"score_first_step": False}) == 0


def test_the_command_under_an_empty_cell_fills_it(tmp_path, said):
    root, sweep = make_folder(tmp_path / "data"), tmp_path / "my sweep"
    assert launch(root, sweep, test_envs=0, n_hparams=2, checkpoint_freq=1) == 0
    (line,) = first_table(sweep).commands
    said()
    assert command("sweep", *shlex.split(line)[3:], skip_confirmation=True, command_launcher="in_process") == 0
    assert "About to launch 4 jobs" in said()
    table = first_table(sweep)
    assert all(table.rows[0].cells) and not table.commands


def test_no_command_is_given_for_cells_that_no_launch_fills(data, tmp_path):
    assert train(data, tmp_path / "parent", steps=1) == 0
    assert train(data, tmp_path / "sweep/child", steps=1, init_from=tmp_path / "parent") == 0
    table = first_table(tmp_path / "sweep")
    assert not all(table.rows[0].cells) and not table.commands

    (tmp_path / "diverged").mkdir()
    write_row(tmp_path / "diverged", 0.5)[0].joinpath("done").replace(tmp_path / "diverged/run000/diverged")
    table = first_table(tmp_path / "diverged")
    assert not table.rows[0].cells[0] and not table.commands


@pytest.mark.parametrize(
    "table", sorted(ROOT.glob("results/*/results*.*")), ids=lambda path: f"{path.parent.name}/{path.name}"
)
def test_every_committed_table_is_rebuilt_from_the_committed_records(table, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # the commands under a table name its folder
    copy = shutil.copytree(
        table.parent, table.parent.relative_to(ROOT), ignore=shutil.ignore_patterns("*.pkl", table.name)
    )
    flag = {".txt": {}, ".md": {"markdown": True}, ".tex": {"latex": True}, ".csv": {"csv": True}}[table.suffix]
    if table.parent.name == "pacs_soups":
        flag |= {"replay_halving": True, "columns": ["steps"]}
    if table.parent.name == "pacs_siglip":
        flag["baseline"] = "ERM matched to CMCL and VAUE"
    if table.stem == "results_fragment":
        flag |= {"fragment": True, "baseline": "ERM with averaging"}
    assert command("collect_results", input_dir=copy, **flag) == 0
    assert (copy / table.name).read_text() == table.read_text()
