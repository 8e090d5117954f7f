"""`evaluate`: the metrics, the confusions, and how well the uncertainty finds the errors."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from sklearn.metrics import roc_auc_score
from tabulate import tabulate

from domainbed_ext.algorithms.derived import T3A
from domainbed_ext.errors import counted, examples
from domainbed_ext.hparam import Hparams
from domainbed_ext.inference import calibration as calibrations
from domainbed_ext.inference import run_splits, seen
from domainbed_ext.inference.labelled import Scored, score_images, score_split
from domainbed_ext.inference.model import TrainedModel, files_of, load_tuned, thresholds
from domainbed_ext.runs import metrics, outputs, versions
from domainbed_ext.utils import log
from domainbed_ext.utils.text import visible

Scores = dict[str, dict[str, Any]]

_USUAL_COVERAGES = (0.9, 0.8)
# A terminal holds no wider matrix, so more classes get a list of the commonest confusions.
_CLASSES_IN_A_MATRIX, _CONFUSIONS_LISTED = 20, 10
_ERRORS_LISTED = 10


def error_auroc(uncertainty: np.ndarray, correct: np.ndarray) -> float | None:
    """The chance that an error is more uncertain than a right answer. None without both."""
    return None if correct.all() or not correct.any() else float(roc_auc_score(~correct, uncertainty))


class Evaluation(NamedTuple):
    models: list[TrainedModel]
    domains: dict[str, Scored]
    scores: Scores


def evaluate(
    runs: Sequence[Path],
    images: Path | None,
    data_dir: str | None,
    device: str | None,
    skip_bad: bool,
    coverages: Sequence[float] | None = None,
    columns: Hparams | None = None,
) -> Scores:
    return evaluated(runs, images, data_dir, device, skip_bad, coverages, columns).scores


def evaluated(
    runs: Sequence[Path],
    images: Path | None,
    data_dir: str | None,
    device: str | None,
    skip_bad: bool,
    coverages: Sequence[float] | None = None,
    columns: Hparams | None = None,
    calibration: Path | None = None,
    output: Path | None = None,
) -> Evaluation:
    """The figures of each domain: of a labelled folder or a manifest, or else of the run's own splits.

    `output` is where the caller will write them. It is refused before the work if that would lose a file.
    """
    written = [output] if output else []
    outputs.check(written, [*runs, *filter(None, [images])])
    models = load_tuned(runs, device, as_trained=images is None, calibration=calibration)
    outputs.check(written, files_of(runs, models, calibration))
    if coverages is None:
        coverages = _USUAL_COVERAGES if len(models) == 1 and models[0].calibration else ()
    by_coverage = thresholds(models, coverages)
    if images is not None:
        domains = score_images(models, images, skip_bad, columns or {}, output)
        scores = {name: _figures(scored, by_coverage) | _counts(scored) for name, scored in domains.items()}
        return Evaluation(models, domains, scores)
    members, domains = run_splits.of_ensemble(models, data_dir), {}
    outputs.check(written, (file for splits in members for file in splits.files()))
    if any(isinstance(model.algorithm, T3A) for model in models):
        log.warn(
            "This T3A model has already adapted to all of its target's test images, so it is scored offline. Its "
            "table has the score of classifying them batch by batch, while it adapted."
        )
    for env in members[0].domains():
        each = [score_split(model, splits, env) for model, splits in zip(models, members, strict=True)]
        domains[members[0].label(env)] = replace(each[0], models=models, scores=[one.scores[0] for one in each])
    return Evaluation(models, domains, {name: _figures(scored, by_coverage) for name, scored in domains.items()})


def _counts(scored: Scored) -> dict[str, Any]:
    met = {f"{use}_on": scored.seen and int(scored.seen[use].sum()) for use in seen.USES}
    return met | {"unknown_classes": scored.unknown}


def _figures(scored: Scored, by_coverage: dict[float, float]) -> dict[str, Any]:
    if not len(scored.labels):
        empty = {"images": 0, "class_accuracy": {}, "confusion": {}, "coverage": [], "errors": []}
        return empty | dict.fromkeys([*metrics.METRICS, "error_auroc"])
    predictions, names = scored.for_metrics, scored.models[0].class_names
    correct, uncertainty = predictions.correct, scored.prediction.uncertainty.numpy()
    confusion: dict[str, dict[str, int]] = {}
    for (true, taken), count in sorted(Counter(zip(scored.labels, predictions.predicted, strict=True)).items()):
        confusion.setdefault(names[true], {})[names[taken]] = count
    figures: dict[str, Any] = {
        "images": len(correct),
        **metrics.score(predictions),
        "error_auroc": error_auroc(uncertainty, correct),
        "class_accuracy": {name: row.get(name, 0) / sum(row.values()) for name, row in confusion.items()},
        "confusion": confusion,
        "coverage": [_at_coverage(asked, limit, uncertainty, correct) for asked, limit in by_coverage.items()],
        "errors": _errors(scored),
    }
    if fitted := [model.calibration for model in scored.models if model.calibration]:
        plain = replace(scored, temperatures=[1.0] * len(scored.models))
        figures["uncalibrated_error"] = float(metrics.calibration_error(plain.for_metrics))
        figures["calibrated_on"] = " and ".join(dict.fromkeys(one.fitted_on for one in fitted))
        figures["thresholds_from"] = fitted[0].thresholds_from
    return figures


def _errors(scored: Scored) -> list[dict[str, Any]]:
    """The most confident first."""
    predictions, names = scored.for_metrics, scored.models[0].class_names
    wrong = np.flatnonzero(~predictions.correct)
    top = predictions.probabilities.max(1)
    return [
        {
            "path": scored.paths[at],
            "label": names[scored.labels[at]],
            "class": names[predictions.predicted[at]],
            "probability": float(top[at]),
        }
        for at in wrong[np.argsort(-top[wrong], kind="stable")]
    ]


def draw_coverage(panel: Any, uncertainty: np.ndarray, correct: np.ndarray, label: str) -> None:
    kept = np.arange(1, len(correct) + 1)
    panel.plot(100 * kept / len(kept), 100 * correct[uncertainty.argsort()].cumsum() / kept, label=label)
    panel.set(xlabel="Coverage: least uncertain images kept (%)", ylabel="Accuracy of those kept (%)")


def _at_coverage(asked: float, threshold: float, uncertainty: np.ndarray, correct: np.ndarray) -> dict[str, Any]:
    answered = uncertainty <= threshold
    # Ties are kept whole: images are in the order of their classes, which must not decide.
    surest = uncertainty <= np.sort(uncertainty)[calibrations.answered(asked, len(correct)) - 1]
    return {
        "asked": asked,
        "reached": float(answered.mean()),
        "accuracy": float(correct[answered].mean()) if answered.any() else None,
        "accuracy_of_surest": float(correct[surest].mean()) if surest.any() else None,
    }


def as_text(scores: Scores) -> str:
    blocks = [
        _summary(scores),
        "\n".join(map(visible, cautions(scores))),
        _coverages(scores),
        _class_accuracies(scores),
    ]
    confusions = [_confusions(visible(name), s["confusion"]) for name, s in scores.items() if s["images"]]
    return "\n\n".join(filter(None, [*blocks, *confusions, _worst_errors(scores)]))


def _worst_errors(scores: Scores) -> str:
    errors = sorted((e for s in scores.values() for e in s.get("errors", ())), key=lambda e: -e["probability"])
    rows = [[e["path"], e["label"], e["class"], 100 * e["probability"]] for e in errors[:_ERRORS_LISTED]]
    headers = ["Image", "Label", "Predicted", "Probability (%)"]
    title = "The most confident errors, which are often wrong labels (--output has all)"
    return f"{title}\n{_table(rows, headers, texts=3)}" if rows else ""


def cautions(scores: Scores) -> list[str]:
    lines = []
    for name, s in scores.items():
        total = counted(s["images"], "image")
        if s.get("trained_on"):
            lines.append(f"{name}: {s['trained_on']:,} of its {total} trained the model, so its figures are too good.")
        if s.get("validated_on"):
            lines.append(f"{name}: {s['validated_on']:,} of its {total} selected the model, as validation images.")
        if unknown := s.get("unknown_classes"):
            classes = examples([f"{label} ({count:,})" for label, count in unknown.items()])
            count = counted(sum(unknown.values()), "further image")
            lines.append(f"{name}: {count} could not be scored, since the model lacks their class: {classes}.")
    return lines


def _table(rows: list[list[Any]], headers: list[str], digits: Any = ".1f", texts: int = 1) -> str:
    rows, headers = [[*map(visible, row[:texts]), *row[texts:]] for row in rows], list(map(visible, headers))
    return tabulate(rows, headers, floatfmt=digits, missingval="n/a", disable_numparse=list(range(texts)))


def _percent(share: float | None) -> float | None:
    return share and 100 * share


def _summary(scores: Scores) -> str:
    registered = metrics.METRICS.values()
    fitted_on = next((s["calibrated_on"] for s in scores.values() if "calibrated_on" in s), None)
    rows = [
        [name, s["images"], *(s[m.name] and m.in_tables(s[m.name]) for m in registered), s["error_auroc"]]
        + [_percent(s.get("uncalibrated_error"))] * bool(fitted_on)
        for name, s in scores.items()
    ]
    headers = ["Domain", "Images", *(m.heading[0].upper() + m.heading[1:] for m in registered), "Error AUROC"]
    digits = ["", "", *(".1f" if metric.percent else ".3f" for metric in registered), ".3f", ".1f"]
    table = _table(rows, headers + ["Calibration error before (%)"] * bool(fitted_on), digits)
    return table + (f"\nCalibrated on {fitted_on}, so its figures on those images are optimistic." if fitted_on else "")


def _coverages(scores: Scores) -> str:
    keys = ("asked", "reached", "accuracy", "accuracy_of_surest")
    rows = [[name, *(_percent(at[key]) for key in keys)] for name, s in scores.items() for at in s["coverage"]]
    headers = ["Domain", "Coverage asked (%)", "Reached (%)", "Accuracy of the answers (%)", "Of the surest (%)"]
    last = "The last column is the accuracy of the domain's own least uncertain images, at just the share asked."
    return f"{_table(rows, headers)}\n{last}" if rows else ""


def _class_accuracies(scores: Scores) -> str:
    classes = sorted({name for s in scores.values() for name in s["class_accuracy"]})
    rows = [[name, *(_percent(s["class_accuracy"].get(name)) for s in scores.values())] for name in classes]
    return _table(rows, ["Class accuracy (%)", *scores])


def confusion_rows(confusion: dict[str, dict[str, int]]) -> tuple[list[str], list[list[Any]]]:
    """Headings and rows: a matrix or, for many classes, the commonest confusions."""
    classes = sorted({*confusion, *(name for row in confusion.values() for name in row)})
    if len(classes) <= _CLASSES_IN_A_MATRIX:
        rows = [[true, *(row.get(name, 0) for name in classes)] for true, row in confusion.items()]
        return ["True / predicted", *classes], rows
    wrong = Counter({(true, taken): n for true, row in confusion.items() for taken, n in row.items() if taken != true})
    return ["True", "Predicted", "Images"], [[*pair, count] for pair, count in wrong.most_common(_CONFUSIONS_LISTED)]


def _confusions(domain: str, confusion: dict[str, dict[str, int]]) -> str:
    headers, rows = confusion_rows(confusion)
    if headers[0] != "True":
        return f"Confusion matrix of {domain}\n{_table(rows, headers)}"
    return f"Commonest confusions of {domain} (--output has all)\n{_table(rows, headers, texts=2) if rows else 'None.'}"


def write_json(scores: Scores, output: Path) -> None:
    versions.SCORES.write_json(output, {"domains": scores})
