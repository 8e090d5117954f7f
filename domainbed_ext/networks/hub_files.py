"""The files of a Hugging Face model, named `hf:NAME` or `hf:FOLDER`. Only settings and tensors are read, never code."""

import functools
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from domainbed_ext import extras, typed_text
from domainbed_ext.errors import UnknownName, UserError
from domainbed_ext.hparam import Hparams
from domainbed_ext.log import warn_once

PREFIX = "hf:"
FAMILIES = ("dinov2", "dinov2_with_registers", "vit", "clip_vision_model", "siglip_vision_model", "resnet")
_CONFIG, _PREPROCESSOR = "config.json", "preprocessor_config.json"
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")
# The first four could make transformers fetch or run something. The rest say nothing of the features.
_DROPPED = ("_", "auto_map", "quantization_config", "attn_impl", "id2label", "label2id", "dtype", "torch_dtype")

_of_saved_models: dict[str, dict[str, Any]] = {}


def is_hub(name: str) -> bool:
    return name.startswith(PREFIX)


def short_name(name: str) -> str:
    """Without the path to a folder."""
    own = _own_folder(name)
    return PREFIX + own.resolve().name if own else name


def config(name: str) -> dict[str, Any]:
    """Of the image tower alone."""
    extras.require("hf", f"The backbone {name}")
    if name in _of_saved_models:
        return _of_saved_models[name]
    return _vision_config(_read_json(folder(name) / _CONFIG), name)


@contextmanager
def described_by(name: str, saved_config: str | None) -> Iterator[None]:
    """Meanwhile the name needs neither the hub nor its folder."""
    if saved_config:
        _of_saved_models[name] = _vision_config(json.loads(saved_config), name)
    try:
        yield
    finally:
        _of_saved_models.pop(name, None)


def pixel_statistics(name: str) -> Hparams:
    path = folder(name) / _PREPROCESSOR
    settings = _read_json(path) if path.is_file() else {}
    if not settings.get("do_normalize", True):
        return {"pixel_mean": [0.0] * 3, "pixel_std": [1.0] * 3}
    if not (settings.get("image_mean") and settings.get("image_std")):
        warn_once(f'{name} has no normalisation in a {_PREPROCESSOR}, so "pixel_mean" and "pixel_std" decide it.')
        return {}
    mean, std = (v if isinstance(v, list) else [v] * 3 for v in (settings["image_mean"], settings["image_std"]))
    return {"pixel_mean": mean, "pixel_std": std}


def weight_files(name: str) -> list[Path]:
    """Those that transformers will read. They are downloaded if need be."""
    if found := _weights_in(folder(name)):
        return found
    for pattern in _WEIGHTS if not _own_folder(name) else ():
        _download(name, (pattern, f"{pattern}.index.json"), folder(name).name)
        if found := _weights_in(folder(name)):
            return found
    raise UserError(f"{name} has no weights: there is no {' or '.join(_WEIGHTS)} in {folder(name)}.")


def folder(name: str) -> Path:
    if not (own := _own_folder(name)):
        return _snapshot(name)
    if not (own / _CONFIG).is_file():
        raise UserError(f"{name} needs a folder with {_CONFIG}, as save_pretrained writes it, and {own} is none.")
    return own


def _own_folder(name: str) -> Path | None:
    text = name.removeprefix(PREFIX)
    path = Path(text).expanduser()
    return path if path.exists() or text.startswith((".", "/", "~")) else None


@functools.cache
def _snapshot(name: str) -> Path:
    """The copy on this machine comes first, so that a later upload never changes the weights within a study."""
    import huggingface_hub

    with suppress(ValueError):  # not a valid name, which the download reports
        if isinstance(kept := huggingface_hub.try_to_load_from_cache(name.removeprefix(PREFIX), _CONFIG), str):
            if not Path(kept).with_name(_PREPROCESSOR).exists():
                with suppress(UserError):
                    _download(name, (_PREPROCESSOR,), Path(kept).parent.name)
            return Path(kept).parent
    return _download(name, (_CONFIG, _PREPROCESSOR))


def _download(name: str, patterns: tuple[str, ...], revision: str | None = None) -> Path:
    import huggingface_hub

    repository = name.removeprefix(PREFIX)
    try:
        return Path(huggingface_hub.snapshot_download(repository, revision=revision, allow_patterns=list(patterns)))
    except Exception as error:  # the hub's client raises many unrelated types
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise UserError(
            f"{repository} is no folder here, and could not be fetched from the Hugging Face hub ({cause}). On a "
            f'machine with a network, run `hf download {repository} --local-dir FOLDER`, and give "hf:FOLDER".'
        ) from None


def _weights_in(place: Path) -> list[Path]:
    return next((found for pattern in _WEIGHTS if (found := sorted(place.glob(pattern)))), [])


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(typed_text.read_typed_text(path))
    except (ValueError, OSError) as error:
        raise UserError(f"{path} cannot be read as JSON: {error}") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} holds no settings.")
    return content


def _vision_config(content: dict[str, Any], name: str) -> dict[str, Any]:
    kind = content.get("model_type")
    if kind in ("clip", "siglip"):
        content = (content.get("vision_config") or {}) | {"model_type": f"{kind}_vision_model"}
    elif kind not in FAMILIES:
        advice = "A model's own code is never run. timm may have the architecture: give its name there, without hf:."
        raise UnknownName(f"kind of model in {name}", kind, [*FAMILIES, "clip", "siglip"], advice)
    return {key: value for key, value in content.items() if not key.startswith(_DROPPED)}
