"""The figures of `evaluate` as text for a terminal. This module does not import torch."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from tabulate import tabulate

from domainbed_ext.datasets.sheets.parquet_tables import shown_path
from domainbed_ext.errors import counted
from domainbed_ext.inference.site.site_text import counted_labels
from domainbed_ext.runs import metrics
from domainbed_ext.utils.text import visible

# By the name of each domain, what `evaluate` returns for it.
Figures = dict[str, dict[str, Any]]
Confusion = dict[str, dict[str, int]]

# A wider matrix does not fit a terminal, so more classes get a list of the commonest confusions.
_MAX_MATRIX_CLASSES = 20
_CONFUSIONS_LISTED = 10
_ERRORS_LISTED = 10
TRAINING_LIST_CAUTION = (
    "The sheet lists the least familiar images, which are for training. Their figures are no measure of the site. To "
    "measure it, label the random sample of inspect_site --to_label."
)
ABSTENTION_NOTE = (
    "The model abstains on the images that are unfamiliar or too uncertain. The last column is the accuracy that it "
    "would have on the least uncertain of these images, if it answered the share asked."
)


def describe_evaluation(figures: Figures) -> str:
    """Returns the tables that the command prints."""
    abstention = abstention_table(figures)
    blocks = [
        "\n".join(map(visible, cautions(figures))),
        _summary(figures),
        f"{_table(*abstention)}\n{ABSTENTION_NOTE}" if abstention[1] else "",
        _by_class(figures, "class_accuracy", "Recall (%)"),
        _by_class(figures, "class_precision", "Precision (%)"),
        *(_confusions(visible(name), domain["confusion"]) for name, domain in figures.items() if domain["images"]),
        _most_confident_errors(figures),
    ]
    return "\n\n".join(block for block in blocks if block)


def cautions(figures: Figures) -> list[str]:
    """Returns a sentence for each kind of image that was left out, or that distorts a domain's figures."""
    sentences = []
    if any(domain.get("is_training_list") for domain in figures.values()):
        sentences.append(TRAINING_LIST_CAUTION)
    for name, domain in figures.items():
        total = counted(domain["images"], "image")
        trained = (domain.get("trained_on") or 0) + (domain.get("group_trained_on") or 0)
        cause = "trained the model, or are copies or of the groups of images that did"
        if domain.get("left_out"):
            sentences.append(f"{name}: left out {counted(trained, 'further image')} that {cause}.")
        elif trained:
            sentences.append(f"{name}: {trained:,} of its {total} {cause}, so its figures are too good.")
        if domain.get("validated_on"):
            sentences.append(
                f"{name}: {domain['validated_on']:,} of its {total} selected the model, as validation images."
            )
        if domain.get("unknown_classes"):
            count = counted(sum(domain["unknown_classes"].values()), "further image")
            sentences.append(
                f"{name}: the tables leave out {count} whose label the model lacks: "
                f"{counted_labels(domain['unknown_classes'])}. With them as errors, the accuracy is "
                f"{accuracy_with_unknown_classes(domain):.0%}."
            )
        if (domain.get("unfamiliar_share") or 0) > 0.5 and not domain.get("is_training_list"):
            sentences.append(
                f"{name}: {domain['unfamiliar_share']:.0%} of the images are unfamiliar, and get no answer. The "
                "figures measure the site only if the images were drawn at random, and not as the least familiar."
            )
    return sentences


def accuracy_with_unknown_classes(domain: dict[str, Any]) -> float:
    """Returns a domain's accuracy if the images of classes that the model lacks count as errors."""
    unknown = sum(domain.get("unknown_classes", {}).values())
    return (domain["accuracy"] or 0) * domain["images"] / (domain["images"] + unknown)


def metric_headings() -> list[str]:
    """Returns a column heading for each registered metric."""
    return [metric.heading[0].upper() + metric.heading[1:] for metric in metrics.METRICS.values()]


def class_table(domain: dict[str, Any]) -> tuple[list[str], list[list[str]]]:
    """Returns the headings and rows of a table of one domain's classes, with the lowest recall first."""
    recall, precision = domain["class_accuracy"], domain["class_precision"]
    rows = []
    for name in sorted(_classes_in(domain["confusion"]), key=lambda name: recall.get(name, math.inf)):
        count = sum(domain["confusion"].get(name, {}).values())
        rows.append([name, f"{count:,}", _as_text(recall.get(name)), _as_text(precision.get(name))])
    return ["Class", "Images", "Recall (%)", "Precision (%)"], rows


def abstention_table(figures: Figures) -> tuple[list[str], list[list[str]]]:
    """Returns the headings and rows of a table of what the model answers at each coverage."""
    rows = []
    for name, domain in figures.items():
        for row in domain["coverage"]:
            shares = row["asked"], domain["unfamiliar_share"], row["reached"], row["accuracy"]
            rows.append([name, *map(_as_text, [*shares, row["accuracy_of_surest"]])])
    headings = ["Coverage asked", "Unfamiliar", "Answered", "Accuracy of the answers", "Accuracy of the surest"]
    return ["Site", *(f"{heading} (%)" for heading in headings)], rows


def confusion_table(confusion: Confusion) -> tuple[list[str], list[list[Any]]]:
    """Returns the headings and rows of the confusion matrix or, for many classes, of the commonest confusions."""
    classes = _classes_in(confusion)
    if len(classes) <= _MAX_MATRIX_CLASSES:
        rows = [[label, *(row.get(name, 0) for name in classes)] for label, row in confusion.items()]
        return ["True / predicted", *classes], rows
    errors: Counter[tuple[str, str]] = Counter()
    for label, row in confusion.items():
        errors.update({(label, predicted): count for predicted, count in row.items() if predicted != label})
    return ["True", "Predicted", "Images"], [[*pair, count] for pair, count in errors.most_common(_CONFUSIONS_LISTED)]


def _classes_in(confusion: Confusion) -> list[str]:
    return sorted(set(confusion).union(*confusion.values()))


def _summary(figures: Figures) -> str:
    headings = ["Domain", "Images", *metric_headings(), "Error AUROC"]
    formats = ["", "", *(".1f" if metric.percent else ".3f" for metric in metrics.METRICS.values()), ".3f", ".1f"]
    calibrated_on = next((domain["calibrated_on"] for domain in figures.values() if "calibrated_on" in domain), None)
    rows = []
    for name, domain in figures.items():
        row = [name, domain["images"]]
        for metric in metrics.METRICS.values():
            value = domain[metric.name]
            row.append(None if value is None else metric.in_tables(value))
        row.append(domain["error_auroc"])
        if calibrated_on:
            row.append(_percent(domain.get("uncalibrated_error")))
        rows.append(row)
    if not calibrated_on:
        return _table(headings, rows, formats=formats)
    table = _table([*headings, "Calibration error before (%)"], rows, formats=formats)
    return f"{table}\nThe model was calibrated on {calibrated_on}, so its figures on those images are optimistic."


def _by_class(figures: Figures, key: str, heading: str) -> str:
    columns = [domain[key] for domain in figures.values()]
    rows = [[name, *(_percent(column.get(name)) for column in columns)] for name in sorted(set().union(*columns))]
    return _table([heading, *figures], rows)


def _confusions(domain_name: str, confusion: Confusion) -> str:
    headings, rows = confusion_table(confusion)
    if len(_classes_in(confusion)) <= _MAX_MATRIX_CLASSES:
        return f"Confusion matrix of {domain_name}\n{_table(headings, rows)}"
    table = _table(headings, rows, text_columns=2) if rows else "There are none."
    return f"Commonest confusions of {domain_name} (--output has all)\n{table}"


def _most_confident_errors(figures: Figures) -> str:
    errors = [error for domain in figures.values() for error in domain["errors"]]
    if not errors:
        return ""
    errors.sort(key=lambda error: -error["probability"])
    rows = []
    for error in errors[:_ERRORS_LISTED]:
        rows.append([shown_path(error["path"]), error["label"], error["class"], _percent(error["probability"])])
    table = _table(["Image", "Label", "Predicted", "Probability (%)"], rows, text_columns=3)
    return f"The most confident errors (--output has all)\n{table}"


def _table(
    headings: Sequence[str], rows: Sequence[Sequence[Any]], formats: str | list[str] = ".1f", text_columns: int = 1
) -> str:
    """Returns a table whose first `text_columns` columns hold names, which stay text even if they look like numbers."""
    safe_rows = [[*map(visible, row[:text_columns]), *row[text_columns:]] for row in rows]
    safe_headings = [visible(heading) for heading in headings]
    text_numbers = list(range(text_columns))
    return tabulate(safe_rows, safe_headings, floatfmt=formats, missingval="n/a", disable_numparse=text_numbers)


def _as_text(share: float | None) -> str:
    return "n/a" if share is None else f"{100 * share:.1f}"


def _percent(share: float | None) -> float | None:
    return None if share is None else 100 * share
