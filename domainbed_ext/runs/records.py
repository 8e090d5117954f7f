"""A checkpoint's record, and its keys."""

import base64
import functools
import itertools
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from domainbed_ext.runs.metrics import ACCURACY

Record = dict[str, Any]

# A source trains on `in`, and a target is tested on it. `out` is for validation, and `uda` is seen without labels.
IN, OUT, UNLABELED = "in", "out", "uda"
# The number of intervals between checkpoints from which a run's speed is estimated.
_INTERVALS_TIMED = 10


@functools.cache
def score_key(env: int, split: str, metric: str = ACCURACY, online: bool = False) -> str:
    """Returns the key of a score, such as `env0_in_acc`. `online` stands for the model before averaging."""
    prefix = "online_" if online else ""
    suffix = "acc" if metric == ACCURACY else metric
    return f"{prefix}env{env}_{split}_{suffix}"


def metric_of(key: str) -> str | None:
    """Returns the metric in the key of a score, or None for any other key."""
    match = re.fullmatch(rf"(?:online_)?env\d+_(?:{IN}|{OUT}|{UNLABELED})_(.+)", key)
    if match is None:
        return None
    return ACCURACY if match[1] == "acc" else match[1]


def answers_key(env: int) -> str:
    """Returns the key that says which of a target's test images were classified correctly."""
    return score_key(env, IN, "answers")


def pack_answers(correct: np.ndarray) -> str:
    """Returns one bit for each image, in base64."""
    return base64.b64encode(np.packbits(correct).tobytes()).decode()


def environment_count(record: Record) -> int:
    """Returns the number of domains that a record has scores of."""
    count = 0
    while score_key(count, OUT) in record:
        count += 1
    return count


def is_checkpoint(step: int, steps: int, frequency: int, score_first_step: bool) -> bool:
    """Returns whether a step is scored. As in DomainBed, those are the multiples of `frequency`, and the last step."""
    if step == steps - 1:
        return True
    return step % frequency == 0 and (step > 0 or score_first_step)


def seconds_per_step(records: Sequence[Record]) -> float | None:
    """Returns a run's recent time for a step, with its share of scoring and saving, or None if that is not known yet.

    Intervals that include start-up work count only if there are no others, and step 0 never counts.
    """
    start = {"step": -1, "elapsed": 0.0}
    recent = records[-_INTERVALS_TIMED - 1 :] if len(records) > _INTERVALS_TIMED else [start, *records]
    # The seconds and the steps of each interval.
    steady: list[tuple[float, int]] = []
    starting: list[tuple[float, int]] = []
    for before, record in itertools.pairwise(recent):
        steps = record["step"] - before["step"]
        seconds = _seconds_between(before, record)
        if record["step"] > 0 and steps > 0 and math.isfinite(seconds):
            if before is start or record.get("includes_startup"):
                starting.append((seconds, steps))
            else:
                steady.append((seconds, steps))
    intervals = steady or starting
    if not intervals:
        return None
    return sum(seconds for seconds, _ in intervals) / sum(steps for _, steps in intervals)


def _seconds_between(before: Record, record: Record) -> float:
    """Returns the time between two checkpoints, or NaN. DomainBed records only the time of the steps themselves."""
    try:
        if "elapsed" in record:
            return float(record["elapsed"] - before["elapsed"])
        return float(record["step_time"]) * (record["step"] - before["step"])
    except (KeyError, TypeError, ValueError):
        return math.nan
