"""A backbone's weights from a file, as other people's training code saves them."""

import argparse
import functools
import json
import pathlib
import pickle
import struct
from collections.abc import Callable, Iterator, Mapping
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
_ADVICE = 'Set "backbone" to their architecture, as timm names it.'
# Where our runs, timm's and Lightning's training and timm's folders keep their settings, and their names for ours.
_SETTINGS = ("model_hparams", "args", "hyper_parameters", "datamodule_hyper_parameters", "pretrained_cfg")
_PREPROCESSING = {
    "pixel_mean": ("pixel_mean", "mean", "image_mean"),
    "pixel_std": ("pixel_std", "std", "image_std"),
    "image_size": ("image_size", "img_size", "input_size"),
    "pixel_range": ("pixel_range",),
}


def read(path: Path, network: nn.Module) -> State:
    """The network's tensors, at whatever depth and under whatever prefix. Else the likeliest, for timm to convert."""
    groups = dict(_tensor_groups(load(path)))
    if not groups:
        raise UserError(f"{path} holds no tensors.")
    if any("lora_" in key for group in groups.values() for key in group):
        raise UserError(
            f"{path} holds LoRA adapters, whose scale it does not state. {adapters.HOW_TO_MERGE} Then save the "
            "result's state dict."
        )
    wanted = [key for key in network.state_dict() if not key.endswith("num_batches_tracked")]
    copies = {
        f"{place}{prefix}": {key.removeprefix(prefix): value for key, value in group.items() if key.startswith(prefix)}
        for place, group in groups.items()
        for prefix in [key.removesuffix(wanted[0]) for key in group if f".{key}".endswith(f".{wanted[0]}")]
    }
    found = {place: state for place, state in copies.items() if all(key in state for key in wanted)} or groups
    if found is groups and copies:
        place = max(copies, key=lambda place: (sum(key in copies[place] for key in wanted), -len(place)))
        return copies[place]
    place = min(found, key=lambda place: ([word not in place for word in _PREFERRED], -len(found[place])))
    if found is not groups and (others := [p for p in found if not _same(found[p], found[place], wanted)]):
        warn_once(
            f"{path} holds several versions of the backbone. That under {place!r} is taken, not {examples(others)}."
        )
    return {key.removeprefix("module.").removeprefix("_orig_mod."): value for key, value in found[place].items()}


def checked_load(path: Path, name: str, network: nn.Module, load: Callable[[], nn.Module]) -> nn.Module:
    """`load` fills a network like this one. Checked here, because timm lets tensors be missing when it drops a head."""
    with _results_of_loading(type(network)) as results:
        try:
            loaded = load()
        except (RuntimeError, ValueError, KeyError, AssertionError, OSError) as error:
            raise_if_out_of_memory(error)
            cause = " ".join(str(error).split())[:300]
            raise UserError(
                f"The weights in {path} are not for {name.split('.')[0]}. {_ADVICE} timm says: {cause}"
            ) from None
    # A deeper network's file holds every name of a shallower one's; only a head may be extra.
    parts = {key.split(".")[0] for key in network.state_dict()} - {"head"}
    missing = [key for result in results for key in result.missing_keys]
    unknown = [key for result in results for key in result.unexpected_keys]
    extra = [key for key in unknown if key.split(".")[0] in parts]
    if missing or extra:
        has = f" Its own names are such as {unknown[0]}." if unknown and not extra else ""
        raise UserError(
            f"The weights in {path} are not for {name.split('.')[0]}: {len(missing)} tensors are missing and "
            f"{len(extra)} are extra, such as {(missing + extra)[0]}.{has} {_ADVICE}"
        )
    return loaded


def finite(network: nn.Module, source: object) -> nn.Module:
    """For formats that have no checksum, this is all that shows damage."""
    if broken := [name for name, tensor in network.named_parameters() if not tensor.isfinite().all()]:
        raise Damaged(f"The weights of {source} are not all numbers, as in {broken[0]}. Copy or fetch them again.")
    return network


def name_what_is_passed_over(path: Path, hparams: Hparams) -> None:
    """The head of one of our models, and the preprocessing that a checkpoint states."""
    is_ours, stated = _statements(path, path.stat().st_ctime_ns)
    if is_ours and not hparams.get("keep_head"):
        warn_once(
            f"Only the backbone of {path} is taken: its head is dropped, and a new one starts from random weights. To "
            'go on training with its head, set "keep_head": true. To use it as it is, give it to predict --model.'
        )
    if differing := {name: value for name, value in stated.items() if hparams.get(name, value) != value}:
        warn_once(
            f"{path} was trained with other preprocessing than this run has. To match it, add to --hparams: "
            f"{json.dumps(differing)[1:-1]}"
        )


@functools.lru_cache(maxsize=4)
def _statements(path: Path, changed: int) -> tuple[bool, Hparams]:
    if path.suffix == ".npz":
        files.check_archive(path)
    content = {} if path.suffix.lower() in (".npz", ".safetensors") else load(path)
    content = dict(content) if isinstance(content, Mapping) else {}
    with suppress(OSError, ValueError, LookupError, TypeError):  # only timm's own folders have one
        content["pretrained_cfg"] = json.loads(path.with_name("config.json").read_bytes())["pretrained_cfg"]
    stated: Hparams = {}
    for place in _SETTINGS:
        settings = getattr(content.get(place), "__dict__", None) or content.get(place)
        if not isinstance(settings, Mapping):
            continue
        for ours, names in _PREPROCESSING.items():
            for values in [np.ravel(settings[name]).tolist() for name in names if _is_numbers(settings.get(name))]:
                stated.setdefault(ours, values[-1] if ours == "image_size" else values * (3 if len(values) == 1 else 1))
    return "class_names" in content and "model_dict" in content, stated


def _is_numbers(value: object) -> bool:
    values = value if isinstance(value, list | tuple) else [value]
    return bool(values) and all(type(one) in (int, float) for one in values)


@contextmanager
def _results_of_loading(kind: Any) -> Iterator[list[Any]]:
    """timm does not return what `load_state_dict` told it."""
    results, real, own = [], kind.load_state_dict, vars(kind).get("load_state_dict")

    def load_state_dict(network: nn.Module, state: State, strict: bool = True, **options: Any) -> Any:
        results.append(real(network, state, strict=False, **options))
        return results[-1]

    kind.load_state_dict = load_state_dict
    try:
        yield results
    finally:
        del kind.load_state_dict
        if own:
            kind.load_state_dict = own


def load(path: Path) -> Any:
    """The whole file. The adapters of one of our own models are merged."""
    files.check_archive(path)
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals(_HARMLESS):
            content = torch.load(path, map_location="cpu", weights_only=True)
        if isinstance(content, dict) and "class_names" in content and "model_dict" in content:
            content["model_dict"] = adapters.merged_state(content["model_dict"])
        return content
    except (
        safetensors.SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, LookupError, ValueError, OSError,
        struct.error,
    ) as error:  # fmt: skip
        raise_if_out_of_memory(error)
        objects = []
        with suppress(RuntimeError, ValueError, OSError), torch.serialization.safe_globals(_HARMLESS):
            objects = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    if objects:
        raise UserError(
            f"{path} holds Python objects ({examples(sorted(objects), 3)}), and loading those could run any code. "
            "Where you trust it, load it with torch.load(path, weights_only=False), and save its state dict alone."
        )
    with path.open("rb") as file:
        if file.read(24).startswith(b"version https://git-lfs"):
            raise UserError(f"{path} is a Git LFS pointer, not the weights. Fetch them with git lfs pull.")
    raise UserError(f"{path} is not a readable state dict (.safetensors, or .pth of tensors): it may be cut off.")


def _tensor_groups(content: Any, place: str = "") -> Iterator[tuple[str, State]]:
    if isinstance(content, Mapping):
        if own := {key: value for key, value in content.items() if isinstance(key, str) and isinstance(value, Tensor)}:
            yield place, own
        for key, value in content.items():
            if isinstance(key, str) and "optim" not in key:
                yield from _tensor_groups(value, f"{place}{key}/")


def _same(first: State, second: State, keys: list[str]) -> bool:
    return all(torch.equal(first[key], second[key]) for key in keys)
