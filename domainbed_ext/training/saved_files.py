"""Writes and removes a run's model files and resume state."""

from pathlib import Path
from typing import Any

import torch

from domainbed_ext.errors import Damaged
from domainbed_ext.networks import frozen
from domainbed_ext.networks.backbones.hub import HubNetwork
from domainbed_ext.runs.formats import versions
from domainbed_ext.runs.storage import run_folder
from domainbed_ext.training import model_groups
from domainbed_ext.training.checkpoint import read_attributes
from domainbed_ext.training.checkpoint.torch_files import load, save
from domainbed_ext.training.setup import RunContext


def save_model(path: Path, context: RunContext, step: int, whole: bool = True) -> None:
    """Writes a model file with DomainBed's keys and ours. Unless it is `whole`, it lacks what never changes."""
    fields = context.header.as_fields()
    content = {
        "args": fields["args"],
        "model_input_shape": tuple(context.dataset.input_shape),
        "model_num_classes": context.dataset.num_classes,
        "model_num_domains": context.domains_per_step,
        "model_hparams": fields["hparams"],
        "model_dict": context.algorithm.state_dict() if whole else frozen.changing_state(context.algorithm),
        "attributes": read_attributes.capture(context.algorithm),
        "class_names": context.dataset.class_names,
        "step": step,
        "run": fields["run"],
    }
    for module in context.algorithm.modules():
        if isinstance(module, HubNetwork):
            content["backbone_config"] = module.saved_config
    if whole:
        model_groups.save_model(path, content | _lists_of_images(context))
    else:
        save(path, content, versions.MODEL)


def _lists_of_images(context: RunContext) -> dict[str, dict[str, torch.Tensor]]:
    lists = {"seen_images": context.seen_images, "inherited_images": context.inherited_images}
    return {name: {key: torch.from_numpy(rows) for key, rows in images.items()} for name, images in lists.items()}


def save_parent(path: Path, context: RunContext) -> None:
    """Writes the model of an update's parent as it is, with a mark of the update that has kept it."""
    assert context.parent is not None
    model_groups.save_model(
        path, context.parent.saved | {"kept_by": context.header.identity.setting.values["backbone"]}
    )


def complete_model(candidate: Path, path: Path, context: RunContext) -> None:
    """Writes a candidate's model to `path`, with the frozen weights and its images. Raises if it is damaged."""
    content = load(candidate, versions.MODEL)
    frozen_names = frozen.state_names(context.algorithm)
    for name, tensor in context.algorithm.state_dict().items():
        if name in frozen_names:
            content["model_dict"][name] = tensor
    del content["format_version"]
    model_groups.save_model(path, content | _lists_of_images(context))


def damaged_model(folder: Path) -> Path | None:
    """Returns a finished run's model file that does not load, if there is one. A missing file is not damage."""
    for path in (folder / run_folder.SELECTED_MODEL, folder / run_folder.LAST_MODEL):
        try:
            if path.exists():
                load(path, versions.MODEL)
        except Damaged:
            return path
    return None


def candidate_path(folder: Path, step: int) -> Path:
    """Returns the file of the best model so far. It is named by its step, so a newer one never overwrites it."""
    return folder / f"candidate_step{step}.pkl"


def remove_candidates(folder: Path, keep_step: int | None = None) -> None:
    for path in folder.glob("candidate_step*.pkl"):
        if keep_step is None or path != candidate_path(folder, keep_step):
            path.unlink()


def save_resume_state(folder: Path, state: dict[str, Any]) -> None:
    """Writes a trainer's state with only its last record, so that the file does not grow. The others lie beside it."""
    last = state["records"][-1:]
    content = state | {"records": last, "earlier_records": len(state["records"]) - len(last)}
    save(folder / run_folder.RESUME_STATE, content, versions.RESUME_STATE)


def remove_resume_state(folder: Path) -> None:
    for name in (run_folder.RESUME_STATE, run_folder.RESUME_RECORDS):
        (folder / name).unlink(missing_ok=True)
    remove_candidates(folder)
