"""Runs that are derived from others, their parents: which of those count, and whether they have changed since."""

import hashlib
from collections.abc import Iterable

import msgspec

from domainbed_ext.runs.records import OUT, score_key

SOUP, ENSEMBLE, ADAPTED = "DerivedSoup", "DerivedEnsemble", "DerivedT3A"


class Lineage(msgspec.Struct):
    # By the name of its folder: a `digest` of each parent that was finished.
    parents: dict[str, str]
    # The training steps of all parents, and the models that went into this one.
    parent_steps: int
    models: int = 0
    # What the source domains chose, such as T3A's number of supports.
    choice: str | None = None


def digest(records: Iterable[dict], sources: Iterable[int]) -> str:
    """Of what a training gave on its sources. It is there when the weights are not, and changes with them."""
    keys = ["loss", *(score_key(env, OUT) for env in sources)]
    return hashlib.sha256(repr([[record.get(key) for key in keys] for record in records]).encode()).hexdigest()[:12]
