"""`collect_results --images`: scores the model that each cell selected on further labelled images."""

import hashlib
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from domainbed_ext.datasets.images import digests
from domainbed_ext.datasets.index import Index, name_key
from domainbed_ext.datasets.listing import list_images
from domainbed_ext.errors import Damaged, UserError
from domainbed_ext.inference import scoring
from domainbed_ext.inference.loading import load_models
from domainbed_ext.inference.options import ScoringOptions
from domainbed_ext.runs import metrics, selection, versions
from domainbed_ext.runs.selection import Selection, Tested
from domainbed_ext.runs.storage.model_file import model_path
from domainbed_ext.utils.log import warn_once
from domainbed_ext.utils.text import visible

# Part of the key of stored figures, because a `predict` that depends on its batch scores otherwise in another order.
_BATCH_ORDER = "shuffled"


class Rescorer:
    """Replaces a cell's test score by its model's score on other images.

    If the images have a domain with the target's name, that domain stands for the target. Otherwise all of them do.
    """

    def __init__(self, images: Path, metric: str) -> None:
        self._images = images
        self._metric = metric
        self._index: Index | None = None

    def __call__(self, choice: Selection, target: int) -> Selection:
        model_file = model_path(choice.run.folder)
        _check_step_was_kept(choice)
        index, description = self._images_for_target(choice.run.header.info.domains, target, model_file)
        figures = self._cached_figures(model_file, index)
        if figures[self._metric] is None:
            raise UserError(f"{self._metric} has no value on {description}.")
        if figures["trained_on"]:
            description += f" ({figures['trained_on']:,} of whose images trained a model, so that it scores too well)"
        return choice._replace(test=figures[self._metric], tested=Tested(description, figures["images"]))

    def _images_for_target(self, run_domains: list[str], target: int, model_file: Path) -> tuple[Index, str]:
        """Returns the images that stand for a target, and their description."""
        if self._index is None:
            (model,) = load_models([model_file], calibrated=False)
            self._index = list_images(self._images, class_names=model.class_names, trained=model.hparams).index
        name = visible(self._images.resolve().name)
        domains = {name_key(domain.name): domain for domain in self._index.domains}
        if len(domains) == 1 or domains.keys().isdisjoint(map(name_key, run_domains)):
            return self._index, f"all of {name}"
        target_name = run_domains[target]
        if name_key(target_name) not in domains:
            raise UserError(f"{self._images} has some of the sweep's domains, but lacks the target {target_name}.")
        return replace(self._index, domains=[domains[name_key(target_name)]]), f"its target's images in {name}"

    def _cached_figures(self, model_file: Path, index: Index) -> dict[str, Any]:
        """Returns a model's figures on the images. They are kept in the run's folder until either changes."""
        status = model_file.stat()
        key = digests.content_fingerprint(index, with_parts=False), status.st_size, status.st_mtime_ns, _BATCH_ORDER
        cache_file = model_file.with_name(f"scores_{hashlib.sha256(repr(key).encode()).hexdigest()[:12]}.json")
        with suppress(OSError, Damaged):
            figures = versions.SCORES.read_json(cache_file)
            if self._metric in figures:
                return figures
        figures = self._score(model_file, index)
        with suppress(OSError):  # the sweep may be read-only
            versions.SCORES.write_json(cache_file, figures)
        return figures

    def _score(self, model_file: Path, index: Index) -> dict[str, Any]:
        """Returns every metric of a model on all domains of the index together."""
        models = load_models([model_file], calibrated=False)
        domains = scoring.score_index(models, index, ScoringOptions()).values()
        unknown = sum(sum(domain.unknown_classes.values()) for domain in domains)
        if unknown:
            warn_once(f"{unknown:,} images of {self._images} are of classes that the models lack, and are left out.")
        labels = np.concatenate([domain.labels for domain in domains])
        probabilities = np.concatenate([domain.predictions.probabilities for domain in domains])
        trained_on = sum(int(domain.overlap.trained.sum()) for domain in domains if domain.overlap is not None)
        figures = metrics.score(metrics.Predictions(labels, probabilities))
        return figures | {"images": len(labels), "trained_on": trained_on}


def _check_step_was_kept(choice: Selection) -> None:
    """Raises if the table selects another step than the one whose model the run kept."""
    run = choice.run
    launch_metric = run.header.args.metric
    record, _ = selection.select_record(run.header, run.records, metrics.get_metric(launch_metric))
    if choice.step != record["step"]:
        raise UserError(
            f"This table selects step {choice.step:,} of {run.folder}, and its model is that of step "
            f"{record['step']:,}. --images needs the metric that it was launched with, {launch_metric}."
        )
