"""Tasks in another process."""

import os
import signal
import subprocess
import sys
import time
from functools import partial

import psutil
import pytest

from domainbed_ext.errors import EXIT_BAD_INPUT, NeedsNewProcess, UserError
from domainbed_ext.utils import log, processes
from domainbed_ext.utils.processes import Crashed, Worker


def refuse():
    raise UserError("the input is wrong")


def need_a_new_process_once(marker):
    if not marker.exists():
        marker.write_text(str(os.getpid()))
        raise NeedsNewProcess
    return os.getpid()


def test_a_worker_keeps_its_process_and_has_its_own_environment(caplog):
    with Worker({"COLOUR": "green"}) as worker:
        assert worker.call(os.getpid) == worker.call(os.getpid) != os.getpid()
        assert worker.call(partial(os.getenv, "COLOUR")) == "green" and "COLOUR" not in os.environ
        worker.call(partial(log.warn, "from the worker"))
    assert caplog.messages == ["from the worker"] and not worker.is_alive()


def test_a_warning_that_is_given_once_is_not_repeated_by_a_worker(caplog):
    log.warn_once("about the data")
    with Worker() as worker:
        for message in ("about the data", "about a setting"):
            worker.call(partial(log.warn_once, message))
    log.warn_once("about a setting")
    assert caplog.messages == ["about the data", "about a setting"]


def test_a_crash_is_told_from_a_failure(caplog):
    assert processes.exit_code_in_new_process(refuse) == EXIT_BAD_INPUT and "the input is wrong" in caplog.text
    with Worker() as worker, pytest.raises(Crashed) as crash:
        worker.call(partial(signal.raise_signal, signal.SIGKILL))
    assert crash.value.signal is signal.SIGKILL


def test_a_task_that_needs_a_new_process_gets_one(tmp_path):
    with Worker() as worker:
        second = worker.call(partial(need_a_new_process_once, tmp_path / "first"))
    first = int((tmp_path / "first").read_text())
    assert first != second and not psutil.pid_exists(first)


def test_a_task_that_hangs_is_given_up_and_its_process_ended():
    with pytest.raises(TimeoutError), Worker() as worker:
        worker.call(partial(time.sleep, 600), timeout=0.1)
    assert not worker.is_alive()


def test_a_worker_with_its_own_output_ends_when_its_parent_is_killed(tmp_path):
    code = """if True:
        import functools, os, pathlib, sys, time
        from domainbed_ext.utils.processes import Worker
        worker = Worker(output=pathlib.Path(sys.argv[1]))
        worker.call(functools.partial(print, "in the worker", flush=True))
        print(worker.call(os.getpid), flush=True)
        worker.call(functools.partial(time.sleep, 600))"""
    with subprocess.Popen([sys.executable, "-c", code, tmp_path / "log"], stdout=subprocess.PIPE) as parent:
        worker = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
    deadline = time.monotonic() + 120
    while worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE:
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert (tmp_path / "log").read_text() == "in the worker\n"
