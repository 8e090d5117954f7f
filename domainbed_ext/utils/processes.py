"""Runs tasks in another process. Sweeps, autotuning and a run whose CUDA graph has failed all use this.

loky starts the process, so that it gets its own environment and does not run the user's script again. loky's executor
is not used, because it replaces a worker whose memory has grown, and a worker's weights and data are why it is kept.
"""

import gc
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, Self, TypeVar

from loky.backend import get_context
from tqdm import tqdm

from domainbed_ext.errors import NeedsNewProcess
from domainbed_ext.utils import log

Result = TypeVar("Result")
_SECONDS_TO_STOP = 10
# Whether this process is a worker, which its parent replaces if a task raises NeedsNewProcess.
is_worker = False
# Whether a task has left something in this worker that must not reach the next, which then gets a new process.
is_used_up = False


class Crashed(Exception):
    """A worker's process ended before its task did."""

    def __init__(self, exit_code: int) -> None:
        self.exit_code = exit_code
        self.signal = signal.Signals(-exit_code) if exit_code < 0 else None
        if self.signal is None:
            super().__init__(f"The process ended with exit code {exit_code}.")
        elif self.signal is signal.SIGKILL:
            super().__init__("The process was ended by SIGKILL. The system may have run out of memory.")
        else:
            super().__init__(f"The process was ended by {self.signal.name}.")


@dataclass
class _Returned:
    value: Any


@dataclass
class _Logged:
    level: int
    message: str
    once: bool


class Worker:
    """A process that runs one task after another, and keeps what they have loaded.

    A task is a function without arguments that can be pickled, as can its result. An exception in a task ends the
    process with a traceback. If it is NeedsNewProcess, the task is started again in a new process.

    Args:
        environment: Variables that the process has in addition to this one's.
        output: A file for all that the process prints or logs. Such a worker ends when this process does. Without it,
            the worker's messages are logged here, and it finishes its task even if this process is killed.
    """

    def __init__(self, environment: Mapping[str, str] | None = None, output: Path | None = None) -> None:
        self.environment, self._output = dict(environment or {}), output
        self._outcome: _Returned | Crashed | None = None
        self._start_process()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self.stop(now=error_type is not None)

    def submit(self, task: Callable[[], Any]) -> None:
        """Starts a task, and returns without waiting for it."""
        self._task, self._outcome = task, None
        with suppress(OSError):  # If the process has died, `result` says so.
            self._pipe.send(task)

    def result(self, timeout: float | None = None) -> Any:
        """Waits for the task and returns its result. Raises Crashed, or TimeoutError after `timeout` seconds."""
        first_to_finish([self], timeout)
        if isinstance(self._outcome, Crashed):
            raise self._outcome
        assert self._outcome is not None
        return self._outcome.value

    def call(self, task: Callable[[], Result], timeout: float | None = None) -> Result:
        """Runs a task and returns its result."""
        self.submit(task)
        return self.result(timeout)

    def is_alive(self) -> bool:
        return self._process.is_alive()

    def stop(self, now: bool = False) -> None:
        """Ends the process, which frees its GPU. With `now`, a running task is interrupted."""
        self._pipe.close()
        if now:
            self._process.terminate()
        self._process.join(_SECONDS_TO_STOP)
        if self._process.is_alive():
            os.kill(self._process.pid, signal.SIGKILL)
            self._process.join()

    def _start_process(self) -> None:
        context = get_context("loky")
        self._pipe, other_end = context.Pipe()
        self._process = context.Process(
            target=_serve, args=(other_end, self._output, os.getpid()), env=self.environment
        )
        self._process.start()
        other_end.close()

    def _receive(self) -> None:
        """Handles the next message from the process."""
        try:
            message = self._pipe.recv()
        except (EOFError, OSError):
            self._process.join()
            self._outcome = Crashed(self._process.exitcode or 1)
            return
        if isinstance(message, _Logged) and message.once:
            log.warn_once(message.message)
        elif isinstance(message, _Logged):
            log.LOGGER.log(message.level, message.message)
        elif isinstance(message, NeedsNewProcess):
            self.stop()
            self._start_process()
            self.submit(self._task)
        else:
            self._outcome = message


def first_to_finish(workers: Iterable[Worker], timeout: float | None = None) -> Worker:
    """Waits until the task of one of the workers has ended, and returns that worker. Raises TimeoutError."""
    workers = list(workers)
    deadline = None if timeout is None else time.monotonic() + timeout
    while True:
        for worker in workers:
            if worker._outcome is not None:
                return worker
        seconds_left = None if deadline is None else max(deadline - time.monotonic(), 0)
        ready = wait([worker._pipe for worker in workers], seconds_left)
        if not ready:
            raise TimeoutError
        for worker in workers:
            if worker._pipe in ready:
                worker._receive()


def exit_code_in_new_process(action: Callable[[], int | None]) -> int:
    """Runs an action in a new process as a command would, and returns its exit code."""
    with Worker() as worker:
        try:
            return worker.call(partial(log.exit_code, action))
        except Crashed as crash:
            return crash.exit_code


class _SendToParent(logging.Handler):
    def __init__(self, pipe: Connection) -> None:
        super().__init__()
        self._pipe = pipe

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # The parent is gone, and the task can still finish.
            self._pipe.send(_Logged(record.levelno, self.format(record), getattr(record, "once", False)))


def _serve(pipe: Connection, output: Path | None, parent_id: int) -> None:
    """Runs the tasks that come through the pipe, until it is closed."""
    global is_worker
    is_worker = True
    # Ctrl-C reaches the whole process group, and only the parent acts on it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # tqdm's usual lock is a semaphore, which is reported as leaked when a worker is interrupted.
    tqdm.set_lock(threading.RLock())
    if output is None:
        log.LOGGER.addHandler(_SendToParent(pipe))
        log.LOGGER.setLevel(logging.INFO)
        log.LOGGER.propagate = False
    else:
        with output.open("wb") as file:
            os.dup2(file.fileno(), sys.stdout.fileno())
            os.dup2(file.fileno(), sys.stderr.fileno())
        threading.Thread(target=_end_with_parent, args=(parent_id,), daemon=True).start()
    while True:
        try:
            task = pipe.recv()
        except (EOFError, OSError):
            return
        reply: _Returned | NeedsNewProcess
        try:
            reply = NeedsNewProcess() if is_used_up else _Returned(task())
        except NeedsNewProcess:
            reply = NeedsNewProcess()
        with suppress(OSError):
            pipe.send(reply)
        gc.collect()  # This frees the task's GPU memory.


def _end_with_parent(parent_id: int) -> None:
    while os.getppid() == parent_id:
        time.sleep(1)
    os._exit(1)
