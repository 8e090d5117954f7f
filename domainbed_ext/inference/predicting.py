"""Predictions for image files."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from domainbed_ext import files
from domainbed_ext.datasets import decoding, folders
from domainbed_ext.errors import UserError, counted, examples, warn
from domainbed_ext.inference.model import Prediction, TrainedModel, load_tuned, predict_together
from domainbed_ext.pipeline.augment import to_unit_range
from domainbed_ext.progress import progress
from domainbed_ext.reporting.escaping import spreadsheet
from domainbed_ext.training import tuning


def predict_files(models: Sequence[TrainedModel], paths: Sequence[str], skip_bad: bool) -> tuple[list[int], Prediction]:
    """The positions of the files that could be decoded, and their predictions."""
    for model in models:
        model.check_reads_files()
    size = min(tuning.evaluation_batch_size(model.algorithm, model.input_shape, model.device) for model in models)
    sides = sorted({model.input_shape[-1] for model in models})
    kept, unreadable, truncated, predictions = [], [], [], []
    with progress("Predicting", " images", total=len(paths)) as bar:
        for start in range(0, len(paths), size):
            chunk = paths[start : start + size]
            decoded = {side: list(decoding.decode_all(Path(), chunk, side)) for side in sides}
            for offset, (path, image) in enumerate(zip(chunk, decoded[sides[0]], strict=True)):
                if image.pixels is not None:
                    kept.append(start + offset)
                    truncated += [path] if image.problem else []
                elif skip_bad:
                    unreadable.append(path)
                else:
                    raise UserError(
                        f"{path} cannot be decoded ({image.problem}). To leave such files out: --skip_bad_files"
                    )
            pixels = [[i.pixels for i in decoded[m.input_shape[-1]] if i.pixels is not None] for m in models]
            if pixels[0]:
                inputs = [to_unit_range(torch.from_numpy(np.stack(own)).to(models[0].device)) for own in pixels]
                predictions.append(predict_together(models, inputs))
            bar.update(len(chunk))
    if truncated:
        warn(f"Read {counted(len(truncated), 'truncated file')} as far as possible: {examples(truncated)}.")
    if unreadable:
        warn(f"Left out {counted(len(unreadable), 'file')} that cannot be decoded: {examples(unreadable)}.")
    if not kept:
        raise UserError("None of the images can be decoded.")
    return kept, concatenate(predictions)


def concatenate(predictions: Sequence[Prediction]) -> Prediction:
    return Prediction(*(torch.cat(parts).cpu() for parts in zip(*predictions, strict=True)))


def find_images(places: Sequence[Path]) -> list[str]:
    found: list[str] = []
    ignored: list[str] = []
    for place in places:
        if place.is_dir():
            for _, file in folders.files_below(place):
                (found if folders.is_image(file.name) else ignored).append(file.path)
        elif place.exists():
            found.append(str(place))
        else:
            raise UserError(f"There is no file or folder {place}.")
    if ignored:
        warn(f"Ignored {counted(len(ignored), 'file')} of no image type: {examples(ignored)}.")
    if not found:
        raise UserError(f"There are no images in {examples(places)}.")
    return found


def write_csv(runs: Sequence[Path], places: Sequence[Path], output: Path, device: str | None, skip_bad: bool) -> int:
    """Returns the number of predictions."""
    paths = find_images(places)
    # Opened first, so that a path that cannot be written is found before the work.
    with files.atomic_file(output) as file:
        models = load_tuned(runs, device)
        kept, prediction = predict_files(models, paths, skip_bad)
        top = prediction.probabilities.max(1)
        columns = {
            "path": [spreadsheet(paths[position]) for position in kept],
            "class": [spreadsheet(models[0].class_names[label]) for label in top.indices.tolist()],
            "probability": top.values.numpy(),
            "uncertainty": prediction.uncertainty.numpy(),
        }
        text = pd.DataFrame(columns).to_csv(index=False, float_format="%.9g", lineterminator="\n")
        file.write(text.encode("utf-8", "surrogateescape"))
    return len(kept)
