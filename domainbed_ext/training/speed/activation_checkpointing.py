"""Saves memory by computing a backbone's activations again in the backward pass."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from domainbed_ext.networks.featurizer import Featurizer
from domainbed_ext.networks.frozen import preserving_statistics


def recompute_activations(featurizer: Featurizer) -> None:
    """Checkpoints each block on its own, so that the hooks on the stages around them still fire exactly once."""
    for name in featurizer.stage_names():
        stage = featurizer.network.get_submodule(name)
        has_blocks = isinstance(stage, nn.Sequential) and all(list(layer.children()) for layer in stage)
        for block in stage if has_blocks else [stage]:  # type: ignore[union-attr]
            # An activation on its own may work in place, and its input could not be used again.
            if list(block.parameters()):
                block.forward = functools.partial(_recomputed, block, block.forward)


def _recomputed(block: nn.Module, forward: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*inputs, **options)
    return checkpoint(
        forward,
        *inputs,
        use_reentrant=False,
        context_fn=lambda: (nullcontext(), preserving_statistics(block)),
        **options,
    )
