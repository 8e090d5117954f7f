"""Launches and tables over runs that had an earlier release's defaults."""

import json
import shlex
import shutil

import pytest

from domainbed_ext.reporting.collect import build_report
from domainbed_ext.reporting.tables.note import NoteKind
from domainbed_ext.runs.formats import changed_defaults
from tests.reporting.helpers import first_table, notes_of_kind
from tests.support.helpers import TINY, command, launch, make_folder, records, run_folders


def launch_as_before(root, sweep):
    """Trains one run with the former defaults, and rewrites its records as format 3 had them."""
    assert launch(root, sweep, test_envs=0, hparams=TINY | {"find_copies": False, "class_balanced": False}) == 0
    shutil.rmtree(sweep / "plans")
    (folder,) = run_folders(sweep)
    lines = []
    for record in records(folder):
        record["args"]["hparams"] = json.dumps(TINY)
        record["run"] |= {"format_version": 3, "older_defaults": None, "acting": None}
        record["run"]["chosen"] = [name for name in record["run"]["chosen"] if name not in changed_defaults.CHANGES]
        record["hparams"] = {
            name: value for name, value in record["hparams"].items() if name not in changed_defaults.ADDED
        }
        lines.append(json.dumps(record) + "\n")
    (folder / "results.jsonl").write_text("".join(lines))
    return folder


@pytest.fixture
def with_copies(tmp_path):
    root = make_folder(tmp_path / "data")
    shutil.copytree(root / "art/cat", root / "photo/cat/from_art")
    return root


def test_a_finished_run_that_the_new_defaults_do_not_change_is_kept(data, tmp_path):
    older = launch_as_before(data, tmp_path)
    assert launch(data, tmp_path, test_envs=0) == 0 and run_folders(tmp_path) == [older]


def test_a_finished_run_that_they_change_is_warned_of_and_replaced(with_copies, tmp_path, said):
    sweep = tmp_path / "sweep"
    older = launch_as_before(with_copies, sweep)
    assert notes_of_kind(first_table(sweep), NoteKind.WARNING)
    said()
    assert launch(with_copies, sweep, test_envs=0) == 0 and "find_copies" in said()
    report = build_report(sweep)
    (newer,) = report.tables[0].rows[0].folders(0)
    assert newer != older and [run.folder for run in report.left_out] == [older.name]
    assert not notes_of_kind(report.tables[0], NoteKind.WARNING)


def test_an_unfinished_run_keeps_its_folder_and_its_defaults(with_copies, tmp_path):
    sweep = tmp_path / "sweep"
    older = launch_as_before(with_copies, sweep)
    for path in (older / "done", *older.glob("*.pkl")):
        path.unlink()
    assert launch(with_copies, sweep, test_envs=0) == 0 and run_folders(sweep) == [older]
    assert records(older)[-1]["hparams"]["find_copies"] is False


def test_the_command_under_an_older_row_fills_that_row(with_copies, tmp_path):
    sweep = tmp_path / "sweep"
    older = launch_as_before(with_copies, sweep)
    (line,) = first_table(sweep).commands
    assert command("sweep", *shlex.split(line)[3:], command_launcher="in_process", skip_confirmation=True) == 0
    (row,) = first_table(sweep).rows
    assert all(row.cells) and row.folders(0) == [older]
