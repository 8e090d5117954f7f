"""A checkpoint's record, and its keys."""

import functools
import re
from typing import Any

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


def environment_count(record: Record) -> int:
    count = 0
    while score_key(count, OUT) in record:
        count += 1
    return count
