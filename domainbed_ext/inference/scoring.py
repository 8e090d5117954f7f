"""Scores trained models on the images that a command is given, or on a run's own splits."""

import difflib
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from domainbed_ext.algorithms.derived import T3A
from domainbed_ext.datasets.index import Domain, Index, name_key
from domainbed_ext.errors import UserError, counted, examples
from domainbed_ext.inference.images import ImageChecker, ImageSet, shuffled_batches
from domainbed_ext.inference.model import Prediction, TrainedModel, check_finite, predict_from_scores
from domainbed_ext.inference.options import ScoringOptions
from domainbed_ext.inference.run_splits import RunSplits
from domainbed_ext.inference.seen import Overlap
from domainbed_ext.inference.site.projected_features import with_projected_features
from domainbed_ext.runs import metrics
from domainbed_ext.training.init import adapt
from domainbed_ext.training.scorer import Output, Scored, Scorer
from domainbed_ext.utils.log import warn
from domainbed_ext.utils.progress import progress

# The label of an image whose class the model lacks.
_UNKNOWN_CLASS = -1


@dataclass
class ScoredDomain:
    """The labelled images of one domain, with the class scores of one model or of each member of an ensemble.

    Attributes:
        site: The domain's name.
        models: The models.
        scores: Each model's class scores.
        labels: Each image's class, as the models number it.
        paths: Each image's file.
        features: Each image's projected features. It is empty unless they were asked for.
        groups: The number of each image's group, such as its patient, if the data has groups.
        overlap: Which of the given images the models have met in their runs, or None if that is not known.
        left_out: The number of further images, which were not scored because they or their groups trained a model.
        unknown_classes: The number of further images, which were not scored, of each class that the models lack.
    """

    site: str
    models: Sequence[TrainedModel]
    scores: Sequence[Tensor]
    labels: np.ndarray
    paths: Sequence[str]
    features: np.ndarray
    groups: np.ndarray | None
    overlap: Overlap | None = None
    left_out: int = 0
    unknown_classes: dict[str, int] = field(default_factory=dict)

    @cached_property
    def _prediction(self) -> Prediction:
        return predict_from_scores(self.models, self.scores)

    @cached_property
    def predictions(self) -> metrics.Predictions:
        """The labels and probabilities, as the metrics take them."""
        return metrics.Predictions(self.labels, self._prediction.probabilities.numpy())

    @property
    def uncertainty(self) -> np.ndarray:
        """Each image's uncertainty."""
        return self._prediction.uncertainty.numpy()


def score_split(splits: RunSplits, env: int, *, with_features: bool = False, as_recorded: bool = False) -> ScoredDomain:
    """Scores a run's model on a source domain's validation images, or on a target's test images.

    With `as_recorded`, T3A adapts to the images batch by batch from the start, as it did when its run was scored.
    Otherwise it uses its final prototypes, as it does for all other images.
    """
    model = splits.model
    algorithm = model.algorithm
    with progress(f"Scoring {splits.names[env]}", " images", total=len(splits.positions(env))) as bar:
        if as_recorded and isinstance(algorithm, T3A) and algorithm.hparams["t3a_batch_size"]:
            scored = _score_while_adapting(algorithm, splits, env, bar)
        else:
            forward = partial(_forward_split, model, with_features)
            scored = Scorer([algorithm], model.device).score(forward, splits.batches(env), bar)
    check_finite(scored.scores)
    labels, features = scored.labels.numpy(), scored.features.numpy()
    return ScoredDomain(
        splits.names[env], [model], [scored.scores], labels, splits.paths(env), features, splits.groups(env)
    )


def _forward_split(model: TrainedModel, with_features: bool, x: Tensor) -> Output:
    """Runs the algorithm on a batch of a run's split, which is normalised already."""
    if with_features:
        return with_projected_features(model, model.algorithm.predict, x)
    return Output(model.algorithm.predict(x))


def _score_while_adapting(t3a: T3A, splits: RunSplits, env: int, bar: tqdm) -> Scored:
    lineage = splits.model.info.lineage
    assert lineage is not None and lineage.choice is not None
    scored = adapt.score_unadapted(t3a, splits.batches(env), splits.model.device, bar)
    scores = t3a.classify_while_adapting(scored.features, scored.scores, adapt.SUPPORT_LIMITS[lineage.choice])
    return Scored(scores, torch.empty(0), scored.labels)


def score_images(
    models: Sequence[TrainedModel], images: ImageSet, options: ScoringOptions, with_features: bool = False
) -> Iterator[Scored]:
    """Yields the results for the images batch by batch, in a shuffled order.

    Each image's label is its position in `images`. The scores have the shape (images, models, classes). The features
    are the projected features of the one model.
    """
    checker = ImageChecker(models, options)
    yield from _score_batches(models, images, checker, with_features)
    checker.finish()


def _score_batches(
    models: Sequence[TrainedModel], images: ImageSet, checker: ImageChecker, with_features: bool
) -> Iterator[Scored]:
    def forward(inputs: list[Tensor]) -> Output:
        if with_features:
            (model,) = models
            scores, features = with_projected_features(model, model, inputs[0])
            return Output(scores[:, None], features)
        return Output(torch.stack([model(x) for model, x in zip(models, inputs, strict=True)], dim=1))

    scorer = Scorer([model.algorithm for model in models], models[0].device)
    with progress("Predicting", " images", total=len(images)) as bar:
        for batch in scorer.score_batches(forward, shuffled_batches(images, models, checker), bar):
            check_finite(batch.scores)
            yield batch.on_host()


def score_index(
    models: Sequence[TrainedModel],
    index: Index,
    options: ScoringOptions,
    overlaps: Mapping[str, Overlap],
    with_features: bool = False,
) -> dict[str, ScoredDomain]:
    """Scores each domain of some labelled images, except those that `overlaps` shows to have leaked into training.

    The classes are matched to the models' by name.
    """
    model_labels = _match_classes(index, models[0].class_names)
    checker = ImageChecker(models, options)
    results = {}
    for domain in index.domains:
        labels, overlap = model_labels[domain.labels], overlaps.get(domain.name)
        is_known = labels != _UNKNOWN_CLASS
        is_left_out = np.zeros_like(is_known)
        if overlap is not None and not options.score_trained_images:
            is_left_out = is_known & overlap.is_leaked
        chosen = np.flatnonzero(is_known & ~is_left_out)
        scores, features, positions = _score_domain(models, domain, chosen, checker, with_features)
        results[domain.name] = ScoredDomain(
            domain.name,
            models,
            scores.unbind(1),
            labels[positions],
            _paths(domain, positions),
            features,
            groups=None if domain.groups is None else domain.groups[positions],
            overlap=None if overlap is None else overlap.take(np.flatnonzero(is_known)),
            left_out=int(is_left_out.sum()),
            unknown_classes=dict(Counter(index.classes[label] for label in domain.labels[~is_known])),
        )
    checker.finish()
    if not any(len(domain.labels) for domain in results.values()):
        raise UserError(_explain_nothing_unseen(list(results.values())))
    return results


def _explain_nothing_unseen(domains: Sequence[ScoredDomain]) -> str:
    count = counted(sum(domain.left_out for domain in domains), "image")
    message = f"The model was trained on all {count}, or on their copies or groups. Give images that it has not seen."
    if any(domain.overlap and domain.overlap.group_trained.any() for domain in domains):
        message += ' If their groups share only their names with those in training, give --group_column "".'
    return message


def _score_domain(
    models: Sequence[TrainedModel], domain: Domain, positions: np.ndarray, checker: ImageChecker, with_features: bool
) -> tuple[Tensor, np.ndarray, np.ndarray]:
    """Returns the scores, features and positions of those of the images that can be decoded, in the domain's order."""
    images = ImageSet(domain.name, _paths(domain, positions), [domain.name] * len(positions))
    scored = Scored.concatenate(list(_score_batches(models, images, checker, with_features)))
    if not len(scored.labels):
        no_scores = torch.zeros(0, len(models), len(models[0].class_names), dtype=torch.float64)
        return no_scores, np.zeros(0), positions[:0]
    decoded, order = scored.labels.sort()
    features = scored.features[order] if with_features else scored.features
    return scored.scores[order], features.numpy(), positions[decoded.numpy()]


def _paths(domain: Domain, positions: np.ndarray) -> list[str]:
    return [os.path.join(domain.folder, domain.paths[position]) for position in positions]


def _match_classes(index: Index, class_names: Sequence[str]) -> np.ndarray:
    """Returns the model's label for each class of the index, and raises if the model has none of them."""
    # A sheet's labels are text as typed, where 1 and -1 differ. Folder names match whatever their separators.
    simplify = str.casefold if index.exact_classes else name_key
    by_name = {name: label for label, name in enumerate(class_names)}
    by_simplified_name = {simplify(name): label for label, name in enumerate(class_names)}
    labels = np.array(
        [by_name.get(name, by_simplified_name.get(simplify(name), _UNKNOWN_CLASS)) for name in index.classes]
    )
    unknown = [name for name, label in zip(index.classes, labels, strict=True) if label == _UNKNOWN_CLASS]
    if not unknown:
        return labels

    nearest = difflib.get_close_matches(unknown[0], class_names, n=1)
    hint = f" Did you mean {nearest[0]!r} for {unknown[0]!r}?" if nearest else ""
    if len(unknown) == len(labels):
        if index.exact_classes:
            hint += " --label_column names another column, or with folder:-1 each image's folder."
        raise UserError(f"The model has none of the classes {examples(unknown)}. It has {examples(class_names)}.{hint}")
    count = sum(int((labels[domain.labels] == _UNKNOWN_CLASS).sum()) for domain in index.domains)
    warn(f"Left out {counted(count, 'image')} of classes that the model lacks: {examples(unknown)}.{hint}")
    return labels
