"""Computes a transformer's last block for the class token alone, where nothing else of that block is read.

With one query, the key and value projections can be applied to that query and to the attention's result, and not to
every token. Shapes: B images, T tokens, D features, H heads of width E.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from domainbed_ext.networks.backbones import adapters
from domainbed_ext.networks.backbones.hub import HubNetwork, WholeHubNetwork


class _Layout(NamedTuple):
    """Names a block's submodules: the norm, the attention, what follows that, and the second residual branch."""

    norm: str
    attention: str
    after_attention: Sequence[str]
    second_branch: Sequence[str]


_DINOV2 = _Layout(
    "norm1",
    "attention",
    ("attention.o_proj", "layer_scale1", "drop_path"),
    ("norm2", "mlp", "layer_scale2", "drop_path"),
)
_LAYOUTS = {
    "Dinov2Layer": _DINOV2,
    "Dinov2WithRegistersLayer": _DINOV2,
    "ViTLayer": _Layout(
        "layernorm_before", "attention", ("attention.o_proj", "dropout"), ("layernorm_after", "mlp", "dropout")
    ),
    "CLIPEncoderLayer": _Layout("layer_norm1", "self_attn", ("self_attn.out_proj",), ("layer_norm2", "mlp")),
    "Block": _Layout(
        "norm1", "attn", ("attn.proj", "attn.proj_drop", "ls1", "drop_path1"), ("norm2", "mlp", "ls2", "drop_path2")
    ),
}


def shorten_last_block(network: Any) -> None:
    """Makes the last block compute the class token alone, if the network's structure is known to allow that."""
    if _is_plain_hub_vit(network):
        block = network.blocks[-1].layer
    elif _is_plain_timm_vit(network):
        block = network.blocks[-1]
    else:
        return
    block.forward = functools.partial(_class_token_alone, block)
    block.is_shortened = True


def keep_all_tokens(network: nn.Module) -> None:
    """Undoes `shorten_last_block` for good, since a backward pass may compute the block again."""
    for module in network.modules():
        if "is_shortened" in vars(module):
            vars(module)["is_shortened"] = False


def _is_plain_hub_vit(network: Any) -> bool:
    if not isinstance(network, HubNetwork) or isinstance(network, WholeHubNetwork) or network.pool is not None:
        return False
    block: Any = network.blocks[-1].layer
    if type(block).__name__ not in _LAYOUTS:
        return False
    attention = block.get_submodule(_LAYOUTS[type(block).__name__].attention)
    return not getattr(attention, "attention_dropout", getattr(attention, "dropout", 0))


def _is_plain_timm_vit(network: Any) -> bool:
    def is_timms(module: Any, name: str) -> bool:
        return type(module).__name__ == name and type(module).__module__.startswith("timm.")

    if not (is_timms(network, "VisionTransformer") and network.global_pool == "token" and network.attn_pool is None):
        return False
    block = network.blocks[-1]
    if not (is_timms(block, "Block") and is_timms(block.attn, "Attention") and isinstance(block.norm1, nn.LayerNorm)):
        return False
    for name, part in block.attn.named_children():
        if name not in ("qkv", "proj", "attn_drop", "proj_drop") and type(part) is not nn.Identity:
            return False
    return block.norm1.bias is not None and not block.attn.attn_drop.p


def _class_token_alone(block: nn.Module, tokens: Tensor, mask: None = None) -> Tensor:
    """Returns the block's output for the first token: (B, 1, D) from (B, T, D)."""
    if not block.is_shortened:
        return type(block).forward(block, tokens, mask)
    layout = _LAYOUTS[type(block).__name__]
    attended = _attend(tokens, block.get_submodule(layout.norm), block.get_submodule(layout.attention))
    token = tokens[:, :1] + _through(block, layout.after_attention, attended)
    return token + _through(block, layout.second_branch, token)


def _attend(tokens: Tensor, norm: Any, attention: Any) -> Tensor:
    """Returns what the first token's attention gives before the output projection, as (B, 1, D)."""
    (query_weight, query_bias), (key_weight, _), (value_weight, value_bias) = _projections(attention)
    width = attention.head_dim
    # The norm's scale and shift come later, so that no gradient flows back to all the tokens from frozen blocks.
    standard = F.layer_norm(tokens, norm.normalized_shape, eps=norm.eps)
    query = F.linear(standard[:, 0] * norm.weight + norm.bias, query_weight, query_bias).unflatten(1, (-1, width))
    # The shift and the keys' bias add the same to every token's score, which the softmax ignores.
    probe = torch.einsum("bhe,hed->bhd", query, key_weight.unflatten(0, (-1, width))) * norm.weight * width**-0.5
    mixed = (probe @ standard.mT).softmax(2) @ standard * norm.weight + norm.bias
    values = torch.einsum("bhd,hed->bhe", mixed, value_weight.unflatten(0, (-1, width))).flatten(1)
    if value_bias is not None:
        values = values + value_bias
    return values[:, None]


def _projections(attention: Any) -> list[tuple[Tensor, Any]]:
    """Returns the weight and the bias of the queries, the keys and the values."""
    if not hasattr(attention, "qkv"):
        return [(adapters.weight(part), part.bias) for part in (attention.q_proj, attention.k_proj, attention.v_proj)]
    biases = [None] * 3 if attention.qkv.bias is None else attention.qkv.bias.chunk(3)
    return list(zip(adapters.weight(attention.qkv).chunk(3), biases, strict=True))


def _through(block: nn.Module, names: Sequence[str], x: Tensor) -> Tensor:
    for name in names:
        x = block.get_submodule(name)(x)
    return x
