"""Reads a backbone's weights from a file, in the forms in which other people's training code saves them."""

import argparse
import functools
import json
import pathlib
import pickle
import re
import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from domainbed_ext.errors import Damaged, UserError, examples, raise_if_out_of_memory
from domainbed_ext.hparam import Hparams
from domainbed_ext.networks.backbones import adapters
from domainbed_ext.utils import files
from domainbed_ext.utils.log import warn_once

State = dict[str, Tensor]

# Where a file holds the backbone several times, the copy whose place has the earliest of these words is taken: an
# average, as timm and our own models predict with, and else the network that was trained.
_PREFERRED = ("ema", "average", "teacher", "encoder_q", "featurizer", "state_dict", "model")
# Plain data that training scripts save beside their weights.
_HARMLESS: list[Any] = [
    argparse.Namespace,
    pathlib.PosixPath,
    np.dtype,
    np.float64(0).__reduce__()[0],
    np.dtypes.Float64DType,
    np.dtypes.Float32DType,
    np.dtypes.Int64DType,
]
_READ_ERRORS = (
    safetensors.SafetensorError,
    pickle.UnpicklingError,
    struct.error,
    RuntimeError,
    EOFError,
    LookupError,
    ValueError,
    OSError,
)
_ADVICE = 'Set "backbone" to their architecture, as timm names it.'
# Where our runs, timm's and Lightning's training and timm's folders keep their settings, and their names for ours.
_SETTINGS = ("model_hparams", "args", "hyper_parameters", "datamodule_hyper_parameters", "pretrained_cfg")
_PREPROCESSING = {
    "pixel_mean": ("pixel_mean", "mean", "image_mean"),
    "pixel_std": ("pixel_std", "std", "image_std"),
    "image_size": ("image_size", "img_size", "input_size"),
    "pixel_range": ("pixel_range",),
}


def read_backbone(path: Path, network: nn.Module) -> State:
    """Returns the network's tensors from a file, at whatever depth and under whatever prefix they lie.

    If the file has them under other names, this returns the likeliest group of tensors, for timm to convert.
    """
    groups = dict(_tensor_groups(_load(path)))
    if not groups:
        raise UserError(f"{path} holds no tensors.")
    if any("lora_" in key for group in groups.values() for key in group):
        raise UserError(
            f"{path} holds LoRA adapters, whose scale it does not state. {adapters.HOW_TO_MERGE} Then save the "
            "result's state dict."
        )
    wanted = [key for key in network.state_dict() if not key.endswith("num_batches_tracked")]
    copies = _copies(groups, wanted[0]) | _numbered_copies(groups, network, wanted)
    complete = {place: state for place, state in copies.items() if all(key in state for key in wanted)}
    if complete:
        chosen = _preferred_place(complete)
        others = [place for place, state in complete.items() if not _same(state, complete[chosen], wanted)]
        if others:
            warn_once(f"{path} holds several versions of the backbone. Taking {chosen!r}, and not {examples(others)}.")
        state = complete[chosen]
    elif copies:
        # The check on loading then names what the fullest copy lacks.
        fullest = max(copies, key=lambda place: (sum(key in copies[place] for key in wanted), -len(place)))
        if re.search(r"(^|\W)\d+\.\d+\.$", fullest):
            raise UserError(
                f"{path} has numbered keys, such as {fullest}{wanted[0]}, as nn.Sequential gives them, and they do not "
                f"follow the layers of this backbone. {_ADVICE} Or load the file into the model that saved it, and "
                "save the state dict of the network whose layers that model holds."
            )
        return copies[fullest]
    else:
        state = groups[_preferred_place(groups)]
    return {key.removeprefix("module.").removeprefix("_orig_mod."): value for key, value in state.items()}


def _tensor_groups(content: Any, place: str = "") -> Iterator[tuple[str, State]]:
    """Yields the tensors of each dict in a checkpoint, with the dict's place. Optimisers' states are skipped."""
    if not isinstance(content, Mapping):
        return
    tensors = {key: value for key, value in content.items() if isinstance(key, str) and isinstance(value, Tensor)}
    if tensors:
        yield place, tensors
    for key, value in content.items():
        if isinstance(key, str) and "optim" not in key:
            yield from _tensor_groups(value, f"{place}{key}/")


def _copies(groups: dict[str, State], first_key: str) -> dict[str, State]:
    """Returns the tensors under each prefix that is followed by the network's first key, by place and prefix."""
    copies = {}
    for place, group in groups.items():
        prefixes = [key.removesuffix(first_key) for key in group if f".{key}".endswith(f".{first_key}")]
        for prefix in prefixes:
            copies[place + prefix] = {
                key.removeprefix(prefix): value for key, value in group.items() if key.startswith(prefix)
            }
    return copies


def _numbered_copies(groups: dict[str, State], network: nn.Module, wanted: list[str]) -> dict[str, State]:
    """Returns the whole copies that were saved from `nn.Sequential(*network.children())`, with their layers' names."""
    names = {str(number): name for number, (name, _) in enumerate(network.named_children())}
    numbers = {name: number for number, name in names.items()}

    def renamed(key: str, new_names: dict[str, str]) -> str:
        layer, dot, rest = key.partition(".")
        return new_names.get(layer, layer) + dot + rest

    copies = {}
    for place, numbered in _copies(groups, renamed(wanted[0], numbers)).items():
        state = {renamed(key, names): value for key, value in numbered.items()}
        if all(key in state for key in wanted):
            copies[place] = state
    return copies


def _preferred_place(states: dict[str, State]) -> str:
    """Returns the place that has the earliest of the preferred words, and of those the one with the most tensors."""
    return min(states, key=lambda place: ([word not in place for word in _PREFERRED], -len(states[place])))


def _same(first: State, second: State, keys: list[str]) -> bool:
    return all(torch.equal(first[key], second[key]) for key in keys)


@contextmanager
def checked_loading(path: Path, name: str, network: nn.Module) -> Iterator[None]:
    """Raises UserError if the weights that the block loads into a network like this one do not fit it.

    timm's own check is not enough, since it lets tensors be missing when it drops a head.
    """
    mismatch = f"The weights in {path} are not for {name.split('.')[0]}"
    with _results_of_loading(type(network)) as results:
        try:
            yield
        except (RuntimeError, ValueError, KeyError, AssertionError, OSError) as error:
            raise_if_out_of_memory(error)
            raise UserError(f"{mismatch}. {_ADVICE} timm says: {' '.join(str(error).split())[:300]}") from None
    missing = [key for result in results for key in result.missing_keys]
    unexpected = [key for result in results for key in result.unexpected_keys]
    # A deeper network's file holds every name of a shallower one's, so only a head may be extra.
    network_parts = {key.split(".")[0] for key in network.state_dict()} - {"head"}
    extra = [key for key in unexpected if key.split(".")[0] in network_parts]
    if not missing and not extra:
        return
    message = (
        f"{mismatch}: {len(missing)} tensors are missing and {len(extra)} are extra, such as {(missing + extra)[0]}."
    )
    if unexpected and not extra:
        message += f" The file has names such as {unexpected[0]}."
    raise UserError(f"{message} {_ADVICE}")


@contextmanager
def _results_of_loading(network_class: Any) -> Iterator[list[Any]]:
    """Collects what `load_state_dict` returns for networks of a class, since timm does not pass that on."""
    results = []
    original = network_class.load_state_dict
    is_inherited = "load_state_dict" not in vars(network_class)

    def load_state_dict(network: nn.Module, state: State, strict: bool = True, **options: Any) -> Any:
        results.append(original(network, state, strict=False, **options))
        return results[-1]

    network_class.load_state_dict = load_state_dict
    try:
        yield results
    finally:
        if is_inherited:
            del network_class.load_state_dict
        else:
            network_class.load_state_dict = original


def check_finite(network: nn.Module, source: object) -> None:
    """Raises Damaged if a weight is NaN or infinite. In a format without checksums, nothing else shows damage."""
    for name, tensor in network.named_parameters():
        if not tensor.isfinite().all():
            raise Damaged(f"The weights of {source} are not all numbers, as in {name}. Copy or fetch them again.")


def stated_statistics(path: Path) -> Hparams:
    """Returns the `pixel_mean` and `pixel_std` that a file says its weights were trained with."""
    _, stated = _metadata(path, path.stat().st_ctime_ns)
    return {name: list(stated[name]) for name in ("pixel_mean", "pixel_std") if len(stated.get(name, ())) == 3}


def warn_of_unused_settings(path: Path, hparams: Hparams) -> None:
    """Warns if the head of one of our models is dropped, or if the file states other preprocessing than the run's."""
    is_our_model, stated = _metadata(path, path.stat().st_ctime_ns)
    if is_our_model and not hparams.get("keep_head"):
        warn_once(
            f"Only the backbone of {path} is taken: its head is dropped, and a new one starts from random weights. To "
            'go on training with its head, set "keep_head": true. To use it as it is, give it to predict --model.'
        )
    differing = {name: value for name, value in stated.items() if hparams.get(name, value) != value}
    if differing:
        warn_once(
            f"{path} was trained with other preprocessing than this run has. To match it, add to --hparams: "
            f"{json.dumps(differing)[1:-1]}"
        )


@functools.lru_cache(maxsize=4)
def _metadata(path: Path, change_time: int) -> tuple[bool, Hparams]:
    """Returns whether a file is one of our models, and the preprocessing that it states."""
    content: dict[str, Any] = {}
    if path.suffix.lower() == ".npz":
        files.check_archive(path)
    elif path.suffix.lower() != ".safetensors":
        loaded = _load(path)
        if isinstance(loaded, Mapping):
            content.update(loaded)
    with suppress(OSError, ValueError, LookupError, TypeError):  # only timm's own folders have one
        content["pretrained_cfg"] = json.loads(path.with_name("config.json").read_bytes())["pretrained_cfg"]
    stated: Hparams = {}
    for place in _SETTINGS:
        settings = content.get(place)
        if isinstance(settings, argparse.Namespace):
            settings = vars(settings)
        if isinstance(settings, Mapping):
            for name, value in _preprocessing(settings):
                stated.setdefault(name, value)
    return _is_our_model(content), stated


def _preprocessing(settings: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yields the preprocessing that a training script's settings state, as our hyperparameters."""
    for our_name, their_names in _PREPROCESSING.items():
        for their_name in their_names:
            value = settings.get(their_name)
            values = list(value) if isinstance(value, list | tuple) else [value]
            if not values or any(type(item) not in (int, float) for item in values):
                continue
            if our_name == "image_size":
                yield our_name, values[-1]
            else:
                yield our_name, values * 3 if len(values) == 1 else values


def _is_our_model(content: object) -> bool:
    return isinstance(content, dict) and "class_names" in content and "model_dict" in content


def _load(path: Path) -> Any:
    """Returns the content of a file. The adapters of one of our own models are merged into its weights."""
    files.check_archive(path)
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals(_HARMLESS):
            content = torch.load(path, map_location="cpu", weights_only=True)
        if _is_our_model(content):
            content["model_dict"] = adapters.merged_state(content["model_dict"])
        return content
    except _READ_ERRORS as error:
        raise_if_out_of_memory(error)
        raise UserError(_why_unreadable(path)) from None


def _why_unreadable(path: Path) -> str:
    objects = []
    with suppress(RuntimeError, ValueError, OSError), torch.serialization.safe_globals(_HARMLESS):
        objects = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    if objects:
        return (
            f"{path} holds Python objects ({examples(sorted(objects), 3)}), and loading those could run any code. "
            "If you trust it, load it with torch.load(path, weights_only=False), and save its state dict alone."
        )
    with path.open("rb") as file:
        if file.read(24).startswith(b"version https://git-lfs"):
            return f"{path} is a Git LFS pointer, not the weights. Fetch them with git lfs pull."
    return f"{path} is not a readable state dict (.safetensors, or .pth of tensors): it may be cut off."
