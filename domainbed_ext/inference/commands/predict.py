"""The command `predict`: each image's class, probability and uncertainty."""

import json
import re
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd

from domainbed_ext.inference import loading
from domainbed_ext.inference.images import ImageSet, list_unlabelled
from domainbed_ext.inference.model import Prediction, TrainedModel, predict_from_scores, warn_of_missing_flag
from domainbed_ext.inference.options import ScoringOptions
from domainbed_ext.inference.protected import check_replaceable, protected_files
from domainbed_ext.inference.scoring import score_images
from domainbed_ext.reporting.render.escape import csv_line, spreadsheet
from domainbed_ext.runs.storage import outputs
from domainbed_ext.utils import files, log

_SIGNED_NUMBER = re.compile(r"[-+]\d*[.,]?\d+([eE][-+]?\d+)?")


def predict_images(
    runs: Sequence[Path],
    given_images: Any,
    options: ScoringOptions,
    *,
    output: Path | None,
    coverage: float | None,
    calibration: Path | None,
) -> pd.DataFrame:
    """Returns the user's rows with the answers added, and writes them to `output` as CSV."""
    written = [output] if output else []
    outputs.check(written, runs)
    check_replaceable(output)
    models = loading.load_models(runs, options.device, calibration=calibration)
    threshold = None if coverage is None else loading.abstention_threshold(models, coverage)
    for model in models:
        warn_of_missing_flag(model)
    images = list_unlabelled(given_images, models[0], options)
    outputs.check(written, [*protected_files(runs, models, calibration), *images.input_files()])

    # The file is opened first, so that a path that cannot be written is found before the work.
    with files.atomic_file(output) if output else nullcontext() as file:
        positions, answers = _answer(models, images, options, threshold)
        if "unfamiliar" in answers:
            log.info(
                f"{answers['unfamiliar'].mean():.1%} of these images are unfamiliar, so the model abstains on them."
            )
        if threshold is not None:
            answered = 1 - answers["abstain"].mean()
            log.info(f"Answered {answered:.1%} of these images: those with an uncertainty up to {threshold:.6g}.")
        table = images.with_answers(positions, answers)
        if file is not None:
            _write_csv(table, len(answers), file)
    if output:
        log.info(f"Wrote {len(positions):,} predictions to {output}")
    return table


def _answer(
    models: Sequence[TrainedModel], images: ImageSet, options: ScoringOptions, threshold: float | None
) -> tuple[list[int], dict[str, np.ndarray]]:
    """Returns the positions of the images that can be decoded, and a column for each kind of answer."""
    class_names = np.array(models[0].class_names, dtype=object)
    positions, batches = [], []
    for batch in score_images(models, images, options):
        prediction = predict_from_scores(models, batch.scores.unbind(1), features=batch.features)
        positions += batch.labels.tolist()
        batches.append(_columns(prediction, class_names, threshold))
    return positions, {heading: np.concatenate([columns[heading] for columns in batches]) for heading in batches[0]}


def _columns(prediction: Prediction, class_names: np.ndarray, threshold: float | None) -> dict[str, np.ndarray]:
    probabilities, uncertainty = prediction.probabilities.numpy(), prediction.uncertainty.numpy()
    columns = {
        "class": class_names[probabilities.argmax(1)],
        "probability": probabilities.max(1),
        "uncertainty": uncertainty,
    }
    if prediction.unfamiliar is not None:
        columns["unfamiliar"] = prediction.unfamiliar.numpy()
        columns["abstain"] = columns["unfamiliar"]
    if threshold is not None:
        columns["abstain"] = uncertainty > threshold
    if prediction.prediction_set is not None:
        members = prediction.prediction_set.numpy()
        rankings = np.argsort(-probabilities, axis=1, kind="stable")
        sets = (class_names[ranking[row[ranking]]].tolist() for row, ranking in zip(members, rankings, strict=True))
        columns["prediction_set"] = np.fromiter(sets, dtype=object)
        columns["set_size"] = members.sum(1)
    return columns


def _write_csv(table: pd.DataFrame, answer_count: int, file: IO[bytes]) -> None:
    """Writes a table whose last `answer_count` columns are answers, so that no cell runs as a formula."""
    file.write(files.encoded(csv_line(map(spreadsheet, table.columns))))
    cells = table.astype(object).where(table.notna(), "")
    for row in cells.itertuples(index=False, name=None):
        users_cells = map(_format_users_cell, row[:-answer_count])
        answers = map(_format_answer, row[-answer_count:])
        file.write(files.encoded(csv_line([*users_cells, *answers])))


def _format_users_cell(cell: object) -> object:
    is_signed_number = isinstance(cell, str) and _SIGNED_NUMBER.fullmatch(cell)
    return cell if is_signed_number else spreadsheet(cell)


def _format_answer(answer: object) -> object:
    if isinstance(answer, list):
        return json.dumps(answer, ensure_ascii=False)
    return f"{answer:.9g}" if isinstance(answer, float) else spreadsheet(answer)
