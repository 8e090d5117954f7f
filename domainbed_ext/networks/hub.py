"""Hugging Face's vision models, laid out as timm's are: `forward_features`, then `forward_head`."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from domainbed_ext.errors import UserError, counted, raise_if_out_of_memory
from domainbed_ext.log import warn_once
from domainbed_ext.networks import hub_files


class _Unmasked(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, tokens: Tensor) -> Tensor:
        return self.layer(tokens, None)


class HubNetwork(nn.Module):
    """The model's own modules, called one after the other."""

    def __init__(self, model: Any, config: dict[str, Any]) -> None:
        super().__init__()
        family = config["model_type"]
        # With it, a saved model is built again with no network.
        self.saved_config = json.dumps(config, sort_keys=True)
        self.embedding_options = {} if family.startswith(("dinov2", "resnet")) else {"interpolate_pos_encoding": True}
        self.embeddings = model.embedder if family == "resnet" else model.embeddings
        self.norm_before = getattr(model, "pre_layrnorm", nn.Identity())
        self.pool: nn.Module | None
        if family == "resnet":
            self.blocks = nn.Sequential(*model.encoder.stages)
            self.norm, self.pool = nn.Identity(), nn.Sequential(model.pooler, nn.Flatten())
        else:
            encoder = getattr(model, "encoder", model)
            self.blocks = nn.Sequential(*map(_Unmasked, getattr(encoder, "layers", None) or encoder.layer))
            self.norm = getattr(model, "layernorm", None) or model.post_layernorm
            # Without one, the class token is the feature. ViT's classifier reads that too, and not its pooler.
            self.pool = getattr(model, "head", None)
            has_class_token = family != "siglip_vision_model"
            self.num_prefix_tokens = has_class_token + getattr(model.config, "num_register_tokens", 0)
            if self.pool is None and not has_class_token:
                raise UserError("This SigLIP tower has no pooling head, so it gives no feature of a whole image.")
        self.STAGES = tuple(f"blocks.{number}" for number in range(len(self.blocks)))

    def forward_features(self, x: Tensor) -> Tensor:
        return self.norm(self.blocks(self.norm_before(self.embeddings(x, **self.embedding_options))))

    def forward_head(self, features: Tensor) -> Tensor:
        return features[:, 0] if self.pool is None else self.pool(features)

    def forward(self, x: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(x))


def build(name: str, input_shape: Sequence[int], pretrained: bool) -> HubNetwork:
    settings = hub_files.config(name)
    import transformers  # seconds to import

    family, side = settings["model_type"], input_shape[-1]
    options: dict[str, Any] = {"add_pooling_layer": False} if family == "vit" else {}
    options |= {"trust_remote_code": False, "dtype": torch.float32}
    try:
        config = transformers.AutoConfig.for_model(**settings)
        with _quiet(transformers.logging):
            if pretrained:
                model = _load(transformers.AutoModel, name, config, options)
            else:
                model = transformers.AutoModel.from_config(config, **options)
    except UserError:
        raise
    except Exception as error:  # transformers and the readers under it raise many unrelated types
        raise_if_out_of_memory(error)
        raise UserError(f"{name} cannot be loaded: {' '.join(str(error).split())[:300]}") from None
    if config.num_channels != input_shape[0]:
        raise UserError(
            f"{name} takes {counted(config.num_channels, 'channel')}, and the images have {input_shape[0]}."
        )
    patch = getattr(config, "patch_size", 1)
    if isinstance(patch, int) and side % patch and side != config.image_size:
        warn_once(f"{name} reads patches of {patch} px, so it passes over the last {side % patch} of {side} px.")
    return HubNetwork(model, settings).train()


def _load(loader: Any, name: str, config: Any, options: dict[str, Any]) -> nn.Module:
    place = hub_files.weight_files(name)[0].parent
    model, report = loader.from_pretrained(
        place, config=config, local_files_only=True, weights_only=True, output_loading_info=True, **options
    )
    # transformers would leave them random, with a warning.
    if missing := sorted(key for key in report["missing_keys"] if not key.endswith("mask_token")):
        raise UserError(f"The weights of {name} lack {counted(len(missing), 'tensor')}, such as {missing[0]}.")
    # The tensors may map the file, and must not change if that is overwritten.
    for tensor in model.parameters():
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
