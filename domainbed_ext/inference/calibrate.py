"""`calibrate`: fits a model's calibration to labelled images that it did not train on."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from domainbed_ext.errors import UserError, counted
from domainbed_ext.hparam import Hparams
from domainbed_ext.inference import calibration, labelled, shift
from domainbed_ext.inference.calibration import Calibration
from domainbed_ext.inference.labelled import Scored
from domainbed_ext.inference.model import files_of, load_tuned, model_path
from domainbed_ext.inference.run_splits import RunSplits
from domainbed_ext.inference.shift import MIN_IMAGES
from domainbed_ext.runs import metrics, outputs
from domainbed_ext.utils import log

# With fewer, the temperature follows single images.
_FEW_ERRORS = 10


def calibrate(
    run: Path,
    images: Path | None = None,
    data_dir: str | None = None,
    device: str | None = None,
    skip_bad: bool = False,
    columns: Hparams | None = None,
    output: Path | None = None,
) -> Calibration:
    """On `images`, or else on the source domains' validation images. It goes to `output`, or else beside the model."""
    file = model_path(run)
    beside = calibration.path_of(file)
    if output is None and not os.access(file.parent, os.W_OK):
        raise UserError(f"The calibration is stored beside the model, and {file.parent} is read-only. Give --output.")
    output = output or beside
    is_own = output.parent.resolve() / output.name == beside.parent.resolve() / beside.name
    outputs.check([output], [file, *filter(None, [images])], is_own)
    (model,) = models = load_tuned([file], device, calibrated=False)
    outputs.check([] if is_own else [output], files_of([run], models))
    if images is None:
        splits = RunSplits(model, data_dir, takes_prefixes=True)
        if splits.changed:
            raise UserError(
                "The run's validation images can no longer be told from its training images. Give --images."
            )
        outputs.check([output], splits.files(), is_own)
        sources = [env for env in splits.domains() if env not in splits.targets]
        domains = {splits.names[env]: labelled.score_split(model, splits, env, with_features=True) for env in sources}
    else:
        domains = labelled.score_images(models, images, skip_bad, columns or {}, output, with_features=True)
    labels, scores, features, domain_of = _not_trained_on(list(domains.values()))
    if len(labels) < MIN_IMAGES and images is not None:
        raise UserError(
            f"{images} has {counted(len(labels), 'image')} to fit to, and a calibration needs {MIN_IMAGES} at least, "
            "and better some hundreds. Nothing was written."
        )
    if len(labels) < MIN_IMAGES:
        log.warn(f"The run has only {counted(len(labels), 'validation image')}, so this fit is a guess. Give --images.")
    before = Scored(models, labels, [scores]).for_metrics
    errors = int((~before.correct).sum())
    temperature = calibration.fit_temperature(scores.numpy(), labels) if errors else 1.0
    if not errors:
        log.warn("The model makes no error on these images, so nothing bounds its confidence: the temperature stays 1.")
    elif temperature in calibration.TEMPERATURES:
        log.warn(f"The temperature is at its bound, {temperature:g}. Are the labels right, and is the model trained?")
    elif errors < _FEW_ERRORS:
        log.warn(f"The temperature rests on {counted(errors, 'error')}, so it is rough. More images would help.")
    after = Scored(models, labels, [scores], [temperature])
    probabilities = after.for_metrics.probabilities
    fitted = Calibration(
        calibration.digest(file),
        temperature,
        calibration.quantiles(after.prediction.uncertainty.numpy()),
        len(labels),
        "source validation" if images is None else images.resolve().name,
        shift.reference_of(probabilities, labels, features, domain_of, list(domains)) if len(labels) > 1 else None,
    )
    calibration.save(fitted, file, output)
    log.info(
        f"Temperature {temperature:.3f}, from {counted(len(labels), 'image')} of {fitted.fitted_on}. On those, the "
        f"calibration error goes from {metrics.calibration_error(before):.1%} to "
        f"{metrics.calibration_error(after.for_metrics):.1%}.\nWrote {output}"
        + ("" if is_own else ". Give it to predict, evaluate or export as --calibration.")
    )
    return fitted


def _not_trained_on(domains: Sequence[Scored]) -> tuple[np.ndarray, torch.Tensor, np.ndarray, np.ndarray]:
    """Their labels, scores, features and domains' numbers. A model is too sure of the images that trained it."""
    trained = np.concatenate([d.seen["trained"] if d.seen else np.zeros(len(d.labels), bool) for d in domains])
    if trained.any():
        log.warn(f"{trained.sum():,} of the {counted(len(trained), 'image')} trained the model, and are left out.")
    labels, scores = np.concatenate([d.labels for d in domains]), torch.cat([d.scores[0] for d in domains])
    features = np.concatenate([d.features for d in domains if d.features is not None])
    domain_of = np.repeat(np.arange(len(domains)), [len(d.labels) for d in domains])
    return labels[~trained], scores[torch.from_numpy(~trained)], features[~trained], domain_of[~trained]
