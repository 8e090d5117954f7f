"""What a launch and its table do about derived rows: their metric, their cost, and damage to their parents."""

import shlex
import shutil

import pytest

import domainbed_ext
from domainbed_ext.errors import UserError
from domainbed_ext.reporting.collect import build_report
from domainbed_ext.reporting.load import Problem
from domainbed_ext.runs.storage import run_folder
from domainbed_ext.sweeping import jobs
from tests.support.helpers import TINY, command, records, run_folders
from tests.sweeping.support import ERM_RECIPE, launch_recipe, plan_of

SEARCH = (
    'n_trials = 1\nn_hparams = 2\nsteps = 3\ncheckpoint_freq = 1\n[hparams]\nhead_init = "linear_probe"\n' + ERM_RECIPE
)
SOUP = '[[rows]]\nlabel = "soup"\nsoup_of = "ERM"\n'
ENSEMBLE = '[[rows]]\nlabel = "ensemble"\nensemble_of = "ERM"\n'
T3A = '[[rows]]\nlabel = "T3A"\nadapted_from = "ERM"\n'
OTHER = "calibration_error"


@pytest.fixture(scope="module")
def launched(data, tmp_path_factory):
    home = tmp_path_factory.mktemp("derived_rows")
    assert launch_recipe(SEARCH + SOUP + T3A, data, home) == 0
    return home


@pytest.fixture
def home(launched, tmp_path):
    return shutil.copytree(launched, tmp_path / "copy")


def table_of(home, metric=None):
    (table,) = build_report(home / "sweep", metric=metric).tables
    return table


def figures(home, metric=None):
    return {row.label: row.cells[0] and row.cells[0].mean for row in table_of(home, metric).rows}


def test_a_derived_row_has_a_figure_only_by_the_metric_that_made_it(home, data, tmp_path):
    by_accuracy, table = figures(home), table_of(home, OTHER)
    assert [row.label for row in table.rows if row.cells[0]] == ["ERM"]
    assert {run.problem for run in build_report(home / "sweep", metric=OTHER).left_out} == {Problem.OTHER_METRIC}

    (line,) = table.commands
    assert command("sweep", *shlex.split(line)[3:], command_launcher="in_process", skip_confirmation=True) == 0
    assert launch_recipe(SEARCH + SOUP + T3A, data, tmp_path, metric=OTHER) == 0
    assert figures(home, OTHER) == figures(tmp_path, OTHER) and not table_of(home, OTHER).commands
    # Some parent kept another step, and was trained anew. The rows by accuracy are still there.
    assert run_folders(home / "sweep/superseded") and figures(home) == by_accuracy


@pytest.mark.parametrize("kept_share", [0, 0.34, 0.5])
def test_a_parents_cut_records_are_named_and_deleting_it_helps(kept_share, home, data, said):
    before, parent = figures(home), table_of(home).rows[0].runs[0].folder
    content = (parent / "results.jsonl").read_bytes()
    (parent / "results.jsonl").write_bytes(content[: int(kept_share * len(content))])
    assert launch_recipe(SEARCH + SOUP + T3A, data, home) == 2 and str(parent) in said()
    shutil.rmtree(parent)
    assert launch_recipe(SEARCH + SOUP + T3A, data, home) == 0 and figures(home) == before


def test_t3a_is_not_said_to_have_failed_to_train(home):
    (run,) = table_of(home).rows[-1].runs
    run.records[0] |= {"env1_out_acc": 0.0, "env2_out_acc": 0.0}
    run_folder.write_records(run.folder, run.header, run.records)
    assert records(run.folder)[0]["env1_out_acc"] == 0 and "failed to train" not in table_of(home).notes_text


@pytest.mark.parametrize("row", [SOUP, ENSEMBLE])
def test_halving_is_refused_with_a_row_that_needs_all_samples(row, data, tmp_path, said):
    assert launch_recipe(SEARCH + row, data, tmp_path, halving=True, steps=8) == 2
    assert "--halving" in said() and not (tmp_path / "sweep").exists()


def test_t3a_adapts_the_survivor_of_a_halved_search(data, tmp_path):
    assert launch_recipe(SEARCH + T3A, data, tmp_path, halving=True) == 0 and all(figures(tmp_path).values())


def test_check_counts_an_ensembles_disk_and_memory(home, data):
    (home / "mine.toml").write_text(SEARCH + SOUP + T3A + ENSEMBLE)
    options = {"recipe": home / "mine.toml", "data_dir": data, "hparams": TINY, "test_envs": 0}
    cost = domainbed_ext.sweep(home / "sweep", command="check", **options).cost
    (home / "mine.toml").write_text(SEARCH + SOUP + T3A)
    without = domainbed_ext.sweep(home / "sweep", command="check", **options).cost

    assert launch_recipe(SEARCH + SOUP + T3A + ENSEMBLE, data, home) == 0
    (ensemble,) = table_of(home).rows[-1].runs
    used = sum(path.stat().st_size for path in ensemble.folder.iterdir())
    assert cost.disk_bytes == pytest.approx(used, rel=0.1) and cost.seconds > 0 == without.disk_bytes
    assert cost.host_bytes > without.host_bytes


def test_derived_jobs_count_towards_the_limit_before_any_job_is_made(data, tmp_path, monkeypatch):
    ensembles = "".join(f'[[rows]]\nlabel = "{name}"\nensemble_of = "ERM"\n' for name in "abcd")
    (tmp_path / "mine.toml").write_text("n_trials = 1000\nn_hparams = 66\n" + ERM_RECIPE + ensembles)
    monkeypatch.delattr(jobs, "make_job")
    with pytest.raises(UserError, match="200,000"):
        plan_of(tmp_path / "mine.toml", data_dir=str(data))
