"""`inspect_site`: what a model makes of a new site's images, which have no labels."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from tabulate import tabulate

from domainbed_ext.datasets.images import digests
from domainbed_ext.errors import UserError, counted, examples
from domainbed_ext.hparam import Hparams
from domainbed_ext.inference import calibration as calibrations
from domainbed_ext.inference import given_images, predict, projected_features, shift
from domainbed_ext.inference.calibration import Calibration
from domainbed_ext.inference.model import TrainedModel, combine, files_of, load_tuned
from domainbed_ext.inference.shift import Reference
from domainbed_ext.runs import outputs, versions
from domainbed_ext.runs.model_file import model_path
from domainbed_ext.utils import log
from domainbed_ext.utils.text import visible

Report = dict[str, Any]

# benchmarks/new_site.py measures it, and results/README.md has the figures.
ESTIMATE_CAVEAT = (
    "The estimate is the share of images on which the model is as sure as it had to be on the sources (Garg et al. "
    "2022). With DINOv2 on the four domains of PACS it was off by 2.6 points on average, and 8.7 too high on sketches. "
    "With a small network that failed on sketches it was 67 too high. It cannot see errors that the model is sure of, "
    "or classes that it lacks: only labels can."
)
_SHIFTED_BELOW = 0.05
_COVERAGES = (0.9, 0.8)
_LISTED, _PRINTED = 100, 10


class Inspection(NamedTuple):
    model: TrainedModel
    report: Report
    # Of each image.
    uncertainty: np.ndarray


class _Answers(NamedTuple):
    """Of each image that could be decoded. `features` has only those of a sample."""

    positions: np.ndarray
    labels: np.ndarray
    probability: np.ndarray
    uncertainty: np.ndarray
    entropy: np.ndarray
    unfamiliarity: np.ndarray
    features: np.ndarray


def inspect(
    run: Path,
    places: Sequence[Path],
    device: str | None = None,
    skip_bad: bool = False,
    columns: Hparams | None = None,
    calibration: Path | None = None,
    save_calibration: Path | None = None,
    output: Path | None = None,
) -> Inspection:
    """`output` is where the caller will write the report. It is refused before the work if that would lose a file."""
    written = [path for path in (output, save_calibration) if path]
    if len({path.resolve() for path in written}) < len(written):
        raise UserError("--output and --save_calibration name the same file.")
    outputs.check(written, [run, *places])
    (model,) = models = load_tuned([run], device, calibration=calibration)
    fitted, reference = _stored(model, run)
    given = given_images.find(places, given_images.with_headings_of(model.hparams, columns), skip_bad)
    paths = list(dict.fromkeys(filter(None, given.paths)))
    outputs.check(written, [*files_of([run], models, calibration), *paths])
    _check_enough(len(paths), places)
    answers = _answers(model, reference, paths, skip_bad)
    _check_enough(len(answers.positions), places)
    here = msgspec.structs.replace(
        fitted,
        quantiles=calibrations.quantiles(answers.uncertainty),
        thresholds_from=examples([place.resolve().name for place in places]),
    )
    report = _report(model, fitted, here, answers, [paths[position] for position in answers.positions])
    if save_calibration:
        calibrations.save(here, model_path(run), save_calibration)
        log.info(f"Wrote {save_calibration}. Give it to predict, evaluate or export as --calibration.")
    return Inspection(model, report, answers.uncertainty)


def _stored(model: TrainedModel, run: Path) -> tuple[Calibration, Reference]:
    fitted = model.calibration
    if fitted is None or fitted.reference is None:
        cause = "has no calibration" if fitted is None else "was calibrated by an earlier release, or on too few images"
        raise UserError(
            f"{run} {cause}, so it has no reference of source images to compare with. Where its training images are, "
            "run `domainbed-ext calibrate --model RUN`, and copy the calibration along with the model."
        )
    return fitted, fitted.reference


def _check_enough(count: int, places: Sequence[Path]) -> None:
    if count < shift.MIN_IMAGES:
        raise UserError(
            f"{examples(places)} has {counted(count, 'readable image')}, and a report needs {shift.MIN_IMAGES} at "
            "least, and better some hundreds. Gather more, or look at the answers of predict."
        )


def _answers(model: TrainedModel, reference: Reference, paths: Sequence[str], skip_bad: bool) -> _Answers:
    sampled = np.isin(np.arange(len(paths)), shift.sample(len(paths)))
    batches = []
    for positions, (both,) in predict.in_batches([model], paths, skip_bad, with_features=True):
        scores, features = projected_features.parted(both)
        probabilities, uncertainty = (part.numpy() for part in combine([model], [scores]))
        figures = probabilities.argmax(1), probabilities.max(1), uncertainty, shift.entropy(probabilities)
        batches.append((positions, *figures, shift.unfamiliarity(reference, features), features[sampled[positions]]))
    return _Answers(*map(np.concatenate, zip(*batches, strict=True)))


def _report(model: TrainedModel, fitted: Calibration, here: Calibration, answers: _Answers, paths: list[str]) -> Report:
    reference, names = fitted.reference, model.class_names
    assert reference is not None
    if len(answers.features) < 2:
        raise UserError("Too few of these images can be decoded to compare them with the sources.")
    p_value, distances = shift.compare(reference, answers.features)
    shares = np.bincount(answers.labels, minlength=len(names)) / len(paths)
    trained = model.seen_images.get("trained")
    report = {
        "site": here.thresholds_from,
        "images": len(paths),
        "trained_on": None if trained is None else int(np.isin(digests.of_files(paths), trained.view(np.uint64)).sum()),
        "reference": fitted.fitted_on,
        "reference_images": fitted.images,
        "shift_p_value": p_value,
        "estimated_accuracy": shift.estimated_accuracy(reference, answers.entropy),
        "estimated_accuracy_caveat": ESTIMATE_CAVEAT,
        "source_accuracy": reference.accuracy,
        "class_shares": dict(zip(names, shares.tolist(), strict=True)),
        "source_class_shares": dict(zip(names, reference.class_shares, strict=True)),
        "nearest_source": next(iter(distances), None),
        "source_distances": distances,
        "coverage": [
            {
                "asked": asked,
                "reached": float((answers.uncertainty <= fitted.threshold(asked)).mean()),
                "threshold_here": here.threshold(asked),
            }
            for asked in _COVERAGES
        ],
        "least_familiar": [
            {
                "path": paths[at],
                "class": names[answers.labels[at]],
                "probability": float(answers.probability[at]),
                "distance": float(answers.unfamiliarity[at]),
            }
            for at in np.argsort(-answers.unfamiliarity, kind="stable")[:_LISTED]
        ],
    }
    return report | {"doubts": _doubts(report)}


def findings(report: Report) -> list[str]:
    """In sentences."""
    shifted = report["shift_p_value"] < _SHIFTED_BELOW
    verdict = "differ from" if shifted else "cannot be told from"
    reached = " and ".join(f"{at['reached']:.0%} for a coverage of {at['asked']:.0%}" for at in report["coverage"])
    lines = [
        f"The {report['images']:,} images of {report['site']} {verdict} the {report['reference_images']:,} of "
        f"{report['reference']} (p = {report['shift_p_value']:.3f})."
        + " A shift need not cost accuracy, and other shares of the classes are one too."
        * shifted,
        f"Estimated accuracy: {report['estimated_accuracy']:.1%}, against {report['source_accuracy']:.1%} measured on "
        f"{report['reference']}. {report['estimated_accuracy_caveat']}",
        *report["doubts"],
        f"The model's thresholds for abstaining answer {reached}. --save_calibration sets them on these images.",
    ]
    if len(report["source_distances"]) > 1:
        lines.insert(1, f"The nearest source domain is {report['nearest_source']}.")
    if report["trained_on"]:
        lines.append(f"{report['trained_on']:,} of these images trained the model, so they tell nothing of a new site.")
    return lines


def _doubts(report: Report) -> list[str]:
    """A model that fails at a site often gives one answer to all images, and is sure of it."""
    here, there = report["class_shares"], report["source_class_shares"]
    most_right = sum(min(share, there[name]) for name, share in here.items())
    # A bound on the mean distance between the shares of two samples from one population.
    noise = (len(here) * (1 / report["images"] + 1 / report["reference_images"])) ** 0.5 / 2
    if report["estimated_accuracy"] <= most_right + noise:
        return []
    gained = max(here, key=lambda name: here[name] - there[name])
    return [
        f"Doubt the estimate unless the site's classes really have these shares: {here[gained]:.0%} of the answers are "
        f"{gained}, against {there[gained]:.0%} at the sources. With the sources' shares, at most about "
        f"{most_right:.0%} of the answers can be right."
    ]


def share_rows(report: Report) -> tuple[list[str], list[list[str]]]:
    """The headings, and the classes whose share has moved most."""
    here, there = report["class_shares"], report["source_class_shares"]
    moved = sorted(here, key=lambda name: -abs(here[name] - there[name]))[: 2 * _PRINTED]
    rows = [[name, f"{100 * here[name]:.1f}", f"{100 * there[name]:.1f}"] for name in moved]
    return ["Predicted class", "Here (%)", "At the sources (%)"], rows


def as_text(report: Report) -> str:
    headings, rows = share_rows(report)
    shares = tabulate([list(map(visible, row)) for row in rows], headings, disable_numparse=True)
    first = [visible(f"  {own['path']} (taken for {own['class']})") for own in report["least_familiar"][:_PRINTED]]
    return "\n".join(
        [*map(visible, findings(report)), "", shares, "", "Least familiar, and best labelled first:", *first]
    )


def write_json(report: Report, output: Path) -> None:
    versions.SITE_REPORT.write_json(output, report)
