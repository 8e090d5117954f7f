"""Which backbone the hyperparameters ask for, and its weights."""

import copy
import functools
import hashlib
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from domainbed_ext.errors import UnknownName, UserError
from domainbed_ext.hparam import Hparams
from domainbed_ext.networks.small import ConvNet, MnistCnn

SMALL_NETWORKS = {"convnet": ConvNet, "mnist_cnn": MnistCnn}
SMALL_NETWORK_SIDES = {"convnet": 32, "mnist_cnn": 28}
RANDOM_WEIGHTS = "random"


def chosen_name(hparams: Hparams, side: int) -> str:
    """The `backbone` hyperparameter, or what "auto" means under DomainBed's switches."""
    name = hparams["backbone"]
    if hparams["resnet18"]:
        if name != "auto" and name.split(".")[0] != "resnet18":
            raise UserError(f'"resnet18": true contradicts "backbone": "{name}". Give one of them.')
        return "resnet18.tv_in1k" if name == "auto" else name
    if hparams["resnet50_augmix"]:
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
    config = _timm_config(name)
    return f"{config.architecture}.{config.tag}" if config.tag else name


def pixel_statistics(name: str) -> Hparams:
    """The normalisation that a pretrained backbone expects."""
    if name in SMALL_NETWORKS:
        return {}
    config = _timm_config(name)
    return {"pixel_mean": list(config.mean), "pixel_std": list(config.std)}


def describe(hparams: Hparams) -> str:
    """The backbone and its weights, as results name them."""
    name, weights = hparams["backbone"], hparams["weights"]
    architecture = name.split(".")[0]
    if weights is None:
        return name
    if weights == RANDOM_WEIGHTS:
        return name if name in SMALL_NETWORKS else f"{architecture} with random weights"
    path = _weights_path(weights)
    with path.open("rb") as file:
        return f"{architecture} from {path.name} (SHA-256 {hashlib.file_digest(file, 'sha256').hexdigest()[:8]})"


def build(input_shape: Sequence[int], hparams: Hparams) -> nn.Module:
    name, weights = full_name(hparams, input_shape[-1]), hparams["weights"]
    if name in SMALL_NETWORKS:
        network = SMALL_NETWORKS[name](input_shape)
        if weights not in (None, RANDOM_WEIGHTS):
            state = _read_weights(weights, network, name)
            try:
                network.load_state_dict(state, strict=False)
            except RuntimeError as error:
                raise UserError(f"The weights in {weights} do not fit {name}: {error}") from None
        return network
    if weights == RANDOM_WEIGHTS:
        return _create(name, tuple(input_shape))
    modified = _weights_path(weights).stat().st_mtime_ns if weights else 0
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
        raise UnknownName("backbone", name, known, "Any name from timm.list_models() will do.")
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
                raise UserError(_how_to_supply(name, error)) from None
        state = _read_weights(weights, _create(name, input_shape), name)
        try:
            return _create(name, input_shape, pretrained=True, pretrained_cfg_overlay={"state_dict": state})
        except RuntimeError as error:
            raise UserError(f"The weights in {weights} do not fit {name}: {str(error)[:300]}") from None


def _how_to_supply(name: str, error: Exception) -> str:
    cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
    return (
        f"The pretrained weights of {name} could not be loaded ({cause}). On a machine with a network, "
        f"download model.safetensors from https://huggingface.co/timm/{name} and pass "
        f"""--hparams '{{"backbone": "{name}", "weights": "PATH"}}'; or choose another backbone."""
    )


def _weights_path(weights: str) -> Path:
    path = Path(weights).expanduser()
    if not path.is_file():
        raise UserError(f'There is no weights file at {path}. "weights" takes a .safetensors or .pth file.')
    return path


def _read_weights(weights: str, network: nn.Module, name: str) -> dict[str, Tensor]:
    """Checked here, because timm lets missing tensors pass when it drops the classifier."""
    path = _weights_path(weights)
    state: Any
    try:
        if path.suffix == ".safetensors":
            state = safetensors.torch.load_file(path)
        else:
            state = torch.load(path, map_location="cpu", weights_only=True)
        state = state.get("state_dict", state)
        state = {key.removeprefix("module."): value for key, value in state.items()}
    except (
        safetensors.SafetensorError,
        pickle.UnpicklingError,
        RuntimeError,
        EOFError,
        LookupError,
        AttributeError,
    ):
        raise UserError(f"{path} is not a readable state dict (.safetensors, or .pth of tensors).") from None
    expected = {key for key in network.state_dict() if not key.endswith("num_batches_tracked")}
    missing = sorted(expected - set(state))
    # A deeper network's file holds every name of a shallower one's; only a head may be extra.
    parts = {key.split(".")[0] for key in expected}
    extra = sorted(key for key in set(state) - set(network.state_dict()) if key.split(".")[0] in parts - {"head"})
    if missing or extra:
        raise UserError(
            f"The weights in {path} are not for {name.split('.')[0]}: {len(missing)} tensors are missing and "
            f'{len(extra)} are extra, such as {(missing + extra)[0]}. Set "backbone" to their architecture.'
        )
    return state
