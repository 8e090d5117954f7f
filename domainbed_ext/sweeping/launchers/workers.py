"""Runs a sweep's jobs in worker processes, which keep torch, weights, data and compiled code from job to job."""

import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from domainbed_ext.utils.processes import Crashed, Worker, first_to_finish

# A task can be pickled, and returns an exit code.
Task = Callable[[], int]
# It is called as each task ends, with the task's position and, if it failed, a sentence on how.
OnEnd = Callable[[int, str | None], None]


def run_in_workers(
    tasks: Sequence[Task], environments: Sequence[dict[str, str]], on_end: OnEnd, idle: list[Worker] | None = None
) -> None:
    """Runs the tasks in one worker per environment. A failure does not stop the rest, and an interrupt stops all.

    With `idle`, workers are taken from that list where it has them, and are left in it for a later call.
    """
    pending = deque(enumerate(tasks))
    # The position of the task that each worker is running.
    busy: dict[Worker, int] = {}

    def start_next_task(worker: Worker) -> None:
        position, task = pending.popleft()
        busy[worker] = position
        worker.submit(task)

    try:
        with _sigterm_as_interrupt():
            for variables in environments[: len(tasks)]:
                # Threads that spin while they wait would take the cores of the other workers.
                environment = {"OMP_WAIT_POLICY": os.environ.get("OMP_WAIT_POLICY", "PASSIVE")} | variables
                start_next_task(_take_idle(idle or [], environment) or Worker(environment))
            while busy:
                worker = first_to_finish(busy)
                failure = _failure_of(worker)
                on_end(busy[worker], failure)
                del busy[worker]
                if failure:
                    # The process, or its GPU context, may now be in any state.
                    worker.stop()
                    if pending:
                        start_next_task(Worker(worker.environment))
                elif pending:
                    start_next_task(worker)
                elif idle is None:
                    worker.stop()
                else:
                    idle.append(worker)
    finally:
        for worker in busy:
            worker.stop(now=True)


def _failure_of(worker: Worker) -> str | None:
    """Returns a sentence on how the worker's task failed, or None if it succeeded."""
    try:
        exit_code = worker.result()
    except Crashed as crash:
        return str(crash)
    return f"The process ended with exit code {exit_code}." if exit_code else None


def _take_idle(idle: list[Worker], environment: dict[str, str]) -> Worker | None:
    """Takes a worker with this environment out of the list, unless it has died while it waited."""
    for worker in idle:
        if worker.environment == environment and worker.is_alive():
            idle.remove(worker)
            return worker
    return None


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
