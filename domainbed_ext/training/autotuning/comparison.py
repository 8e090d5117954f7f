"""Takes a few steps with a candidate's speed settings, compares them with the plain steps, and times them."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from domainbed_ext.errors import is_out_of_memory
from domainbed_ext.hparam import Hparams
from domainbed_ext.runs.arguments import TrainArgs
from domainbed_ext.training import setup
from domainbed_ext.training.autotuning.measure import Probe, Trace
from domainbed_ext.training.speed import devices
from domainbed_ext.training.speed.settings import SpeedSettingFailed, SpeedSettings, first_line
from domainbed_ext.training.start.config import RunConfig

# A candidate may be this many times as far from the plain steps as half precision is from full precision. The relative
# error that is allowed stays within the bounds below. Adam's first steps follow the signs of the gradients, so updates
# differ far more than losses do.
_TIMES_THE_ROUNDING = 3
_LOSS_BOUNDS = (0.01, 0.2)
_UPDATE_BOUNDS = (0.1, 0.8)


@dataclass
class Request:
    """What another process needs to build a run and try candidates on it."""

    args: TrainArgs
    hparams: Hparams
    steps: int
    device: str
    threads: int
    # The plain settings come first.
    candidates: list[SpeedSettings]
    # The user's classes that cannot be imported, from `plugins.pack`.
    definitions: bytes


@dataclass
class Outcome:
    """How a candidate did. It has passed if it has no `problem`. The errors are relative to the plain steps."""

    settings: SpeedSettings
    seconds_per_step: float | None = None
    problem: str | None = None
    loss_error: float | None = None
    update_error: float | None = None
    # Whether it ended in an error, after which the device may be in any state.
    crashed: bool = False
    # How often in a row it has run out of memory or time, which other work on the machine may have caused.
    shortages: int = 0


class Comparison:
    """Tries a request's candidates in this process. The plain steps are kept in a file, which outlives a crash."""

    def __init__(self, request: Request, plain_steps_file: Path) -> None:
        self._request, self._plain_steps_file = request, plain_steps_file
        self._run: setup.RunContext | None = None

    def try_candidate(self, settings: SpeedSettings) -> Outcome:
        """Returns a candidate's outcome, also if it fails. The plain settings must have been tried first."""
        try:
            if settings == self._request.candidates[0]:
                outcome = self._record_plain_steps(settings)
            else:
                outcome = self._compare_with_plain_steps(settings)
        except Exception as error:
            problem = str(error) if isinstance(error, SpeedSettingFailed) else first_line(error)
            if is_out_of_memory(error):
                problem = f"it seems to have run out of memory ({problem})"
            outcome = Outcome(settings, problem=problem, crashed=True, shortages=int(is_out_of_memory(error)))
        devices.release_cached_memory()
        return outcome

    def _probe(self, settings: SpeedSettings) -> Probe:
        request, device = self._request, torch.device(self._request.device)
        if self._run is None:
            config = RunConfig.of(request.args, request.hparams | {"data_placement": "stream"}, request.steps)
            self._run = setup.prepare(config, device).open(for_timing=True)
        return Probe(self._run, settings, _clock(device))

    def _record_plain_steps(self, settings: SpeedSettings) -> Outcome:
        probe = self._probe(settings)
        trace = probe.trace()
        if not trace.losses.isfinite().all():
            return Outcome(settings, problem="its loss is not finite")
        seconds = probe.seconds_per_step()
        del probe
        devices.release_cached_memory()
        rounding = {}
        if settings.precision != "fp32":
            # With activation checkpointing, full precision fits wherever half precision does.
            full_precision = replace(settings, precision="fp32", activation_checkpointing=True)
            rounding = relative_errors(self._probe(full_precision).trace(), trace)
        torch.save({"trace": vars(trace), "rounding": rounding}, self._plain_steps_file)
        return Outcome(settings, seconds)

    def _compare_with_plain_steps(self, settings: SpeedSettings) -> Outcome:
        plain = torch.load(self._plain_steps_file, weights_only=True)
        probe = self._probe(settings)
        errors = relative_errors(probe.trace(), Trace(**plain["trace"]))
        update_error = max((error for name, error in errors.items() if name != "losses"), default=0)
        problem = disagreement(errors, plain["rounding"])
        seconds = None if problem else probe.seconds_per_step()
        return Outcome(settings, seconds, problem, errors["losses"], update_error)


def relative_errors(trace: Trace, plain: Trace) -> dict[str, float]:
    """Returns the relative error of the losses, and of each module's update."""

    def relative_error(value: Tensor, reference: Tensor) -> float:
        return float((value - reference).norm() / reference.norm().clamp_min(1e-12))

    errors = {"losses": relative_error(trace.losses, plain.losses)}
    for module, update in plain.updates.items():
        errors[f"updates of {module}"] = relative_error(trace.updates[module], update)
    return errors


def disagreement(errors: dict[str, float], rounding: dict[str, float]) -> str | None:
    """Describes the first error that rounding does not explain, if there is one."""
    for name, error in errors.items():
        least, most = _LOSS_BOUNDS if name == "losses" else _UPDATE_BOUNDS
        allowed = min(most, max(least, _TIMES_THE_ROUNDING * rounding.get(name, 0)))
        if not error <= allowed:  # This form also rejects NaN.
            return f"its {name} differ from the plain ones by {error:.1%}, and {allowed:.1%} is allowed"
    return None


def _clock(device: torch.device) -> Callable[[], float]:
    """Returns the clock for timing steps. On a CPU it counts the cores' work, which other processes do not change."""
    if device.type == "cuda":
        return time.perf_counter
    return lambda: time.process_time() / torch.get_num_threads()
