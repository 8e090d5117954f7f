"""Tries the candidates in another process, so that a crash or a hang costs a candidate and never the run."""

import signal
import tempfile
import time
from functools import partial
from pathlib import Path

import torch

from domainbed_ext import plugins
from domainbed_ext.training.autotuning.comparison import Comparison, Outcome, Request
from domainbed_ext.training.checkpoint import random_state
from domainbed_ext.training.speed import devices
from domainbed_ext.training.speed.settings import SpeedSettings
from domainbed_ext.utils.processes import Crashed, Worker

PLAIN_SECONDS = 1800.0
# A candidate may take this many times as long as the plain settings took with start-up, and longer if it compiles.
PATIENCE = 4.0
COMPILING_SECONDS = 600.0
_PLAIN_STEPS_FILE = "plain_steps.pt"

# A worker keeps the run's data here from one candidate to the next.
_comparison: Comparison | None = None


def run(request: Request, seconds: float = float("inf")) -> list[Outcome]:
    """Returns an outcome for each candidate, or only for the plain settings if those fail.

    `seconds` limits the time of all candidates together.
    """
    outcomes: list[Outcome] = []
    seconds_per_candidate, deadline = PLAIN_SECONDS, time.monotonic() + seconds
    with tempfile.TemporaryDirectory(prefix="domainbed_ext_autotuning_") as name:
        folder = Path(name)
        worker = None
        try:
            for settings in request.candidates:
                started = time.monotonic()
                worker = worker or Worker(output=folder / "log")
                allowed = seconds_per_candidate + (COMPILING_SECONDS if settings.compile else 0)
                outcome = _outcome_from(worker, request, settings, folder, min(allowed, deadline - started))
                outcomes.append(outcome)
                if len(outcomes) == 1:
                    if outcome.problem:
                        break
                    seconds_per_candidate = PATIENCE * (time.monotonic() - started)
                if outcome.crashed:
                    worker.stop(now=True)
                    worker = None
        finally:
            if worker:
                worker.stop(now=True)
    return outcomes


def run_here(request: Request) -> list[Outcome]:
    """Tries the candidates in this process, for a GPU that no other process may open.

    Nothing guards against a crash or a hang.
    """
    device = devices.choose(request.device)
    state_before = random_state.capture_random_state(device)
    with tempfile.TemporaryDirectory() as name:
        comparison = Comparison(request, Path(name) / _PLAIN_STEPS_FILE)
        outcomes = [comparison.try_candidate(request.candidates[0])]
        if not outcomes[0].problem:
            outcomes += [comparison.try_candidate(settings) for settings in request.candidates[1:]]
    random_state.restore_random_state(state_before, device)
    return outcomes


def _outcome_from(worker: Worker, request: Request, settings: SpeedSettings, folder: Path, seconds: float) -> Outcome:
    try:
        return worker.call(partial(_try_in_worker, request, settings, folder), timeout=seconds)
    except TimeoutError:
        return Outcome(settings, problem=f"it gave no answer in {max(seconds, 0):.0f} s", crashed=True, shortages=1)
    except Crashed as crash:
        last_words = _last_line(folder / "log") or f"exit code {crash.exit_code}"
        cause = crash.signal.name if crash.signal else last_words
        was_killed = crash.signal is signal.SIGKILL
        return Outcome(settings, problem=f"it crashed ({cause})", crashed=True, shortages=int(was_killed))


def _last_line(file: Path) -> str:
    return file.read_text(errors="replace").strip().rpartition("\n")[2][:200] if file.exists() else ""


def _try_in_worker(request: Request, settings: SpeedSettings, folder: Path) -> Outcome:
    global _comparison
    if _comparison is None:
        plugins.load(request.args.plugins)
        plugins.unpack(request.definitions)
        torch.set_num_threads(request.threads)
        _comparison = Comparison(request, folder / _PLAIN_STEPS_FILE)
    return _comparison.try_candidate(settings)
