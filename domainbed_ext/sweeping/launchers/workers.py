"""Runs a sweep's jobs in worker processes, which keep torch, weights, data and compiled code from job to job."""

import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import fmean
from time import monotonic

from domainbed_ext.utils import log
from domainbed_ext.utils.processes import Crashed, Worker, first_to_finish
from domainbed_ext.utils.progress import duration

# A task can be pickled, and returns an exit code.
Task = Callable[[], int]
# It is called with the number of the task that failed, and a sentence on how it ended.
OnFailure = Callable[[int, str], None]


@dataclass
class _Assignment:
    number: int
    started: float
    # A worker's first task also fills the caches, which can take far longer than a job.
    is_first_of_worker: bool


def run_in_workers(
    tasks: Sequence[Task],
    environments: Sequence[dict[str, str]],
    on_failure: OnFailure | None = None,
    idle: list[Worker] | None = None,
) -> None:
    """Runs the tasks in one worker per environment. A failure does not stop the rest, and an interrupt stops all.

    With `idle`, workers are taken from that list where it has them, and are left in it for a later call.
    """
    pending = deque(enumerate(tasks))
    busy: dict[Worker, _Assignment] = {}
    task_seconds: list[float] = []

    def start_next_task(environment: dict[str, str], worker: Worker | None = None) -> None:
        worker = worker or _take_idle(idle or [], environment)
        is_first = worker is None
        worker = worker or Worker(environment)
        number, task = pending.popleft()
        busy[worker] = _Assignment(number, monotonic(), is_first)
        worker.submit(task)

    try:
        with _sigterm_as_interrupt():
            for environment in environments[: len(tasks)]:
                # Threads that spin while they wait would take the cores of the other workers.
                start_next_task({"OMP_WAIT_POLICY": os.environ.get("OMP_WAIT_POLICY", "PASSIVE")} | environment)
            for finished in range(1, len(tasks) + 1):
                worker = first_to_finish(busy)
                assignment = busy.pop(worker)
                exit_code, failure = _outcome(worker)
                if not failure and not assignment.is_first_of_worker:
                    task_seconds.append(monotonic() - assignment.started)
                time_left = _time_left(task_seconds, len(tasks) - finished, len(environments))
                outcome = f"ended with exit code {exit_code}" if failure else "is done"
                log.info(f"== Job {finished} of {len(tasks)} {outcome}{time_left} ==\n")
                if failure and on_failure:
                    on_failure(assignment.number, failure)
                # After a failure the process, or its GPU context, may be in any state.
                if failure or (idle is None and not pending):
                    worker.stop()
                if pending:
                    start_next_task(worker.environment, None if failure else worker)
                elif idle is not None and not failure:
                    idle.append(worker)
    finally:
        for worker in busy:
            worker.stop(now=True)


def _outcome(worker: Worker) -> tuple[int, str | None]:
    """Returns the exit code of the worker's task and, if that failed, a sentence on how it ended."""
    try:
        exit_code = worker.result()
    except Crashed as crash:
        return crash.exit_code, str(crash)
    return exit_code, str(Crashed(exit_code)) if exit_code else None


def _take_idle(idle: list[Worker], environment: dict[str, str]) -> Worker | None:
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
def _sigterm_as_interrupt() -> Iterator[None]:
    """Treats SIGTERM like Ctrl-C for the duration of the block, so that the workers are stopped."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
