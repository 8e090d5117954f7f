"""`collect_results --images`: scores the model that each cell selected on further labelled images."""

import hashlib
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from domainbed_ext.datasets.images import digests
from domainbed_ext.datasets.index import Index, name_key
from domainbed_ext.datasets.listing import list_images
from domainbed_ext.errors import Damaged, UserError, counted
from domainbed_ext.inference import loading, scoring, seen
from domainbed_ext.inference.model import TrainedModel
from domainbed_ext.inference.options import ScoringOptions
from domainbed_ext.runs import metrics
from domainbed_ext.runs.formats import versions
from domainbed_ext.runs.selection import Selection, Tested
from domainbed_ext.runs.storage.model_file import digest, model_path
from domainbed_ext.training.init import parents
from domainbed_ext.training.speed import devices
from domainbed_ext.utils.log import warn_once
from domainbed_ext.utils.text import visible
from domainbed_ext.version import __version__


class Rescorer:
    """Replaces a cell's test score by its model's score on other images.

    If the images have a domain with the target's name, that domain stands for the target. Otherwise all of them do.
    """

    def __init__(self, images: Path, metric: str, options: ScoringOptions | None = None) -> None:
        self._images = images
        self._metric = metric
        self._options = options or ScoringOptions()
        self._index: Index | None = None

    def __call__(self, choice: Selection, target: int) -> Selection:
        model = TrainedModel(parents.load_selected_model(choice.run, choice.step))
        index, description = self._images_for_target(model, target)
        figures = self._cached_figures(model, model_path(choice.run.folder), index)
        if figures[self._metric] is None:
            raise UserError(f"{self._metric} has no value on {description}.")
        if figures["trained_on"] and self._options.score_trained_images:
            description += f" ({figures['trained_on']:,} of whose images trained a model, so that it scores too well)"
        elif figures["trained_on"]:
            description += f" (without the {figures['trained_on']:,} that trained a model, or whose group did)"
        if figures["of_unknown_classes"]:
            count = counted(figures["of_unknown_classes"], "image")
            warn_once(f"Left out {count} of {self._images}, because the models lack their classes.")
        return choice._replace(test=figures[self._metric], tested=Tested(description, figures["images"]))

    def _images_for_target(self, model: TrainedModel, target: int) -> tuple[Index, str]:
        """Returns the images that stand for a target, and their description."""
        if self._index is None:
            listing = list_images(self._images, self._options, class_names=model.class_names, trained=model.hparams)
            self._index = listing.index
        run_domains = model.info.domains
        name = visible(self._images.resolve().name)
        domains = {name_key(domain.name): domain for domain in self._index.domains}
        if len(domains) == 1 or domains.keys().isdisjoint(map(name_key, run_domains)):
            return self._index, f"all of {name}"
        target_name = run_domains[target]
        if name_key(target_name) not in domains:
            raise UserError(f"{self._images} has some of the sweep's domains, but lacks the target {target_name}.")
        return replace(self._index, domains=[domains[name_key(target_name)]]), f"its target's images in {name}"

    def _cached_figures(self, model: TrainedModel, model_file: Path, index: Index) -> dict[str, Any]:
        """Returns a model's figures on the images. The run's folder keeps them, under all that they depend on."""
        overlaps = seen.find_overlaps([model], index, self._options)
        # A plugin's code may be edited at any time, and no key would show it.
        if model.info.plugin_source or metrics.get_metric(self._metric).function.__module__ != metrics.__name__:
            return self._score(model, index, overlaps)
        content = digests.content_fingerprint(index, with_parts=False)
        names = index.classes, index.exact_classes, [domain.name for domain in index.domains]
        masks = [overlap.is_leaked.tobytes() for overlap in overlaps.values()]
        machine = devices.describe(devices.choose(self._options.device)), torch.__version__, __version__
        key = digest(model_file), content, names, masks, self._options, machine
        cache_file = model_file.with_name(f"scores_{hashlib.sha256(repr(key).encode()).hexdigest()[:12]}.json")
        with suppress(OSError, Damaged):
            return versions.SCORES.read_json(cache_file)
        figures = self._score(model, index, overlaps)
        with suppress(OSError):  # the sweep may be read-only
            versions.SCORES.write_json(cache_file, figures)
        return figures

    def _score(self, model: TrainedModel, index: Index, overlaps: dict[str, seen.Overlap]) -> dict[str, Any]:
        """Returns the metrics of a model on all domains of the index together."""
        loading.prepare(model, devices.choose(self._options.device))
        domains = scoring.score_index([model], index, self._options, overlaps).values()
        labels = np.concatenate([domain.labels for domain in domains])
        probabilities = np.concatenate([domain.predictions.probabilities for domain in domains])
        trained_on = sum(int(overlap.is_leaked.sum()) for overlap in overlaps.values())
        unknown = sum(sum(domain.unknown_classes.values()) for domain in domains)
        figures = metrics.score(metrics.Predictions(labels, probabilities))
        return figures | {"images": len(labels), "trained_on": trained_on, "of_unknown_classes": unknown}
