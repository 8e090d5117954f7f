"""Runs the candidates of autotuning. As a process, it answers each with a file, and ends at the first error."""

import os
import pickle
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from domainbed_ext import plugins
from domainbed_ext.errors import is_out_of_memory
from domainbed_ext.training import setup
from domainbed_ext.training.autotuning import autotune
from domainbed_ext.training.autotuning.measure import Probe, Trace
from domainbed_ext.training.checkpoint import random_state
from domainbed_ext.training.config import RunConfig
from domainbed_ext.training.speed import devices
from domainbed_ext.training.speed.configs import PathFailed, SpeedPath, first_line

# A candidate may be this many times as far from the plain path as half precision itself is from full, within these
# bounds on the relative error. Adam's first steps follow the gradients' signs, so updates differ far more than losses.
_TIMES_THE_ROUNDING = 3
_LOSS_BOUNDS = (0.01, 0.2)
_UPDATE_BOUNDS = (0.1, 0.8)


def relative_errors(trace: Trace, plain: Trace) -> dict[str, float]:
    """Of the losses, and of each module's update."""

    def error(ours: Tensor, theirs: Tensor) -> float:
        return float((ours - theirs).norm() / theirs.norm().clamp_min(1e-12))

    updates = {f"updates of {part}": error(trace.updates[part], update) for part, update in plain.updates.items()}
    return {"losses": error(trace.losses, plain.losses), **updates}


def disagreement(errors: dict[str, float], rounding: dict[str, float]) -> str | None:
    for name, error in errors.items():
        least, most = _LOSS_BOUNDS if name == "losses" else _UPDATE_BOUNDS
        allowed = min(most, max(least, _TIMES_THE_ROUNDING * rounding.get(name, 0)))
        if not error <= allowed:  # so NaN fails
            return f"its {name} differ from the plain path's by {error:.1%}, and {allowed:.1%} is allowed"
    return None


def _run_plain(parts: setup.RunContext, path: SpeedPath, reference: Path) -> autotune.Outcome:
    probe = Probe(parts, path, _clock(parts))
    trace = probe.trace()
    if not trace.losses.isfinite().all():
        return autotune.Outcome(path, problem="its loss is not finite")
    seconds = probe.seconds_per_step()
    del probe
    devices.release_cached_memory()
    rounding = {}
    if path.precision != "fp32":
        # Recomputed, so that it fits wherever half precision does.
        full = replace(path, precision="fp32", activation_checkpointing=True)
        rounding = relative_errors(Probe(parts, full).trace(), trace)
    torch.save({"trace": vars(trace), "rounding": rounding}, reference)
    return autotune.Outcome(path, seconds)


def _run_candidate(parts: setup.RunContext, path: SpeedPath, reference: Path) -> autotune.Outcome:
    plain = torch.load(reference, weights_only=True)
    probe = Probe(parts, path, _clock(parts))
    errors = relative_errors(probe.trace(), Trace(**plain["trace"]))
    loss_error, update_error = errors["losses"], max(list(errors.values())[1:], default=0)
    problem = disagreement(errors, plain["rounding"])
    seconds = None if problem else probe.seconds_per_step()
    return autotune.Outcome(path, seconds, problem, loss_error, update_error)


def _clock(parts: setup.RunContext) -> Callable[[], float]:
    """On a CPU the time that the cores worked, which other processes do not change."""
    if parts.data.device.type == "cuda":
        return time.perf_counter
    return lambda: time.process_time() / torch.get_num_threads()


def _end_with_the_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.killpg(0, signal.SIGKILL)


def _outcomes(request: autotune.Request, folder: Path, first: int) -> Iterator[autotune.Outcome]:
    parts = None
    for path in request.paths[first:]:
        try:
            if parts is None:
                config = RunConfig.of(request.args, request.hparams | {"data_placement": "stream"}, request.steps)
                parts = setup.prepare(config, torch.device(request.device)).open(for_timing=True)
            if path is request.paths[0]:
                outcome = _run_plain(parts, path, folder / "plain.pt")
            else:
                outcome = _run_candidate(parts, path, folder / "plain.pt")
        except Exception as error:
            cause, short = str(error) if isinstance(error, PathFailed) else first_line(error), is_out_of_memory(error)
            problem = f"it seems to have run out of memory ({cause})" if short else cause
            outcome = autotune.Outcome(path, problem=problem, crashed=True, shortages=int(short))
        devices.release_cached_memory()
        yield outcome


def run_here(request: autotune.Request) -> list[autotune.Outcome]:
    """For a GPU that no other process may open. Nothing guards against a crash or a hang."""
    device = devices.choose(request.device)
    before = random_state.capture_random_state(device)
    with tempfile.TemporaryDirectory() as name:
        outcomes = _outcomes(request, Path(name), 0)
        found = [plain := next(outcomes), *([] if plain.problem else outcomes)]
    random_state.restore_random_state(before, device)
    return found


def main(folder: Path, first: int) -> None:
    threading.Thread(target=_end_with_the_parent, daemon=True).start()
    request: autotune.Request = pickle.loads((folder / autotune.REQUEST).read_bytes())
    plugins.load(request.args.plugins)
    plugins.unpack(request.definitions)
    torch.set_num_threads(request.threads)
    for number, outcome in enumerate(_outcomes(request, folder, first), first):
        autotune.answer(folder, number, outcome)
        if outcome.crashed:  # the device may be in any state, so the next candidate gets a new process
            return


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
