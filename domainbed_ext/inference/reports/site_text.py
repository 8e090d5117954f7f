"""The report of `inspect_site` in words. This module does not import torch."""

from typing import Any

from tabulate import tabulate

from domainbed_ext.utils.text import visible

_SIGNIFICANCE_LEVEL = 0.05
_CLASSES_LISTED = 20
_IMAGES_LISTED = 10


def describe_site(report: dict[str, Any]) -> str:
    """Returns the text that the command prints."""
    headings, rows = class_share_table(report)
    lines = [visible(finding) for finding in findings(report)]
    lines += ["", tabulate([list(map(visible, row)) for row in rows], headings, disable_numparse=True), ""]
    lines.append("The least familiar images, which are the ones to label first:")
    for image in report["least_familiar"][:_IMAGES_LISTED]:
        lines.append(visible(f"  {image['path']} (predicted as {image['class']})"))
    return "\n".join(lines)


def findings(report: dict[str, Any]) -> list[str]:
    """Returns a short paragraph for each finding of a report."""
    paragraphs = [_describe_shift(report)]
    if len(report["source_distances"]) > 1:
        paragraphs.append(f"The nearest source domain is {report['nearest_source']}.")
    paragraphs.append(
        f"The estimated accuracy is {report['estimated_accuracy']:.1%}, against {report['source_accuracy']:.1%} "
        f"measured on {report['reference']}. {report['estimated_accuracy_caveat']}"
    )
    paragraphs += report["doubts"]
    reached = " and ".join(f"{row['reached']:.0%} at a coverage of {row['asked']:.0%}" for row in report["coverage"])
    paragraphs.append(
        f"The model's thresholds for abstaining answer {reached}. --save_calibration sets them on these images."
    )
    if report["trained_on"]:
        paragraphs.append(
            f"{report['trained_on']:,} of these images trained the model, so they tell nothing about a new site."
        )
    return paragraphs


def class_share_table(report: dict[str, Any]) -> tuple[list[str], list[list[str]]]:
    """Returns the headings and rows of a table of the classes whose share of the predictions has changed most."""
    site_shares, source_shares = report["class_shares"], report["source_class_shares"]
    most_changed = sorted(site_shares, key=lambda name: -abs(site_shares[name] - source_shares[name]))
    rows = []
    for name in most_changed[:_CLASSES_LISTED]:
        rows.append([name, f"{100 * site_shares[name]:.1f}", f"{100 * source_shares[name]:.1f}"])
    return ["Predicted class", "Here (%)", "At the sources (%)"], rows


def _describe_shift(report: dict[str, Any]) -> str:
    p_value = report["shift_p_value"]
    site = f"The {report['images']:,} images of {report['site']}"
    reference = f"the {report['reference_images']:,} of {report['reference']} (p = {p_value:.3f})"
    if p_value >= _SIGNIFICANCE_LEVEL:
        return f"{site} cannot be told from {reference}."
    return (
        f"{site} differ from {reference}. That may come from the camera or from the mix of classes, and does not "
        "always lower accuracy."
    )
