import io
import re
import sys

import pytest
import tqdm.std

from domainbed_ext.utils.progress import progress


@pytest.mark.parametrize("iterating", [True, False])
def test_a_logged_bar_counts_right_and_writes_every_twenty_seconds(iterating, monkeypatch):
    log, clock = io.StringIO(), [1000.0]
    monkeypatch.setattr(sys, "__stderr__", log)
    monkeypatch.setattr(tqdm.std, "time", lambda: clock[0])
    with progress("Caching", " images", range(100) if iterating else None, total=100) as bar:
        for item in bar if iterating else range(100):
            clock[0] += 1 if item < 3 else 0.75
            if not iterating:
                bar.update()
    assert re.findall(r"(\d+)(?:/100| images) \[", log.getvalue()) == ["26", "53", "80"]


def test_a_log_gets_whole_lines_and_no_cursor_movements(monkeypatch):
    log, clock = io.StringIO(), [1000.0]
    monkeypatch.setattr(sys, "__stderr__", log)
    monkeypatch.setattr(tqdm.std, "time", lambda: clock[0])
    with progress("Training", " steps", total=2) as outer:
        clock[0] += 25
        outer.update()
        with progress("Scoring", " images", total=2) as inner:
            clock[0] += 25
            inner.update()
        outer.clear()
        log.write("step 1\n")
    assert re.fullmatch(r"Training: [^\r\n\x1b]+\]\nScoring: [^\r\n\x1b]+\]\nstep 1\n", log.getvalue())
