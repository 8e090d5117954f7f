"""The class scores of labelled images: of a run's own splits, a folder or a manifest."""

import difflib
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from domainbed_ext.datasets import folders
from domainbed_ext.datasets.custom import manifest, sheet
from domainbed_ext.datasets.images.digests import file_digests
from domainbed_ext.datasets.index import Index, name_key
from domainbed_ext.errors import UserError, counted, examples
from domainbed_ext.hparam import Hparams
from domainbed_ext.inference import given_images, projected_features, seen
from domainbed_ext.inference.model import Prediction, TrainedModel, combine, finite
from domainbed_ext.inference.predict import score_files
from domainbed_ext.inference.run_splits import RunSplits
from domainbed_ext.runs import metrics, outputs
from domainbed_ext.training import evaluator
from domainbed_ext.training.checkpoint.snapshot import Snapshot
from domainbed_ext.utils.log import warn
from domainbed_ext.utils.progress import progress


@dataclass
class Scored:
    """One domain's images, with each model's scores. Without `temperatures`, each model has its own."""

    models: Sequence[TrainedModel]
    labels: np.ndarray
    scores: Sequence[Tensor]
    temperatures: Sequence[float] | None = None
    # For each of `seen.USES`, which of the images a run had so. None where that is not known.
    seen: dict[str, np.ndarray] | None = None
    # The images of classes that the model lacks, which are not among the others.
    unknown: dict[str, int] = field(default_factory=dict)
    paths: Sequence[str] = ()
    # The first model's, from `projected_features`, if they were asked for.
    features: np.ndarray | None = None

    @cached_property
    def prediction(self) -> Prediction:
        return combine(self.models, self.scores, self.temperatures)

    @property
    def for_metrics(self) -> metrics.Predictions:
        return metrics.Predictions(self.labels, self.prediction.probabilities.numpy())

    @property
    def correct(self) -> np.ndarray:
        return self.for_metrics.correct


def score_split(model: TrainedModel, splits: RunSplits, env: int, with_features: bool = False) -> Scored:
    network = projected_features.appended(splits.network, model) if with_features else splits.network
    snapshot = Snapshot(model.algorithm, model.device)  # as in training, each split meets the trained state
    with progress(f"Scoring {splits.names[env]}", " images", total=len(splits.positions(env))) as bar:
        scores, labels = evaluator.gather(network, splits.batches(env), bar)
    snapshot.restore()
    scores, features = projected_features.parted(finite(scores)) if with_features else (finite(scores), None)
    return Scored([model], labels.numpy(), [scores], paths=splits.paths(env), features=features)


def score_images(
    models: Sequence[TrainedModel],
    place: Path,
    skip_bad: bool,
    columns: Hparams,
    output: Path | None = None,
    with_features: bool = False,
) -> dict[str, Scored]:
    """By domain. `columns` has the settings for reading a manifest. `output` must be none of the images."""
    index = index_of(models[0], place, skip_bad, columns)
    outputs.check(filter(None, [output]), index.files(), is_own=True)
    return score_index(models, index, skip_bad, sheet.is_sheet(place), with_features)


def index_of(model: TrainedModel, place: Path, skip_bad: bool, columns: Hparams) -> Index:
    if sheet.is_sheet(place):
        required = ["path", "label", *["domain"] * bool(columns.get("domain_column"))]
        settings = given_images.with_headings_of(model.hparams, columns)
        listed = given_images.read_sheet(place, settings, required, ["domain"])
        index = manifest.index_of(listed, skip_bad, remedy="--skip_bad_files")
    else:
        index = _index_folder(place, model.class_names)
    for note in index.notes:
        warn(note)
    return index


def score_index(
    models: Sequence[TrainedModel], index: Index, skip_bad: bool, is_manifest: bool, with_features: bool = False
) -> dict[str, Scored]:
    names = models[0].class_names
    model_labels, met, scored = _model_labels(index, names, is_manifest), seen.by_any(models), {}
    for domain in index.domains:
        labels, features = model_labels[domain.labels], None
        known, scores = np.flatnonzero(labels >= 0), [torch.zeros(0, len(names)).double()] * len(models)
        if paths := [os.path.join(domain.folder, domain.paths[at]) for at in known]:
            kept, scores = score_files(models, paths, skip_bad, with_features)
            known, paths = known[kept], [paths[at] for at in kept]
            if with_features:
                scores[0], features = projected_features.parted(scores[0])
        own = met and {use: np.isin(file_digests(domain)[known], digests) for use, digests in met.items()}
        unknown = dict(Counter(index.classes[label] for label in domain.labels[labels < 0]))
        scored[domain.name] = Scored(models, labels[known], scores, None, own, unknown, paths, features)
    return scored


def _model_labels(index: Index, names: Sequence[str], is_manifest: bool) -> np.ndarray:
    """The model's label for each class of the index, or -1."""
    key = str.casefold if is_manifest else name_key
    exact, loose = ({spell(name): label for label, name in enumerate(names)} for spell in (str, key))
    labels = np.array([exact.get(name, loose.get(key(name), -1)) for name in index.classes])
    if unknown := [name for name, label in zip(index.classes, labels, strict=True) if label < 0]:
        nearest = difflib.get_close_matches(unknown[0], names, n=1)
        hint = f" Did you mean {nearest[0]!r} for {unknown[0]!r}?" if nearest else ""
        if len(unknown) == len(labels):
            hint += " --label_column names another column, or with folder:-1 each image's folder." * is_manifest
            raise UserError(f"The model has none of the classes {examples(unknown)}. It has {examples(names)}.{hint}")
        count = sum(int((labels[domain.labels] < 0).sum()) for domain in index.domains)
        warn(f"Left out {counted(count, 'image')} of classes that the model lacks: {examples(unknown)}.{hint}")
    return labels


def _index_folder(root: Path, class_names: Sequence[str]) -> Index:
    if not root.is_dir():
        raise UserError(f"--images {root} is not a folder or a manifest.")
    inside, known = folders.subfolders(root), {*map(name_key, class_names), *folders.SPLIT_FOLDERS}
    is_one_domain = any(name_key(sub.name) in known for sub in inside) or not any(map(folders.subfolders, inside))
    return folders.index_folders([(folder.resolve().name, folder) for folder in ([root] if is_one_domain else inside)])
