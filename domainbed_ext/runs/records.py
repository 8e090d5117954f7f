"""A checkpoint's record, and its keys."""

import base64
import functools
import re
from typing import Any

import numpy as np

from domainbed_ext.runs.metrics import ACCURACY

Record = dict[str, Any]

# A source trains on `in`, and a target is tested on it. `out` is for validation, and `uda` is seen unlabeled.
IN, OUT, UNLABELED = "in", "out", "uda"


@functools.cache
def score_key(env: int, split: str, metric: str = ACCURACY, online: bool = False) -> str:
    """`online` is the model before averaging."""
    return f"{'online_' if online else ''}env{env}_{split}_{'acc' if metric == ACCURACY else metric}"


def metric_of(key: str) -> str | None:
    """None for a key that is no score."""
    found = re.fullmatch(rf"(?:online_)?env\d+_(?:{IN}|{OUT}|{UNLABELED})_(.+)", key)
    return None if found is None else ACCURACY if found[1] == "acc" else found[1]


def is_checkpoint(step: int, steps: int, frequency: int, score_first_step: bool) -> bool:
    """DomainBed scores every step that `frequency` divides, step 0 included, and the last."""
    return step == steps - 1 or (step % frequency == 0 and (step > 0 or score_first_step))


def answers_key(env: int) -> str:
    """Which of a target's test images were classified correctly, so that two runs can be compared image by image."""
    return score_key(env, IN, "answers")


def pack_answers(correct: np.ndarray) -> str:
    """One bit per image, in base64."""
    return base64.b64encode(np.packbits(correct).tobytes()).decode()


def environment_count(record: Record) -> int:
    count = 0
    while score_key(count, OUT) in record:
        count += 1
    return count
