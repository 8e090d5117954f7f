"""Writing and reading a run's records, and the time that they show."""

import math
import shutil

import pytest

from domainbed_ext.errors import Damaged
from domainbed_ext.runs import run
from domainbed_ext.runs.records import seconds_per_step
from domainbed_ext.runs.storage import run_folder
from domainbed_ext.runs.storage.states import State
from domainbed_ext.training import saved_files
from tests.support.helpers import interrupted_after, train, untimed
from tests.support.written_runs import flat, write_run

# With a metric, the records go through another decoder.
both_decoders = pytest.mark.parametrize("metric", [None, "accuracy"])


def edit_records(folder, change):
    path = folder / "results.jsonl"
    path.write_text(change(path.read_text()))


@both_decoders
def test_a_nan_loss_is_read_and_shows_that_the_run_diverged(metric, tmp_path):
    folder = write_run(tmp_path, [0], flat(0.5, 3))
    edit_records(folder, lambda text: '"loss": NaN'.join(text.rsplit('"loss": 1.0', 1)))
    loaded, state, _ = run.load(folder, metric)
    assert state is State.DIVERGED and math.isnan(loaded.records[-1]["loss"])


@both_decoders
@pytest.mark.parametrize(
    ("change", "line"),
    [
        (lambda text: text[:-30], 3),
        (lambda text: text + text, 4),
        (lambda text: '"lr": 2.0'.join(text.rsplit('"lr": 1.0', 1)), 3),
        (lambda text: text + "[]\n", 4),
    ],
    ids=["cut off", "run twice", "another run", "no record"],
)
def test_a_line_that_does_not_belong_is_named(change, line, metric, tmp_path):
    folder = write_run(tmp_path, [0], flat(0.5, 3))
    edit_records(folder, change)
    with pytest.raises(Damaged, match=rf"results\.jsonl.* line {line} "):
        run_folder.read_records(folder, metric)


@both_decoders
def test_windows_line_ends_and_a_blank_last_line_change_nothing(metric, tmp_path):
    folder = write_run(tmp_path, [0], flat(0.5, 3))
    clean = run_folder.read_records(folder)
    edit_records(folder, lambda text: text.replace("\n", "\r\n") + "\r\n")
    assert run_folder.read_records(folder, metric) == clean


def timed(*checkpoints):
    return [{"step": step, "elapsed": elapsed} for step, elapsed in checkpoints]


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        ([], None),
        (timed((0, 50)), None),
        (timed((0, 50), (10, 70), (20, 90)), 2),
        (timed((9, 30)), 3),
        (timed((9, 30), (19, 50)), 2),
        ([*timed((0, 50)), {"step": 10, "elapsed": 150, "includes_startup": True}, *timed((20, 170))], 2),
        (timed((0, 0), (1, 100), *((step, 100 + step) for step in range(2, 50))), 1),
        ([{"step": 0, "step_time": 9.0}, {"step": 100, "step_time": 0.5}], 0.5),
        ([{"step": 0}, {"step": 100, "step_time": "fast"}], None),
    ],
)
def test_the_time_of_a_step_leaves_out_the_start_up(stored, expected):
    assert seconds_per_step(stored) == expected


def test_a_checkpoint_writes_no_more_for_the_records_before_it(data, tmp_path, monkeypatch):
    lines, sizes = [], []
    format_lines, save = run_folder._lines, saved_files.save

    def counting_lines(header, stored):
        lines.append(len(stored))
        return format_lines(header, stored)

    def measuring_save(path, *rest):
        save(path, *rest)
        sizes.append(path.stat().st_size)

    monkeypatch.setattr(run_folder, "_lines", counting_lines)
    monkeypatch.setattr(saved_files, "save", measuring_save)
    assert train(data, tmp_path, steps=30, checkpoint_freq=1, keep_models="none") == 0
    # Each record is appended to two files, and written once more at the end.
    assert sum(lines) == 3 * 30 and math.isclose(sizes[1], sizes[-1], abs_tol=1000)


def test_a_run_starts_again_only_if_both_copies_of_its_records_are_lost(data, tmp_path):
    assert train(data, tmp_path / "whole", steps=8) == 0
    with interrupted_after(6):
        assert train(data, tmp_path / "stopped", steps=8) == 1
    for lost in (["resume_records.jsonl"], ["results.jsonl"], ["resume_records.jsonl", "results.jsonl"]):
        copy = shutil.copytree(tmp_path / "stopped", tmp_path / "".join(lost))
        for name in lost:
            (copy / name).write_text("")
        assert train(data, copy, steps=8) == 0 and untimed(copy) == untimed(tmp_path / "whole")
        assert ("Resuming" in (copy / "out.txt").read_text()) == (len(lost) == 1)
