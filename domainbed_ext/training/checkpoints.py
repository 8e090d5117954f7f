"""Saved models and resume state."""

import pickle
import struct
from pathlib import Path
from typing import Any

import torch

from domainbed_ext import files
from domainbed_ext.errors import Damaged, UserError, raise_if_out_of_memory
from domainbed_ext.networks import frozen
from domainbed_ext.networks.hub import HubNetwork
from domainbed_ext.runs import folder as run_folder
from domainbed_ext.runs import formats
from domainbed_ext.runs.formats import Format
from domainbed_ext.training.setup import RunContext


def save(path: Path, content: dict[str, Any], kind: Format) -> None:
    with files.atomic_file(path) as file:
        try:
            torch.save({"format_version": kind.version, **content}, file)
        except RuntimeError as error:  # torch reports a full disk as its writer's own failure
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def load(path: Path, kind: Format) -> dict[str, Any]:
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except (RuntimeError, pickle.UnpicklingError, EOFError, OSError, LookupError, ValueError, struct.error) as error:
        raise_if_out_of_memory(error)  # or a sound resume state would be deleted
        raise Damaged(
            f"{path} is cut off or damaged, or is no checkpoint of domainbed_ext ({type(error).__name__}). Copy it "
            f"again, or train it anew: run its train command again, or in a sweep delete its folder's "
            f"`{run_folder.DONE}` and launch."
        ) from None
    if not isinstance(content, dict) or "format_version" not in content:
        raise UserError(f"{path} was not saved by domainbed_ext: it has no class names or preprocessing.")
    kind.check(content["format_version"], path)
    return content


def save_model(path: Path, parts: RunContext, step: int, whole: bool = True) -> None:
    """DomainBed's keys, and what using the model takes. Unless it is `whole`, it lacks the frozen weights."""
    fields = parts.header.as_fields()
    content = {
        "args": fields["args"],
        "model_input_shape": tuple(parts.dataset.input_shape),
        "model_num_classes": parts.dataset.num_classes,
        "model_num_domains": parts.domains_per_step,
        "model_hparams": fields["hparams"],
        "model_dict": parts.algorithm.state_dict() if whole else frozen.changing_state(parts.algorithm),
        "class_names": parts.dataset.class_names,
        "step": step,
        "run": fields["run"],
    }
    for module in parts.algorithm.modules():
        if isinstance(module, HubNetwork):
            content["backbone_config"] = module.saved_config
    save(path, content, formats.MODEL)


def complete_model(candidate: Path, path: Path, parts: RunContext) -> None:
    """Adds the frozen weights. A run is never done with a model that does not load."""
    content, fixed = load(candidate, formats.MODEL), frozen.state_names(parts.algorithm)
    content["model_dict"].update({key: value for key, value in parts.algorithm.state_dict().items() if key in fixed})
    del content["format_version"]
    save(path, content, formats.MODEL)


def damaged_model(folder: Path) -> Path | None:
    """Of a finished run. One that is absent was not kept, or was removed on purpose."""
    for path in (folder / run_folder.SELECTED_MODEL, folder / run_folder.LAST_MODEL):
        try:
            if path.exists():
                load(path, formats.MODEL)
        except Damaged:
            return path
    return None


def candidate_path(folder: Path, step: int) -> Path:
    """The best model so far. Named by step, so that the one which the resume state knows is never replaced."""
    return folder / f"candidate_step{step}.pkl"


def remove_candidates(folder: Path, keep_step: int | None = None) -> None:
    for path in folder.glob("candidate_step*.pkl"):
        if keep_step is None or path != candidate_path(folder, keep_step):
            path.unlink()


def remove_resume_state(folder: Path) -> None:
    for name in (run_folder.RESUME_STATE, run_folder.RESUME_RECORDS):
        (folder / name).unlink(missing_ok=True)
    remove_candidates(folder)
