"""Atomic writes."""

import subprocess
import sys

from domainbed_ext.utils import files
from tests.support.helpers import (
    launch,
    python,
)


def test_two_writers_of_one_file_leave_the_later_ones_whole(tmp_path):
    with files.atomic_file(tmp_path / "shared") as slower:
        slower.write(b"slow")
        files.write_text(tmp_path / "shared", "the quicker one")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("shared", "slow")]


def test_the_next_write_clears_what_a_killed_writer_left_and_not_what_a_live_one_holds(tmp_path):
    code = """if True:
        import pathlib, sys
        from domainbed_ext.utils import files
        with files.atomic_file(pathlib.Path(sys.argv[1])):
            print(flush=True), input()"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, tmp_path / "out"], **pipes) as writer:
        writer.stdout.readline()
        (tmp_path / ".mine.partial").touch()
        files.write_text(tmp_path / "out", "first")
        assert len(list(tmp_path.glob(".out.*.partial"))) == 1
        writer.kill()
    files.write_text(tmp_path / "out", "second")
    assert sorted(path.name for path in tmp_path.iterdir()) == [".mine.partial", "out"]


def test_results_are_collected_without_the_modules_that_windows_lacks(data, tmp_path):
    assert launch(data, tmp_path, test_envs=0) == 0
    # The libraries have their own ways on Windows, so only this package's imports are refused.
    code = """
import builtins, sys
usual = builtins.__import__
def refusing(name, scope=None, *rest, **options):
    if name in ("fcntl", "resource") and scope["__name__"].startswith("domainbed_ext"):
        raise ImportError(name)
    return usual(name, scope, *rest, **options)
builtins.__import__ = refusing
from domainbed_ext.scripts import collect_results, sweep
assert sweep.main(["status", "--output_dir", sys.argv[1]]) == 0
sys.exit(collect_results.main(["--input_dir", sys.argv[1]]))
"""
    python(code, tmp_path)
    assert "ERM" in (tmp_path / "results.txt").read_text()
