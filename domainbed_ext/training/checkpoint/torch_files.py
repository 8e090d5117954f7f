"""Writes and reads versioned files of tensors, and builds a saved model's algorithm again."""

import pickle
import struct
from pathlib import Path
from typing import Any

import torch

from domainbed_ext import algorithms
from domainbed_ext.algorithms import Algorithm
from domainbed_ext.algorithms.state import unregistered
from domainbed_ext.errors import Damaged, UnknownName, UserError, raise_if_out_of_memory
from domainbed_ext.networks import frozen
from domainbed_ext.networks.backbones import hub_files
from domainbed_ext.networks.backbones.build import RANDOM_WEIGHTS
from domainbed_ext.runs.formats import migrate, versions
from domainbed_ext.runs.formats.versions import Format
from domainbed_ext.runs.storage import run_folder
from domainbed_ext.training.checkpoint import read_attributes
from domainbed_ext.utils import files

_REMEDY = (
    "Copy it again, or train it anew: run its train command again, or in a sweep delete its folder's "
    f"`{run_folder.DONE}` and launch."
)


def save(path: Path, content: dict[str, Any], kind: Format) -> None:
    """Writes a file atomically, with its format's version."""
    with files.atomic_file(path) as file:
        try:
            torch.save({"format_version": kind.version, **content}, file)
        except RuntimeError as error:
            # torch reports a full disk as a failure of its own writer.
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise


def load(path: Path, kind: Format) -> dict[str, Any]:
    """Returns a file's content as it was stored. Raises UserError if it is damaged, or of a later version."""
    files.check_archive(path, _REMEDY)
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except (RuntimeError, pickle.UnpicklingError, EOFError, OSError, LookupError, ValueError, struct.error) as error:
        # A sound resume state must not be deleted because memory was short.
        raise_if_out_of_memory(error)
        raise Damaged(
            f"{path} is cut off or damaged, or is no checkpoint of domainbed_ext ({type(error).__name__}). {_REMEDY}"
        ) from None
    if not isinstance(content, dict) or "format_version" not in content:
        raise UserError(f"{path} was not saved by domainbed_ext: it has no class names or preprocessing.")
    kind.check(content["format_version"], path)
    return content


def load_model(path: Path) -> dict[str, Any]:
    """Returns the content of a model file, in today's format."""
    content = load(path, versions.MODEL)
    if "model_dict" not in content:
        raise UserError(f"{path} holds no model. Give a run's folder, or its {run_folder.SELECTED_MODEL}.")
    return migrate.model(content)


def load_resume_state(path: Path) -> dict[str, Any]:
    """Returns a run's resume state, in today's format."""
    return migrate.resume_state(load(path, versions.RESUME_STATE))


def algorithm_of(saved: dict[str, Any]) -> Algorithm:
    """Builds the algorithm of what `load_model` returned. That has all weights, so none are fetched."""
    hparams, name = saved["model_hparams"], saved["args"]["algorithm"]
    arguments = tuple(saved["model_input_shape"]), saved["class_names"], saved["model_num_domains"]
    described = hub_files.described_by(hparams.get("backbone", ""), saved["backbone_config"])
    with torch.random.fork_rng(devices=[]), described:
        algorithm = _algorithm_class(saved["args"]).for_classes(*arguments, hparams | {"weights": RANDOM_WEIGHTS})
        unregistered.drop_unsaved_copies(algorithm)
        try:
            frozen.load_weights(algorithm, saved["model_dict"])
        except RuntimeError as error:
            raise_if_out_of_memory(error)
            raise UserError(
                f"The weights do not fit {name} on {saved['run']['backbone']} as it is built here: "
                f"{' '.join(str(error).split())[:300]}. Is it a run's {run_folder.SELECTED_MODEL}, and are the "
                "plugins and libraries those that trained it?"
            ) from None
    read_attributes.restore(algorithm, saved["attributes"])
    return algorithm


def _algorithm_class(args: dict[str, Any]) -> type[Algorithm]:
    """Returns a saved run's algorithm class. Its plugins are not imported, because a file must not choose what runs."""
    try:
        return algorithms.get_algorithm_class(args["algorithm"])
    except UnknownName:
        if not args.get("plugins"):
            raise
        raise UserError(
            f"The run's algorithm, {args['algorithm']}, is not registered. It was trained with --plugins "
            f"{' '.join(args['plugins'])}: give that again, or in Python import it first."
        ) from None
