"""Names and builds the backbone that the hyperparameters ask for."""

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
from domainbed_ext.networks.backbones import hub, hub_files, hub_images, weight_files
from domainbed_ext.networks.small import ConvNet, MnistCnn
from domainbed_ext.runs.settings import SMALL_NETWORK_SIDES
from domainbed_ext.utils.log import warn_once

SMALL_NETWORKS = {"convnet": ConvNet, "mnist_cnn": MnistCnn}
RANDOM_WEIGHTS = "random"
_TIMM_TRANSFORMERS = ("vit_", "deit", "beit", "eva", "flexivit", "test_vit")


def chosen_name(hparams: Hparams, side: int) -> str:
    """Returns the `backbone` hyperparameter, or what "auto" means under DomainBed's switches."""
    name = hparams["backbone"]
    if hparams["resnet18"]:
        if name != "auto" and name.split(".")[0] != "resnet18":
            raise UserError(f'"resnet18": true contradicts "backbone": "{name}". Give one of them.')
        return "resnet18.tv_in1k" if name == "auto" else name
    # DomainBed has it on for every dataset, and ignores it at 28 px.
    if hparams["resnet50_augmix"] and (name, side) in (("auto", 28), ("mnist_cnn", 28)):
        warn_once('"resnet50_augmix" has no effect on 28 px images, as in DomainBed.')
    elif hparams["resnet50_augmix"]:
        if name not in ("auto", "resnet50.ram_in1k"):
            raise UserError(f'"resnet50_augmix": true contradicts "backbone": "{name}". Give one of them.')
        return "resnet50.ram_in1k"
    if name != "auto":
        return name
    for small_name, small_side in SMALL_NETWORK_SIDES.items():
        if small_side == side:
            return small_name
    return "resnet50.tv_in1k"


def full_name(hparams: Hparams, side: int) -> str:
    """Returns the chosen name with the tag of timm's weights for it. Raises UserError if there is no such backbone."""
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
    """Says whether a backbone's blocks pass on tokens. A Hugging Face model whose blocks are not known counts too."""
    if hub_files.is_hub(name):
        return hub_files.config(name)["model_type"] not in hub_files.CONVOLUTIONAL
    return name.startswith(_TIMM_TRANSFORMERS)


def is_resnet(name: str) -> bool:
    """Says whether a backbone is one of timm's or Hugging Face's ResNets."""
    if hub_files.is_hub(name):
        return hub_files.config(name)["model_type"] == "resnet"
    return name.startswith("resnet")


def is_pretrained(hparams: Hparams) -> bool:
    """Says whether a run's backbone starts from trained weights: published ones, or those of a file."""
    if hparams["weights"] is None:
        return hparams["backbone"] not in SMALL_NETWORKS
    return hparams["weights"] != RANDOM_WEIGHTS


def pixel_statistics(name: str, weights: str | None = None) -> Hparams:
    """Returns the `pixel_mean` and `pixel_std` that a pretrained backbone expects, or that a file of weights states."""
    if weights not in (None, RANDOM_WEIGHTS):
        return pixel_statistics(name) | weight_files.stated_statistics(_weights_path(weights))
    if name in SMALL_NETWORKS:
        return {}
    if hub_files.is_hub(name):
        return hub_files.pixel_statistics(name)
    config = _timm_config(name)
    return {"pixel_mean": list(config.mean), "pixel_std": list(config.std)}


def describe(hparams: Hparams) -> str:
    """Returns the text by which results name a backbone and its weights. It is part of a run's identity."""
    name, weights = hparams["backbone"], hparams["weights"]
    architecture = name.split(".")[0]
    if hub_files.is_hub(name):
        return _describe_hub_model(name, pretrained=weights is None)
    if weights is None:
        return name
    if weights == RANDOM_WEIGHTS:
        return name if name in SMALL_NETWORKS else f"{architecture} with random weights"
    path = _weights_path(weights)
    return f"{architecture} from {path.name} (SHA-256 {_digest(path, _change_time(path))})"


def _describe_hub_model(name: str, pretrained: bool) -> str:
    config = hub_files.config(name)
    paths = hub_files.weight_paths(name) if pretrained else []
    digests = [_digest(path, _change_time(path)) for path in paths]
    digest = hashlib.sha256(json.dumps([config, digests], sort_keys=True).encode()).hexdigest()[:8]
    model = config["model_type"] if pretrained else f"{config['model_type']} with random weights"
    return f"{model} from {hub_files.short_name(name)} (SHA-256 {digest})"


@functools.lru_cache(maxsize=16)
def _digest(path: Path, change_time: int) -> str:
    """Hashes a file once for each time that it changes."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:8]


def _change_time(path: Path) -> int:
    """Returns when a file last changed. Copying can keep the time of modification, but not this one."""
    return path.stat().st_ctime_ns


def warn_of_unused_settings(hparams: Hparams, side: int) -> None:
    """Warns of what the weights were trained with and the run does not use, such as a head or an image size."""
    name, weights = chosen_name(hparams, side), hparams["weights"]
    if weights not in (None, RANDOM_WEIGHTS):
        weight_files.warn_of_unused_settings(_weights_path(weights), hparams)
    elif weights is None and hub_files.is_hub(name):
        hub_images.warn_of_another_size(hub_files.folder(name), name, side)


def build(input_shape: Sequence[int], hparams: Hparams) -> nn.Module:
    """Returns a new backbone, without a classifier, that holds the weights that the hyperparameters ask for."""
    name, weights, shape = full_name(hparams, input_shape[-1]), hparams["weights"], tuple(input_shape)
    if name in SMALL_NETWORKS:
        return _small_network(name, shape, weights)
    if weights == RANDOM_WEIGHTS:
        return hub.build(name, shape, pretrained=False) if hub_files.is_hub(name) else _create_timm_model(name, shape)
    description = describe({"backbone": name, "weights": weights})
    return copy.deepcopy(_pretrained(name, shape, weights, description))


def _small_network(name: str, input_shape: tuple[int, ...], weights: str | None) -> nn.Module:
    network = SMALL_NETWORKS[name](input_shape)
    if weights not in (None, RANDOM_WEIGHTS):
        path = _weights_path(weights)
        state = weight_files.read_backbone(path, network)
        with weight_files.checked_loading(path, name, network):
            network.load_state_dict(state)
        weight_files.check_finite(network, path)
    return network


@functools.lru_cache(maxsize=2)
def _pretrained(name: str, input_shape: tuple[int, ...], weights: str | None, description: str) -> nn.Module:
    """Loads a backbone once for all jobs of a worker. `description` changes with the content of the weights."""
    # The random state is left alone, so that a run does not depend on whether an earlier job loaded the backbone.
    with torch.random.fork_rng(devices=[]):
        if hub_files.is_hub(name):
            network = hub.build(name, input_shape, pretrained=True)
            weight_files.check_finite(network, name)
            return network
        if weights is not None:
            return _timm_model_from_file(name, input_shape, _weights_path(weights))
        try:
            return _create_timm_model(name, input_shape, pretrained=True)
        except Exception as error:  # the hub's client raises many unrelated types
            raise_if_out_of_memory(error)
            raise UserError(_how_to_supply(name, error)) from None


def _timm_model_from_file(name: str, input_shape: tuple[int, ...], path: Path) -> nn.Module:
    blank = _create_timm_model(name, input_shape)
    source: dict[str, Any]
    if path.suffix == ".npz":
        # Each of timm's models reads JAX's archives of arrays itself.
        source = {"file": str(path), "custom_load": True}
    else:
        source = {"state_dict": weight_files.read_backbone(path, blank)}
    with weight_files.checked_loading(path, name, blank):
        network = _create_timm_model(name, input_shape, pretrained=True, pretrained_cfg_overlay=source)
    weight_files.check_finite(network, path)
    return network


@functools.cache
def _timm_config(name: str) -> Any:
    import timm  # it takes seconds to import, and the small networks do without it

    try:
        config = timm.models.get_pretrained_cfg(name)
    except RuntimeError:  # a known architecture with an unknown tag
        config = None
    if config is None:
        known = [*SMALL_NETWORKS, *timm.list_models(include_tags=True)]
        raise UnknownName("backbone", name, known, "Any name from timm.list_models() will do, or hf:NAME.")
    return config


def _create_timm_model(name: str, input_shape: tuple[int, ...], **options: Any) -> nn.Module:
    import timm

    if _timm_config(name).fixed_input_size:
        options["img_size"] = input_shape[-1]
    return timm.create_model(name, num_classes=0, in_chans=input_shape[0], **options)


def _how_to_supply(name: str, error: Exception) -> str:
    return (
        f"The pretrained weights of {name} could not be loaded ({hub_files.first_line(error)}). On a machine with a "
        f"network, download model.safetensors from https://huggingface.co/timm/{name} and pass "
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
