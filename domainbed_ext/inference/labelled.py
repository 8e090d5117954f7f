"""The class scores of labelled images: of a run's own splits, a folder or a manifest."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from torch import Tensor

from domainbed_ext.datasets import folders, manifest, sheet
from domainbed_ext.datasets.index import Index, name_key
from domainbed_ext.errors import UnknownName, UserError, examples
from domainbed_ext.hparam import Hparams
from domainbed_ext.inference.model import Prediction, TrainedModel, combine
from domainbed_ext.inference.predicting import score_files
from domainbed_ext.inference.run_splits import RunSplits
from domainbed_ext.log import warn
from domainbed_ext.progress import progress
from domainbed_ext.runs import metrics
from domainbed_ext.training import evaluation


@dataclass
class Scored:
    """One domain's images, with each model's scores. Without `temperatures`, each model has its own."""

    models: Sequence[TrainedModel]
    labels: np.ndarray
    scores: Sequence[Tensor]
    temperatures: Sequence[float] | None = None

    @cached_property
    def prediction(self) -> Prediction:
        return combine(self.models, self.scores, self.temperatures)

    @property
    def for_metrics(self) -> metrics.Predictions:
        return metrics.Predictions(self.labels, self.prediction.probabilities.numpy())

    @property
    def correct(self) -> np.ndarray:
        return self.for_metrics.correct


def score_split(model: TrainedModel, splits: RunSplits, env: int) -> Scored:
    with progress(f"Scoring {splits.names[env]}", " images", total=len(splits.positions(env))) as bar:
        scores, labels = evaluation.gather(splits.network, splits.batches(env), bar)
    return Scored([model], labels.numpy(), [scores])


def score_images(models: Sequence[TrainedModel], place: Path, skip_bad: bool, columns: Hparams) -> dict[str, Scored]:
    """By domain. `columns` names a manifest's headings where they are not those that the model was trained with."""
    names, is_manifest = models[0].class_names, sheet.is_sheet(place)
    if is_manifest:
        required = ["path", "label", *["domain"] * bool(columns.get("domain_column"))]
        listed = manifest.read(place, manifest.Columns.of(models[0].hparams | columns), required, ["domain"])
        index = manifest.index_of(listed, skip_bad, remedy="--skip_bad_files")
    else:
        index = _index_folder(place, names)
    for note in index.notes:
        warn(note)
    key = str.casefold if is_manifest else name_key
    label_of = {key(name): label for label, name in enumerate(names)} | {name: names.index(name) for name in names}
    for name in index.classes:
        if name not in label_of and key(name) not in label_of:
            raise UnknownName(
                "label" if is_manifest else "class folder", name, names, "The model was not trained on it."
            )
    model_labels = np.array([label_of[name if name in label_of else key(name)] for name in index.classes])
    sources = {name for m in models for env, name in enumerate(m.info["domains"]) if env not in m.args.test_envs}
    if seen := [domain.name for domain in index.domains if domain.name in sources]:
        warn(f"The model trained on images of {examples(seen)}. If these are among them, the figures are too good.")
    scored = {}
    for domain in index.domains:
        kept, scores = score_files(models, [str(domain.folder / path) for path in domain.paths], skip_bad)
        scored[domain.name] = Scored(models, model_labels[domain.labels[kept]], scores)
    return scored


def _index_folder(root: Path, class_names: Sequence[str]) -> Index:
    if not root.is_dir():
        raise UserError(f"--images {root} is not a folder or a CSV file.")
    inside, known = folders.subfolders(root), {*map(name_key, class_names), *folders.SPLIT_FOLDERS}
    is_one_domain = any(name_key(sub.name) in known for sub in inside) or not any(map(folders.subfolders, inside))
    return folders.index_folders([(folder.resolve().name, folder) for folder in ([root] if is_one_domain else inside)])
