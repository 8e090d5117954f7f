"""Runs commands in worker processes that keep torch, weights, data and compiled code from job to job."""

import gc
import os
import select
import shlex
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from domainbed_ext import files, run_folder
from domainbed_ext.progress import duration
from domainbed_ext.scripts import train
from domainbed_ext.training.arguments import TRAIN_MODULE

_SECONDS_TO_STOP = 10


def train_flags(command: str) -> list[str] | None:
    """The flags of a command that runs our `train`, and None for any other command."""
    words = shlex.split(command)
    return words[3:] if words[1:3] == ["-m", TRAIN_MODULE] else None


def output_dir(command: str) -> Path | None:
    flags = train_flags(command)
    return None if flags is None else Path(train.make_parser().parse_args(flags).output_dir)


def run_command(command: str) -> int:
    """Our `train` runs in this process, and anything else in a shell."""
    flags = train_flags(command)
    return subprocess.call(command, shell=True) if flags is None else train.main(flags)


def note_failure(command: str, reason: str) -> None:
    """For a job that ended before it could say why."""
    folder = output_dir(command)
    ended = (run_folder.DONE, run_folder.FAILED, run_folder.DIVERGED)
    if folder is not None and not any((folder / name).exists() for name in ended):
        with suppress(OSError):
            files.write_text(folder / run_folder.FAILED, f"{reason}\n")


class _Worker:
    """Reads NUL-ended commands from its input, and answers each with its exit code on a pipe."""

    def __init__(self, environment: dict[str, str]) -> None:
        self.environment = environment
        self.command = ""
        self._answers, writer = os.pipe()
        launch = [sys.executable, "-m", __name__, str(writer)]
        self.process = subprocess.Popen(launch, stdin=subprocess.PIPE, pass_fds=[writer], env=os.environ | environment)
        os.close(writer)

    def fileno(self) -> int:
        return self._answers

    def start(self, command: str) -> None:
        self.command = command
        assert self.process.stdin is not None
        with suppress(BrokenPipeError):  # `result` finds that it died
            os.write(self.process.stdin.fileno(), os.fsencode(command) + b"\0")

    def result(self) -> int:
        answer = os.read(self._answers, 1)
        return answer[0] if answer else self.process.wait() or 1

    def stop(self, now: bool = False) -> None:
        assert self.process.stdin is not None
        self.process.stdin.close()
        if now:
            self.process.terminate()
        try:
            self.process.wait(_SECONDS_TO_STOP)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        os.close(self._answers)


def run_in_workers(commands: Sequence[str], environments: Sequence[dict[str, str]]) -> None:
    """One worker per environment. A failure does not stop the rest, and an interrupt stops all."""
    pending, workers = deque(commands), []
    started, finished = time.monotonic(), 0
    on_terminate = signal.signal(signal.SIGTERM, _interrupt)
    try:
        for environment in environments[: len(pending)]:
            workers.append(_Worker(environment))
            workers[-1].start(pending.popleft())
        while workers:
            for worker in select.select(workers, [], [])[0]:
                code = worker.result()
                finished += 1
                left = (time.monotonic() - started) / finished * (len(commands) - finished)
                outcome = f"ended with exit code {code}" if code else "is done"
                print(f"== Job {finished} of {len(commands)} {outcome}; about {duration(left)} left ==\n", flush=True)
                if code:
                    note_failure(worker.command, _describe_exit(code))
                # After a failure the process, or its GPU context, may be in any state.
                if code or not pending:
                    workers.remove(worker)
                    worker.stop()
                    if not pending:
                        continue
                    worker = _Worker(worker.environment)
                    workers.append(worker)
                worker.start(pending.popleft())
    finally:
        signal.signal(signal.SIGTERM, on_terminate)
        for worker in workers:
            worker.stop(now=True)


def _interrupt(*_: Any) -> None:
    raise KeyboardInterrupt


def _describe_exit(code: int) -> str:
    if code < 0:
        hint = " The system may have run out of memory." if code == -signal.SIGKILL else ""
        return f"The process was ended by {signal.Signals(-code).name}.{hint}"
    return f"The process ended with exit code {code}."


def _serve(answers: int) -> None:
    # Ctrl-C reaches the whole process group; the launcher alone acts on it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    received = b""
    while chunk := os.read(sys.stdin.fileno(), 65536):
        received += chunk
        if received.endswith(b"\0"):
            code = run_command(os.fsdecode(received[:-1]))
            received = b""
            sys.stdout.flush()
            os.write(answers, bytes([code % 256]))
            gc.collect()  # frees the last job's GPU memory


if __name__ == "__main__":
    with suppress(BrokenPipeError):  # the launcher is gone
        _serve(int(sys.argv[1]))
