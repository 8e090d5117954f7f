"""Chooses a run's speed settings: those that it had, those that the user set, or the fastest that pass autotuning."""

from collections.abc import Sequence
from dataclasses import dataclass

from domainbed_ext.errors import UserError
from domainbed_ext.runs.header import RunHeader
from domainbed_ext.training.autotuning import verdicts
from domainbed_ext.training.autotuning.comparison import Outcome
from domainbed_ext.training.setup import RunContext
from domainbed_ext.training.speed import devices
from domainbed_ext.training.speed.settings import SWITCHES, SpeedSettings, candidates, without_autotuning

# Autotuning costs a GPU a few minutes of compiling, and a CPU some tens of steps.
STEPS_THAT_REPAY = {"cuda": 1000, "cpu": 300}
_AS_ASKED = "as the hyperparameters ask"


@dataclass(frozen=True)
class SpeedChoice:
    """A run's speed settings, and why it has them."""

    settings: SpeedSettings
    reason: str

    def __str__(self) -> str:
        return f"Speed settings: {self.settings}; {self.reason}."


def choose(run: RunContext, earlier: RunHeader | None = None) -> SpeedChoice:
    """Chooses the speed settings of a run. If it is being resumed, `earlier` is its stored header."""
    hparams, device = run.header.hparams, run.data.device
    kept = _choice_to_keep(run, earlier) if earlier else None
    if kept:
        return kept
    options = candidates(run.algorithm, hparams, device)
    if len(options) == 1:
        were_set = any(hparams[name] != "auto" for name in SWITCHES)
        return SpeedChoice(options[0], _AS_ASKED if were_set else "no others apply to this network and device")
    if run.header.steps < STEPS_THAT_REPAY[device.type]:
        reason = f"a run of under {STEPS_THAT_REPAY[device.type]:,} steps would not repay autotuning"
        return SpeedChoice(without_autotuning(run.algorithm, hparams, device), reason)
    try:
        return _fastest(options, verdicts.outcomes_for(run, options))
    except (OSError, UserError) as error:
        return SpeedChoice(options[0], f"autotuning could not run ({error})")


def _choice_to_keep(run: RunContext, earlier: RunHeader) -> SpeedChoice | None:
    """Returns the settings that a resumed run had, if its device is the same, with any that the user has set since."""
    hparams, device, info = run.header.hparams, run.data.device, earlier.info
    before = info.speed
    has_precision = before["precision"] in (*devices.native_precisions(device), hparams["precision"])
    if info.device != devices.describe(device) or not has_precision:
        return None
    inherited = {name: before[name] for name in SpeedSettings().as_hparams() if hparams[name] == "auto"}
    if before.get("activation_checkpointing"):
        inherited["activation_checkpointing"] = True
    settings = without_autotuning(run.algorithm, hparams | inherited, device)
    is_unchanged = settings.as_hparams().items() <= before.items()
    return SpeedChoice(settings, before["reason"] if is_unchanged else _AS_ASKED)


def _fastest(options: Sequence[SpeedSettings], outcomes: Sequence[Outcome]) -> SpeedChoice:
    """Chooses the fastest of the options that passed. The first outcome is that of the plain settings."""
    plain = outcomes[0]
    if plain.problem:
        return SpeedChoice(options[0], f"in autotuning the plain settings failed: {plain.problem}")
    passed = [outcome for outcome in outcomes if outcome.settings in options and not outcome.problem]
    failures = "".join(f"; not {outcome.settings}: {outcome.problem}" for outcome in outcomes if outcome.problem)
    if not passed:
        return SpeedChoice(options[0], f"no candidate passed autotuning{failures}")
    best = min(passed, key=_milliseconds)
    times = f"{_milliseconds(best):,.1f} ms a step against {_milliseconds(plain):,.1f} ms with the plain settings"
    return SpeedChoice(best.settings, f"the fastest of {len(passed)} that passed autotuning, at {times}{failures}")


def _milliseconds(outcome: Outcome) -> float:
    return 1000 * (outcome.seconds_per_step or 0)
