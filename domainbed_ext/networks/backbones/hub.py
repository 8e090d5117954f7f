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


class _Unmasked(nn.Module):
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
    """The model's own modules, called one after the other."""

    def __init__(self, model: Any, config: dict[str, Any], input_shape: Sequence[int] = (3, 224, 224)) -> None:
        super().__init__()
        # With it, a saved model is built again with no network.
        self.saved_config = json.dumps(config, sort_keys=True)
        self.pool: nn.Module | None = None
        self._take(model, config["model_type"], input_shape)
        self.STAGES = tuple(f"blocks.{number}" for number in range(len(self.blocks)))

    def _take(self, model: Any, family: str, input_shape: Sequence[int]) -> None:
        interpolates = family in ("vit", "clip_vision_model", "siglip_vision_model")
        self.embedding_options = {"interpolate_pos_encoding": True} if interpolates else {}
        self.embeddings = _part(model, "embedder", "embeddings") or nn.Identity()
        self.norm_before = _part(model, "pre_layrnorm") or nn.Identity()
        encoder = _part(model, "encoder", "model") or model
        layers = _part(encoder, "stages", "layers", "layer")
        norm = _part(model, "layernorm", "post_layernorm", "layer_norm", "norm")
        if family in hub_files.CONVOLUTIONAL:
            self.blocks, self.norm = nn.Sequential(*layers), nn.Identity()
            self.pool = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), *filter(None, [norm]))
            return
        if family == "dinov3_vit":
            angles = model.rotary_emb.eval()(torch.zeros(1, *input_shape))
            self.blocks = nn.Sequential(*(_Rotary(layer, *angles) for layer in layers))
        else:
            self.blocks = nn.Sequential(*map(_Unmasked, layers))
        # Without a head, the class token is the feature. ViT's classifier reads that too, and not its pooler.
        self.norm, self.pool = norm, _part(model, "head")
        has_class_token = family != "siglip_vision_model"
        self.num_prefix_tokens = has_class_token + getattr(model.config, "num_register_tokens", 0)
        if self.pool is None and not has_class_token:
            raise UserError("This SigLIP tower has no pooling head, so it gives no feature of a whole image.")

    def forward_features(self, x: Tensor) -> Tensor:
        return self.norm(self.blocks(self.norm_before(self.embeddings(x, **self.embedding_options))))

    def forward_head(self, features: Tensor) -> Tensor:
        return features[:, 0] if self.pool is None else self.pool(features)

    def forward(self, x: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(x))


class WholeHubNetwork(HubNetwork):
    """A model whose blocks are not known. It runs by its own forward pass, as one stage."""

    def _take(self, model: Any, family: str, input_shape: Sequence[int]) -> None:
        self.blocks = nn.Sequential(_Pooled(model))

    def forward_features(self, x: Tensor) -> Tensor:
        return self.blocks(x)

    def forward_head(self, features: Tensor) -> Tensor:
        return features


class _Pooled(nn.Module):
    """A model's pooled output, or else its class token, or else the mean over its positions."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        takes = inspect.signature(model.forward).parameters
        self.options = {"return_dict": True} | {name: True for name in ["interpolate_pos_encoding"] if name in takes}
        self.has_class_token = hasattr(_part(model, "embeddings"), "cls_token")

    def forward(self, x: Tensor) -> Tensor:
        output = self.model(pixel_values=x, **self.options)
        if (pooled := output.get("pooler_output")) is not None:
            return pooled.flatten(1)
        hidden = output["last_hidden_state"]
        if hidden.ndim == 4:
            return hidden.mean((2, 3))
        return hidden[:, 0] if self.has_class_token else hidden.mean(1)


def _part(module: Any, *names: str) -> Any:
    """Each family has its own name for the same part."""
    return next((part for name in names if (part := getattr(module, name, None)) is not None), None)


def build(name: str, input_shape: Sequence[int], pretrained: bool) -> HubNetwork:
    settings = hub_files.config(name)
    import transformers  # seconds to import

    family, side = settings["model_type"], input_shape[-1]
    options = {"trust_remote_code": False, "dtype": torch.float32}
    try:
        with _quiet(transformers.logging):
            overruled: dict[str, Any] = {key: value for key, value in _OVERRULED.items() if key in settings}
            if "model_args" in settings:  # timm's. transformers sets the number of classes itself
                overruled["model_args"] = {
                    k: v for k, v in (settings["model_args"] or {}).items() if k != "num_classes"
                }
            config = transformers.CONFIG_MAPPING[family].from_dict(copy.deepcopy(settings) | overruled)
            if pretrained:
                model = _load(transformers.AutoModel, name, config, options)
            else:
                model = _without_dense_pooler(transformers.AutoModel.from_config(config, **options))
    except UserError:
        raise
    except Exception as error:  # transformers and the readers under it raise many unrelated types
        raise_if_out_of_memory(error)
        raise UserError(f"{name} cannot be loaded: {' '.join(str(error).split())[:300]}") from None
    if "pixel_values" not in inspect.signature(model.forward).parameters:
        raise UserError(f"{name} is a model of the type {family}, which takes no images.")
    if (channels := getattr(config, "num_channels", input_shape[0])) != input_shape[0]:
        raise UserError(f"{name} takes {counted(channels, 'channel')}, and the images have {input_shape[0]}.")
    patch = getattr(config, "patch_size", 1)
    if family not in hub_files.FAMILIES:
        return WholeHubNetwork(model, settings).train()
    if isinstance(patch, int) and side % patch and side != config.image_size:
        warn_once(f"{name} reads patches of {patch} px, so it passes over the last {side % patch} of {side} px.")
    return HubNetwork(model, settings, input_shape).train()


def _without_dense_pooler(model: Any) -> nn.Module:
    """That of ViT and its kin, which their classifiers pass by, and their checkpoints lack."""
    if hasattr(_part(model, "pooler"), "dense"):
        model.pooler = None
    return model


def _load(loader: Any, name: str, config: Any, options: dict[str, Any]) -> nn.Module:
    paths = hub_files.weight_files(name)
    for path in paths:
        files.check_archive(path)
    model, report = loader.from_pretrained(
        paths[0].parent, config=config, local_files_only=True, weights_only=True, output_loading_info=True, **options
    )
    own, unknown = _without_dense_pooler(model).state_dict(), sorted(report["unexpected_keys"])
    if any("lora_" in key for key in unknown):
        raise UserError(f"The weights of {name} hold LoRA adapters. {adapters.HOW_TO_MERGE}")
    # transformers would leave them random, with a warning.
    if missing := sorted(k for k in report["missing_keys"] if k in own and not k.endswith(("mask_token", "_tracked"))):
        raise UserError(f"The weights of {name} lack {counted(len(missing), 'tensor')}, such as {missing[0]}.")
    # A head or a text tower is expected. More of the image model than config.json describes is not.
    parts = {key.split(".")[0] for key in own} - {"timm_model"}
    inner = [key.removeprefix(f"{model.base_model_prefix}.") for key in unknown]
    if extra := [key for key in inner if key.split(".")[0] in parts and not key.endswith(("mask_token", "_ids"))]:
        warn_once(f"Passed over {counted(len(extra), 'tensor')} of {name} beyond its config: {examples(extra, 3)}.")
    # The tensors may map the file, and must not change if that is overwritten.
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = tensor.data.clone()
    return model


@contextmanager
def _quiet(logging: Any) -> Iterator[None]:
    """It would list a classifier or a text tower as unexpected."""
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
