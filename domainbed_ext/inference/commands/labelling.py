"""Chooses the images of a site that are to be labelled, and checks and counts the labels that come back."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from domainbed_ext.datasets.sheets.sheet import CHOSEN_AS
from domainbed_ext.errors import UserError, counted, examples
from domainbed_ext.inference.images import ImageSet
from domainbed_ext.inference.model import TrainedModel
from domainbed_ext.inference.options import ScoringOptions
from domainbed_ext.inference.relative_paths import common_folder
from domainbed_ext.inference.scoring import score_images
from domainbed_ext.inference.site import label_sheets, sample
from domainbed_ext.inference.site.label_sheets import Labels
from domainbed_ext.inference.site.options import LabellingOptions
from domainbed_ext.utils import log

# If more of a sample is skipped, the accuracy has an interval but no estimate.
_MAX_SKIPPED_SHARE = 0.1


@dataclass(frozen=True)
class Site:
    """The images that a sample is drawn from.

    Attributes:
        model: The model that is measured.
        images: All images that were given.
        group_of: The group of each file that has one.
        seed: The seed of the sample.
        positions: The places in `images` of those that can be decoded, and have not trained the model.
    """

    model: TrainedModel
    images: ImageSet
    group_of: Mapping[str, str]
    seed: int
    positions: np.ndarray

    @cached_property
    def _names(self) -> list[str]:
        """Each image's path within the site, which stays the same if the site's folder moves."""
        root = common_folder(self.images.paths)
        return [os.path.relpath(path, root) for path in self.images.paths]

    def _group(self, position: int) -> str:
        return self.group_of.get(self.images.paths[position], self._names[position])

    @cached_property
    def _groups(self) -> np.ndarray:
        return np.array(list(map(self._group, self.positions)))

    @cached_property
    def _order(self) -> list[list[int]]:
        return sample.random_order([self._names[position] for position in self.positions], self._groups, self.seed)

    def write_sheets(self, options: LabellingOptions, known: Labels | None, least_familiar_first: np.ndarray) -> None:
        """Writes the random sample, and the list for training. That has none of the sample's images or groups."""
        sampled = self.positions[sample.draw(self._order, options.sample_size)].tolist()
        if options.to_train:
            # Another command may write the sample, so it is set aside wherever the site has room for both sheets.
            reserved = sampled if options.to_label or len(self.positions) >= 2 * options.sample_size else []
            measuring = [self._group(position) for position in [*reserved, *(known.by_position if known else ())]]
            is_free = np.isin(least_familiar_first, self.positions[~np.isin(self._groups, measuring)])
            if not is_free.any():
                raise UserError(
                    f"The sample takes all of {self.images.name}, and leaves --to_train no image. Give more images, or "
                    "a smaller --sample_size."
                )
            chosen = least_familiar_first[is_free][: options.sample_size].tolist()
            self._write_sheet(options.to_train, chosen, None, label_sheets.LEAST_FAMILIAR)
            log.info(f"Wrote {options.to_train}: the {counted(len(chosen), 'least familiar image')}, for training.")
        if options.to_label:
            self._write_sheet(options.to_label, sampled, known)
            log.info(f"Wrote {options.to_label}: a random sample of {counted(len(sampled), 'image')}, for measuring.")

    def _write_sheet(self, path: Path, chosen: Sequence[int], known: Labels | None, mark: str | None = None) -> None:
        """Writes a sheet of the images at these positions, with the labels that are known already."""
        files = [self.images.paths[position] for position in chosen]
        columns = {"label": [known.by_position.get(position, "") if known else "" for position in chosen]}
        # A site that has a `pixel_range` of its own is known by its name.
        sites = list(map(self.model.site_of, files))
        if all(sites):
            columns["domain"] = sites
        if self.group_of:
            columns["group"] = list(map(self._group, chosen))
        if mark:
            columns[CHOSEN_AS] = [mark] * len(chosen)
        label_sheets.write(path, files, columns)

    def measure(self, labels: Labels, answers: np.ndarray, scores: Mapping[str, np.ndarray]) -> dict[str, Any]:
        """Returns the report's entries about the accuracy.

        Args:
            labels: The filled-in sheet.
            answers: The model's label for each of `positions`.
            scores: Further values for each of `positions`, by their name. A random sample does not depend on them.
        """
        name, class_names = labels.sheet.name, self.model.class_names
        given = np.array([labels.by_position.get(position, "") for position in self.positions.tolist()], dtype=object)
        is_labelled = given != ""
        if not is_labelled.any():
            raise UserError(f"No labelled image of {name} is new to the model. --to_label writes a new sample.")
        in_sample = sample.due_labels(self._order, np.isin(self.positions, list(labels.by_position)), is_labelled)
        if not sample.was_drawn(self._order, is_labelled):
            for kind, values in {**scores, "predicted class": answers}.items():
                if sample.is_picked_by(values, in_sample, self._groups):
                    raise UserError(
                        f"{name} is no random sample of {self.images.name}: its images differ from the others in "
                        f"their {kind}. --to_label writes a random sample, and evaluate scores any labelled images."
                    )
        is_right, is_skipped = given == np.array(class_names, dtype=object)[answers], in_sample & ~is_labelled
        accuracy = sample.measure(is_right, is_skipped, in_sample, self._groups)
        counts = {
            "labelled": int(is_labelled.sum()),
            "groups": len(set(self._groups[in_sample])) if self.group_of else None,
            "skipped": int(is_skipped.sum()),
            "left_out": sum(map(bool, labels.by_position.values())) - int(is_labelled.sum()),
            "unknown_classes": dict(Counter(label for label in given[is_labelled] if label not in class_names)),
        }
        estimate = None if is_skipped.sum() > _MAX_SKIPPED_SHARE * in_sample.sum() else accuracy.value
        return {"estimated_accuracy": estimate, "accuracy_interval": [accuracy.low, accuracy.high], "sample": counts}


def check_spelling(
    labels: Labels, new_classes: Sequence[str], model: TrainedModel, images: ImageSet, options: ScoringOptions
) -> None:
    """Raises if a label that the model lacks seems to stand for one of its classes, and would count as an error."""
    sheet, class_names = labels.sheet, model.class_names
    unknown = sorted(set(labels.by_position.values()) - {"", *class_names, *new_classes})
    advice = "If the model really lacks such a class, name it after --new_classes."
    numbers = [label for label in unknown if label.removesuffix(".0").isdecimal()]
    if numbers and not any(name.isdecimal() for name in class_names):
        raise UserError(
            f"{sheet.name} has numbers for labels, such as {numbers[0]} in {sheet.rows_with('label', numbers[0])}. "
            f"Write the names of the model's classes: {examples(class_names, 20)}. {advice}"
        )
    if set(labels.by_position.values()).isdisjoint([*class_names, *new_classes]):
        raise UserError(
            f"No label of {sheet.name} is a class of the model. The sheet has {examples(unknown)}, and the model has "
            f"{examples(class_names, 20)}. {advice}"
        )
    misspelt = []
    for label in unknown:
        resembled = label_sheets.resembled_class(label, class_names)
        if resembled is None:
            continue
        # "house" may be a class of its own beside "horse". The images tell: few houses are taken for horses.
        positions = [position for position, given in labels.by_position.items() if given == label]
        paths, sites = ([values[position] for position in positions] for values in (images.paths, images.sites))
        batches = score_images(
            [model], ImageSet(images.name, paths, sites), replace(options, allow_constant_images=True)
        )
        answers = np.concatenate([batch.scores[:, 0].argmax(1) for batch in batches])
        if (answers == class_names.index(resembled)).mean() >= 0.5:
            misspelt.append(f"{label!r} for {resembled!r} in {sheet.rows_with('label', label)}")
    if misspelt:
        raise UserError(f"{sheet.name} seems to have {examples(misspelt)}. Mend the spelling. {advice}")
