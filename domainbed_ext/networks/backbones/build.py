"""Which backbone the hyperparameters ask for, and its weights."""

import copy
import functools
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from domainbed_ext.errors import UnknownName, UserError, raise_if_out_of_memory
from domainbed_ext.hparam import Hparams
from domainbed_ext.networks.backbones import hub, hub_files, hub_images
from domainbed_ext.networks.backbones import weights as weight_files
from domainbed_ext.networks.small import ConvNet, MnistCnn
from domainbed_ext.runs.settings import SMALL_NETWORK_SIDES
from domainbed_ext.utils.log import warn_once

SMALL_NETWORKS = {"convnet": ConvNet, "mnist_cnn": MnistCnn}
RANDOM_WEIGHTS = "random"
_TIMM_TRANSFORMERS = ("vit_", "deit", "beit", "eva", "flexivit", "test_vit")


def chosen_name(hparams: Hparams, side: int) -> str:
    """The `backbone` hyperparameter, or what "auto" means under DomainBed's switches."""
    name = hparams["backbone"]
    if hparams["resnet18"]:
        if name != "auto" and name.split(".")[0] != "resnet18":
            raise UserError(f'"resnet18": true contradicts "backbone": "{name}". Give one of them.')
        return "resnet18.tv_in1k" if name == "auto" else name
    # DomainBed has it on for every dataset, and passes over it at 28 px.
    if hparams["resnet50_augmix"] and (name, side) in (("auto", 28), ("mnist_cnn", 28)):
        warn_once('"resnet50_augmix" has no effect on 28 px images, as in DomainBed.')
    elif hparams["resnet50_augmix"]:
        if name not in ("auto", "resnet50.ram_in1k"):
            raise UserError(f'"resnet50_augmix": true contradicts "backbone": "{name}". Give one of them.')
        return "resnet50.ram_in1k"
    if name != "auto":
        return name
    return next((small for small, own in SMALL_NETWORK_SIDES.items() if own == side), "resnet50.tv_in1k")


def full_name(hparams: Hparams, side: int) -> str:
    """The chosen name, checked, with the tag of the weights that timm would take for it."""
    name = chosen_name(hparams, side)
    if name in SMALL_NETWORKS:
        return name
    if hub_files.is_hub(name):
        if hparams["weights"] not in (None, RANDOM_WEIGHTS):
            raise UserError(f'{name} brings its own weights, so "weights" cannot be a file. Give "hf:FOLDER".')
        hub_files.config(name)
        return name
    config = _timm_config(name)
    return f"{config.architecture}.{config.tag}" if config.tag else name


def is_transformer(name: str) -> bool:
    """Of the plain kind, whose blocks pass on tokens. A Hugging Face model whose blocks are not known counts too."""
    if hub_files.is_hub(name):
        return hub_files.config(name)["model_type"] not in hub_files.CONVOLUTIONAL
    return name.startswith(_TIMM_TRANSFORMERS)


def is_resnet(name: str) -> bool:
    return hub_files.config(name)["model_type"] == "resnet" if hub_files.is_hub(name) else name.startswith("resnet")


def pixel_statistics(name: str) -> Hparams:
    """The normalisation that a pretrained backbone expects."""
    if name in SMALL_NETWORKS:
        return {}
    if hub_files.is_hub(name):
        return hub_files.pixel_statistics(name)
    config = _timm_config(name)
    return {"pixel_mean": list(config.mean), "pixel_std": list(config.std)}


def describe(hparams: Hparams) -> str:
    """The backbone and its weights, as results name them."""
    name, weights = hparams["backbone"], hparams["weights"]
    architecture = name.split(".")[0]
    if hub_files.is_hub(name):
        return _describe_hub_model(name, pretrained=weights is None)
    if weights is None:
        return name
    if weights == RANDOM_WEIGHTS:
        return name if name in SMALL_NETWORKS else f"{architecture} with random weights"
    path = _weights_path(weights)
    return f"{architecture} from {path.name} (SHA-256 {_digest(path, _changed(path))})"


def _describe_hub_model(name: str, pretrained: bool) -> str:
    config = hub_files.config(name)
    digests = [_digest(path, _changed(path)) for path in hub_files.weight_files(name)] if pretrained else []
    digest = hashlib.sha256(json.dumps([config, digests], sort_keys=True).encode()).hexdigest()[:8]
    source = hub_files.short_name(name)
    return f"{config['model_type']}{'' if pretrained else ' with random weights'} from {source} (SHA-256 {digest})"


@functools.lru_cache(maxsize=16)
def _digest(path: Path, changed: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:8]


def _changed(path: Path) -> int:
    """Copying can keep a file's time of modification, but not this one."""
    return path.stat().st_ctime_ns


def build(input_shape: Sequence[int], hparams: Hparams) -> nn.Module:
    name, weights = full_name(hparams, input_shape[-1]), hparams["weights"]
    if weights not in (None, RANDOM_WEIGHTS):
        weight_files.name_what_is_passed_over(_weights_path(weights), hparams)
    if name in SMALL_NETWORKS:
        network = SMALL_NETWORKS[name](input_shape)
        if weights not in (None, RANDOM_WEIGHTS):
            path = _weights_path(weights)
            state = weight_files.read(path, network)
            weight_files.checked_load(path, name, network, lambda: network.load_state_dict(state))  # type: ignore[arg-type, return-value]
            weight_files.finite(network, path)
        return network
    if hub_files.is_hub(name):
        if weights == RANDOM_WEIGHTS:
            return hub.build(name, input_shape, pretrained=False)
        hub_images.name_what_differs(hub_files.folder(name), name, input_shape[-1])
        return copy.deepcopy(_from_hub(name, tuple(input_shape), _describe_hub_model(name, pretrained=True)))
    if weights == RANDOM_WEIGHTS:
        return _create(name, tuple(input_shape))
    modified = _changed(_weights_path(weights)) if weights else 0
    return copy.deepcopy(_pretrained(name, tuple(input_shape), weights, modified))


@functools.cache
def _timm_config(name: str) -> Any:
    import timm  # seconds to import, and the small networks do without it

    try:
        config = timm.models.get_pretrained_cfg(name)
    except RuntimeError:  # a known architecture with an unknown tag
        config = None
    if config is None:
        known = [*SMALL_NETWORKS, *timm.list_models(include_tags=True)]
        raise UnknownName("backbone", name, known, "Any name from timm.list_models() will do, or hf:NAME.")
    return config


def _create(name: str, input_shape: tuple[int, ...], **options: Any) -> nn.Module:
    import timm

    if _timm_config(name).fixed_input_size:
        options["img_size"] = input_shape[-1]
    return timm.create_model(name, num_classes=0, in_chans=input_shape[0], **options)


@functools.lru_cache(maxsize=2)
def _pretrained(name: str, input_shape: tuple[int, ...], weights: str | None, modified: int) -> nn.Module:
    """Kept for a worker's next job. It leaves the random state alone, so a cached call equals a first."""
    with torch.random.fork_rng(devices=[]):
        if weights is None:
            try:
                return _create(name, input_shape, pretrained=True)
            except Exception as error:  # the hub's client raises many unrelated types
                raise_if_out_of_memory(error)
                raise UserError(_how_to_supply(name, error)) from None
        path, blank = _weights_path(weights), _create(name, input_shape)
        # JAX's archives of arrays are read by each of timm's models itself.
        source = (
            {"file": str(path), "custom_load": True}
            if path.suffix == ".npz"
            else {"state_dict": weight_files.read(path, blank)}
        )
        load = functools.partial(_create, name, input_shape, pretrained=True, pretrained_cfg_overlay=source)
        return weight_files.finite(weight_files.checked_load(path, name, blank, load), path)


@functools.lru_cache(maxsize=1)
def _from_hub(name: str, input_shape: tuple[int, ...], content: str) -> nn.Module:
    with torch.random.fork_rng(devices=[]):
        return weight_files.finite(hub.build(name, input_shape, pretrained=True), name)


def _how_to_supply(name: str, error: Exception) -> str:
    cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
    return (
        f"The pretrained weights of {name} could not be loaded ({cause}). On a machine with a network, "
        f"download model.safetensors from https://huggingface.co/timm/{name} and pass "
        f"""--hparams '{{"backbone": "{name}", "weights": "PATH"}}'; or choose another backbone."""
    )


def _weights_path(weights: str) -> Path:
    path = Path(weights).expanduser()
    if path.is_dir():
        raise UserError(
            f'"weights" takes a file, and {path} is a folder. For a folder that transformers, timm or PEFT wrote, '
            f'give "backbone": "hf:{path}", and for a run its model_best.pkl.'
        )
    if not path.is_file():
        raise UserError(f'There is no weights file at {path}. "weights" takes a .safetensors or .pth file.')
    return path
