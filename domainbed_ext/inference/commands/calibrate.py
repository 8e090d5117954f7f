"""The command `calibrate`: fits a model's calibration to labelled images that it did not train on."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from msgspec.structs import replace

from domainbed_ext.datasets import groups
from domainbed_ext.datasets.listing import ImageList, Place, list_images
from domainbed_ext.errors import UserError, counted
from domainbed_ext.inference import calibration, loading
from domainbed_ext.inference.calibration import SOURCES, Calibration
from domainbed_ext.inference.commands.set_fitter import SetFitter
from domainbed_ext.inference.images import as_list, short_name
from domainbed_ext.inference.model import TrainedModel, predict_from_scores
from domainbed_ext.inference.options import ScoringOptions
from domainbed_ext.inference.protected import check_replaceable, protected_files
from domainbed_ext.inference.run_splits import RunSplits
from domainbed_ext.inference.scoring import ScoredDomain, score_index, score_split
from domainbed_ext.inference.seen import find_overlaps
from domainbed_ext.inference.site import familiarity, shift
from domainbed_ext.inference.site.familiarity import Familiarity
from domainbed_ext.runs import metrics
from domainbed_ext.runs.storage import model_file, outputs
from domainbed_ext.utils import files, log

# With fewer errors than this, single images move the temperature.
_FEW_ERRORS = 10


class _Samples(NamedTuple):
    """The images that a calibration is fitted to, pooled over their domains. Related images share a group."""

    scores: np.ndarray
    labels: np.ndarray
    features: np.ndarray
    groups: np.ndarray
    domain_numbers: np.ndarray
    domain_names: list[str]


def calibrate_model(
    run: Path,
    images: Place | None,
    options: ScoringOptions,
    *,
    data_dir: str | None,
    output: Path | None,
    error_rate: float | None,
) -> Calibration:
    """Fits to `images`, or else to the run's source validation images. It writes `output`, or else beside the model."""
    if error_rate is not None and not 0 < error_rate < 1:
        raise UserError(f"--error_rate is a share between 0 and 1, such as 0.05, not {error_rate:g}.")
    if error_rate is not None and images is None:
        raise UserError("--error_rate needs --images: a random sample of the site's images, with their labels.")
    file = model_file.model_path(run)
    default_output = calibration.default_calibration_path(file)
    if output is None and not os.access(file.parent, os.W_OK):
        raise UserError(f"The calibration is stored beside the model, and {file.parent} is read-only. Give --output.")
    if output is None and images is None:
        output = default_output
    is_default = output is not None and os.path.realpath(output) == os.path.realpath(default_output)
    written = [output] if output else []
    outputs.check(written, [file], is_default)
    (model,) = loading.load_models([file], options.device, calibrated=False)
    if not is_default:
        outputs.check(written, protected_files([run], [model]))
        check_replaceable(output, is_calibration=True)

    earlier = calibration.usable_default(file, model.uncertainty_measure)
    if images is None:
        splits = RunSplits(model, data_dir, options)
        outputs.check(written, splits.input_files(), is_default)
        samples = _source_validation_samples(splits)
        if len(samples.labels) < shift.MIN_IMAGES:
            count = counted(len(samples.labels), "validation image")
            log.warn(f"The run has only {count}, so this fit is a guess. Give --images.")
        fitted = _fit(model, file, samples, SOURCES, _fit_flag(samples, SOURCES))
    else:
        listing = list_images(images, options, class_names=model.class_names, trained=model.hparams)
        outputs.check(written, listing.index.files(), is_default)
        fitted = _fit_to_site(model, file, listing, short_name(as_list(images)), options, earlier, error_rate)

    if output is None:
        output = calibration.site_calibration_path(file, fitted)
        is_default = not default_output.exists()
        if is_default:
            calibration.write_calibration(fitted, default_output)
    elif is_default and earlier and (earlier.fitted_on != SOURCES or earlier.prediction_sets):
        copy = calibration.site_calibration_path(file, earlier)
        files.write_text(copy, default_output.read_text())
        log.info(f"The earlier calibration, on {earlier.fitted_on}, is kept as {copy}.")
    calibration.write_calibration(fitted, output)
    if is_default:
        log.info(f"Wrote {output}. The other commands use this calibration by default.")
    else:
        log.info(f"Wrote {output}. Give it to predict, evaluate or export as --calibration.")
    return fitted


def _fit_to_site(
    model: TrainedModel,
    file: Path,
    listing: ImageList,
    name: str,
    options: ScoringOptions,
    earlier: Calibration | None,
    error_rate: float | None,
) -> Calibration:
    """Returns the calibration for a site's labelled images. `earlier` is the one beside the model."""
    overlaps = find_overlaps([model], listing.index, options)
    set_fitter = None if error_rate is None else SetFitter(listing, overlaps, error_rate)
    domains = score_index([model], listing.index, options, overlaps, with_features=True)
    sets = set_fitter.fit(domains) if set_fitter else None
    related = zip(groups.related_sets(listing.index.domains, None), domains.values(), strict=True)
    samples = _pool(list(domains.values()), np.concatenate([numbers[domain.positions] for numbers, domain in related]))
    if len(samples.labels) < shift.MIN_IMAGES:
        if sets and earlier and earlier.familiarity:
            log.info(
                f"These are too few images for a temperature and thresholds, so those of {earlier.fitted_on} stay."
            )
            return replace(earlier, prediction_sets=sets)
        raise UserError(
            f"{listing.name} has {counted(len(samples.labels), 'image')} to fit to. A calibration needs at least "
            f"{shift.MIN_IMAGES}, and some hundreds are better. Nothing was written."
        )
    flag = (earlier and earlier.familiarity) or _flag_of_sources(model)
    if flag is None:
        log.warn(
            f"The model's validation images are not at hand, so the images that count as familiar are those of {name}. "
            "To use the sources' instead, run calibrate without --images where the training images are."
        )
        flag = _fit_flag(samples, name)
    return replace(_fit(model, file, samples, name, flag), prediction_sets=sets)


def _flag_of_sources(model: TrainedModel) -> Familiarity | None:
    """Returns the flag of the run's validation images, if they are still where the run found them."""
    with suppress(UserError, OSError):
        return _fit_flag(_source_validation_samples(RunSplits(model)), SOURCES)
    return None


def _fit_flag(samples: _Samples, name: str) -> Familiarity | None:
    if len(samples.labels) < familiarity.MIN_IMAGES:
        return None
    return familiarity.fit(samples.features, samples.groups, name)


def _source_validation_samples(splits: RunSplits) -> _Samples:
    if splits.data_has_changed:
        raise UserError("The run's validation images can no longer be told from its training images. Give --images.")
    sources = [env for env in splits.envs() if env not in splits.targets]
    return _pool([score_split(splits, env, with_features=True) for env in sources], splits.related_sets(sources))


def _pool(scored: Sequence[ScoredDomain], group_numbers: np.ndarray) -> _Samples:
    """Joins the domains' images, and says how many were left out."""
    sizes = [len(domain.labels) for domain in scored]
    left_out = sum(domain.left_out for domain in scored)
    if left_out:
        total = counted(left_out + sum(sizes), "image")
        log.info(f"Left out {left_out:,} of the {total}, because they, their copies or their groups trained the model.")
    return _Samples(
        scores=np.concatenate([domain.scores[0].numpy() for domain in scored]),
        labels=np.concatenate([domain.labels for domain in scored]),
        features=np.concatenate([domain.features for domain in scored if len(domain.labels)]),
        groups=group_numbers,
        domain_numbers=np.repeat(np.arange(len(scored)), sizes),
        domain_names=[domain.site for domain in scored],
    )


def _fit(model: TrainedModel, file: Path, samples: _Samples, name: str, flag: Familiarity | None) -> Calibration:
    """Returns the calibration for the samples, and logs what it gains on them."""
    scores = torch.from_numpy(samples.scores)
    before = metrics.Predictions(samples.labels, scores.softmax(1).numpy())
    temperature = _choose_temperature(samples, errors=int((~before.correct).sum()))
    probabilities, uncertainty = predict_from_scores([model], [scores], [temperature])
    after = metrics.Predictions(samples.labels, probabilities.numpy())
    count = len(samples.labels)
    log.info(
        f"The temperature is {temperature:.3f}, from {counted(count, 'image')} of {name}. On those, the calibration "
        f"error goes from {metrics.calibration_error(before):.1%} to {metrics.calibration_error(after):.1%}."
    )
    reference = None
    if count > 1:
        reference = shift.make_reference(after, samples.features, samples.domain_numbers, samples.domain_names)
    if flag:
        unfamiliar, _ = familiarity.judge([flag], torch.from_numpy(samples.features))
        uncertainty = uncertainty.masked_fill(unfamiliar, 1)
        log.info(f"{unfamiliar.double().mean():.1%} of them are unfamiliar, and the model abstains on such images.")
    quantiles = calibration.uncertainty_quantiles(uncertainty.numpy())
    digest = model_file.digest(file)
    return Calibration(digest, temperature, quantiles, count, name, reference, None, model.uncertainty_measure, flag)


def _choose_temperature(samples: _Samples, errors: int) -> float:
    """Returns the fitted temperature, and warns if the samples cannot support it."""
    if not errors:
        log.warn("The model makes no error on these images, so nothing bounds its confidence: the temperature stays 1.")
        return 1.0
    temperature = calibration.fit_temperature(samples.scores, samples.labels)
    if temperature in calibration.TEMPERATURE_BOUNDS:
        log.warn(f"The temperature is at its bound, {temperature:g}. Are the labels right, and is the model trained?")
    elif errors < _FEW_ERRORS:
        log.warn(f"The temperature rests on {counted(errors, 'error')}, so it is rough. More images would help.")
    return temperature
