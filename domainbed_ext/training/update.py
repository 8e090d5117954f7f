"""Scores an update and its parent on the same images, for the rule in `runs.parent`."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import msgspec
import numpy as np
import torch

from domainbed_ext.datasets import ImageDataset, groups, seen_images
from domainbed_ext.datasets.index import name_key
from domainbed_ext.datasets.loader.batches import RunData
from domainbed_ext.runs import metrics
from domainbed_ext.runs.metrics import Predictions
from domainbed_ext.runs.parent import FEW_IMAGES, Counts
from domainbed_ext.runs.records import IN, Record
from domainbed_ext.training import evaluator
from domainbed_ext.training.checkpoint import torch_files
from domainbed_ext.training.evaluator import Pass
from domainbed_ext.training.scorer import Scored
from domainbed_ext.training.setup import RunContext
from domainbed_ext.training.start.inheritance import PREPROCESSING

# The split of a pass over the new images that train.
_NEW_TRAINED = "new"
# The predictions for some images of each source domain, by its number.
_ByDomain = dict[int, Predictions]


class Comparison:
    """Knows which of a run's images are old, because they validated its parent, and which are new to that parent."""

    def __init__(self, run: RunContext) -> None:
        self._run = run
        self._is_old, self._is_new = _old_and_new(run)
        splits = run.data.splits
        self._new_trained = []
        if sum(self._is_new[env][splits[env].out].sum() for env in run.sources) < FEW_IMAGES:
            for env in run.sources:
                inner = splits[env].inner
                self._new_trained.append(Pass(env, inner[self._is_new[env][inner]], _NEW_TRAINED, env))

    def score(self, is_first: bool) -> Record:
        """Returns a checkpoint's scores with its counts. The first checkpoint's also has the parent's."""
        run = self._run
        record, images = self._summarise(evaluator.score_passes(run, evaluator.passes(run) + self._new_trained))
        return record | {"parent": self._score_parent(), "update_images": images} if is_first else record

    def _score_parent(self) -> Record:
        """Scores the parent as it was saved: with its own algorithm, heads, classes and preprocessing."""
        run, parent = self._run, self._run.parent
        assert parent is not None
        algorithm = torch_files.algorithm_of(parent.saved).to(run.data.device)
        data, ours, theirs = run.data, run.header.hparams, parent.header.hparams
        preprocessing = {name: theirs[name] for name in PREPROCESSING if name in theirs and name in ours}
        takes_features = algorithm.takes_cached_features() and ours["train_last_blocks"] == theirs.get(
            "train_last_blocks"
        )
        if not preprocessing.items() <= ours.items() or (run.info.cached_prefix and not takes_features):
            hparams = ours | preprocessing | {"data_augmentation": False}
            data = RunData(run.dataset, data.splits, hparams, data.device, accepted=True)
        as_parent = replace(run, algorithm=algorithm, data=data)
        passes = [each for each in evaluator.passes(as_parent) if not each.online]
        passes = [each for each in passes if each.split != IN or each.env not in run.sources]
        names = run.dataset.class_names
        columns = parent.labels_of(names)

        def with_our_classes(scored: Scored) -> Scored:
            scores = torch.full((len(scored.labels), len(names)), -torch.inf, dtype=scored.scores.dtype)
            if len(scores):
                scores[:, list(columns)] = scored.scores[:, list(columns.values())]
            return scored._replace(scores=scores)

        results = evaluator.score_passes(as_parent, passes + self._new_trained)
        record, _ = self._summarise((one_pass, with_our_classes(scored)) for one_pass, scored in results)
        return record | {"lacks": [name for label, name in enumerate(names) if label not in columns]}

    def _summarise(self, results: Iterator[tuple[Pass, Scored]]) -> tuple[Record, Record]:
        """Returns one model's record, and the counts of a model that is always right."""
        parts: dict[str, _ByDomain] = defaultdict(dict)

        def usual_results() -> Iterator[tuple[Pass, Scored]]:
            for one_pass, scored in results:
                masks = {}
                if one_pass.split == _NEW_TRAINED:
                    masks = {"trained": self._is_new}
                elif evaluator.is_source_validation(self._run, one_pass) and not one_pass.online:
                    masks = {"old": self._is_old, "new": self._is_new}
                for part, mask in masks.items():
                    chosen = torch.from_numpy(mask[one_pass.env][one_pass.positions])
                    if chosen.any():
                        probabilities = scored.scores[chosen].softmax(1).numpy()
                        parts[part][one_pass.env] = Predictions(scored.labels[chosen].numpy(), probabilities)
                if one_pass.split != _NEW_TRAINED:
                    yield one_pass, scored

        record = evaluator.summarise(self._run, usual_results())
        return record | {"update": self._count(parts, only_right=True)}, self._count(parts, only_right=False)

    def _count(self, parts: dict[str, _ByDomain], only_right: bool) -> Record:
        names, sites = self._run.dataset.class_names, self._run.info.domains

        def labels(predictions: Predictions) -> np.ndarray:
            return predictions.labels[predictions.correct] if only_right else predictions.labels

        def by_class(part: _ByDomain) -> dict[str, int]:
            counts = sum((each.per_class(labels(each)) for each in part.values()), np.zeros(len(names), int))
            return dict(zip(names, counts.tolist(), strict=True))

        pooled = [_pooled(list(parts[name].values())) for name in ("old", "new") if parts[name] and only_right]
        counts = Counts(
            old_by_class=by_class(parts["old"]),
            old_by_site={sites[env]: len(labels(predictions)) for env, predictions in parts["old"].items()},
            new_by_class=by_class(parts["new"]),
            new_trained=sum(by_class(parts["trained"]).values()),
            scores=[metrics.score(predictions) for predictions in pooled if len(predictions.labels) >= FEW_IMAGES],
        )
        return msgspec.to_builtins(counts)


def _pooled(parts: Sequence[Predictions]) -> Predictions:
    labels, probabilities = zip(*((part.labels, part.probabilities) for part in parts), strict=True)
    return Predictions(np.concatenate(labels), np.concatenate(probabilities))


def _old_and_new(run: RunContext) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Returns for each domain the masks of the images that only validated the parent, and of those it has not seen."""
    dataset = run.dataset
    if isinstance(dataset, ImageDataset) and run.inherited_images:
        domains = dataset.index.domains
        signatures = groups.signatures_of(dataset) if run.header.hparams.get("find_copies") else None
        seen = seen_images.recognise(run.inherited_images, domains, signatures)
        masks = seen.validated & ~seen.trained, ~(seen.validated | seen.trained)
        return groups.by_domain(masks[0], domains), groups.by_domain(masks[1], domains)
    # A parent that lists no images is known by its domains' names.
    assert run.info.init_from is not None
    old_sites = set(map(name_key, run.info.init_from.sources))
    is_old = [np.full(len(dataset[env]), name_key(name) in old_sites) for env, name in enumerate(run.info.domains)]
    return is_old, [~mask for mask in is_old]
