"""`collect_results --images`: scores the model that each cell selected on further labelled images."""

import hashlib
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from domainbed_ext.datasets.images import digests
from domainbed_ext.datasets.index import Index, name_key
from domainbed_ext.errors import Damaged, UserError
from domainbed_ext.inference import labelled
from domainbed_ext.inference.model import load_tuned
from domainbed_ext.runs import metrics, selection, versions
from domainbed_ext.runs.model_file import model_path
from domainbed_ext.runs.selection import Choice, Tested
from domainbed_ext.utils.log import warn_once
from domainbed_ext.utils.text import visible


class Rescorer:
    """If the images have a domain of a target's name, that stands for the target. Otherwise all of them do."""

    def __init__(self, images: Path, metric: str) -> None:
        self._images, self._metric = images, metric
        self._index: Index | None = None

    def __call__(self, choice: Choice, target: int) -> Choice:
        run, header = choice.run, choice.run.header
        file = model_path(run.folder)
        kept = selection.select_record(header, run.records, metrics.get_metric(header.args.metric))[0]["step"]
        if choice.step != kept or header.info is None:
            raise UserError(
                f"This table selects step {choice.step:,} of {run.folder}, and its model is that of step {kept:,}. "
                f"--images needs the metric that it was launched with, {header.args.metric}."
            )
        index, description = self._for_target(header.info.domains, target, file)
        status = file.stat()
        key = digests.content_fingerprint(index, with_parts=False), status.st_size, status.st_mtime_ns
        stored = run.folder / f"scores_{hashlib.sha256(repr(key).encode()).hexdigest()[:12]}.json"
        found: dict[str, Any] = {}
        with suppress(OSError, Damaged):
            found = versions.SCORES.read_json(stored)
        if self._metric not in found:
            found = self._score(file, index)
            with suppress(OSError):  # the sweep may be read-only
                versions.SCORES.write_json(stored, found)
        if found[self._metric] is None:
            raise UserError(f"{self._metric} has no value on {description}.")
        if found["trained_on"]:
            description += f" ({found['trained_on']:,} of whose images trained a model, so that it scores too well)"
        return choice._replace(test=found[self._metric], tested=Tested(description, found["images"]))

    def _for_target(self, domains: list[str], target: int, model_file: Path) -> tuple[Index, str]:
        if self._index is None:
            self._index = labelled.index_of(load_tuned([model_file], None)[0], self._images, False, {})
        index, name = self._index, visible(self._images.resolve().name)
        named = {name_key(domain.name): domain for domain in index.domains}
        if len(named) == 1 or named.keys().isdisjoint(map(name_key, domains)):
            return index, f"all of {name}"
        if name_key(domains[target]) not in named:
            raise UserError(f"{self._images} has some of the sweep's domains, but lacks the target {domains[target]}.")
        return replace(index, domains=[named[name_key(domains[target])]]), f"its target's images in {name}"

    def _score(self, model_file: Path, index: Index) -> dict[str, Any]:
        models = load_tuned([model_file], None, calibrated=False)
        each = list(labelled.score_index(models, index, False, bool(index.lists)).values())
        if unknown := sum(sum(scored.unknown.values()) for scored in each):
            warn_once(f"{unknown:,} images of {self._images} are of classes that the models lack, and are left out.")
        labels, probabilities = (
            np.concatenate([getattr(s.for_metrics, n) for s in each]) for n in ("labels", "probabilities")
        )
        predictions = metrics.Predictions(labels, probabilities)
        return metrics.score(predictions) | {
            "images": len(labels),
            "trained_on": sum(int(scored.seen["trained"].sum()) for scored in each if scored.seen),
        }
