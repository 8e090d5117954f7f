"""Hugging Face's vision models, laid out as timm's are: `forward_features`, then `forward_head`."""

import copy
import inspect
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from domainbed_ext.errors import UserError, counted, examples, raise_if_out_of_memory
from domainbed_ext.networks.backbones import adapters, hub_files
from domainbed_ext.utils import files
from domainbed_ext.utils.log import warn_once

# A masked autoencoder would see a quarter of each image, and a detector would fetch its backbone.
_OVERRULED = {"mask_ratio": 0.0, "use_pretrained_backbone": False}
_MODEL_OPTIONS = {"trust_remote_code": False, "dtype": torch.float32}


class _Unmasked(nn.Module):
    """A transformer's block that needs nothing but its tokens, since no token is masked."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, tokens: Tensor) -> Tensor:
        return self.layer(tokens, None)


class _Rotary(nn.Module):
    """A block of DINOv3 with the angles of the run's image size, so that it needs nothing but its tokens."""

    def __init__(self, layer: nn.Module, cos: Tensor, sin: Tensor) -> None:
        super().__init__()
        self.layer = layer
        self.register_buffer("cos", cos.clone(), persistent=False)
        self.register_buffer("sin", sin.clone(), persistent=False)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.layer(tokens, position_embeddings=(self.cos, self.sin))


class HubNetwork(nn.Module):
    """A model whose blocks are known. Its own modules are called one after the other."""

    def __init__(self, model: Any, config: dict[str, Any], input_shape: Sequence[int] = (3, 224, 224)) -> None:
        super().__init__()
        # With it, a saved model is built again with no network.
        self.saved_config = json.dumps(config, sort_keys=True)
        self.pool: nn.Module | None = None
        self._take_modules(model, config["model_type"], input_shape)
        self.STAGES = tuple(f"blocks.{number}" for number in range(len(self.blocks)))

    def _take_modules(self, model: Any, family: str, input_shape: Sequence[int]) -> None:
        interpolates = family in ("vit", "clip_vision_model", "siglip_vision_model")
        self.embedding_options = {"interpolate_pos_encoding": True} if interpolates else {}
        self.embeddings = _first_attribute(model, "embedder", "embeddings") or nn.Identity()
        self.norm_before = _first_attribute(model, "pre_layrnorm") or nn.Identity()
        encoder = _first_attribute(model, "encoder", "model") or model
        layers = _first_attribute(encoder, "stages", "layers", "layer")
        norm = _first_attribute(model, "layernorm", "post_layernorm", "layer_norm", "norm")
        if family in hub_files.CONVOLUTIONAL:
            self.blocks, self.norm = nn.Sequential(*layers), nn.Identity()
            self.pool = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
            if norm is not None:
                self.pool.append(norm)
            return
        if family == "dinov3_vit":
            angles = model.rotary_emb.eval()(torch.zeros(1, *input_shape))
            self.blocks = nn.Sequential(*(_Rotary(layer, *angles) for layer in layers))
        else:
            self.blocks = nn.Sequential(*map(_Unmasked, layers))
        # Without a head, the class token is the feature. ViT's classifier reads that too, and not its pooler.
        self.norm, self.pool = norm, _first_attribute(model, "head")
        class_tokens = 0 if family == "siglip_vision_model" else 1
        self.num_prefix_tokens = class_tokens + getattr(model.config, "num_register_tokens", 0)
        if self.pool is None and not class_tokens:
            raise UserError("This SigLIP tower has no pooling head, so it gives no feature of a whole image.")

    def forward_features(self, x: Tensor) -> Tensor:
        return self.norm(self.blocks(self.norm_before(self.embeddings(x, **self.embedding_options))))

    def forward_head(self, features: Tensor) -> Tensor:
        return features[:, 0] if self.pool is None else self.pool(features)

    def forward(self, x: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(x))


class WholeHubNetwork(HubNetwork):
    """A model whose blocks are not known. It runs by its own forward pass, as one stage."""

    def _take_modules(self, model: Any, family: str, input_shape: Sequence[int]) -> None:
        self.blocks = nn.Sequential(_Pooled(model))

    def forward_features(self, x: Tensor) -> Tensor:
        return self.blocks(x)

    def forward_head(self, features: Tensor) -> Tensor:
        return features


class _Pooled(nn.Module):
    """Returns a model's pooled output, or else its class token, or else the mean over its positions."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.options = {"return_dict": True}
        if "interpolate_pos_encoding" in inspect.signature(model.forward).parameters:
            self.options["interpolate_pos_encoding"] = True
        self.has_class_token = hasattr(_first_attribute(model, "embeddings"), "cls_token")
        self.takes_bgr = getattr(model.config, "takes_bgr", False)

    def forward(self, x: Tensor) -> Tensor:
        output = self.model(pixel_values=x.flip(1) if self.takes_bgr else x, **self.options)
        if output.get("pooler_output") is not None:
            return output["pooler_output"].flatten(1)
        hidden = output["last_hidden_state"]
        if hidden.ndim == 4:
            return hidden.mean((2, 3))
        return hidden[:, 0] if self.has_class_token else hidden.mean(1)


def _first_attribute(module: Any, *names: str) -> Any:
    """Returns the first of these attributes that a module has, or None. Each family names its parts differently."""
    for name in names:
        if getattr(module, name, None) is not None:
            return getattr(module, name)
    return None


def build(name: str, input_shape: Sequence[int], pretrained: bool) -> HubNetwork:
    """Returns the image tower of a Hugging Face model. Raises UserError if it cannot take images of this shape."""
    settings = hub_files.config(name)
    family, channels, side = settings["model_type"], input_shape[0], input_shape[-1]
    model, config = create_model(name, settings, pretrained)
    if "pixel_values" not in inspect.signature(model.forward).parameters:
        raise UserError(f"{name} is a model of the type {family}, which takes no images.")
    if getattr(config, "num_channels", channels) != channels:
        raise UserError(f"{name} takes {counted(config.num_channels, 'channel')}, and the images have {channels}.")
    if family not in hub_files.FAMILIES:
        return WholeHubNetwork(model, settings).train()
    patch = getattr(config, "patch_size", 1)
    if isinstance(patch, int) and side % patch and side != config.image_size:
        warn_once(f"{name} reads patches of {patch} px, so it skips the last {side % patch} of {side} px.")
    return HubNetwork(model, settings, input_shape).train()


def create_model(name: str, settings: dict[str, Any], pretrained: bool) -> tuple[nn.Module, Any]:
    """Returns transformers' model and its configuration."""
    import transformers  # it takes seconds to import

    settings = copy.deepcopy(settings) | {key: value for key, value in _OVERRULED.items() if key in settings}
    if "model_args" in settings:
        # These are the arguments of a timm model, whose number of classes transformers sets itself.
        arguments = settings["model_args"] or {}
        settings["model_args"] = {key: value for key, value in arguments.items() if key != "num_classes"}
    try:
        with _quiet(transformers.logging):
            config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
            if pretrained:
                return _load_model(transformers.AutoModel, name, config), config
            model = transformers.AutoModel.from_config(config, **_MODEL_OPTIONS)
            _remove_dense_pooler(model)
            return model, config
    except UserError:
        raise
    except Exception as error:  # transformers and the readers under it raise many unrelated types
        raise_if_out_of_memory(error)
        raise UserError(f"{name} cannot be loaded: {' '.join(str(error).split())[:300]}") from None


def load_tokenizer(name: str) -> Any:
    """Returns the tokenizer of a model's text tower."""
    import transformers

    folder = hub_files.tokenizer_folder(name)
    try:
        return transformers.AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
    except Exception as error:  # as above, and SigLIP's own tokenizer needs a package that transformers does not bring
        raise UserError(
            f"The tokenizer of {name} cannot be loaded: {hub_files.first_line(error)} If it lacks sentencepiece or "
            'protobuf, run in the checkout: pip install ".[hf]"'
        ) from None


def _remove_dense_pooler(model: Any) -> None:
    """Removes the pooler of ViT and its kin, which their classifiers skip and their checkpoints lack."""
    if hasattr(getattr(model, "pooler", None), "dense"):
        model.pooler = None


def _load_model(loader: Any, name: str, config: Any) -> nn.Module:
    paths = hub_files.weight_paths(name)
    for path in paths:
        files.check_archive(path)
    model, report = loader.from_pretrained(
        paths[0].parent,
        config=config,
        local_files_only=True,
        weights_only=True,
        output_loading_info=True,
        **_MODEL_OPTIONS,
    )
    _remove_dense_pooler(model)
    _check_keys(name, model, sorted(report["missing_keys"]), sorted(report["unexpected_keys"]))
    # The tensors may map the file, and must not change if that is overwritten.
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = tensor.data.clone()
    return model


def _check_keys(name: str, model: Any, missing: list[str], unexpected: list[str]) -> None:
    """Raises UserError if a model lacks weights, which transformers would leave random. Warns of unused ones."""
    if any("lora_" in key for key in unexpected):
        raise UserError(f"The weights of {name} hold LoRA adapters. {adapters.HOW_TO_MERGE}")
    model_keys = model.state_dict().keys()
    missing = [key for key in missing if key in model_keys and not key.endswith(("mask_token", "_tracked"))]
    if missing:
        raise UserError(f"The weights of {name} lack {counted(len(missing), 'tensor')}, such as {missing[0]}.")
    # A head or a text tower is expected. More of the image model than config.json describes is not.
    model_parts = {key.split(".")[0] for key in model_keys} - {"timm_model"}
    unexpected = [key.removeprefix(f"{model.base_model_prefix}.") for key in unexpected]
    extra = [key for key in unexpected if key.split(".")[0] in model_parts and not key.endswith(("mask_token", "_ids"))]
    if extra:
        warn_once(f"Skipped {counted(len(extra), 'tensor')} of {name} beyond its config: {examples(extra, 3)}.")


@contextmanager
def _quiet(logging: Any) -> Iterator[None]:
    """Silences transformers, which would list a classifier or a text tower as unexpected."""
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
