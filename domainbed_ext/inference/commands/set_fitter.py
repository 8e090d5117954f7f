"""Fits prediction sets to those of a site's labelled images that can stand for its future ones."""

import math
from collections.abc import Mapping

import numpy as np

from domainbed_ext.datasets import groups
from domainbed_ext.datasets.listing import ImageList
from domainbed_ext.errors import UserError, counted
from domainbed_ext.inference.scoring import ScoredDomain
from domainbed_ext.inference.seen import Overlap
from domainbed_ext.inference.site.label_sheets import is_training_list
from domainbed_ext.inference.site.prediction_sets import (
    PredictionSets,
    conformal_quantile,
    labels_needed,
    true_class_margins,
)
from domainbed_ext.utils import log


class SetFitter:
    """Checks before any scoring that some labelled images can support an error rate, and then fits the sets to them.

    An image that trained or selected the model is left out with its group, because the model does too well on it.
    Unfamiliar images count like all others, since the site's future images have their share of those.
    """

    def __init__(self, listing: ImageList, overlaps: Mapping[str, Overlap], error_rate: float) -> None:
        if is_training_list(listing):
            raise UserError(
                f"{listing.name} lists the least familiar images, which are for training, and are no measure of the "
                "site. --error_rate needs a random sample, which inspect_site --to_label writes."
            )
        self._name, self._error_rate, self._domains = listing.name, error_rate, listing.index.domains
        self._groups = np.concatenate(groups.related_sets(self._domains, None))
        self._is_new = np.ones(len(self._groups), bool)
        if overlaps:
            is_seen = np.concatenate([overlap.is_leaked | overlap.validated for overlap in overlaps.values()])
            self._is_new = ~np.isin(self._groups, self._groups[is_seen])
        self._check_enough(self._groups[self._is_new])

    def _check_enough(self, numbers: np.ndarray) -> None:
        count, needed = len(np.unique(numbers)), labels_needed(self._error_rate)
        if count >= needed:
            return
        unit = "labelled image" if count == len(numbers) else "group"
        message = (
            f"--error_rate {self._error_rate:g} needs at least {counted(needed, unit)}, and {self._name} has {count}"
        )
        if not self._is_new.all():
            message += (
                f", without the {counted(int((~self._is_new).sum()), 'image')} that trained or selected the model"
            )
        raise UserError(f"{message}. Label more images at random, or allow a higher rate.")

    def fit(self, scored: Mapping[str, ScoredDomain]) -> PredictionSets:
        """Returns the sets. An image of a class that the model lacks is in no set, and so counts as an error."""
        of_domains = []
        for domain in self._domains:
            result, margins = scored[domain.name], np.full(len(domain), np.nan)
            margins[result.positions] = true_class_margins(result.scores[0].numpy(), result.labels)
            margins[result.unknown_positions] = np.inf
            of_domains.append(margins)
        margins = np.concatenate(of_domains)
        is_used = self._is_new & ~np.isnan(margins)
        margins, numbers = margins[is_used], self._groups[is_used]
        self._check_enough(numbers)

        margin, unknown = conformal_quantile(margins, numbers, self._error_rate), int(np.isinf(margins).sum())
        if math.isinf(margin):
            raise UserError(
                f"The model lacks the class of {unknown:,} of the {len(margins):,} images, so no sets can promise "
                f"--error_rate {self._error_rate:g}. Allow a higher rate, or train a model that has these classes."
            )
        sets = PredictionSets(self._error_rate, margin)
        sizes = np.concatenate([sets.members(result.scores[0]).sum(1).numpy() for result in scored.values()])
        log.info(
            f"The prediction sets come from {counted(len(margins), 'image')}, and have {sizes.mean():.2f} classes on "
            f"average. They hold the true class for at least {100 * (1 - self._error_rate):g}% of further images that "
            "are drawn as these were."
        )
        if unknown:
            log.info(f"The {counted(unknown, 'image')} of classes that the model lacks counted as errors of the sets.")
        return sets
