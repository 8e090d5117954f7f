"""The command `inspect_site`: what a model makes of a new site's images, which have no labels."""

from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from domainbed_ext.errors import UserError, counted
from domainbed_ext.inference import loading
from domainbed_ext.inference.calibration import USUAL_COVERAGES, Calibration, uncertainty_quantiles, write_calibration
from domainbed_ext.inference.images import ImageSet, as_list, list_unlabelled
from domainbed_ext.inference.model import TrainedModel, predict_from_scores
from domainbed_ext.inference.options import ScoringOptions
from domainbed_ext.inference.protected import check_replaceable, protected_files
from domainbed_ext.inference.relative_paths import report_root, with_relative_paths
from domainbed_ext.inference.scoring import score_images
from domainbed_ext.inference.seen import find_overlaps
from domainbed_ext.inference.site import shift
from domainbed_ext.inference.site.shift import Reference
from domainbed_ext.runs.storage import outputs
from domainbed_ext.utils import log

_ESTIMATE_CAVEAT = (
    "The estimate is the share of images on which the model is as sure as it had to be on the sources (Garg et al. "
    "2022). It cannot see errors that the model is sure of, or classes that the model lacks, so it can be far too "
    "high. Only labels can measure the accuracy."
)
_LEAST_FAMILIAR_LISTED = 100


class Inspection(NamedTuple):
    """A site's report, and what else its page needs. In files, the images' paths start from `root`."""

    report: dict[str, Any]
    model: TrainedModel
    images: ImageSet
    uncertainty: np.ndarray
    root: Path

    def as_json(self) -> dict[str, Any]:
        """Returns the content of the JSON file."""
        return self.report | {"least_familiar": with_relative_paths(self.report["least_familiar"], self.root)}


class _Answers(NamedTuple):
    """What the model gives for each image that can be decoded. `sampled_features` covers only a sample of them."""

    positions: np.ndarray
    labels: np.ndarray
    probability: np.ndarray
    uncertainty: np.ndarray
    entropy: np.ndarray
    unfamiliarity: np.ndarray
    sampled_features: np.ndarray


def inspect_images(
    run: Path,
    given_images: Any,
    options: ScoringOptions,
    *,
    calibration: Path | None,
    save_calibration: Path | None,
    output: Path | None,
) -> Inspection:
    """Compares a site's images with the reference in the model's calibration.

    The caller writes `output`. It is refused here, before the work, if it would replace an input.
    """
    if output and save_calibration and output.resolve() == save_calibration.resolve():
        raise UserError("--output and --save_calibration name the same file.")
    written = [path for path in (output, save_calibration) if path]
    outputs.check(written, [run])
    check_replaceable(output)
    check_replaceable(save_calibration, is_calibration=True)
    (model,) = loading.load_models([run], options.device, calibration=calibration)
    source_calibration, reference = _calibration_with_reference(model, run)
    places = as_list(given_images)
    images = list_unlabelled(places, model, options)
    outputs.check(written, [*protected_files([run], [model], calibration), *images.input_files()])

    _check_enough_images(len(images), images.name)
    answers = _answer(model, reference, images, options)
    _check_enough_images(len(answers.positions), images.name)
    is_trained = _find_trained(model, images, options)
    unseen_uncertainty = (
        answers.uncertainty if is_trained is None else answers.uncertainty[~is_trained[answers.positions]]
    )
    if save_calibration and len(unseen_uncertainty) < shift.MIN_IMAGES:
        raise UserError(
            f"--save_calibration needs at least {shift.MIN_IMAGES} images that did not train the model, and "
            f"{images.name} has {len(unseen_uncertainty)}."
        )
    quantiles = uncertainty_quantiles(unseen_uncertainty) if len(unseen_uncertainty) else source_calibration.quantiles
    site_calibration = msgspec.structs.replace(source_calibration, quantiles=quantiles, thresholds_from=images.name)
    report = {
        "site": images.name,
        "images": len(answers.positions),
        "trained_on": None if is_trained is None else len(answers.positions) - len(unseen_uncertainty),
        "reference": source_calibration.fitted_on,
        "reference_images": source_calibration.images,
        **_compare_with_sources(answers, reference, model.class_names),
        "coverage": _coverages(answers.uncertainty, source_calibration, site_calibration),
        "least_familiar": _least_familiar(answers, images, model.class_names),
    }
    report["doubts"] = _doubts(report)
    if save_calibration:
        write_calibration(site_calibration, save_calibration)
        log.info(f"Wrote {save_calibration}. Give it to predict, evaluate or export as --calibration.")
    return Inspection(report, model, images, answers.uncertainty, report_root(places, images.paths))


def _calibration_with_reference(model: TrainedModel, run: Path) -> tuple[Calibration, Reference]:
    """Returns the model's calibration and its reference, or raises if it lacks either."""
    if model.calibration is None:
        cause = "has no calibration"
    elif model.calibration.reference is None:
        cause = "was calibrated by an earlier release, or on too few images"
    else:
        return model.calibration, model.calibration.reference
    raise UserError(
        f"{run} {cause}, so it has no reference of source images to compare with. Where its training images are, "
        "run `domainbed-ext calibrate --model RUN`, and copy the calibration along with the model."
    )


def _check_enough_images(count: int, name: str) -> None:
    if count < shift.MIN_IMAGES:
        raise UserError(
            f"A report needs at least {shift.MIN_IMAGES} images, and some hundreds are better. There are only "
            f"{counted(count, 'readable image')} in {name}. Gather more, or look at the answers of predict."
        )


def _answer(model: TrainedModel, reference: Reference, images: ImageSet, options: ScoringOptions) -> _Answers:
    """Scores the images once. The batches come shuffled, so the first images' features are a random sample."""
    batches = []
    room_in_sample = shift.MAX_IMAGES
    for batch in score_images([model], images, options, with_features=True):
        prediction = predict_from_scores([model], batch.scores.unbind(1))
        probabilities, features = prediction.probabilities.numpy(), batch.features.numpy()
        answers = _Answers(
            positions=batch.labels.numpy(),
            labels=probabilities.argmax(1),
            probability=probabilities.max(1),
            uncertainty=prediction.uncertainty.numpy(),
            entropy=shift.entropy(probabilities),
            unfamiliarity=shift.unfamiliarity(reference, features),
            sampled_features=features[:room_in_sample].copy(),  # a view would keep the whole batch's features
        )
        room_in_sample -= len(answers.sampled_features)
        batches.append(answers)
    return _Answers(*map(np.concatenate, zip(*batches, strict=True)))


def _find_trained(model: TrainedModel, images: ImageSet, options: ScoringOptions) -> np.ndarray | None:
    """Returns a mask of the images that trained the model, or None if it lists none or the images have no files."""
    if not model.seen_images or images.listing is None:
        return None
    (overlap,) = find_overlaps([model], images.listing.index, options).values()
    return overlap.trained


def _compare_with_sources(answers: _Answers, reference: Reference, class_names: list[str]) -> dict[str, Any]:
    p_value, distances = shift.compare(reference, answers.sampled_features)
    class_shares = np.bincount(answers.labels, minlength=len(class_names)) / len(answers.labels)
    return {
        "shift_p_value": p_value,
        "estimated_accuracy": shift.estimated_accuracy(reference, answers.entropy),
        "estimated_accuracy_caveat": _ESTIMATE_CAVEAT,
        "source_accuracy": reference.accuracy,
        "class_shares": dict(zip(class_names, class_shares.tolist(), strict=True)),
        "source_class_shares": dict(zip(class_names, reference.class_shares, strict=True)),
        "nearest_source": next(iter(distances), None),
        "source_distances": distances,
    }


def _coverages(uncertainty: np.ndarray, source: Calibration, site: Calibration) -> list[dict[str, float]]:
    """Returns the share that the model's thresholds answer here, and the thresholds that would answer as asked."""
    rows = []
    for coverage in USUAL_COVERAGES:
        reached = float((uncertainty <= source.threshold(coverage)).mean())
        rows.append({"asked": coverage, "reached": reached, "threshold_here": site.threshold(coverage)})
    return rows


def _least_familiar(answers: _Answers, images: ImageSet, class_names: list[str]) -> list[dict[str, Any]]:
    """Returns the images that are farthest from the sources'. Ties come in the order in which they were given."""
    rows = []
    for row in np.lexsort((answers.positions, -answers.unfamiliarity))[:_LEAST_FAMILIAR_LISTED]:
        image = {
            "path": images.paths[answers.positions[row]],
            "class": class_names[answers.labels[row]],
            "probability": float(answers.probability[row]),
            "distance": float(answers.unfamiliarity[row]),
        }
        rows.append(image)
    return rows


def _doubts(report: dict[str, Any]) -> list[str]:
    """Returns a warning if the estimate can only hold where the site's class shares differ from the sources'.

    A model that fails at a site often gives one answer to all images, and is sure of it.
    """
    site_shares, source_shares = report["class_shares"], report["source_class_shares"]
    best_possible = sum(min(share, source_shares[name]) for name, share in site_shares.items())
    # This bounds the mean distance between the class shares of two samples from one population.
    noise = (len(site_shares) * (1 / report["images"] + 1 / report["reference_images"])) ** 0.5 / 2
    if report["estimated_accuracy"] <= best_possible + noise:
        return []
    most_gained = max(site_shares, key=lambda name: site_shares[name] - source_shares[name])
    return [
        f"Doubt the estimate unless the site's classes really have these shares: {site_shares[most_gained]:.0%} of the "
        f"answers are {most_gained}, against {source_shares[most_gained]:.0%} at the sources. With the sources' "
        f"shares, at most about {best_possible:.0%} of the answers can be right."
    ]
