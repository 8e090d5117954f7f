"""The command `evaluate`: the metrics, the confusions, and how well the uncertainty finds the errors."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from sklearn.metrics import roc_auc_score

from domainbed_ext.datasets.listing import Place, list_images
from domainbed_ext.inference import loading
from domainbed_ext.inference.calibration import USUAL_COVERAGES, count_for_coverage
from domainbed_ext.inference.model import TrainedModel, predict_from_scores
from domainbed_ext.inference.options import ScoringOptions
from domainbed_ext.inference.protected import check_replaceable, protected_files
from domainbed_ext.inference.relative_paths import report_root, with_relative_paths
from domainbed_ext.inference.run_splits import RunSplits, splits_of_ensemble
from domainbed_ext.inference.scoring import ScoredDomain, score_index, score_split
from domainbed_ext.inference.seen import find_overlaps
from domainbed_ext.inference.site.label_sheets import is_training_list
from domainbed_ext.runs import metrics
from domainbed_ext.runs.storage import outputs


class Evaluation(NamedTuple):
    """The models, and by the name of each domain its scored images and its figures.

    In files, the images' paths start from `root`.
    """

    models: list[TrainedModel]
    domains: dict[str, ScoredDomain]
    figures: dict[str, dict[str, Any]]
    root: Path

    def as_json(self) -> dict[str, Any]:
        """Returns the content of the JSON file."""
        domains = {}
        for name, figures in self.figures.items():
            domains[name] = figures | {"errors": with_relative_paths(figures["errors"], self.root)}
        return {"domains": domains}


def evaluate_models(
    runs: Sequence[Path],
    images: Place | None,
    options: ScoringOptions,
    *,
    data_dir: str | None,
    coverages: Sequence[float] | None,
    calibration: Path | None,
    output: Path | None,
) -> Evaluation:
    """Scores the models on labelled images, or else on their run's own splits.

    The caller writes `output`. It is refused here, before the work, if it would replace an input.
    """
    written = [output] if output else []
    outputs.check(written, runs)
    check_replaceable(output)
    models = loading.load_models(runs, options.device, in_run_precision=images is None, calibration=calibration)
    outputs.check(written, protected_files(runs, models, calibration))
    if coverages is None:
        has_thresholds = len(models) == 1 and models[0].calibration is not None
        coverages = USUAL_COVERAGES if has_thresholds else ()
    thresholds = {coverage: loading.abstention_threshold(models, coverage) for coverage in coverages}

    if images is None:
        member_splits = splits_of_ensemble(models, data_dir, options)
        outputs.check(written, (file for splits in member_splits for file in splits.input_files()))
        domains = _score_run_splits(member_splits)
    else:
        listing = list_images(images, options, class_names=models[0].class_names, trained=models[0].hparams)
        index = listing.index
        outputs.check(written, index.files())
        domains = score_index(models, index, options, find_overlaps(models, index, options))

    is_for_training = images is not None and is_training_list(listing)
    figures = {}
    for name, domain in domains.items():
        figures[name] = _figures(domain, thresholds)
        if images is not None:
            figures[name] |= _overlap_counts(domain) | {"unknown_classes": domain.unknown_classes}
            figures[name]["is_training_list"] = is_for_training
    given = images if images is not None else data_dir or models[0].args.data_dir
    places = [given] if models[0].preprocessor else []  # without files, the paths are only names
    root = report_root(places, [path for domain in domains.values() for path in domain.paths])
    return Evaluation(models, domains, figures, root)


def _score_run_splits(member_splits: Sequence[RunSplits]) -> dict[str, ScoredDomain]:
    """Scores each model on its own splits, which may differ in the images' size, and joins them as an ensemble."""
    domains = {}
    for env in member_splits[0].envs():
        members = [score_split(splits, env, as_recorded=True) for splits in member_splits]
        domains[member_splits[0].title(env)] = ScoredDomain.of_ensemble(members)
    return domains


def error_auroc(uncertainty: np.ndarray, correct: np.ndarray) -> float | None:
    """Returns the chance that an error is more uncertain than a right answer, or None unless there are both."""
    if correct.all() or not correct.any():
        return None
    return float(roc_auc_score(~correct, uncertainty))


def _figures(domain: ScoredDomain, thresholds: dict[float, float]) -> dict[str, Any]:
    """Returns one domain's figures. `thresholds` has the threshold for abstaining at each coverage."""
    if not len(domain.labels):
        no_values = dict.fromkeys([*metrics.METRICS, "error_auroc", "unfamiliar_share"])
        by_class: dict[str, Any] = {"class_accuracy": {}, "class_precision": {}, "confusion": {}}
        return {"images": 0, **no_values, **by_class, "coverage": [], "errors": []}
    confusion = _confusion(domain)
    answered = sum(map(Counter, confusion.values()), Counter[str]())
    figures: dict[str, Any] = {
        "images": len(domain.labels),
        **metrics.score(domain.predictions),
        "error_auroc": error_auroc(domain.uncertainty, domain.predictions.correct),
        "class_accuracy": {name: row.get(name, 0) / sum(row.values()) for name, row in confusion.items()},
        "class_precision": {name: confusion.get(name, {}).get(name, 0) / count for name, count in answered.items()},
        "confusion": confusion,
        "unfamiliar_share": None if domain.unfamiliar is None else float(domain.unfamiliar.mean()),
        "coverage": [_at_coverage(domain, coverage, threshold) for coverage, threshold in thresholds.items()],
        "errors": _errors(domain),
    }
    if domain.groups is not None:
        figures["groups"] = len(np.unique(domain.groups))
    return figures | _calibration_figures(domain)


def _confusion(domain: ScoredDomain) -> dict[str, dict[str, int]]:
    """Returns the number of images by true class and then by predicted class, without the zeros."""
    names = domain.models[0].class_names
    counts = Counter(zip(domain.labels, domain.predictions.predicted, strict=True))
    confusion: dict[str, dict[str, int]] = {}
    for (label, predicted), count in sorted(counts.items()):
        confusion.setdefault(names[label], {})[names[predicted]] = count
    return confusion


def _at_coverage(domain: ScoredDomain, coverage: float, threshold: float) -> dict[str, Any]:
    """Returns what the model's threshold answers, and the accuracy of the domain's own least uncertain images."""
    uncertainty, correct = domain.uncertainty, domain.predictions.correct
    answered = domain.answered(threshold)
    # All tied images are kept. They are in the order of their classes, which must not decide between them.
    surest = uncertainty <= np.sort(uncertainty)[count_for_coverage(coverage, len(correct)) - 1]
    return {
        "asked": coverage,
        "reached": float(answered.mean()),
        "accuracy": float(correct[answered].mean()) if answered.any() else None,
        "accuracy_of_surest": float(correct[surest].mean()) if surest.any() else None,
    }


def _errors(domain: ScoredDomain) -> list[dict[str, Any]]:
    """Returns the wrong answers, the most confident first."""
    predictions, names = domain.predictions, domain.models[0].class_names
    confidence = predictions.probabilities.max(1)
    wrong = np.flatnonzero(~predictions.correct)
    errors = []
    for position in wrong[np.argsort(-confidence[wrong], kind="stable")]:
        error = {
            "path": domain.paths[position],
            "label": names[domain.labels[position]],
            "class": names[predictions.predicted[position]],
            "probability": float(confidence[position]),
        }
        errors.append(error)
    return errors


def _calibration_figures(domain: ScoredDomain) -> dict[str, Any]:
    """Returns the calibration error without the temperatures, and what they were fitted on, if there are any."""
    calibrations = [model.calibration for model in domain.models if model.calibration]
    if not calibrations:
        return {}
    probabilities, _ = predict_from_scores(domain.models, domain.scores, temperatures=[1.0] * len(domain.models))
    uncalibrated = metrics.Predictions(domain.labels, probabilities.numpy())
    return {
        "uncalibrated_error": float(metrics.calibration_error(uncalibrated)),
        "calibrated_on": " and ".join(dict.fromkeys(calibration.fitted_on for calibration in calibrations)),
        "thresholds_from": calibrations[0].thresholds_from,
    }


def _overlap_counts(domain: ScoredDomain) -> dict[str, int | None]:
    """Returns how many of the images the models have met in their runs. None means that it is not known."""
    overlap = domain.overlap
    counts = {
        "trained_on": None if overlap is None else int(overlap.trained.sum()),
        "validated_on": None if overlap is None else int(overlap.validated.sum()),
        "left_out": domain.left_out,
    }
    if domain.groups is not None:
        counts["group_trained_on"] = None if overlap is None else int(overlap.group_trained.sum())
    return counts
