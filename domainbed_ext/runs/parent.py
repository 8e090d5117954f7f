"""What a run records of the model that it started from, and the rule by which an update replaces that parent.

Each record of an update has its `Counts` under the key `update`. The first also has the parent's scores and counts
under `parent`, and what a model without errors would count under `update_images`.
"""

import math
import statistics
from collections.abc import Sequence
from typing import Any

import msgspec

from domainbed_ext.runs.metrics import Metric
from domainbed_ext.runs.records import Record

# The step of the record that stands for the parent.
PARENT_STEP = -1
# With fewer images, one of them moves an accuracy by more than three points.
FEW_IMAGES = 30
# The share of the old sites' validation images that an update may lose.
_TOLERATED_LOSS = 0.01


class Origin(msgspec.Struct, frozen=True):
    """Some data that holds sources of a model, with the hyperparameters that say how to read it."""

    dataset: str
    data_dir: str | None
    hparams: dict[str, Any]


class StartingModel(msgspec.Struct, frozen=True, omit_defaults=True):
    """The model of ours that a run started from. Its digest is in the run's `backbone`."""

    # The domains that trained it, or that trained a model which it started from.
    sources: list[str]
    # This run's targets that are among those domains or share images with them, with the number of images left out.
    seen_targets: dict[str, int]
    # Whether the run is an update, in which that model is a candidate.
    is_update: bool = False
    # Where an update found those of the model's sources that its own data lacks.
    origins: list[Origin] = []


class Counts(msgspec.Struct, frozen=True):
    """A model's right answers on the old validation images, which validated the parent, and on those new to it."""

    old_by_class: dict[str, int]
    old_by_site: dict[str, int]
    new_by_class: dict[str, int]
    # On the new images that train. They are scored only if too few new ones validate.
    new_trained: int
    # Every metric on the old and on the new validation images, for each of the two that are not few.
    scores: list[dict[str, float | None]]

    @classmethod
    def of(cls, record: Record, key: str = "update") -> "Counts":
        return cls(**record[key])

    @property
    def old(self) -> int:
        return sum(self.old_by_class.values())

    @property
    def new(self) -> int:
        return sum(self.new_by_class.values())


def is_update(records: Sequence[Record]) -> bool:
    """Says whether these are the records of an update, from its first one on."""
    return "update_images" in records[0]


def kept_record(first: Record, candidates: Sequence[Record], metric: Metric) -> Record:
    """Returns the record of the model that an update keeps, which may be the parent. `first` is its first record.

    Of the checkpoints that do no harm and beat the parent, it keeps the best. If too few images can say which that is,
    it keeps the last.
    """
    parent = first["parent"] | {"step": PARENT_STEP}
    before, images = Counts.of(parent), Counts.of(first, "update_images")
    harmless = [record for record in candidates if not harm(Counts.of(record), before, images)]
    if has_enough_images(images):
        return max([parent, *harmless], key=lambda record: _merit(Counts.of(record), metric))
    better = [record for record in harmless if _right_answers(Counts.of(record)) > _right_answers(before)]
    return better[-1] if better else parent


def has_enough_images(images: Counts) -> bool:
    """Says whether validation can rank checkpoints: by the new images or, if the run has none, by the old ones."""
    return (images.new if images.new or images.new_trained else images.old) >= FEW_IMAGES


def harm(after: Counts, before: Counts, images: Counts) -> str | None:
    """Returns a phrase for the harm that a checkpoint does on the validation images, or None if it does none."""
    if before.old - after.old > _TOLERATED_LOSS * images.old:
        return f"the old sites fall from {before.old:,} to {after.old:,} right answers of {images.old:,}"
    changes = [(f"the old site {name}", right, after.old_by_site[name]) for name, right in before.old_by_site.items()]
    changes += [(f"the class {name}", right, after.old_by_class[name]) for name, right in before.old_by_class.items()]
    for subject, right, now in [*changes, ("the new site", before.new, after.new)]:
        # Chance moves a count by about its square root. So no recall may fall to zero, however few its images.
        if right and right - now >= math.sqrt(right):
            return f"{subject} falls from {right:,} to {now:,} right answers"
    return None


def _merit(counts: Counts, metric: Metric) -> float:
    values = [scores.get(metric.name) for scores in counts.scores]
    return statistics.fmean(-math.inf if value is None else metric.merit(value) for value in values)


def _right_answers(counts: Counts) -> tuple[int, int]:
    return counts.new + counts.new_trained, counts.old
