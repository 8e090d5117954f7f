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
# The error rate that the next step proposes for prediction sets.
_ERROR_RATE = 0.05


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
    site, accuracy, sample = report["site"], report["estimated_accuracy"], report["sample"]
    if sample:
        low, high = report["accuracy_interval"]
        if accuracy is None:
            return f"The accuracy on {site} is between {low:.0%} and {high:.0%}: too much of the sample has no label."
        return f"The accuracy on {site} is {accuracy:.0%}, with a 95% interval from {low:.0%} to {high:.0%}."
    if accuracy is None:
        return f"The accuracy on {site} is unknown: its images differ from the sources', and have no labels yet."
    return f"The accuracy on {site} is not measured yet: its images look like the sources', and suggest {accuracy:.0%}."


def next_step(report: dict[str, Any], labelling: LabellingOptions) -> str:
    """Returns what the user should do now. It names no folder, because the report may be handed on."""
    sample = report["sample"]
    if labelling.to_label:
        sheet = labelling.to_label.name
        return f"Label {sheet}, and run inspect_site again with --labels {shlex.quote(sheet)} in place of --to_label."
    if not sample:
        return "Draw a random sample with inspect_site --to_label sample.csv, label it, and give it as --labels."
    if sample["skipped"]:
        count = counted(sample["skipped"], "image")
        return f"Label the sample's other {count}, and run inspect_site again."
    sheet = labelling.to_train.name if labelling.to_train else "the sheet of inspect_site --to_train"
    update = f"label {sheet}, and update the model on it with train --init_from."
    if sum(sample["unknown_classes"].values()) > _ERROR_RATE * sample["labelled"]:
        return f"The site has classes that the model lacks, so {update}"
    if (report["unfamiliar_share"] or 0) > 0.5:
        return f"The model abstains on most of these images, because they are unfamiliar. So {update}"
    return (
        f"If the interval's lower end is good enough, give the sample to calibrate --images with --error_rate "
        f"{_ERROR_RATE}, and export the model. If not, {update}"
    )


def caveat(report: dict[str, Any]) -> str:
    """Returns what `estimated_accuracy` rests on."""
    sample = report["sample"]
    if not sample:
        return (
            f"The model is confident on {report['confident_share']:.0%} of the images. It can be confident and wrong, "
            "so only labels can measure the accuracy."
        )
    measured = f"The accuracy is measured on {counted(sample['labelled'], 'labelled image')}"
    if sample["groups"]:
        groups = counted(sample["groups"], "group")
        return f"{measured} of {groups}. The interval counts the groups, so only more groups narrow it."
    return f"{measured}. More labels narrow the interval."


def findings(report: dict[str, Any]) -> list[str]:
    """Returns a short paragraph for each finding of a report. Those that the verdict rests on come first."""
    comparison = [_describe_shift(report), _describe_answers(report)]
    if report["sample"]:
        paragraphs = [report["estimated_accuracy_caveat"], *_describe_sample(report["sample"]), *comparison]
    else:
        paragraphs = [*comparison, report["estimated_accuracy_caveat"], *report["doubts"]]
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


def counted_labels(counts: dict[str, int]) -> str:
    """Returns some labels, each with its number of images."""
    return examples([f"{label} ({counted(count, 'image')})" for label, count in sorted(counts.items())])


def _describe_sample(sample: dict[str, Any]) -> list[str]:
    sentences = []
    if sample["skipped"]:
        count = counted(sample["skipped"], "image")
        sentences.append(f"The sheet skips {count}. Those count as errors, except at the interval's upper end.")
    if sample["unknown_classes"]:
        labels = counted_labels(sample["unknown_classes"])
        sentences.append(f"The model lacks these labels, so their images count as errors: {labels}.")
    if sample["left_out"]:
        count = counted(sample["left_out"], "labelled image")
        sentences.append(f"Left out {count} that cannot be decoded, or that trained the model, or whose group did.")
    return sentences


def _describe_shift(report: dict[str, Any]) -> str:
    p_value = report["shift_p_value"]
    comparison = "differ from" if p_value < SIGNIFICANCE_LEVEL else "cannot be told from"
    sentences = [
        f"The model was calibrated on {report['reference_images']:,} images ({report['reference']}), where its "
        f"accuracy was {report['source_accuracy']:.0%}.",
        f"As a whole, the site's {report['images']:,} images {comparison} those (p = {p_value:.3f}).",
    ]
    if p_value < SIGNIFICANCE_LEVEL:
        sentences.append("That may come from the camera or from the mix of classes, and need not lower the accuracy.")
    if len(report["source_distances"]) > 1:
        sentences.append(f"The nearest source is {report['nearest_source']}.")
    return " ".join(sentences)


def _describe_answers(report: dict[str, Any]) -> str:
    if report["unfamiliar_share"] is None:
        flag = (
            "This calibration cannot flag unfamiliar images. To make one that does, run `domainbed-ext calibrate "
            "--model RUN` where the training images are."
        )
    else:
        flag = (
            f"{report['unfamiliar_share']:.0%} of the images are unfamiliar, against 5% at the sources, and the model "
            "always abstains on them."
        )
    reached = ", and ".join(f"{row['reached']:.0%} with --coverage {row['asked']}" for row in report["coverage"])
    return f"{flag} If it also abstains where it is uncertain, it answers {reached}."
