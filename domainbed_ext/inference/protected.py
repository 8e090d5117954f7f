"""The files that no output of a command may replace."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from domainbed_ext.datasets import folders
from domainbed_ext.datasets.sheets import file_types
from domainbed_ext.errors import UserError
from domainbed_ext.inference.calibration import default_calibration_path
from domainbed_ext.inference.model import TrainedModel
from domainbed_ext.runs.storage.model_file import model_path

_WEIGHTS_SUFFIXES = (".pkl", ".pth", ".safetensors")
# Predictions, evaluations and site reports each have one of these words near their start.
_WORDS_OF_A_RESULT = re.compile(rb"uncertainty|error_auroc|shift_p_value")
_SEPARATORS = re.compile(rb"[,;\t/]")


def protected_files(
    runs: Sequence[Path], models: Sequence[TrainedModel], calibration: Path | None = None
) -> Iterator[Path]:
    """Yields the runs, their calibrations, and the sheets and weights that trained them."""
    for run, model in zip(runs, models, strict=True):
        model_file = model_path(run)
        yield from (run, model_file.parent, default_calibration_path(model_file))
        for training_input in (model.args.data_dir, model.hparams.get("weights")):
            if training_input:
                yield Path(training_input).expanduser()
    if calibration:
        yield calibration


def check_replaceable(output: Path | None, is_calibration: bool = False) -> None:
    """Raises if the output would replace an image, a sheet or weights, or a calibration by something else."""
    if output is None or not output.is_file():
        return
    with output.open("rb") as file:
        start = file.read(2**16)
    if b'"model_sha256"' in start:
        kind = None if is_calibration else "a calibration"
    elif folders.is_image(output.name):
        kind = "an image"
    elif output.suffix.lower() in _WEIGHTS_SUFFIXES:
        kind = "a model"
    elif file_types.is_sheet(output) and _SEPARATORS.search(start) and not _WORDS_OF_A_RESULT.search(start):
        kind = "a sheet"
    else:
        kind = None
    if kind:
        raise UserError(f"{output} is {kind}, which would be lost. Choose another name.")
