"""The command `inspect_site`: what a model makes of a new site's images, and how often it is right."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from scipy import stats

from domainbed_ext.datasets.listing import list_groups
from domainbed_ext.datasets.sheets.sheet import CHOSEN_AS
from domainbed_ext.errors import UserError, counted
from domainbed_ext.inference import loading
from domainbed_ext.inference.calibration import USUAL_COVERAGES, Calibration, uncertainty_quantiles, write_calibration
from domainbed_ext.inference.commands.labelling import Site, check_spelling
from domainbed_ext.inference.images import ImageSet, as_list, list_unlabelled
from domainbed_ext.inference.model import TrainedModel, predict_from_scores
from domainbed_ext.inference.options import ScoringOptions
from domainbed_ext.inference.protected import check_replaceable, protected_files
from domainbed_ext.inference.relative_paths import report_root, with_relative_paths
from domainbed_ext.inference.scoring import score_images
from domainbed_ext.inference.seen import Overlap, find_overlaps
from domainbed_ext.inference.site import label_sheets, shift, site_text
from domainbed_ext.inference.site.familiarity import FLAGGED_SHARE
from domainbed_ext.inference.site.label_sheets import LEAST_FAMILIAR, Labels
from domainbed_ext.inference.site.options import LabellingOptions
from domainbed_ext.inference.site.shift import Reference
from domainbed_ext.runs.storage import outputs
from domainbed_ext.utils import log

_LEAST_FAMILIAR_LISTED = 100
# This second test is stricter than that of shift, so that it adds few false alarms.
_UNFAMILIAR_LEVEL = 0.01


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
    unfamiliar: np.ndarray
    sampled_features: np.ndarray


def inspect_images(
    run: Path,
    given_images: Any,
    options: ScoringOptions,
    labelling: LabellingOptions,
    *,
    calibration: Path | None,
    save_calibration: Path | None,
    output: Path | None,
) -> Inspection:
    """Compares a site's images with the reference in the model's calibration, and with their labels if there are any.

    The caller writes `output`. It is refused here, before the work, if it would replace an input.
    """
    written = [path for path in (output, save_calibration, *labelling.sheets) if path]
    if len({path.resolve() for path in written}) < len(written):
        raise UserError("--output, --save_calibration, --to_label and --to_train cannot name the same file.")
    outputs.check(written, [run, *([labelling.labels] if isinstance(labelling.labels, str | os.PathLike) else [])])
    check_replaceable(output)
    check_replaceable(save_calibration, is_calibration=True)
    for sheet in labelling.sheets:
        label_sheets.check_writable(sheet)
    (model,) = loading.load_models([run], options.device, calibration=calibration)
    source_calibration, reference = _calibration_with_reference(model, calibration or run)
    places = as_list(given_images)
    images = list_unlabelled(places, model, options)
    outputs.check(written, [*protected_files([run], [model], calibration), *images.input_files()])
    _check_enough_images(len(images), images.name)
    group_of, labels = _read_groups_and_labels(places, images, model, options, labelling)

    answers = _answer(model, source_calibration, images, options)
    _check_enough_images(len(answers.positions), images.name)
    overlap = _find_overlap(model, images, group_of, options)
    is_unseen = np.ones(len(answers.positions), bool) if overlap is None else ~overlap.is_leaked[answers.positions]
    if (save_calibration or labelling.sheets) and is_unseen.sum() < shift.MIN_IMAGES:
        raise UserError(
            f"--save_calibration, --to_label and --to_train need at least {shift.MIN_IMAGES} images that did not train "
            f"the model, and {images.name} has {is_unseen.sum()}."
            + (
                ' If its groups share only their names with those in training, give --group_column "".'
                if group_of
                else ""
            )
        )
    quantiles = (
        uncertainty_quantiles(answers.uncertainty[is_unseen]) if is_unseen.any() else source_calibration.quantiles
    )
    site_calibration = msgspec.structs.replace(source_calibration, quantiles=quantiles, thresholds_from=images.name)
    report = {
        "site": images.name,
        "images": len(answers.positions),
        "trained_on": None if overlap is None else int(overlap.trained[answers.positions].sum()),
        **_compare_with_sources(answers, source_calibration, reference, model.class_names),
        "coverage": _coverages(answers.uncertainty, source_calibration, site_calibration),
        "least_familiar": _least_familiar(answers, images, model.class_names),
    }
    site = Site(model, images, group_of, labelling.seed, answers.positions[is_unseen])
    if labels:
        scores = {"familiarity": answers.unfamiliarity[is_unseen], "probability": answers.probability[is_unseen]}
        report |= site.measure(labels, answers.labels[is_unseen], scores)
    else:
        estimate = None if _differs(report) else report["confident_share"]
        report |= {"estimated_accuracy": estimate, "accuracy_interval": None, "sample": None}
    report |= {"estimated_accuracy_caveat": site_text.caveat(report), "doubts": [] if labels else _doubts(report)}
    report |= {"verdict": site_text.verdict(report), "next_step": site_text.next_step(report, labelling)}

    if labelling.sheets:
        site.write_sheets(labelling, labels, answers.positions[_least_familiar_first(answers)])
    if save_calibration:
        write_calibration(site_calibration, save_calibration)
        log.info(f"Wrote {save_calibration}. Give it to predict, evaluate or export as --calibration.")
    return Inspection(report, model, images, answers.uncertainty, report_root(places, images.paths))


def _read_groups_and_labels(
    places: list[Any], images: ImageSet, model: TrainedModel, options: ScoringOptions, labelling: LabellingOptions
) -> tuple[dict[str, str], Labels | None]:
    """Returns the group of each file that has one, and the labels. Only a sample needs either."""
    if labelling.labels is None and not labelling.sheets:
        return {}, None
    if images.listing is None:
        raise UserError("to_label, to_train and labels name files, so they take no PIL images. Save those first.")
    group_of = list_groups(places, options, model.hparams)
    if labelling.labels is None:
        return group_of, None
    # If a sheet lists the site's images, these two options describe that one.
    has_sheet = not all(isinstance(place, str | os.PathLike) for place in places) or images.listing.index.lists
    sheet_options = replace(options, path_column=None, image_root=None) if has_sheet else options
    labels = label_sheets.read(labelling.labels, images.paths, sheet_options, model.class_names, model.hparams)
    if not group_of and list_groups([labelling.labels], sheet_options, model.hparams):
        raise UserError(
            f"{labels.sheet.name} has groups, and {images.name} has none, so the interval would be too narrow. Give "
            "--images and --group_column as when the sample was drawn. If its images were drawn one by one, give "
            '--group_column "".'
        )
    check_spelling(labels, labelling.new_classes, model, images, options)
    return group_of, labels


def _calibration_with_reference(model: TrainedModel, place: Path) -> tuple[Calibration, Reference]:
    """Returns the model's calibration and its reference, or raises if it lacks either. `place` is where it was read."""
    if model.calibration is None:
        cause = f"{place} has no calibration"
    elif model.calibration.reference is None:
        cause = f"The calibration in {place} is from an earlier release, or from too few images"
    else:
        return model.calibration, model.calibration.reference
    raise UserError(
        f"{cause}, so there are no source images to compare with. Where the training images are, run "
        "`domainbed-ext calibrate --model RUN`. Then use that calibration, which is stored beside the model."
    )


def _check_enough_images(count: int, name: str) -> None:
    if count < shift.MIN_IMAGES:
        raise UserError(
            f"A report needs at least {shift.MIN_IMAGES} images, and some hundreds are better. There are only "
            f"{counted(count, 'readable image')} in {name}. Gather more, or look at the answers of predict."
        )


def _answer(model: TrainedModel, calibration: Calibration, images: ImageSet, options: ScoringOptions) -> _Answers:
    """Scores the images once. The batches come shuffled, so the first images' features are a random sample."""
    batches = []
    room_in_sample = shift.MAX_IMAGES
    for batch in score_images([model], images, options, with_features=True):
        prediction = predict_from_scores([model], batch.scores.unbind(1), features=batch.features)
        probabilities, features = prediction.probabilities.numpy(), batch.features.numpy()
        answers = _Answers(
            positions=batch.labels.numpy(),
            labels=probabilities.argmax(1),
            probability=probabilities.max(1),
            uncertainty=prediction.uncertainty.numpy(),
            entropy=shift.entropy(probabilities),
            unfamiliarity=calibration.unfamiliarity(batch.features).numpy(),
            unfamiliar=np.zeros(0, bool) if prediction.unfamiliar is None else prediction.unfamiliar.numpy(),
            sampled_features=features[:room_in_sample].copy(),  # a view would keep the whole batch's features
        )
        room_in_sample -= len(answers.sampled_features)
        batches.append(answers)
    return _Answers(*map(np.concatenate, zip(*batches, strict=True)))


def _find_overlap(
    model: TrainedModel, images: ImageSet, group_of: dict[str, str], options: ScoringOptions
) -> Overlap | None:
    """Returns which images the model has met, or None if it lists none or the images have no files."""
    if not model.seen_images or images.listing is None:
        return None
    index = images.listing.index
    if group_of:
        names, numbers = np.unique([group_of.get(path, path) for path in images.paths], return_inverse=True)
        index = replace(index, domains=[replace(index.domains[0], groups=numbers, group_names=names.tolist())])
    (overlap,) = find_overlaps([model], index, options).values()
    return overlap


def _compare_with_sources(
    answers: _Answers, calibration: Calibration, reference: Reference, class_names: list[str]
) -> dict[str, Any]:
    p_value, distances = shift.compare(reference, answers.sampled_features)
    class_shares = np.bincount(answers.labels, minlength=len(class_names)) / len(answers.labels)
    return {
        "reference": calibration.fitted_on,
        "reference_images": calibration.images,
        "shift_p_value": p_value,
        "unfamiliar_share": float(answers.unfamiliar.mean()) if calibration.familiarity else None,
        "confident_share": shift.confident_share(reference, answers.entropy),
        "source_accuracy": reference.accuracy,
        "class_shares": dict(zip(class_names, class_shares.tolist(), strict=True)),
        "source_class_shares": dict(zip(class_names, reference.class_shares, strict=True)),
        "nearest_source": next(iter(distances), None),
        "source_distances": distances,
    }


def _differs(report: dict[str, Any]) -> bool:
    """Says whether the images differ from the sources', as a whole or in having more unfamiliar ones among them."""
    shares = [(report["unfamiliar_share"] or 0, report["images"]), (FLAGGED_SHARE, report["reference_images"])]
    counts = [[round(share * total), total - round(share * total)] for share, total in shares]
    has_more_unfamiliar = bool(stats.fisher_exact(counts, "greater").pvalue < _UNFAMILIAR_LEVEL)
    return has_more_unfamiliar or report["shift_p_value"] < site_text.SIGNIFICANCE_LEVEL


def _coverages(uncertainty: np.ndarray, source: Calibration, site: Calibration) -> list[dict[str, float]]:
    """Returns the share that the model's thresholds answer here, and the thresholds that would answer as asked."""
    rows = []
    for coverage in USUAL_COVERAGES:
        reached = float((uncertainty <= source.threshold(coverage)).mean())
        rows.append({"asked": coverage, "reached": reached, "threshold_here": site.threshold(coverage)})
    return rows


def _least_familiar_first(answers: _Answers) -> np.ndarray:
    """Returns the answers' rows, the farthest from the sources first.

    Ties stay in the shuffled order of scoring, because that of the files often follows their classes.
    """
    return np.argsort(-answers.unfamiliarity, kind="stable")


def _least_familiar(answers: _Answers, images: ImageSet, class_names: list[str]) -> list[dict[str, Any]]:
    rows = []
    for row in _least_familiar_first(answers)[:_LEAST_FAMILIAR_LISTED]:
        image = {
            "path": images.paths[answers.positions[row]],
            "class": class_names[answers.labels[row]],
            "probability": float(answers.probability[row]),
            "distance": float(answers.unfamiliarity[row]),
            CHOSEN_AS: LEAST_FAMILIAR,
        }
        rows.append(image)
    return rows


def _doubts(report: dict[str, Any]) -> list[str]:
    """Returns a warning if the confident answers can only be right at a site with another mix of classes.

    A model that fails at a site often gives one answer to all images, and is sure of it.
    """
    site_shares, source_shares = report["class_shares"], report["source_class_shares"]
    best_possible = sum(min(share, source_shares[name]) for name, share in site_shares.items())
    # This bounds the mean distance between the class shares of two samples from one population.
    noise = (len(site_shares) * (1 / report["images"] + 1 / report["reference_images"])) ** 0.5 / 2
    if report["confident_share"] <= best_possible + noise:
        return []
    most_gained = max(site_shares, key=lambda name: site_shares[name] - source_shares[name])
    return [
        f"{site_shares[most_gained]:.0%} of the answers are {most_gained}, against {source_shares[most_gained]:.0%} at "
        f"the sources. If the site has the sources' mix of classes, at most about {best_possible:.0%} can be right."
    ]
