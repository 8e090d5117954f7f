"""A run's saved models and resume state."""

from pathlib import Path

import torch

from domainbed_ext.errors import Damaged
from domainbed_ext.networks import frozen
from domainbed_ext.networks.backbones.hub import HubNetwork
from domainbed_ext.runs import folder as run_folder
from domainbed_ext.runs import versions
from domainbed_ext.training.checkpoint.torch_files import load, save
from domainbed_ext.training.setup import RunContext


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
    if parts.seen_images:
        content["seen_images"] = {use: torch.from_numpy(digests) for use, digests in parts.seen_images.items()}
    for module in parts.algorithm.modules():
        if isinstance(module, HubNetwork):
            content["backbone_config"] = module.saved_config
    save(path, content, versions.MODEL)


def complete_model(candidate: Path, path: Path, parts: RunContext) -> None:
    """Adds the frozen weights. A run is never done with a model that does not load."""
    content, fixed = load(candidate, versions.MODEL), frozen.state_names(parts.algorithm)
    content["model_dict"].update({key: value for key, value in parts.algorithm.state_dict().items() if key in fixed})
    del content["format_version"]
    save(path, content, versions.MODEL)


def damaged_model(folder: Path) -> Path | None:
    """Of a finished run. One that is absent was not kept, or was removed on purpose."""
    for path in (folder / run_folder.SELECTED_MODEL, folder / run_folder.LAST_MODEL):
        try:
            if path.exists():
                load(path, versions.MODEL)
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
