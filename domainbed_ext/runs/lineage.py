"""What a derived run, such as a soup, records about the runs that it was made from, which are its parents."""

import hashlib
from collections.abc import Iterable

import msgspec

from domainbed_ext.runs.records import OUT, score_key

SOUP, ENSEMBLE, ADAPTED = "DerivedSoup", "DerivedEnsemble", "DerivedT3A"
ALGORITHMS = (SOUP, ENSEMBLE, ADAPTED)


class Lineage(msgspec.Struct, frozen=True):
    # The `digest` of each finished parent, by the name of its folder.
    parents: dict[str, str]
    # The training steps of all parents together.
    parent_steps: int
    # The number of models that went into this one.
    models: int = 0
    # What the source domains chose, such as T3A's number of supports.
    choice: str | None = None


def digest(records: Iterable[dict], sources: Iterable[int]) -> str:
    """Returns a digest of a run's losses and source scores. It changes with the weights, but does not need them."""
    keys = ["loss", *(score_key(env, OUT) for env in sources)]
    values = [[record.get(key) for key in keys] for record in records]
    return hashlib.sha256(repr(values).encode()).hexdigest()[:12]
