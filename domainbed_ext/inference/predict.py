"""Predictions for image files."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from domainbed_ext.datasets.images import decoding
from domainbed_ext.datasets.loader.augment import to_unit_range
from domainbed_ext.datasets.loader.contrast import Contrast
from domainbed_ext.errors import UserError, counted, examples
from domainbed_ext.hparam import Hparams
from domainbed_ext.inference import given_images, projected_features
from domainbed_ext.inference.given_images import Given
from domainbed_ext.inference.model import Prediction, TrainedModel, combine, files_of, finite, load_tuned, thresholds
from domainbed_ext.reporting.render.escape import csv_line, spreadsheet
from domainbed_ext.runs import outputs
from domainbed_ext.training.speed import optimize
from domainbed_ext.utils import files
from domainbed_ext.utils.log import info, warn
from domainbed_ext.utils.progress import progress

_NUMBER = re.compile(r"[-+]\d*[.,]?\d+([eE][-+]?\d+)?")


def predict_files(models: Sequence[TrainedModel], paths: Sequence[str], skip_bad: bool) -> tuple[list[int], Prediction]:
    """The positions of the files that could be decoded, and their predictions."""
    positions, scores = score_files(models, paths, skip_bad)
    return positions, combine(models, scores)


def score_files(
    models: Sequence[TrainedModel], paths: Sequence[str], skip_bad: bool, with_features: bool = False
) -> tuple[list[int], list[Tensor]]:
    """The same, with each model's class scores."""
    positions, scores = zip(*in_batches(models, paths, skip_bad, with_features), strict=True)
    return [position for some in positions for position in some], list(map(torch.cat, zip(*scores, strict=True)))


@torch.no_grad()
def in_batches(
    models: Sequence[TrainedModel], paths: Sequence[str], skip_bad: bool, with_features: bool = False
) -> Iterator[tuple[list[int], list[Tensor]]]:
    """As `score_files`, a batch at a time. `with_features` appends those of `projected_features`."""
    networks = [projected_features.appended(model, model) if with_features else model for model in models]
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
                scores = [finite(network(own).cpu().double()) for network, own in zip(networks, inputs, strict=True)]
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
    return list(filter(None, given_images.find(places, columns or {}, skip_missing).paths))


def write_csv(
    runs: Sequence[Path],
    places: Sequence[Path],
    output: Path,
    device: str | None,
    skip_bad: bool,
    coverage: float | None = None,
    headings: Hparams | None = None,
    calibration: Path | None = None,
) -> int:
    """A manifest's own rows in their order, with the answers added. Returns the number of predictions."""
    outputs.check([output], [*places, *runs])
    models = load_tuned(runs, device, calibration=calibration)
    threshold = None if coverage is None else thresholds(models, [coverage])[coverage]
    given = given_images.find(places, given_images.with_headings_of(models[0].hparams, headings), skip_bad)
    outputs.check([output], [*files_of(runs, models, calibration), *filter(None, given.paths)])
    added = ["class", "probability", "uncertainty", *["abstain"] * (threshold is not None)]
    added = [_free_heading(name, given.header) for name in added]
    count = abstained = 0
    # Opened first, so that a path that cannot be written is found before the work.
    with files.atomic_file(output) as file:
        file.write(files.encoded(csv_line(map(spreadsheet, [*given.header, *added]))))
        for row, answer in _answers(models, given, skip_bad):
            # A negative number of the user's is no formula.
            own = [cell if _NUMBER.fullmatch(cell) else spreadsheet(cell) for cell in row]
            ours: list[object] = [""] * len(added)
            if answer:
                name, probability, uncertainty = answer
                abstains = threshold is not None and uncertainty > threshold
                ours = [spreadsheet(name), f"{probability:.9g}", f"{uncertainty:.9g}", abstains][: len(added)]
                count, abstained = count + 1, abstained + abstains
            file.write(files.encoded(csv_line([*own, *[""] * (len(given.header) - len(own)), *ours])))
    if threshold is not None:
        info(f"Answered {1 - abstained / count:.1%} of these images: those with an uncertainty up to {threshold:.4g}.")
    return count


def _free_heading(name: str, taken: Sequence[str]) -> str:
    return _free_heading(f"predicted_{name}", taken) if name in map(str.lower, taken) else name


def _answers(
    models: Sequence[TrainedModel], given: Given, skip_bad: bool
) -> Iterator[tuple[Sequence[str], tuple[str, float, float] | None]]:
    """Each row with its class, probability and uncertainty. A manifest's row comes even if its image is left out."""
    numbers, done = [number for number, path in enumerate(given.paths) if path], 0
    for kept, scores in in_batches(models, list(filter(None, given.paths)), skip_bad):
        probabilities, uncertainty = combine(models, scores)
        top, labels = probabilities.max(1)
        for position, label, *figures in zip(kept, labels.tolist(), top.tolist(), uncertainty.tolist(), strict=True):
            number = numbers[position]
            yield from ((given.rows[skipped], None) for skipped in range(done, number) if given.listed[skipped])
            yield given.rows[number], (models[0].class_names[label], figures[0], figures[1])
            done = number + 1
    yield from ((given.rows[skipped], None) for skipped in range(done, len(given.rows)) if given.listed[skipped])
