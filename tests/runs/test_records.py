"""A run's records."""

import math
import shutil

from domainbed_ext.runs import folder as run_folder
from domainbed_ext.training import saved_files
from tests.support.helpers import (
    interrupted_after,
    train,
    untimed,
)


def test_a_checkpoint_writes_no_more_for_the_records_before_it(data, tmp_path, monkeypatch):
    lines, sizes, write, save = [], [], run_folder._lines, saved_files.save
    monkeypatch.setattr(run_folder, "_lines", lambda header, some: lines.append(len(some)) or write(header, some))
    monkeypatch.setattr(saved_files, "save", lambda path, *rest: save(path, *rest) or sizes.append(path.stat().st_size))
    assert train(data, tmp_path, steps=30, checkpoint_freq=1, keep_models="none") == 0
    assert sum(lines) == 3 * 30 and math.isclose(sizes[1], sizes[-1], abs_tol=1000)


def test_a_run_starts_again_only_if_both_copies_of_its_records_are_lost(data, tmp_path):
    assert train(data, tmp_path / "whole", steps=8) == 0
    with interrupted_after(6):
        assert train(data, tmp_path / "stopped", steps=8) == 1
    for lost in (["resume_records.jsonl"], ["results.jsonl"], ["resume_records.jsonl", "results.jsonl"]):
        run = shutil.copytree(tmp_path / "stopped", tmp_path / "".join(lost))
        for name in lost:
            (run / name).write_text("")
        assert train(data, run, steps=8) == 0 and untimed(run) == untimed(tmp_path / "whole")
        assert ("Resuming" in (run / "out.txt").read_text()) == (len(lost) == 1)
