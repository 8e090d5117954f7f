"""The matched ERM control: what must be equal, and the difference from it."""

import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from domainbed_ext.runs.identity import Setting
from domainbed_ext.runs.run import Run
from domainbed_ext.runs.states import State


def matches(method: Sequence[Run], control: Sequence[Run]) -> bool:
    """In every trial that both rows have, they had the same search, and each draw is matched."""
    ours, theirs = _by_trial_and_draw(method), _by_trial_and_draw(control)
    trials = ours.keys() & theirs.keys()
    return bool(trials) and all(
        ours[trial].keys() == theirs[trial].keys()
        and all(_is_matched(run, theirs[trial][draw]) for draw, run in ours[trial].items())
        for trial in trials
    )


def _is_matched(run: Run, control: Run) -> bool:
    moved = [r.header.info.gradient_steps if r.header.info else r.steps for r in (run, control)]
    return moved[0] == moved[1] and run.setting.is_matched_by(control.setting)


def _by_trial_and_draw(runs: Sequence[Run]) -> dict[int, dict[int, Run]]:
    found: dict[int, dict[int, Run]] = defaultdict(dict)
    for run in runs:
        if run.counts or run.state is State.STOPPED:
            found[run.header.args.trial_seed].setdefault(run.header.args.hparams_seed, run)
    return found


def shared(control: Setting) -> str:
    """The main settings that a method has in common with this control, for the notes."""
    values = {name: value for name, value in control.values.items() if name not in (control.drawn or ())}
    rate = values.get("ema_rate")
    values = {"averaging": "ema" if rate else "none", "lr_schedule": "constant"} | values
    names = ["optimizer", "lr", "batch_size", "averaging", "lr_schedule"]
    names += [name for name in ("lr_warmup", "fourier_mix", "style") if values.get(name) not in (None, 0, "none")]
    return ", ".join(f"{name} {values[name]}" for name in names if name in values)


@dataclass(frozen=True)
class Difference:
    """In the table's units. `margin` is half the 95% interval over trials, and None for a single trial."""

    mean: float
    margin: float | None
    control: str


def with_interval(mean: float, margin: float, digits: int = 1) -> str:
    return f"{mean:+.{digits}f} ({mean - margin:+.{digits}f} to {mean + margin:+.{digits}f})"


def renamed(difference: Difference, control: str) -> Difference:
    return replace(difference, control=control)


def paired_difference(
    method: Mapping[int, float], control: Mapping[int, float], label: str, level: float = 0.95
) -> Difference | None:
    """Student's t interval over the trials that both have. A trial's runs share their split, so they pair."""
    differences = [method[trial] - control[trial] for trial in method if trial in control]
    if not differences:
        return None
    if len(differences) == 1:
        return Difference(differences[0], None, label)
    from scipy.special import stdtrit

    error = statistics.stdev(differences) / math.sqrt(len(differences))
    return Difference(
        statistics.fmean(differences), float(stdtrit(len(differences) - 1, (1 + level) / 2)) * error, label
    )
