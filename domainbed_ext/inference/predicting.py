"""Predictions for image files."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from domainbed_ext import files
from domainbed_ext.datasets import decoding, folders, manifest, sheet
from domainbed_ext.errors import UserError, counted, examples
from domainbed_ext.hparam import Hparams
from domainbed_ext.inference.model import Prediction, TrainedModel, combine, load_tuned, thresholds
from domainbed_ext.log import info, warn
from domainbed_ext.pipeline.augment import to_unit_range
from domainbed_ext.pipeline.contrast import Contrast
from domainbed_ext.progress import progress
from domainbed_ext.reporting.escaping import readable, spreadsheet
from domainbed_ext.training.speed import optimize


def predict_files(models: Sequence[TrainedModel], paths: Sequence[str], skip_bad: bool) -> tuple[list[int], Prediction]:
    """The positions of the files that could be decoded, and their predictions."""
    positions, scores = score_files(models, paths, skip_bad)
    return positions, combine(models, scores)


def score_files(models: Sequence[TrainedModel], paths: Sequence[str], skip_bad: bool) -> tuple[list[int], list[Tensor]]:
    """The same, with each model's class scores."""
    positions, scores = zip(*_in_batches(models, paths, skip_bad), strict=True)
    return [position for some in positions for position in some], list(map(torch.cat, zip(*scores, strict=True)))


@torch.no_grad()
def _in_batches(
    models: Sequence[TrainedModel], paths: Sequence[str], skip_bad: bool
) -> Iterator[tuple[list[int], list[Tensor]]]:
    for model in models:
        model.check_reads_files()
    size = min(optimize.evaluation_batch_size(model.algorithm, model.input_shape, model.device) for model in models)
    ways = [(model.input_shape[-1], tuple(model.hparams.get("pixel_range") or ()) or None) for model in models]
    unreadable, truncated, contrast = [], [], Contrast()
    with progress("Predicting", " images", total=len(paths)) as bar:
        for start in range(0, len(paths), size):
            chunk, kept = paths[start : start + size], []
            decoded = {way: list(decoding.decode_all(Path(), chunk, *way)) for way in set(ways)}
            for offset, path in enumerate(chunk):
                image = min((decoded[way][offset] for way in ways), key=lambda image: image.pixels is not None)
                contrast.add(image)
                if image.pixels is not None:
                    kept.append(offset)
                    truncated += [path] if image.problem else []
                elif skip_bad:
                    unreadable.append(path)
                else:
                    raise UserError(
                        f"{path} cannot be decoded ({image.problem}). To leave such files out: --skip_bad_files"
                    )
            if kept:
                pixels = [np.stack([decoded[way][offset].pixels for offset in kept]) for way in ways]  # type: ignore[misc]
                inputs = [to_unit_range(torch.from_numpy(own).to(models[0].device)) for own in pixels]
                scores = [model(own).cpu().double() for model, own in zip(models, inputs, strict=True)]
                yield [start + offset for offset in kept], scores
            bar.update(len(chunk))
    if truncated:
        warn(f"Read {counted(len(truncated), 'truncated file')} as far as possible: {examples(truncated)}.")
    if unreadable:
        warn(f"Left out {counted(len(unreadable), 'file')} that cannot be decoded: {examples(unreadable)}.")
    if not contrast.images:
        raise UserError("None of the images can be decoded.")
    contrast.check("those given", ways[0][1], refuse=False)


def find_images(places: Sequence[Path], columns: Hparams | None = None, skip_missing: bool = False) -> list[str]:
    found: list[str] = []
    ignored: list[str] = []
    for place in places:
        if place.is_dir():
            for _, file in folders.files_below(place):
                (found if folders.is_image(file.name) else ignored).append(file.path)
        elif sheet.is_sheet(place):
            found += _listed_images(place, columns or {}, skip_missing)
        elif place.exists():
            found.append(str(place))
        else:
            raise UserError(f"There is no file or folder {place}.")
    if ignored:
        warn(f"Ignored {counted(len(ignored), 'file')} of no image type: {examples(ignored)}.")
    if not found:
        raise UserError(f"There are no images in {examples(places)}.")
    return found


def _listed_images(place: Path, columns: Hparams, skip_missing: bool) -> list[str]:
    """One for each row, in the rows' order."""
    listed = manifest.read(place, manifest.Columns.of(columns), ["path"])
    marks, missing = manifest.file_marks(listed)
    if missing and not skip_missing:
        raise UserError(f"{manifest.missing_message(listed, missing)} To go on without them: --skip_bad_files")
    if missing:
        warn(f"{manifest.missing_message(listed, missing)} They are left out.")
    return [str(place.parent / path) for path, own in zip(listed.columns["path"], marks, strict=True) if own]


def write_csv(
    runs: Sequence[Path],
    places: Sequence[Path],
    output: Path,
    device: str | None,
    skip_bad: bool,
    coverage: float | None = None,
    headings: Hparams | None = None,
) -> int:
    """Returns the number of predictions."""
    if output.exists() and any(place.exists() and output.samefile(place) for place in places):
        raise UserError(f"--output {output} is also in --images, and would be lost. Choose another name.")
    # Opened first, so that a path that cannot be written is found before the work.
    with files.atomic_file(output) as file:
        models, count, abstained = load_tuned(runs, device), 0, 0
        threshold = None if coverage is None else thresholds(models, [coverage])[coverage]
        paths = find_images(places, models[0].hparams | (headings or {}), skip_bad)
        for kept, scores in _in_batches(models, paths, skip_bad):
            prediction = combine(models, scores)
            top = prediction.probabilities.max(1)
            columns = {
                "path": [spreadsheet(readable(paths[position])) for position in kept],
                "class": [spreadsheet(readable(models[0].class_names[label])) for label in top.indices.tolist()],
                "probability": top.values.numpy(),
                "uncertainty": prediction.uncertainty.numpy(),
            }
            if threshold is not None:
                abstains = ~(prediction.uncertainty <= threshold).numpy()
                columns["abstain"], abstained = abstains, abstained + int(abstains.sum())
            text = pd.DataFrame(columns).to_csv(index=False, header=not count, float_format="%.9g", lineterminator="\n")
            file.write(text.encode())
            count += len(kept)
    if threshold is not None:
        info(f"Answered {1 - abstained / count:.1%} of these images: those with an uncertainty up to {threshold:.4g}.")
    return count
