"""How far one trial can be trusted: the difference of two runs' accuracies, with an interval over the test images."""

import math
from statistics import NormalDist
from typing import NamedTuple

from domainbed_ext.runs import folder as run_folder
from domainbed_ext.runs.records import answers_key, count_disagreements
from domainbed_ext.runs.selection import Choice, Tested

_Z_95 = NormalDist().inv_cdf(0.975)


class Gap(NamedTuple):
    """In points of accuracy. `margin` is half the 95% interval, and `paired` says that it compares image by image."""

    mean: float
    margin: float
    paired: bool


def between(ours: Choice, theirs: Choice, target: int) -> Gap | None:
    """None where the images were not counted, or come in groups, such as patients, and so are not independent."""
    first, second = _tested(ours, target), _tested(theirs, target)
    if not (first and second):
        return None
    difference, paired = ours.test - theirs.test, bool(first.answers and second.answers) and first[:2] == second[:2]
    if paired:
        variance = _paired_variance(difference, count_disagreements(first.answers, second.answers), first.images)
    else:
        variance = _variance(ours.test, first.images) + _variance(theirs.test, second.images)
    return Gap(100 * difference, 100 * _Z_95 * math.sqrt(variance), paired)


def _paired_variance(difference: float, disagreements: int, images: int) -> float:
    """Agresti and Min (2005): half an image is added to each cell of the 2 x 2 table, so it is never 0."""
    return (disagreements + 1 - (difference * images) ** 2 / (images + 2)) / (images + 2) ** 2


def _variance(accuracy: float, images: int) -> float:
    """Agresti and Caffo (2000): one right and one wrong answer are added."""
    share = (accuracy * images + 1) / (images + 2)
    return share * (1 - share) / (images + 2)


def _tested(choice: Choice, target: int) -> Tested | None:
    header, info = choice.run.header, choice.run.header.info
    if not (info and info.inner_counts) or info.grouped:
        return None
    if choice.tested:
        return choice.tested
    # From the disk, since loading a sweep passes the answers over.
    record = next(r for r in run_folder.read_records(choice.run.folder)[1] if r["step"] == choice.step)
    split = header.identity.data, header.protocol, header.args.holdout_fraction, header.args.uda_holdout_fraction
    return Tested(repr(split), info.inner_counts[target], record.get(answers_key(target), ""))
