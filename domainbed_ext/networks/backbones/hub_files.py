"""The files of a Hugging Face model, named `hf:NAME` or `hf:FOLDER`. Only settings and tensors are read, never code."""

import functools
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from domainbed_ext.errors import UserError, examples
from domainbed_ext.hparam import Hparams
from domainbed_ext.networks.backbones import adapters, hub_images
from domainbed_ext.utils import extras
from domainbed_ext.utils import text as typed_text
from domainbed_ext.utils.log import warn_once

PREFIX = "hf:"
# Those whose blocks are known. Any other image model is one whole.
CONVOLUTIONAL = ("resnet", "convnext", "convnextv2", "dinov3_convnext")
FAMILIES = (
    "dinov2", "dinov2_with_registers", "dinov3_vit", "vit", "clip_vision_model", "siglip_vision_model", *CONVOLUTIONAL,
)  # fmt: skip
_CONFIG, _ADAPTER = "config.json", "adapter_config.json"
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
    content = _read_json(folder(name) / _CONFIG)
    if content.get("quantization_config"):
        raise UserError(f"{name} is quantized, and cannot be trained. Give the model that it was made from.")
    settings = _vision_config(content, name)
    if content.get("auto_map"):
        warn_once(f"{name} names code of its own, which is never run. transformers' {settings['model_type']} is used.")
    return settings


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
    if timms := config(name).get("pretrained_cfg"):
        return {f"pixel_{key}": list(timms[key]) for key in ("mean", "std") if key in timms}
    return hub_images.statistics(folder(name), name)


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
    place = _own_folder(name) or _snapshot(name)
    # transformers would apply it, and the run's model could not be built again.
    if (place / _ADAPTER).is_file():
        if (place / _CONFIG).is_file() and _weights_in(place):
            found, plain = "holds a PEFT adapter beside its model", f"move {_ADAPTER} out of the folder"
        else:
            base = _read_json(place / _ADAPTER).get("base_model_name_or_path") or "BASE"
            found, plain = f"is a PEFT adapter for the base model {base}", f'give "hf:{base}"'
        raise UserError(
            f"{name} {found}. {adapters.HOW_TO_MERGE} Call save_pretrained on the result and on its image processor, "
            f"and give that folder. To train without the adapter, {plain}."
        )
    if not (place / _CONFIG).is_file():
        inside = [str(path.parent) for path in sorted(place.glob(f"*/{_CONFIG}"))]
        raise UserError(
            f"{name} needs a folder with {_CONFIG}, as save_pretrained writes it, and {place} is none."
            + (f" These are: {examples(inside)}." if inside else "")
        )
    return place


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
            if not any(Path(kept).with_name(file).exists() for file in hub_images.FILES):
                with suppress(UserError):
                    _download(name, hub_images.FILES, Path(kept).parent.name)
            return Path(kept).parent
    return _download(name, (_CONFIG, _ADAPTER, *hub_images.FILES))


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
    # timm's folders name no type.
    kind = content.get("model_type", "timm_wrapper" if "pretrained_cfg" in content else None)
    tower = content.get("vision_config") or {}
    if kind in ("clip", "siglip"):
        content, kind = tower, f"{kind}_vision_model"
    elif tower and _is_known(tower.get("model_type")):
        content, kind = tower, tower["model_type"]
    elif not _is_known(kind):
        raise UserError(
            f"transformers has no model of the type {kind!r}, which {name} is. A model's own code is never run. A "
            "later transformers may have it, or timm: give its name there, without hf:."
        )
    return _without_dropped(content | {"model_type": kind})


def _is_known(kind: object) -> bool:
    if kind in FAMILIES:
        return True
    from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES  # seconds to import

    return isinstance(kind, str) and kind in MODEL_MAPPING_NAMES


def _without_dropped(settings: Any) -> Any:
    if not isinstance(settings, dict):
        return settings
    return {key: _without_dropped(value) for key, value in settings.items() if not key.startswith(_DROPPED)}
