"""Accuracy, calibration, and how well the uncertainty finds the errors."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.metrics import roc_auc_score
from tabulate import tabulate

from domainbed_ext.datasets import folders
from domainbed_ext.datasets.index import name_key
from domainbed_ext.errors import UnknownName, UserError
from domainbed_ext.inference.model import Prediction, TrainedModel, combine, load_tuned
from domainbed_ext.inference.predicting import predict_files
from domainbed_ext.inference.run_splits import RunSplits
from domainbed_ext.log import warn
from domainbed_ext.progress import progress
from domainbed_ext.runs import formats, metrics
from domainbed_ext.training import evaluation


@dataclass
class Scored:
    """One domain's images."""

    labels: np.ndarray
    prediction: Prediction

    @property
    def for_metrics(self) -> metrics.Predictions:
        return metrics.Predictions(self.labels, self.prediction.probabilities.numpy())

    @property
    def correct(self) -> np.ndarray:
        return self.for_metrics.correct


def error_auroc(uncertainty: np.ndarray, correct: np.ndarray) -> float | None:
    """The chance that an error is more uncertain than a right answer. None without both."""
    return None if correct.all() or not correct.any() else float(roc_auc_score(~correct, uncertainty))


def evaluate(
    runs: Sequence[Path], images: Path | None, data_dir: str | None, device: str | None, skip_bad: bool
) -> dict[str, dict[str, Any]]:
    """The figures of each domain: of a labelled folder, or else of the run's own splits."""
    models = load_tuned(runs, device, as_trained=images is None)
    if images is not None:
        domains = _score_folder(models, images, skip_bad)
    elif len(models) > 1:
        raise UserError("An ensemble needs --images: each run has its own splits, and trained on the others' images.")
    else:
        splits = RunSplits(models[0], data_dir)
        domains = {splits.label(env): score_split(models[0], splits, env) for env in splits.domains()}
    return {name: _figures(scored, models[0].class_names) for name, scored in domains.items()}


def score_split(model: TrainedModel, splits: RunSplits, env: int) -> Scored:
    with progress(f"Scoring {splits.names[env]}", " images", total=len(splits.positions(env))) as bar:
        scores, labels = evaluation.gather(model, splits.batches(env), bar)
    return Scored(labels.numpy(), combine([model], [scores]))


def _score_folder(models: Sequence[TrainedModel], root: Path, skip_bad: bool) -> dict[str, Scored]:
    if not root.is_dir():
        raise UserError(f"--images {root} is not a folder.")
    names = models[0].class_names
    label_of = {name_key(name): label for label, name in enumerate(names)} | {name: names.index(name) for name in names}
    inside = folders.subfolders(root)
    is_one_domain = any(name_key(sub.name) in label_of or name_key(sub.name) in folders.SPLIT_FOLDERS for sub in inside)
    is_one_domain |= not any(folders.subfolders(sub) for sub in inside)
    index = folders.index_folders([(folder.resolve().name, folder) for folder in ([root] if is_one_domain else inside)])
    for note in index.notes:
        warn(note)
    for name in index.classes:
        if name_key(name) not in label_of:
            raise UnknownName("class folder", name, names, "The model was not trained on it.")
    model_labels = np.array([label_of.get(name, label_of[name_key(name)]) for name in index.classes])
    scored = {}
    for domain in index.domains:
        kept, prediction = predict_files(models, [str(domain.folder / path) for path in domain.paths], skip_bad)
        scored[domain.name] = Scored(model_labels[domain.labels[kept]], prediction)
    return scored


def _figures(scored: Scored, class_names: list[str]) -> dict[str, Any]:
    correct = scored.correct
    return {
        "images": len(correct),
        **metrics.score(scored.for_metrics),
        "error_auroc": error_auroc(scored.prediction.uncertainty.numpy(), correct),
        "class_accuracy": {class_names[c]: float(correct[scored.labels == c].mean()) for c in np.unique(scored.labels)},
    }


def as_text(scores: dict[str, dict[str, Any]]) -> str:
    registered = metrics.METRICS.values()
    summary = [
        [name, s["images"], *(s[m.name] and m.in_tables(s[m.name]) for m in registered), s["error_auroc"]]
        for name, s in scores.items()
    ]
    headers = ["Domain", "Images", *(m.heading[0].upper() + m.heading[1:] for m in registered), "Error AUROC"]
    digits = ["", "", *(".1f" if metric.percent else ".3f" for metric in registered), ".3f"]
    classes = sorted({name for s in scores.values() for name in s["class_accuracy"]})
    by_class = [
        [name, *(100 * s["class_accuracy"][name] if name in s["class_accuracy"] else None for s in scores.values())]
        for name in classes
    ]
    options: dict[str, Any] = {"missingval": "n/a", "disable_numparse": [0]}
    return "\n\n".join(
        [
            tabulate(summary, headers, floatfmt=digits, **options),
            tabulate(by_class, ["Class accuracy (%)", *scores], floatfmt=".1f", **options),
        ]
    )


def write_json(scores: dict[str, dict[str, Any]], output: Path) -> None:
    formats.SCORES.write_json(output, {"domains": scores})
