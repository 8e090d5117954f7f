"""Successive halving over the hyperparameter samples of one cell, as a pure function of their records."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from domainbed_ext.errors import UserError
from domainbed_ext.runs import selection
from domainbed_ext.runs.metrics import Metric
from domainbed_ext.runs.run import Run

# After an eighth of the steps, one sample in two goes on. After a quarter it is one in four, and so on.
_SCHEDULE = ((1 / 8, 2), (1 / 4, 4), (1 / 2, 8))
# A search with at least this many samples trains at most this share of the steps that the whole search would.
_MANY_SAMPLES = 16
_BUDGET = 0.4


class Rung(NamedTuple):
    """A checkpoint, and how many samples go on after it."""

    step: int
    survivors: int


class Decision(NamedTuple):
    """What halving does next with the samples of a cell, by their numbers."""

    # The step that each must reach next. None stands for the end of the run.
    to_train: dict[int, int | None]
    # The step after which each was dropped.
    stopped: dict[int, int]


def rungs(samples: int, steps: int, checkpoint_freq: int) -> list[Rung]:
    """Returns the points at which samples are dropped. Raises UserError if the runs have too few checkpoints.

    They are checkpoints that the runs have anyway, so halving changes nothing in a run that survives.
    """
    survivors_after = {}
    for share, one_in in _SCHEDULE:
        checkpoint = int(steps * share) // checkpoint_freq * checkpoint_freq
        survivors_after[checkpoint] = max(1, samples // one_in)
    ladder = [Rung(step, survivors) for step, survivors in survivors_after.items() if 0 < step < steps - 1]

    def is_over_budget() -> bool:
        return samples >= _MANY_SAMPLES and share_trained(samples, steps, ladder) > _BUDGET

    while ladder and ladder[0].survivors > 1 and is_over_budget():
        most = ladder[0].survivors - 1
        ladder = [Rung(step, min(survivors, most)) for step, survivors in ladder]
    if samples > 1 and (not ladder or is_over_budget()):
        raise UserError(
            f"Halving decides at checkpoints, and runs of {steps:,} steps with one every {checkpoint_freq:,} have too "
            f"few. Set --checkpoint_freq to {max(1, steps // 8):,} or less, or take more steps."
        )
    return ladder


def lengths(samples: int, steps: int, ladder: Sequence[Rung]) -> list[int]:
    """Returns the number of steps that each sample trains, in the order in which they are dropped."""
    trained: list[int] = []
    for step, survivors in [*ladder, Rung(steps - 1, 0)]:
        dropped_here = samples - survivors - len(trained)
        trained += [step + 1] * dropped_here
    return trained


def share_trained(samples: int, steps: int, ladder: Sequence[Rung]) -> float:
    """Returns the share of the whole search's steps that halving trains."""
    return sum(lengths(samples, steps, ladder)) / (samples * steps)


def decide(
    runs: Mapping[int, Run | None], ladder: Sequence[Rung], metric: Metric, diverged: Collection[int] = ()
) -> Decision:
    """Returns which samples train on, and which are dropped.

    At each rung only the records up to it count, so the decision does not depend on how far a run has gone beyond.
    """
    alive = sorted(runs)
    stopped: dict[int, int] = {}
    dropped: list[int] = []
    for step, survivors in ladder:
        merits, behind = {}, []
        for sample in alive:
            merit = _merit(runs[sample], step, metric)
            if merit is not None:
                merits[sample] = merit
            elif sample in diverged:
                merits[sample] = -math.inf
            else:
                behind.append(sample)
        if behind:
            return Decision(dict.fromkeys(behind, step), stopped)
        # The later sample wins a tie, as in the tables.
        ranked = sorted(alive, key=lambda sample: (merits[sample], sample), reverse=True)
        alive = sorted(ranked[:survivors])
        stopped |= dict.fromkeys(ranked[survivors:], step)
        dropped = ranked[survivors:] + dropped
    # If every survivor has diverged, the best of those that were dropped last goes on.
    runner_up = next((sample for sample in dropped if sample not in diverged), None)
    if runner_up is not None and all(sample in diverged for sample in alive):
        alive.append(runner_up)
        del stopped[runner_up]
    return Decision(dict.fromkeys(alive), stopped)


def _merit(run: Run | None, step: int, metric: Metric) -> float | None:
    """Returns a run's best source validation merit up to a step, or None if it has not reached that step."""
    if run is None or not run.records or run.records[-1]["step"] < step:
        return None
    so_far = [record for record in run.records if record["step"] <= step]
    _, score = selection.select_record(run.header, so_far, metric)
    return metric.merit(score)
