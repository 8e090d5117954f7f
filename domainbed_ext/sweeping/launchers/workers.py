"""Runs tasks in worker processes that keep torch, weights, data and compiled code from one to the next."""

import gc
import logging
import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait
from statistics import fmean
from time import monotonic
from types import ModuleType
from typing import Any

from tqdm import tqdm

from domainbed_ext.errors import NeedsNewProcess
from domainbed_ext.training.speed import new_process
from domainbed_ext.utils import log
from domainbed_ext.utils.progress import duration

# It must pickle, and returns an exit code.
Task = Callable[[], int]
# Of the task's number, and what happened.
OnFailure = Callable[[int, str], None]
_SECONDS_TO_STOP = 10
# In place of an exit code: the task is to go on in a new worker.
_AGAIN = 256


class Worker:
    def __init__(self, environment: dict[str, str]) -> None:
        self.environment, self.task = environment, -1
        self.tasks_begun, self.began = 0, 0.0
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs,))
        passive = {"OMP_WAIT_POLICY": os.environ.get("OMP_WAIT_POLICY", "PASSIVE")}
        with _as_parent(passive | environment):
            self._process.start()
        theirs.close()

    def start(self, number: int, task: Task) -> None:
        self.task, self.tasks_begun, self.began = number, self.tasks_begun + 1, monotonic()
        with suppress(OSError):  # `receive` finds that it died
            self.pipe.send(task)

    def receive(self) -> int | None:
        """The task's exit code, or None after passing on one of its messages."""
        try:
            message = self.pipe.recv()
        except (EOFError, OSError):
            self._process.join()
            return self._process.exitcode or 1
        if isinstance(message, int):
            return message
        log.LOGGER.log(*message)
        return None

    def is_alive(self) -> bool:
        return self._process.is_alive()

    def stop(self, now: bool = False) -> None:
        self.pipe.close()
        if now:
            self._process.terminate()
        self._process.join(_SECONDS_TO_STOP)
        self._process.kill()
        self._process.join()


def run_in_workers(
    tasks: Sequence[Task],
    environments: Sequence[dict[str, str]],
    on_failure: OnFailure | None = None,
    idle: list[Worker] | None = None,
) -> None:
    """Runs the tasks in one worker per environment. A failure does not stop the rest, and an interrupt stops all.

    With `idle`, workers are taken from that list where it has them, and are left in it for a later call.
    """
    pending, finished = deque(enumerate(tasks)), 0
    task_seconds: list[float] = []
    workers: dict[Any, Worker] = {}

    def add_worker(environment: dict[str, str]) -> None:
        worker = _reused(idle or [], environment) or Worker(environment)
        workers[worker.pipe] = worker
        worker.start(*pending.popleft())

    try:
        with _terminating_interrupts():
            for environment in environments[: len(pending)]:
                add_worker(environment)
            while workers:
                for worker in [workers[pipe] for pipe in wait(list(workers))]:
                    if (code := worker.receive()) is None:
                        continue
                    if code == _AGAIN:
                        pending.appendleft((worker.task, tasks[worker.task]))
                        workers.pop(worker.pipe).stop()
                        add_worker(worker.environment)
                        continue
                    finished += 1
                    # A worker's first task also fills the caches, which can take far longer than a job.
                    if worker.tasks_begun > 1 and not code:
                        task_seconds.append(monotonic() - worker.began)
                    left = _time_left(task_seconds, len(tasks) - finished, len(environments))
                    outcome = f"ended with exit code {code}" if code else "is done"
                    log.info(f"== Job {finished} of {len(tasks)} {outcome}{left} ==\n")
                    if code and on_failure:
                        on_failure(worker.task, _describe_exit(code))
                    if pending and not code:
                        worker.start(*pending.popleft())
                        continue
                    if idle is not None and not code:
                        idle.append(workers.pop(worker.pipe))
                        continue
                    # After a failure the process, or its GPU context, may be in any state.
                    workers.pop(worker.pipe).stop()
                    if pending:
                        add_worker(worker.environment)
    finally:
        for worker in workers.values():
            worker.stop(now=True)


def _reused(idle: list[Worker], environment: dict[str, str]) -> Worker | None:
    """Takes a worker with this environment out of the list, unless it has died while it waited."""
    for worker in idle:
        if worker.environment == environment and worker.is_alive():
            idle.remove(worker)
            return worker
    return None


def _time_left(task_seconds: Sequence[float], tasks_left: int, at_once: int) -> str:
    if not task_seconds or not tasks_left:
        return ""
    return f"; about {duration(fmean(task_seconds) * max(tasks_left / at_once, 1))} left"


@contextmanager
def _as_parent(environment: dict[str, str]) -> Iterator[None]:
    """A spawned process takes this one's environment, and would run its script again: its jobs bring what they need."""
    main, before = sys.modules["__main__"], dict(os.environ)
    sys.modules["__main__"] = ModuleType("__main__")
    os.environ.update(environment)
    try:
        yield
    finally:
        sys.modules["__main__"] = main
        for name in environment:
            del os.environ[name]
        os.environ.update(before)


@contextmanager
def _terminating_interrupts() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _describe_exit(code: int) -> str:
    if code < 0:
        hint = " The system may have run out of memory." if code == -signal.SIGKILL else ""
        return f"The process was ended by {signal.Signals(-code).name}.{hint}"
    return f"The process ended with exit code {code}."


class _Forwarding(logging.Handler):
    def __init__(self, pipe: Connection) -> None:
        super().__init__()
        self._pipe = pipe

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # the launcher is gone, and the job can still finish
            self._pipe.send((record.levelno, self.format(record)))


def _serve(pipe: Connection) -> None:
    # Ctrl-C reaches the whole process group; the launcher alone acts on it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    log.LOGGER.addHandler(_Forwarding(pipe))
    log.LOGGER.setLevel(logging.INFO)
    log.LOGGER.propagate = False
    new_process.is_replaceable = True
    # tqdm's usual lock is a semaphore, which is reported as leaked when a worker is stopped.
    tqdm.set_lock(threading.RLock())
    while True:
        try:
            task = pipe.recv()
        except (EOFError, OSError):
            return
        try:
            code = task()
        except NeedsNewProcess:
            code = _AGAIN
        with suppress(OSError):
            pipe.send(code)
        gc.collect()  # frees the last job's GPU memory
