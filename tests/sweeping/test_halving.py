"""Successive halving, and sweeps with one source."""

import os
import re
import shlex
import shutil
from functools import partial
from pathlib import Path

import psutil
import pytest

import domainbed_ext
from domainbed_ext import algorithms
from domainbed_ext.command_launchers import Launcher, register_launcher
from domainbed_ext.errors import UserError
from domainbed_ext.reporting.collect import build_report
from domainbed_ext.reporting.tables.presentation import Presentation
from domainbed_ext.runs import halving
from domainbed_ext.sweeping import timing
from tests.support.helpers import (
    TINY,
    assert_same_weights,
    command,
    interrupted_after,
    launch,
    main_tables,
    records,
    run_folders,
    untimed,
    weights,
)
from tests.sweeping.support import ERM_RECIPE, pretend_measurements, status, sweep_from_python

SEARCH = {"n_hparams": 16, "steps": 16, "checkpoint_freq": 2, "test_envs": 0, "keep_models": "best"}
SEARCH |= {"hparams": TINY | {"score_train_splits": False}}


def finished(sweep):
    return sorted(path.parent.name for path in sweep.glob("*/done"))


def rank_at(step, run):
    """Returns the run's best source validation score up to the step, and its sample, which breaks ties."""
    scores = [record["env1_out_acc"] + record["env2_out_acc"] for record in records(run) if record["step"] <= step]
    return max(scores), records(run)[0]["args"]["hparams_seed"]


@pytest.fixture(scope="module")
def sweeps(data, tmp_path_factory):
    home = tmp_path_factory.mktemp("halving")
    assert launch(data, home / "whole", **SEARCH) == launch(data, home / "halved", halving=True, **SEARCH) == 0
    return home


@pytest.mark.parametrize(
    ("steps", "frequency"), [(5001, 300), (5001, 100), (500, 125), (8, 1), (300, 100), (12000, 300)]
)
def test_sixteen_samples_or_more_train_at_most_two_fifths_of_the_steps(steps, frequency):
    for samples in range(16, 200):
        rungs = halving.rungs(samples, steps, frequency)
        assert halving.share_trained(samples, steps, rungs) <= 0.4 and all(r.step % frequency == 0 for r in rungs)
    with pytest.raises(UserError, match="--checkpoint_freq to 62 or less"):
        halving.rungs(16, 500, 250)


def test_the_survivors_are_the_best_on_the_sources_and_bit_for_bit_the_runs_they_would_have_been(sweeps):
    alive = run_folders(sweeps / "whole")
    for step, kept in [(2, 8), (4, 4), (8, 2)]:
        alive = sorted(alive, key=partial(rank_at, step))[-kept:]
    assert finished(sweeps / "halved") == sorted(run.name for run in alive)
    for run in alive:
        assert untimed(run) == untimed(sweeps / "halved" / run.name)
        assert_same_weights(*(weights(folder, "model_best.pkl") for folder in (run, sweeps / "halved" / run.name)))
    assert sum(records(run)[-1]["step"] + 1 for run in run_folders(sweeps / "halved")) == 94


def test_status_and_tables_say_so_and_a_replay_gives_the_same_cell(sweeps, said):
    assert status(sweeps / "halved") == 0 and "2 done, 14 stopped early." in said()
    report = build_report(sweeps / "halved")
    (table,), oracle = main_tables(sweeps / "halved"), next(t for t in report.tables if "oracle" in t.rule)
    assert "14 of 16 runs" in table.notes_text and not report.left_out
    assert "samples per trial: 16" in table.notes_text
    # The oracle could have chosen a stopped run.
    assert oracle.rows[0].cells[0] is None and "--halving" not in oracle.commands[0]

    def cells(sweep, **options):
        frame = domainbed_ext.collect(sweeps / sweep, columns=["steps"], **options)
        # This takes each row's first value in each column, and the first table selects by source validation.
        return frame.groupby("row").first()

    halved, replay = cells("halved").loc["ERM"], cells("whole", replay_halving=True)
    whole, replayed = replay.loc["ERM"], replay.loc["ERM, halved"]
    assert command("collect_results", input_dir=sweeps / "whole", replay_halving=True) == 0
    output = said()
    assert "would have stopped 14 of 16" in output and "The search was halved" not in output
    assert replayed.accuracy == halved.accuracy and Path(replayed.folders).name == Path(halved.folders).name
    assert [round(row["Steps per cell"]) for row in (whole, replayed, halved)] == [256, 94, 94]


def test_the_log_names_the_rounds_and_no_flag_that_was_not_typed(data, tmp_path, said):
    assert launch(data, tmp_path, halving=True, **SEARCH | {"n_hparams": 4}) == 0
    output = said()
    rounds = re.findall(r"round (\d) of 4: training (\d) jobs? to (.*)\.", output)
    assert rounds == [("1", "4", "step 2"), ("2", "2", "step 4"), ("3", "1", "step 8"), ("4", "1", "the end")]
    # The last line is the command that makes the tables.
    assert re.findall(r"--\w+", output) == ["--input_dir"]


def test_the_workers_are_kept_from_round_to_round(data, tmp_path, own_registries):
    class NotesItsProcess(algorithms.ERM):
        def step(self, *batch):
            return super().step(*batch) | {"process": os.getpid()}

    options = SEARCH | {"n_hparams": 2, "algorithms": NotesItsProcess, "command_launcher": "local"}
    result = sweep_from_python(data, tmp_path, halving=True, **options)
    assert sorted(result.states.values()) == ["done", "stopped early"]
    (worker,) = {round(record["process"]) for folder in run_folders(tmp_path) for record in records(folder)}
    assert worker != os.getpid() and not psutil.pid_exists(worker)


def test_the_same_samples_survive_any_order_interruption_or_launcher(sweeps, data, tmp_path, own_registries, said):
    queue = []

    @register_launcher("later")
    class Later(Launcher):
        WAITS = False

        def launch(self, jobs):
            queue.extend(jobs)

    assert launch(data, tmp_path, **SEARCH | {"n_hparams": 1}) == 0  # one that is done before the others start
    with interrupted_after(20):
        assert launch(data, tmp_path, halving=True, **SEARCH) == 1
    while launch(data, tmp_path, halving=True, command_launcher="later", **SEARCH) == 0 and queue:
        while queue:
            assert queue.pop().run() == 0
    first = next(run.name for run in run_folders(tmp_path) if records(run)[0]["args"]["hparams_seed"] == 0)
    assert finished(tmp_path) == sorted({first, *finished(sweeps / "halved")}) and "launch again" in said()


def test_a_launch_without_the_flag_continues_the_stopped_runs(sweeps, data, tmp_path, said):
    sweep = shutil.copytree(sweeps / "halved", tmp_path / "sweep")
    assert launch(data, sweep, halving=True, **SEARCH) == 0 and "About to launch 0 jobs" in said()
    assert launch(data, sweep, **SEARCH) == 0 and said().count("Resuming after step") == 14
    assert [untimed(run) for run in run_folders(sweep)] == [untimed(run) for run in run_folders(sweeps / "whole")]


def test_the_command_under_a_halved_table_halves_the_missing_cells_and_leaves_the_others(data, tmp_path):
    assert launch(data, tmp_path, halving=True, metric="macro_f1", **SEARCH | {"n_hparams": 2}) == 0
    before, (table,) = [untimed(run) for run in run_folders(tmp_path)], main_tables(tmp_path, metric="macro_f1")
    (line,), earlier = table.commands, run_folders(tmp_path)
    assert command("sweep", *shlex.split(line)[3:], command_launcher="in_process", skip_confirmation=True) == 0
    assert [untimed(run) for run in earlier] == before
    assert (len(run_folders(tmp_path)), len(finished(tmp_path))) == (6, 3)
    assert {records(run)[0]["args"]["metric"] for run in run_folders(tmp_path)} == {"macro_f1"}


def test_a_halved_search_gives_another_metric_only_the_figure_that_halving_by_it_gives(sweeps, tmp_path):
    sweep, metric = shutil.copytree(sweeps / "halved", tmp_path / "sweep"), "calibration_error"
    (table,) = main_tables(sweep, metric=metric)
    assert table.rows[0].cells[0] is None
    words = [word for word in shlex.split(table.commands[0])[3:] if word != "--single_test_envs"]
    assert command("sweep", *words, test_envs=0, command_launcher="in_process", skip_confirmation=True) == 0
    for name in (metric, "accuracy"):
        (replay,) = main_tables(sweeps / "whole", metric=name, presentation=Presentation(replay_halving=True))
        assert main_tables(sweep, metric=name)[0].rows[0].cells[0] == replay.rows[1].cells[0]


def test_the_runner_up_goes_on_if_the_last_survivor_diverges(data, tmp_path, own_registries):
    mark = tmp_path / "one has diverged"

    class FirstToFinishDiverges(algorithms.ERM):
        steps_taken = 0

        def step(self, *batch):
            self.steps_taken += 1
            diverges = self.steps_taken == 12 and not mark.exists()
            if diverges:
                mark.touch()
            return super().step(*batch) | ({"loss": float("nan")} if diverges else {})

    result = sweep_from_python(
        data, tmp_path, halving=True, **SEARCH | {"n_hparams": 4, "algorithms": FirstToFinishDiverges}
    )
    by_state = {state: tmp_path / folder for folder, state in result.states.items()}
    assert sorted(result.states.values()) == ["diverged", "done", "stopped early", "stopped early"]
    assert sorted(run_folders(tmp_path), key=partial(rank_at, 2))[-2:] in (
        [by_state["done"], by_state["diverged"]],
        [by_state["diverged"], by_state["done"]],
    )
    assert main_tables(tmp_path)[0].rows[0].folders(0) == [by_state["done"]]


def test_cut_records_are_written_again_or_named(sweeps, data, tmp_path, said):
    sweep = shutil.copytree(sweeps / "halved", tmp_path / "sweep")
    survivor, stopped = sweep / finished(sweep)[0], min(sweep.glob("*/stopped")).parent
    for folder in (survivor, stopped):
        os.truncate(folder / "results.jsonl", (folder / "results.jsonl").stat().st_size - 100)
    assert launch(data, sweep, halving=True, **SEARCH) == 2 and str(survivor) in said()
    shutil.rmtree(survivor)
    assert launch(data, sweep, halving=True, **SEARCH) == 0 and finished(sweep) == finished(sweeps / "halved")
    assert not build_report(sweep).left_out


def test_sweep_check_counts_the_steps_that_halving_trains(data, tmp_path, monkeypatch):
    pretend_measurements(monkeypatch, timing.Measurement(4, step_seconds=1000))
    cost = sweep_from_python(data, tmp_path, command="check", halving=True, **SEARCH).cost
    assert cost.seconds == pytest.approx(94_000)


@pytest.mark.parametrize(
    ("flags", "message"),
    [({"single_test_envs": None, "n_hparams": 4}, "leave-one-domain-out"), ({}, "--n_hparams of 2 or more")],
)
def test_halving_is_refused_where_it_cannot_work(flags, message, data, tmp_path, said):
    assert launch(data, tmp_path / "sweep", halving=True, **flags) == 2 and message in said()


@pytest.mark.parametrize("by_recipe", [False, True])
def test_single_source_gives_the_source_by_target_matrix(by_recipe, data, tmp_path):
    (tmp_path / "mine.toml").write_text(ERM_RECIPE)
    recipe = tmp_path / "mine.toml" if by_recipe else None
    if not by_recipe:
        assert launch(data, tmp_path / "sweep", test_envs=0) == 0
    assert launch(data, tmp_path / "sweep", single_source=True, recipe=recipe) == 0
    cells = domainbed_ext.collect(tmp_path / "sweep")
    cells = cells[cells.row.str.contains("trained on") & (cells.column != "Avg")]
    domains = ["art", "photo", "sketch"]
    assert list(zip(cells.row, cells.column, strict=True)) == [
        (f"ERM, trained on {source}", target) for source in domains for target in domains if target != source
    ]
    for cell in cells.itertuples():
        assert pytest.approx(cell.accuracy) in [
            100 * r[f"env{domains.index(cell.column)}_in_acc"] for r in records(cell.folders)
        ]
