"""Saved models and resume state."""

import pickle
from pathlib import Path
from typing import Any

import torch

from domainbed_ext import files, run_folder
from domainbed_ext.errors import UserError


def save(path: Path, content: dict[str, Any]) -> None:
    with files.atomic_file(path) as file:
        try:
            torch.save({"format_version": files.FORMAT_VERSION, **content}, file)
        except RuntimeError as error:  # torch reports a full disk as its writer's own failure
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def load(path: Path) -> dict[str, Any]:
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except (RuntimeError, pickle.UnpicklingError, EOFError, OSError, LookupError) as error:
        raise UserError(f"{path} is damaged, or is no checkpoint of domainbed_ext ({type(error).__name__}).") from None
    if not isinstance(content, dict) or "format_version" not in content:
        raise UserError(f"{path} was not saved by domainbed_ext: it has no class names or preprocessing.")
    files.check_version(content["format_version"], path)
    return content


def candidate_path(folder: Path, step: int) -> Path:
    """The best model so far. Named by step, so that the one which the resume state knows is never replaced."""
    return folder / f"candidate_step{step}.pkl"


def remove_candidates(folder: Path, keep_step: int | None = None) -> None:
    for path in folder.glob("candidate_step*.pkl"):
        if keep_step is None or path != candidate_path(folder, keep_step):
            path.unlink()


def remove_resume_state(folder: Path) -> None:
    (folder / run_folder.RESUME_STATE).unlink(missing_ok=True)
    remove_candidates(folder)
