"""Successive halving over the hyperparameter samples of one cell, as a pure function of their records."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from domainbed_ext.errors import UserError
from domainbed_ext.runs import selection
from domainbed_ext.runs.metrics import Metric
from domainbed_ext.runs.run import Run

# After an eighth of the steps half of the samples go on, after a quarter a quarter, and after half an eighth.
_SHARES = ((1 / 8, 2), (1 / 4, 4), (1 / 2, 8))
# From this many samples on, at most this share of the steps is trained.
_MANY, _BUDGET = 16, 0.4


class Rung(NamedTuple):
    """A checkpoint, and how many samples go on after it."""

    step: int
    survivors: int


class Decision(NamedTuple):
    """By sample."""

    # The step that each must reach next. None is the end.
    to_train: dict[int, int | None]
    # The step after which each was dropped.
    stopped: dict[int, int]


def rungs(samples: int, steps: int, checkpoint_freq: int) -> list[Rung]:
    """At checkpoints that the runs have anyway, so that halving changes nothing in a run that survives."""
    found = {int(steps * share) // checkpoint_freq * checkpoint_freq: max(1, samples // by) for share, by in _SHARES}
    made = [Rung(step, survivors) for step, survivors in found.items() if 0 < step < steps - 1]
    while samples >= _MANY and made and made[0].survivors > 1 and share_trained(samples, steps, made) > _BUDGET:
        made = [Rung(step, max(1, min(survivors, made[0].survivors - 1))) for step, survivors in made]
    if samples > 1 and (not made or (samples >= _MANY and share_trained(samples, steps, made) > _BUDGET)):
        raise UserError(
            f"Halving decides at checkpoints, and runs of {steps:,} steps with one every {checkpoint_freq:,} have too "
            f"few. Set --checkpoint_freq to {max(1, steps // 8):,} or less, or take more steps."
        )
    return made


def lengths(samples: int, steps: int, made: Sequence[Rung]) -> list[int]:
    """The steps that each sample trains, from the first to be dropped."""
    found: list[int] = []
    for step, survivors in [*made, Rung(steps - 1, 0)]:
        found += [step + 1] * (samples - survivors - len(found))
    return found


def share_trained(samples: int, steps: int, made: Sequence[Rung]) -> float:
    return sum(lengths(samples, steps, made)) / (samples * steps)


def decide(
    runs: Mapping[int, Run | None], made: Sequence[Rung], metric: Metric, diverged: Collection[int] = ()
) -> Decision:
    """Only the records up to a rung count there, so it does not matter how far a run has gone, or when."""
    alive = sorted(runs)
    stopped: dict[int, int] = {}
    for step, survivors in made:
        merits = {sample: _merit(runs[sample], step, metric) for sample in alive}
        merits |= {sample: -math.inf for sample in alive if merits[sample] is None and sample in diverged}
        if behind := [sample for sample, merit in merits.items() if merit is None]:
            return Decision(dict.fromkeys(behind, step), stopped)
        # Of equal ones the later goes on, as in the tables.
        ranked = sorted(alive, key=lambda sample: (merits[sample], sample), reverse=True)
        alive = sorted(ranked[:survivors])
        stopped |= dict.fromkeys(ranked[survivors:], step)
    return Decision(dict.fromkeys(alive), stopped)


def _merit(run: Run | None, step: int, metric: Metric) -> float | None:
    """None where the run has still to reach the step."""
    if run is None or not run.records or run.records[-1]["step"] < step:
        return None
    so_far = [record for record in run.records if record["step"] <= step]
    return metric.merit(selection.select_record(run.header, so_far, metric)[1])
