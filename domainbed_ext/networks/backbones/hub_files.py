"""Finds the files of a Hugging Face model, named `hf:NAME` or `hf:FOLDER`. A model's own code is never read."""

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
from domainbed_ext.utils.log import warn_once
from domainbed_ext.utils.text import read_typed_text

PREFIX = "hf:"
# The blocks of these families are known. Any other image model is treated as a single block.
CONVOLUTIONAL = ("resnet", "convnext", "convnextv2", "dinov3_convnext")
FAMILIES = (
    "dinov2", "dinov2_with_registers", "dinov3_vit", "vit", "clip_vision_model", "siglip_vision_model", *CONVOLUTIONAL,
)  # fmt: skip
_CONFIG, _ADAPTER = "config.json", "adapter_config.json"
_VOCABULARIES = ("tokenizer.json", "spiece.model", "tokenizer.model", "vocab.json")
_TOKENIZER = (*_VOCABULARIES, "merges.txt", "tokenizer_config.json", "special_tokens_map.json")
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")
# The first four could make transformers fetch or run something. The rest say nothing of the features.
_DROPPED = ("_", "auto_map", "quantization_config", "attn_impl", "id2label", "label2id", "dtype", "torch_dtype")

# The configurations of the saved models that are being loaded, by the backbone's name.
_saved_configs: dict[str, dict[str, Any]] = {}


def is_hub(name: str) -> bool:
    """Says whether a backbone's name stands for a Hugging Face model."""
    return name.startswith(PREFIX)


def short_name(name: str) -> str:
    """Returns the name without the path that leads to a local folder."""
    local = _local_folder(name)
    return PREFIX + local.resolve().name if local else name


def config(name: str) -> dict[str, Any]:
    """Returns the configuration of the model's image tower."""
    extras.require("hf", f"The backbone {name}")
    if name in _saved_configs:
        return _saved_configs[name]
    content = _read_json(folder(name) / _CONFIG)
    if content.get("quantization_config"):
        raise UserError(f"{name} is quantized, and cannot be trained. Give the model that it was made from.")
    settings = _vision_config(content, name)
    if content.get("auto_map"):
        warn_once(f"{name} names code of its own, which is never run. transformers' {settings['model_type']} is used.")
    # As part of the configuration, this is saved with a model and tells its runs apart.
    if hub_images.takes_bgr(folder(name)):
        settings["takes_bgr"] = True
    return settings


def image_text_config(name: str) -> dict[str, Any] | None:
    """Returns the configuration of a whole CLIP or SigLIP, with its text tower, or None for any other model."""
    content = _read_json(folder(name) / _CONFIG)
    return _without_dropped(content) if content.get("model_type") in ("clip", "siglip") else None


@contextmanager
def described_by(name: str, saved_config: str | None) -> Iterator[None]:
    """Makes `config` return a saved model's configuration during the block, so that no file of the model is needed."""
    if saved_config:
        _saved_configs[name] = _vision_config(json.loads(saved_config), name)
    try:
        yield
    finally:
        _saved_configs.pop(name, None)


def pixel_statistics(name: str) -> Hparams:
    """Returns the `pixel_mean` and `pixel_std` that the model expects, as far as its files state them."""
    timm_config = config(name).get("pretrained_cfg")
    if timm_config:
        return {f"pixel_{key}": list(timm_config[key]) for key in ("mean", "std") if key in timm_config}
    return hub_images.statistics(folder(name), name)


def weight_paths(name: str) -> list[Path]:
    """Returns the files of weights that transformers will read, and first downloads them if they are missing."""
    place = folder(name)
    if not _local_folder(name):
        for pattern in _WEIGHTS:
            if not _weights_in(place):
                _download(name, (pattern, f"{pattern}.index.json"), place.name)
    paths = _weights_in(place)
    if not paths:
        raise UserError(f"{name} has no weights: there is no {' or '.join(_WEIGHTS)} in {place}.")
    return paths


def tokenizer_folder(name: str) -> Path:
    """Returns the folder with the model's tokenizer, and first downloads that if it is missing."""
    place = folder(name)
    if not _local_folder(name) and not _has_vocabulary(place):
        _download(name, _TOKENIZER, place.name)
    if not _has_vocabulary(place):
        raise UserError(f"{name} has no tokenizer. Call save_pretrained on the model's tokenizer too, into {place}.")
    return place


def folder(name: str) -> Path:
    """Returns the folder with the model's configuration. Raises UserError if it holds no plain model."""
    place = _local_folder(name) or _snapshot(name)
    # transformers would apply an adapter, and the run's model could then not be built again.
    if (place / _ADAPTER).is_file():
        raise UserError(_how_to_merge(name, place))
    if not (place / _CONFIG).is_file():
        message = f"{name} needs a folder with {_CONFIG}, as save_pretrained writes it, and {place} has none."
        subfolders = [str(path.parent) for path in sorted(place.glob(f"*/{_CONFIG}"))]
        if subfolders:
            message += f" These have one: {examples(subfolders)}."
        raise UserError(message)
    return place


def first_line(error: Exception) -> str:
    """Returns the first line of an error's message, since the hub's client writes long ones."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


def _how_to_merge(name: str, place: Path) -> str:
    if (place / _CONFIG).is_file() and _weights_in(place):
        problem = "holds a PEFT adapter beside its model"
        alternative = f"move {_ADAPTER} out of the folder"
    else:
        base = _read_json(place / _ADAPTER).get("base_model_name_or_path") or "BASE"
        problem = f"is a PEFT adapter for the base model {base}"
        alternative = f'give "hf:{base}"'
    return (
        f"{name} {problem}. {adapters.HOW_TO_MERGE} Call save_pretrained on the result and on its image processor, "
        f"and give that folder. To train without the adapter, {alternative}."
    )


def _local_folder(name: str) -> Path | None:
    text = name.removeprefix(PREFIX)
    path = Path(text).expanduser()
    return path if path.exists() or text.startswith((".", "/", "~")) else None


@functools.cache
def _snapshot(name: str) -> Path:
    """Returns the hub's folder of a model. A copy that is here already is kept, so no later upload changes a study."""
    import huggingface_hub

    with suppress(ValueError):  # not a valid name, which the download reports
        cached_config = huggingface_hub.try_to_load_from_cache(name.removeprefix(PREFIX), _CONFIG)
        if isinstance(cached_config, str):
            snapshot = Path(cached_config).parent
            if not any((snapshot / file).exists() for file in hub_images.FILES):
                with suppress(UserError):
                    _download(name, hub_images.FILES, snapshot.name)
            return snapshot
    return _download(name, (_CONFIG, _ADAPTER, *hub_images.FILES))


def _download(name: str, patterns: tuple[str, ...], revision: str | None = None) -> Path:
    import huggingface_hub

    repository = name.removeprefix(PREFIX)
    try:
        return Path(huggingface_hub.snapshot_download(repository, revision=revision, allow_patterns=list(patterns)))
    except Exception as error:  # the hub's client raises many unrelated types
        cause = first_line(error)
        raise UserError(
            f"{repository} is no folder here, and could not be fetched from the Hugging Face hub ({cause}). On a "
            f'machine with a network, run `hf download {repository} --local-dir FOLDER`, and give "hf:FOLDER".'
        ) from None


def _has_vocabulary(place: Path) -> bool:
    return any((place / file).is_file() for file in _VOCABULARIES)


def _weights_in(place: Path) -> list[Path]:
    for pattern in _WEIGHTS:
        paths = sorted(place.glob(pattern))
        if paths:
            return paths
    return []


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_typed_text(path))
    except (ValueError, OSError) as error:
        raise UserError(f"{path} cannot be read as JSON: {error}") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} holds no settings.")
    return content


def _vision_config(content: dict[str, Any], name: str) -> dict[str, Any]:
    """Returns the part of a configuration that describes the image tower, without the settings that are dropped."""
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
    from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES  # it takes seconds to import

    return isinstance(kind, str) and kind in MODEL_MAPPING_NAMES


def _without_dropped(settings: Any) -> Any:
    if not isinstance(settings, dict):
        return settings
    return {key: _without_dropped(value) for key, value in settings.items() if not key.startswith(_DROPPED)}
