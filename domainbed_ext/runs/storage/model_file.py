"""Finds a run's model file, and takes its digest."""

import hashlib
from pathlib import Path

from domainbed_ext.errors import UserError
from domainbed_ext.runs.storage import run_folder


def model_path(run: Path) -> Path:
    """Returns the selected model of a run's folder, or the path itself if it is a file. Raises if there is none."""
    if run.is_file():
        return run
    if (run / run_folder.SELECTED_MODEL).exists():
        return run / run_folder.SELECTED_MODEL
    if not run.exists():
        raise UserError(f"There is no run at {run}.")
    header = run_folder.read_header(run)
    if header is None:
        raise UserError(f"{run} is not a run's folder. In a sweep, list_top_hparams names the folder of each run.")
    if header.is_foreign:
        cause = "DomainBed's train made it, and keeps neither the selected weights nor the class names"
    elif not (run / run_folder.DONE).exists():
        cause = "it is not finished"
    elif header.args.models_kept == "none":
        cause = "it was run with --skip_model_save or --keep_models none"
    else:
        cause = "its weights were removed"
    raise UserError(f"{run} has no {run_folder.SELECTED_MODEL}: {cause}.")


def digest(model_file: Path) -> str:
    """Returns the file's SHA-256 in hexadecimal."""
    with model_file.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
