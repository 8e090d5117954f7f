"""The report of `inspect_site` in words. This module does not import torch."""

import shlex
from typing import Any

from tabulate import tabulate

from domainbed_ext.datasets.sheets.parquet_tables import shown_path
from domainbed_ext.errors import counted, examples
from domainbed_ext.inference.site.options import LabellingOptions
from domainbed_ext.utils.text import visible

SIGNIFICANCE_LEVEL = 0.05
_CLASSES_LISTED = 20
_IMAGES_LISTED = 5


def describe_site(report: dict[str, Any]) -> str:
    """Returns the text that the command prints."""
    headings, rows = class_share_table(report)
    lines = [report["verdict"], f"Next: {report['next_step']}", "", *findings(report), ""]
    lines += tabulate([list(map(visible, row)) for row in rows], headings, disable_numparse=True).splitlines()
    lines += ["", "The least familiar images, which --to_train lists for training:"]
    for image in report["least_familiar"][:_IMAGES_LISTED]:
        lines.append(f"  {shown_path(image['path'])} (predicted as {image['class']})")
    return "\n".join(map(visible, lines))


def verdict(report: dict[str, Any]) -> str:
    """Returns one sentence that says what is known about the accuracy."""
    site, accuracy = report["site"], report["estimated_accuracy"]
    if report["sample"]:
        low, high = report["accuracy_interval"]
        return f"The accuracy on {site} is {accuracy:.0%}, with a 95% interval from {low:.0%} to {high:.0%}."
    if accuracy is None:
        return f"The accuracy on {site} is unknown: the images differ from the sources', and have no labels yet."
    return (
        f"The images of {site} look like the sources', so the accuracy is estimated at {accuracy:.0%}, without labels."
    )


def next_step(report: dict[str, Any], labelling: LabellingOptions) -> str:
    """Returns what the user should do now. It names no folder, because the report may be handed on."""
    if labelling.to_label:
        sheet = labelling.to_label.name
        return f"Label {sheet}, and run inspect_site again with --labels {shlex.quote(sheet)} in place of --to_label."
    if not report["sample"]:
        return "Draw a random sample with inspect_site --to_label sample.csv, label it, and give it as --labels."
    if report["sample"]["skipped"]:
        count = counted(report["sample"]["skipped"], "image")
        return f"Label the sample's other {count}. Until then they count as errors, except at the interval's upper end."
    fill_in = f"label {labelling.to_train.name}" if labelling.to_train else "label the list that --to_train writes"
    return (
        "If the interval's lower end is good enough, give the sample to calibrate --images with --error_rate 0.05, and "
        f"export the model. If not, {fill_in}, and update the model on it with train --init_from."
    )


def caveat(report: dict[str, Any]) -> str:
    """Returns what `estimated_accuracy` rests on."""
    sample = report["sample"]
    if not sample:
        return (
            f"The model is confident on {report['confident_share']:.0%} of the images. It can be confident and wrong, "
            "so only labels can measure the accuracy."
        )
    groups = f" of {counted(sample['groups'], 'group')}" if sample["groups"] else ""
    advice = "A larger --sample_size narrows the interval."
    if groups:
        advice = f"The interval counts the groups, and not their images. {advice}"
    return f"The accuracy is measured on {counted(sample['labelled'], 'labelled image')}{groups}. {advice}"


def findings(report: dict[str, Any]) -> list[str]:
    """Returns a short paragraph for each finding of a report."""
    paragraphs = [report["estimated_accuracy_caveat"], *_describe_sample(report["sample"] or {}), *report["doubts"]]
    paragraphs.append(f"On {report['reference']}, the accuracy was {report['source_accuracy']:.0%}.")
    paragraphs.append(_describe_shift(report))
    if report["unfamiliar_share"] is None:
        paragraphs.append("The calibration cannot flag unfamiliar images. Run calibrate again to make one that does.")
    else:
        paragraphs.append(
            f"{report['unfamiliar_share']:.0%} of the images are unfamiliar, against 5% at the sources. The model "
            "always abstains on them."
        )
    reached = " and ".join(f"{row['reached']:.0%} at --coverage {row['asked']}" for row in report["coverage"])
    paragraphs.append(f"It answers {reached}. --save_calibration sets those thresholds on these images.")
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


def _describe_sample(sample: dict[str, Any]) -> list[str]:
    sentences = []
    if sample.get("unknown_classes"):
        labels = examples([f"{label} ({count:,})" for label, count in sample["unknown_classes"].items()])
        sentences.append(f"The model lacks these labels, so their images count as errors: {labels}.")
    if sample.get("left_out"):
        count = counted(sample["left_out"], "labelled image")
        sentences.append(f"Left out {count} that cannot be decoded, or that trained the model, or whose group did.")
    return sentences


def _describe_shift(report: dict[str, Any]) -> str:
    p_value = report["shift_p_value"]
    site = f"the {report['images']:,} images of {report['site']}"
    reference = f"the {report['reference_images']:,} of {report['reference']} (p = {p_value:.3f})"
    nearest = f" The nearest source is {report['nearest_source']}." if len(report["source_distances"]) > 1 else ""
    if p_value >= SIGNIFICANCE_LEVEL:
        return f"As a whole, {site} cannot be told from {reference}.{nearest}"
    return (
        f"As a whole, {site} differ from {reference}. That may come from the camera or from the mix of classes, and "
        f"does not always lower accuracy.{nearest}"
    )
