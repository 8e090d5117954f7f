"""The command `calibrate`: fits a model's calibration to labelled images that it did not train on."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from domainbed_ext.datasets.listing import Place, list_images
from domainbed_ext.errors import UserError, counted
from domainbed_ext.inference import calibration, loading
from domainbed_ext.inference.calibration import Calibration
from domainbed_ext.inference.images import as_list, short_name
from domainbed_ext.inference.model import TrainedModel, predict_from_scores
from domainbed_ext.inference.options import ScoringOptions
from domainbed_ext.inference.protected import check_replaceable, protected_files
from domainbed_ext.inference.run_splits import RunSplits
from domainbed_ext.inference.scoring import ScoredDomain, score_index, score_split
from domainbed_ext.inference.seen import find_overlaps
from domainbed_ext.inference.site import shift
from domainbed_ext.runs import metrics
from domainbed_ext.runs.storage import model_file, outputs
from domainbed_ext.utils import files, log

# With fewer errors than this, single images move the temperature.
_FEW_ERRORS = 10
_SOURCES = "source validation"


class _Samples(NamedTuple):
    """The images that a calibration is fitted to, pooled over their domains."""

    scores: np.ndarray
    labels: np.ndarray
    features: np.ndarray
    domain_numbers: np.ndarray
    domain_names: list[str]


def calibrate_model(
    run: Path, images: Place | None, options: ScoringOptions, *, data_dir: str | None, output: Path | None
) -> Calibration:
    """Fits to `images`, or else to the run's source validation images. It writes `output`, or else beside the model."""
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

    if images is None:
        name = _SOURCES
        splits = RunSplits(model, data_dir, options)
        outputs.check(written, splits.input_files(), is_default)
        samples = _source_validation_samples(splits)
    else:
        listing = list_images(images, options, class_names=model.class_names, trained=model.hparams)
        name = short_name(as_list(images))
        outputs.check(written, listing.index.files(), is_default)
        overlaps = find_overlaps([model], listing.index, options)
        samples = _pool(score_index([model], listing.index, options, overlaps, with_features=True))
        if len(samples.labels) < shift.MIN_IMAGES:
            raise UserError(
                f"{listing.name} has {counted(len(samples.labels), 'image')} to fit to. A calibration needs at least "
                f"{shift.MIN_IMAGES}, and some hundreds are better. Nothing was written."
            )

    fitted = _fit(model, model_file.digest(file), samples, name)
    if output is None:
        output = calibration.site_calibration_path(file, fitted)
        is_default = not default_output.exists()
        if is_default:
            calibration.write_calibration(fitted, default_output)
    elif is_default:
        _keep_site_calibration(file, model)
    calibration.write_calibration(fitted, output)
    if is_default:
        log.info(f"Wrote {output}. The other commands use this calibration by default.")
    else:
        log.info(f"Wrote {output}. Give it to predict, evaluate or export as --calibration.")
    return fitted


def _keep_site_calibration(file: Path, model: TrainedModel) -> None:
    """If the calibration beside a model is a site's, copies it to a name of its own before it is replaced."""
    with suppress(UserError):  # it is damaged, or of another model
        earlier = calibration.read_calibration(file, None, model.uncertainty_measure)
        if earlier and earlier.fitted_on != _SOURCES:
            copy = calibration.site_calibration_path(file, earlier)
            files.write_text(copy, calibration.default_calibration_path(file).read_text())
            log.info(f"The earlier calibration, on {earlier.fitted_on}, is kept as {copy}.")


def _source_validation_samples(splits: RunSplits) -> _Samples:
    if splits.data_has_changed:
        raise UserError("The run's validation images can no longer be told from its training images. Give --images.")
    sources = [env for env in splits.envs() if env not in splits.targets]
    samples = _pool({splits.names[env]: score_split(splits, env, with_features=True) for env in sources})
    if len(samples.labels) < shift.MIN_IMAGES:
        count = counted(len(samples.labels), "validation image")
        log.warn(f"The run has only {count}, so this fit is a guess. Give --images.")
    return samples


def _pool(domains: dict[str, ScoredDomain]) -> _Samples:
    """Joins the domains' images, and says how many were left out."""
    scored = list(domains.values())
    sizes = [len(domain.labels) for domain in scored]
    left_out = sum(domain.left_out for domain in scored)
    if left_out:
        total = counted(left_out + sum(sizes), "image")
        log.info(f"Left out {left_out:,} of the {total}, because they, their copies or their groups trained the model.")
    return _Samples(
        scores=np.concatenate([domain.scores[0].numpy() for domain in scored]),
        labels=np.concatenate([domain.labels for domain in scored]),
        features=np.concatenate([domain.features for domain in scored if len(domain.labels)]),
        domain_numbers=np.repeat(np.arange(len(scored)), sizes),
        domain_names=list(domains),
    )


def _fit(model: TrainedModel, model_digest: str, samples: _Samples, name: str) -> Calibration:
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
    quantiles = calibration.uncertainty_quantiles(uncertainty.numpy())
    return Calibration(model_digest, temperature, quantiles, count, name, reference, None, model.uncertainty_measure)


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
