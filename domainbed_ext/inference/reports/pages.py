"""The reports of `evaluate` and `inspect_site`, each as one HTML page to hand to a colleague."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from domainbed_ext.datasets.images import decoding
from domainbed_ext.datasets.images.reading import Reading
from domainbed_ext.errors import examples
from domainbed_ext.inference.commands.evaluate import Evaluation
from domainbed_ext.inference.commands.inspect_site import Inspection
from domainbed_ext.inference.model import TrainedModel
from domainbed_ext.inference.options import ScoringOptions
from domainbed_ext.inference.relative_paths import relative_path
from domainbed_ext.inference.reports import curves, evaluation_text
from domainbed_ext.inference.reports.intervals import metric_intervals
from domainbed_ext.inference.scoring import ScoredDomain
from domainbed_ext.inference.site import site_text
from domainbed_ext.inference.site.sample import Interval
from domainbed_ext.reporting.render.markup import render_html
from domainbed_ext.runs import metrics

_IMAGES_SHOWN = 24
_THUMBNAIL_SIDE = 128
# With more domains than this, only the worst get curves and confusions.
_DOMAINS_IN_DETAIL = 8
_NAMES_LISTED = 20


class _Picture(NamedTuple):
    """One image of a gallery. `thumbnail` holds a JPEG file's bytes, if the user asked for images."""

    path: str
    caption: str
    thumbnail: bytes | None


def evaluation_page(evaluation: Evaluation, options: ScoringOptions, thumbnails: bool) -> str:
    """Returns the page of `evaluate`."""
    figures = evaluation.figures
    domains = {name: domain for name, domain in evaluation.domains.items() if len(domain.labels)}
    worst = sorted(domains, key=lambda name: evaluation_text.accuracy_with_unknown_classes(figures[name]))
    worst = worst[:_DOMAINS_IN_DETAIL]
    detailed = {name: domain for name, domain in domains.items() if name in worst}
    intervals = {name: metric_intervals(domain.predictions, domain.groups) for name, domain in domains.items()}
    return render_html(
        __package__,
        "evaluation.html",
        title="Evaluation of a model",
        verdict=_verdict(worst[0], figures[worst[0]], intervals[worst[0]][metrics.ACCURACY], len(domains)),
        models=[_describe_model(model) for model in evaluation.models],
        headings=["Site", "Images", *evaluation_text.metric_headings()],
        rows=[_result_row(name, domain, intervals[name]) for name, domain in domains.items()],
        has_groups=any(domain.groups is not None for domain in domains.values()),
        calibrated_on=figures[worst[0]].get("calibrated_on"),
        cautions=evaluation_text.cautions(figures),
        classes={name: evaluation_text.class_table(figures[name]) for name in detailed},
        abstention=evaluation_text.abstention_table(figures),
        abstention_note=evaluation_text.ABSTENTION_NOTE,
        curves=curves.reliability_and_coverage(detailed),
        confusions={name: evaluation_text.confusion_table(figures[name]["confusion"]) for name in detailed},
        pictures=_error_pictures(evaluation, options, thumbnails),
    )


def site_page(inspection: Inspection, options: ScoringOptions, thumbnails: bool) -> str:
    """Returns the page of `inspect_site`."""
    report, model, images = inspection.report, inspection.model, inspection.images
    assert model.calibration is not None
    in_memory = dict(zip(images.paths, images.in_memory or (), strict=False))
    pictures = []
    for image in report["least_familiar"][:_IMAGES_SHOWN]:
        path = image["path"]
        reading = Reading.of(model.hparams, model.site_of(path), options)
        thumbnail = _thumbnail(in_memory.get(path, Path(path)), reading) if thumbnails else None
        caption = f"predicted as {image['class']} ({image['probability']:.0%})"
        pictures.append(_Picture(relative_path(path, inspection.root), caption, thumbnail))
    return render_html(
        __package__,
        "site.html",
        title=f"A model at a new site: {report['site']}",
        report=report,
        findings=site_text.findings(report),
        models=[_describe_model(model)],
        class_shares=site_text.class_share_table(report),
        coverage=curves.coverage_at_site(model.calibration, inspection.uncertainty),
        pictures=pictures,
    )


def _describe_model(model: TrainedModel) -> list[str]:
    """Returns sentences about what trained a model."""
    info, calibration = model.info, model.calibration
    sources, targets = [], []
    for env, name in enumerate(info.domains):
        if env in model.args.test_envs:
            targets.append(name)
        else:
            sources.append(f"{name} ({info.counts[env]:,} images)")

    sentences = [
        f"{model.args.algorithm} on {info.backbone}, with the weights of step {model.step:,}.",
        f"Trained on {info.title}: {_listed(sources)}.",
    ]
    if info.init_from:
        sentences.append(f"It started from a model that was trained on {_listed(info.init_from.sources)}.")
    if targets:
        sentences.append(f"Held out: {_listed(targets)}.")
    else:
        sentences.append("No site was held out, so its run is no evidence about a new one.")
    sentences.append(f"Classes: {_listed(model.class_names)}.")
    if calibration:
        sentences.append(f"Calibrated on {calibration.images:,} images of {calibration.fitted_on}.")
    else:
        sentences.append("Not calibrated.")
    return sentences


def _listed(names: Sequence[str]) -> str:
    return examples(names, _NAMES_LISTED)


def _verdict(worst_site: str, figures: dict[str, Any], accuracy: Interval | None, site_count: int) -> str:
    """Returns the sentence that opens the page of `evaluate`."""
    assert accuracy is not None
    if figures.get("is_training_list"):
        return "These images do not measure the site's accuracy."
    value = "{:.0%}, with a 95% interval from {:.0%} to {:.0%}".format(*accuracy)
    if figures.get("unknown_classes"):
        overall = evaluation_text.accuracy_with_unknown_classes(figures)
        value = f"{overall:.0%}, and {accuracy.value:.0%} on the classes that the model has"
    if site_count == 1:
        return f"The accuracy on {worst_site} is {value}."
    return f"The accuracy is lowest on {worst_site}: {value}."


def _result_row(name: str, domain: ScoredDomain, intervals: dict[str, Interval | None]) -> list[str]:
    size = f"{len(domain.labels):,}"
    if domain.groups is not None:
        size += f" (groups: {len(np.unique(domain.groups)):,})"
    return [name, size, *(_format_interval(intervals[metric.name], metric) for metric in metrics.METRICS.values())]


def _format_interval(interval: Interval | None, metric: metrics.Metric) -> str:
    if interval is None:
        return "n/a"
    if metric.percent:
        value, low, high = (f"{100 * np.clip(number, 0, 1):.1f}" for number in interval)
    else:
        value, low, high = (f"{number:.3g}" for number in interval)
    # Resampling shows no spread if the images are all right, or all wrong.
    return value if interval.low == interval.high else f"{value} ({low} to {high})"


def _error_pictures(evaluation: Evaluation, options: ScoringOptions, thumbnails: bool) -> list[_Picture]:
    """Returns the most confident errors of all domains."""
    model = evaluation.models[0]
    has_files = model.preprocessor is not None
    errors = []
    for name, domain in evaluation.figures.items():
        errors += [error | {"domain": name} for error in domain["errors"][:_IMAGES_SHOWN]]
    errors.sort(key=lambda error: -error["probability"])
    pictures = []
    for error in errors[:_IMAGES_SHOWN]:
        caption = "labelled {label}, predicted as {class} ({probability:.0%})".format_map(error)
        if len(evaluation.domains) > 1:
            caption += f", at {error['domain']}"
        reading = Reading.of(model.hparams, evaluation.domains[error["domain"]].site, options)
        thumbnail = _thumbnail(Path(error["path"]), reading) if thumbnails and has_files else None
        pictures.append(_Picture(relative_path(error["path"], evaluation.root), caption, thumbnail))
    return pictures


def _thumbnail(image: Path | Image.Image, reading: Reading) -> bytes:
    """Returns a small JPEG of an image. It is made from the pixels alone, so that no metadata goes along."""
    with decoding.truncated_files(allowed=True):
        rgb = decoding.open_rgb(image, reading)
    rgb.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    content = io.BytesIO()
    Image.fromarray(np.asarray(rgb)).save(content, "JPEG", quality=85)
    return content.getvalue()
