"""Scores trained models on the images that a command is given, or on a run's own splits."""

import difflib
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from domainbed_ext.algorithms.derived import T3A
from domainbed_ext.datasets.index import Domain, Index, name_key
from domainbed_ext.errors import UserError, counted, examples
from domainbed_ext.inference.images import ImageChecker, ImageSet, shuffled_batches
from domainbed_ext.inference.model import (
    Prediction,
    TrainedModel,
    check_finite,
    predict_from_scores,
    projecting,
    scores_and_features,
)
from domainbed_ext.inference.options import ScoringOptions
from domainbed_ext.inference.run_splits import RunSplits
from domainbed_ext.inference.seen import Overlap
from domainbed_ext.inference.site.familiarity import pixel_statistics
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
        features: What each image's familiarity is judged by. It is empty unless asked for, or needed by a flag.
        groups: The number of each image's group, such as its patient, if the data has groups.
        positions: Each image's place in its domain.
        overlap: Which of the given images the models have met in their runs, or None if that is not known.
        left_out: The number of further images, which were not scored because they or their groups trained a model.
        unknown_classes: The number of further images, which were not scored, of each class that the models lack.
        unknown_positions: Their places in the domain, except for those whose group trained a model.
    """

    site: str
    models: Sequence[TrainedModel]
    scores: Sequence[Tensor]
    labels: np.ndarray
    paths: Sequence[str]
    features: np.ndarray
    groups: np.ndarray | None
    positions: np.ndarray
    overlap: Overlap | None = None
    left_out: int = 0
    unknown_classes: dict[str, int] = field(default_factory=dict)
    unknown_positions: np.ndarray = field(default_factory=lambda: np.zeros(0, int))

    @staticmethod
    def of_ensemble(members: Sequence["ScoredDomain"]) -> "ScoredDomain":
        """Joins several models' results on the same images."""
        features = [member.features for member in members if member.features.size]
        return replace(
            members[0],
            models=[member.models[0] for member in members],
            scores=[member.scores[0] for member in members],
            features=np.hstack(features) if features else members[0].features,
        )

    @cached_property
    def _prediction(self) -> Prediction:
        return predict_from_scores(self.models, self.scores)

    @cached_property
    def predictions(self) -> metrics.Predictions:
        """The labels and probabilities, as the metrics take them."""
        return metrics.Predictions(self.labels, self._prediction.probabilities.numpy())

    @property
    def uncertainty(self) -> np.ndarray:
        """Each image's uncertainty, as it is before the flag sets that of an unfamiliar image to 1."""
        return self._prediction.uncertainty.numpy()

    @cached_property
    def unfamiliar(self) -> np.ndarray | None:
        """Whether each image is unfamiliar, or None if the models cannot tell."""
        flags = predict_from_scores(self.models, self.scores, features=torch.from_numpy(self.features)).unfamiliar
        return None if flags is None else flags.numpy()

    def answered(self, threshold: float) -> np.ndarray:
        """Marks the images on which the model does not abstain at this threshold."""
        is_sure = self.uncertainty <= threshold
        return is_sure if self.unfamiliar is None else is_sure & ~self.unfamiliar


def score_split(splits: RunSplits, env: int, *, with_features: bool = False, as_recorded: bool = False) -> ScoredDomain:
    """Scores a run's model on a source domain's validation images, or on a target's test images.

    With `as_recorded`, T3A adapts to the images batch by batch from the start, as it did when its run was scored.
    Otherwise it uses its final prototypes, as it does for all other images.
    """
    model = splits.model
    algorithm = model.algorithm
    with_features = with_features or model.flags_unfamiliar
    adapts = as_recorded and isinstance(algorithm, T3A) and bool(algorithm.hparams["t3a_batch_size"])
    passes = 2 if adapts and with_features else 1
    with progress(f"Scoring {splits.names[env]}", " images", total=passes * len(splits.positions(env))) as bar:
        features = torch.empty(0)
        if with_features or not adapts:
            forward = partial(_forward_split, model, with_features)
            scores, features, labels = Scorer([algorithm], model.device).score(forward, splits.batches(env), bar)
        if adapts:
            scores, labels = _score_while_adapting(splits, env, bar)
    check_finite(scores)
    if with_features:
        # The batches above may hold cached features, so the pixels are read apart.
        statistics = torch.cat([pixel_statistics(images) for images in splits.images(env)])
        features = torch.cat([features, statistics.cpu().double()], dim=1)
    about_images = splits.paths(env), features.numpy(), splits.groups(env), splits.positions(env)
    return ScoredDomain(splits.names[env], [model], [scores], labels.numpy(), *about_images)


def _forward_split(model: TrainedModel, with_features: bool, x: Tensor) -> Output:
    """Runs the algorithm on a batch of a run's split, which is normalised already."""
    if with_features:
        return projecting(model, model.algorithm.predict, x)
    return Output(model.algorithm.predict(x))


def _score_while_adapting(splits: RunSplits, env: int, bar: tqdm) -> tuple[Tensor, Tensor]:
    """Returns T3A's scores and the labels."""
    t3a, lineage = splits.model.algorithm, splits.model.info.lineage
    assert isinstance(t3a, T3A) and lineage is not None and lineage.choice is not None
    scored = adapt.score_unadapted(t3a, splits.batches(env), splits.model.device, bar)
    scores = t3a.classify_while_adapting(scored.features, scored.scores, adapt.SUPPORT_LIMITS[lineage.choice])
    return scores, scored.labels


def score_images(
    models: Sequence[TrainedModel], images: ImageSet, options: ScoringOptions, with_features: bool = False
) -> Iterator[Scored]:
    """Yields the results for the images batch by batch, in a shuffled order.

    Each image's label is its position in `images`. The scores have the shape (images, models, classes). The features
    are those of each model that flags unfamiliar images, side by side, or with `with_features` those of every model.
    """
    checker = ImageChecker(models, options, [images])
    yield from _score_batches(models, images, checker, with_features)
    checker.finish()


def _score_batches(
    models: Sequence[TrainedModel], images: ImageSet, checker: ImageChecker, with_features: bool
) -> Iterator[Scored]:
    def forward(inputs: list[Tensor]) -> Output:
        outputs = [
            scores_and_features(model, images, with_features or model.flags_unfamiliar)
            for model, images in zip(models, inputs, strict=True)
        ]
        scores = torch.stack([output.scores for output in outputs], dim=1)
        features = [output.features for output in outputs if len(output.features)]
        return Output(scores, torch.cat(features, dim=1)) if features else Output(scores)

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
    everything = [_images_of(domain, np.arange(len(domain))) for domain in index.domains]
    checker = ImageChecker(models, options, everything)
    results = {}
    for domain in index.domains:
        labels, overlap = model_labels[domain.labels], overlaps.get(domain.name)
        is_known = labels != _UNKNOWN_CLASS
        is_left_out = np.zeros_like(is_known)
        if overlap is not None and not options.score_trained_images:
            is_left_out = overlap.is_leaked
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
            positions=positions,
            overlap=None if overlap is None else overlap.take(np.flatnonzero(is_known)),
            left_out=int((is_known & is_left_out).sum()),
            unknown_classes=dict(Counter(index.classes[label] for label in domain.labels[~is_known])),
            unknown_positions=np.flatnonzero(~is_known & ~is_left_out),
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
    images = _images_of(domain, positions)
    scored = Scored.concatenate(list(_score_batches(models, images, checker, with_features)))
    if not len(scored.labels):
        no_scores = torch.zeros(0, len(models), len(models[0].class_names), dtype=torch.float64)
        return no_scores, np.zeros(0), positions[:0]
    decoded, order = scored.labels.sort()
    features = scored.features[order] if len(scored.features) else scored.features
    return scored.scores[order], features.numpy(), positions[decoded.numpy()]


def _images_of(domain: Domain, positions: np.ndarray) -> ImageSet:
    return ImageSet(domain.name, _paths(domain, positions), [domain.name] * len(positions))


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
