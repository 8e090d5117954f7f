"""The reports of `evaluate` and `inspect_site`, each as one page to hand to a colleague."""

import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from scipy import stats

from domainbed_ext.datasets.images import decoding
from domainbed_ext.errors import examples
from domainbed_ext.inference import evaluate
from domainbed_ext.inference.labelled import Scored
from domainbed_ext.inference.model import TrainedModel
from domainbed_ext.inference.site import new_site
from domainbed_ext.reporting.render import html_parts
from domainbed_ext.reporting.render.figures import literal, new_figure
from domainbed_ext.reporting.render.html_parts import bullets, chart, element, table
from domainbed_ext.runs import metrics
from domainbed_ext.runs.metrics import Predictions
from domainbed_ext.utils import files

_IMAGES_SHOWN, _THUMBNAIL_SIDE = 24, 128
_RESAMPLES = 200
# Of more sites, only the worst get curves and confusions of their own.
_SITES_IN_DETAIL = 8
_LIMITS = [
    "The model always answers with one of its classes, also for an image that shows none of them.",
    "The figures hold for these images. Another camera, site or season may give others.",
]


def is_page(output: Path) -> bool:
    return output.suffix.lower() in (".html", ".htm")


def write_evaluation(found: evaluate.Evaluation, output: Path, thumbnails: bool) -> None:
    sites = {name: scored for name, scored in found.domains.items() if len(scored.labels)}
    worst = sorted(sites, key=lambda name: found.scores[name]["accuracy"])[:_SITES_IN_DETAIL]
    detailed = {name: scored for name, scored in sites.items() if name in worst}
    headings = ["Site", "Images", *(m.heading[0].upper() + m.heading[1:] for m in metrics.METRICS.values())]
    rows = [[name, f"{len(own.labels):,}", *_with_intervals(own.for_metrics)] for name, own in sites.items()]
    parts = [*_trained_on(found.models), element("h2", "Results"), table(headings, rows)]
    notes = ["In brackets are 95% intervals: Wilson's for the accuracy, and from a bootstrap for the rest."]
    notes += ["Figures on the images that calibrated the model are optimistic."] * any(
        m.calibration for m in found.models
    )
    notes += [f"The curves and confusions are of the {len(worst)} worst sites."] * (len(sites) > len(worst))
    parts += [bullets([*notes, *evaluate.cautions(found.scores)]), element("h2", "Reliability and coverage")]
    parts += [_curves(detailed), element("h2", "Confusions")]
    for name in detailed:
        parts += [element("h3", name), table(*evaluate.confusion_rows(found.scores[name]["confusion"]))]
    errors = [error | {"site": name} for name, own in found.scores.items() for error in own["errors"][:_IMAGES_SHOWN]]
    captioned = [
        (e["path"], f"{e['site']}: labelled {e['label']}, taken for {e['class']} ({e['probability']:.1%})")
        for e in sorted(errors, key=lambda error: -error["probability"])
    ]
    parts += [element("h2", "The most confident errors"), element("p", "These are often wrong labels.")]
    limits = [*_LIMITS, "The intervals take the images to be independent. Several of one patient make them too narrow."]
    parts += [_gallery(captioned, found.models[0], thumbnails), element("h2", "Limits"), bullets(limits)]
    files.write_text(output, html_parts.page("Evaluation of a model", parts))


def write_site(found: new_site.Inspection, output: Path, thumbnails: bool) -> None:
    model, report = found.model, found.report
    parts = [element("h2", "Findings"), *(element("p", line) for line in new_site.findings(report))]
    parts += [*_trained_on([model]), element("h2", "Predicted classes"), table(*new_site.share_rows(report))]
    assert model.calibration is not None
    shares = np.arange(1, 100) / 100
    reached = np.searchsorted(np.sort(found.uncertainty), list(map(model.calibration.threshold, shares)), "right")
    figure, ((panel,),) = new_figure(1, 1, width=5)
    panel.plot([0, 100], [0, 100], ":", color="grey")
    panel.plot(100 * shares, 100 * reached / len(found.uncertainty))
    panel.set(xlabel="Coverage asked of the model's thresholds (%)", ylabel="Images answered here (%)")
    parts += [element("h2", "Coverage"), chart(figure, "The share of images that is answered")]
    captioned = [
        (own["path"], f"Taken for {own['class']} ({own['probability']:.1%})") for own in report["least_familiar"]
    ]
    parts += [element("h2", "The least familiar images"), element("p", "These are the ones to label first.")]
    limits = ["No label of this site was used, so nothing here is a measured accuracy.", *_LIMITS]
    limits.append("The test of shift takes the images to be independent. Many of one patient look like a shift.")
    parts += [_gallery(captioned, model, thumbnails), element("h2", "Limits"), bullets(limits)]
    files.write_text(output, html_parts.page(f"A model at a new site: {report['site']}", parts))


def _trained_on(models: Sequence[TrainedModel]) -> Iterator[str]:
    for number, model in enumerate(models, 1):
        info, targets, fitted = model.info, model.args.test_envs, model.calibration
        domains = list(enumerate(zip(info["domains"], info["counts"], strict=True)))
        sources = [f"{name} ({count:,} images)" for env, (name, count) in domains if env not in targets]
        held_out = examples([name for env, (name, _) in domains if env in targets], 20)
        lines = [
            f"{model.args.algorithm} on {info['backbone']}, with the weights of step {model.step:,}.",
            f"Trained on {info['title']}: {examples(sources, 20)}.",
            f"Held out: {held_out}." if targets else "No site was held out, so its run is no evidence about a new one.",
            f"Classes: {examples(model.class_names, 20)}.",
            f"Calibrated on {fitted.images:,} images of {fitted.fitted_on}." if fitted else "Not calibrated.",
        ]
        if parent := info.get("init_from"):
            lines.insert(2, f"It started from a model that was trained on {examples(parent['sources'], 20)}.")
        yield element("h2", "The model" if len(models) == 1 else f"Model {number} of the ensemble") + bullets(lines)


def _with_intervals(predictions: Predictions) -> Iterator[str]:
    count, random = len(predictions.labels), np.random.default_rng(0)
    picks = (random.integers(count, size=count) for _ in range(_RESAMPLES))
    resampled = [metrics.score(Predictions(predictions.labels[at], predictions.probabilities[at])) for at in picks]
    for name, value in metrics.score(predictions).items():
        metric, values = metrics.METRICS[name], [own for scores in resampled if (own := scores[name]) is not None]
        if value is None or not values:
            yield "n/a"
            continue
        # About the value itself: resampling biases a minimum and a calibration error, and so their percentiles.
        ends: Any = value + 1.96 * np.std(values) * np.array([-1, 1])
        if name == metrics.ACCURACY:
            ends = stats.binomtest(int(predictions.correct.sum()), count).proportion_ci(method="wilson")
        shown = [f"{100 * np.clip(v, 0, 1):.1f}" if metric.percent else f"{v:.3g}" for v in (value, *ends)]
        # Resampling images that are all right, or all wrong, shows no spread.
        yield shown[0] if ends[0] == ends[1] else "{} ({} to {})".format(*shown)


def _curves(sites: dict[str, Scored]) -> str:
    figure, ((reliability, coverage),) = new_figure(1, 2, width=5, height=3.8)
    reliability.plot([0, 100], [0, 100], ":", color="grey")
    for name, scored in sites.items():
        confidence, correct = scored.for_metrics.probabilities.max(1), scored.correct
        # Bins of equal size, since a few images in a bin make a wild curve.
        bins = np.array_split(np.argsort(confidence), np.clip(len(correct) // 20, 1, 10))
        means = [[100 * values[own].mean() for own in bins] for values in (confidence, correct)]
        reliability.plot(*means, "o-", markersize=3)
        evaluate.draw_coverage(coverage, scored.prediction.uncertainty.numpy(), correct, literal(name))
    reliability.set(xlabel="Probability of the answer (%)", ylabel="Accuracy (%)")
    coverage.legend(frameon=False, fontsize=8)
    return chart(figure, "Accuracy against probability, and against coverage")


def _gallery(captioned: Sequence[tuple[str, str]], model: TrainedModel, thumbnails: bool) -> str:
    figures = [
        f"<figure>{_thumbnail(path, model) if thumbnails and model.preprocessor else ''}"
        f"<figcaption>{element('b', caption)}<br>{html_parts.text(path)}</figcaption></figure>"
        for path, caption in captioned[:_IMAGES_SHOWN]
    ]
    return f'<div class="gallery">{"".join(figures)}</div>' if figures else element("p", "There are none.")


def _thumbnail(path: str, model: TrainedModel) -> str:
    with decoding.truncated_files(allowed=True):
        picture = decoding.open_rgb(Path(path), model.hparams.get("pixel_range"))
    picture.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    content = io.BytesIO()
    # From the pixels alone, so that no comment or other metadata of the file goes along.
    Image.fromarray(np.asarray(picture)).save(content, "JPEG", quality=85)
    return html_parts.image(content.getvalue(), "jpeg", Path(path).name)
