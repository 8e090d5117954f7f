"""Tries the fast paths in another process, so that a crash or a hang costs a candidate and never the run."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from domainbed_ext.hparam import Hparams
from domainbed_ext.runs.arguments import TrainArgs
from domainbed_ext.training.speed.configs import SpeedPath
from domainbed_ext.utils import files

REQUEST = "request.pickle"
PLAIN_SECONDS = 1800.0
# A candidate has this many times as long as the plain path took, start-up included, and longer if it compiles.
PATIENCE = 4.0
COMPILING_SECONDS = 600.0


@dataclass
class Request:
    args: TrainArgs
    hparams: Hparams
    steps: int
    device: str
    threads: int
    # The plain path comes first.
    paths: list[SpeedPath]
    # From `plugins.pack`.
    definitions: bytes


@dataclass
class Outcome:
    """A candidate with no `problem` has passed. The errors are relative to the plain path."""

    path: SpeedPath
    seconds_per_step: float | None = None
    problem: str | None = None
    loss_error: float | None = None
    update_error: float | None = None
    crashed: bool = False
    # How often in a row it has run out of memory or time, which other work on the machine may have caused.
    shortages: int = 0


def answer(folder: Path, number: int, outcome: Outcome) -> None:
    files.write_text(folder / f"{number}.json", msgspec.json.encode(outcome).decode())


def run(request: Request, seconds: float = float("inf")) -> list[Outcome]:
    """An outcome for each path, or for the plain one alone if that fails. `seconds` limits them all together."""
    outcomes: list[Outcome] = []
    limit, end = PLAIN_SECONDS, time.monotonic() + seconds
    with tempfile.TemporaryDirectory(prefix="domainbed_ext_autotuning_") as name:
        folder = Path(name)
        (folder / REQUEST).write_bytes(pickle.dumps(request))
        while len(outcomes) < len(request.paths):
            with _process(folder, len(outcomes)) as process:
                for path in request.paths[len(outcomes) :]:
                    started = time.monotonic()
                    allowed = min(limit + COMPILING_SECONDS * path.compile, end - started)
                    outcomes.append(_await(process, folder, len(outcomes), path, allowed))
                    if outcomes[0].problem:
                        return outcomes
                    if len(outcomes) == 1:
                        limit = PATIENCE * (time.monotonic() - started)
                    if outcomes[-1].crashed:
                        break
    return outcomes


@contextmanager
def _process(folder: Path, first: int) -> Iterator[subprocess.Popen[bytes]]:
    """In a group of its own, which the compiler's workers end with. It ends itself when its input closes."""
    command = [sys.executable, "-m", f"{__package__}.worker", str(folder), str(first)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with (
        (folder / "log").open("wb") as log,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=environment, start_new_session=True
        ) as process,
    ):
        try:
            yield process
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)


def _await(process: subprocess.Popen[bytes], folder: Path, number: int, path: SpeedPath, seconds: float) -> Outcome:
    deadline, file = time.monotonic() + seconds, folder / f"{number}.json"
    while True:
        code = process.poll()
        if file.exists():
            return msgspec.json.decode(file.read_bytes(), type=Outcome)
        if code is not None:
            last_words = (folder / "log").read_text(errors="replace").strip().rpartition("\n")[2][:200]
            cause = signal.Signals(-code).name if code < 0 else last_words or f"exit code {code}"
            return Outcome(path, problem=f"it crashed ({cause})", crashed=True, shortages=int(code == -signal.SIGKILL))
        if time.monotonic() > deadline:
            return Outcome(path, problem=f"it gave no answer in {max(seconds, 0):.0f} s", crashed=True, shortages=1)
        time.sleep(0.05)
