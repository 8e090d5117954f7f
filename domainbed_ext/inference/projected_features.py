"""A short form of each image's features, taken in the same pass as its class scores."""

import functools
from collections.abc import Callable
from contextlib import ExitStack

import numpy as np
import torch
from torch import Tensor, nn

from domainbed_ext.inference.shift import DIMENSIONS
from domainbed_ext.networks import Featurizer

Network = Callable[[Tensor], Tensor]


def appended(network: Network, model: nn.Module) -> Network:
    """The network, with DIMENSIONS further columns: its features at unit length, projected at random.

    A projection that was fitted to the reference would set those images apart from all others.
    """
    featurizers = [module for module in model.modules() if isinstance(module, Featurizer)]

    def with_features(images: Tensor) -> Tensor:
        found: list[Tensor] = []
        with ExitStack() as hooks:
            for featurizer in featurizers:
                hooks.enter_context(featurizer.register_forward_hook(lambda _, __, output: found.append(output)))
            scores = network(images)
        # An algorithm without a featurizer has its scores alone.
        features = torch.cat([own.flatten(1) for own in found if len(own) == len(scores)] or [scores], 1).float()
        projected = nn.functional.normalize(features) @ _projection(features.shape[1]).to(features.device)
        return torch.cat([scores, projected], 1)

    return with_features


def parted(both: Tensor) -> tuple[Tensor, np.ndarray]:
    """The scores, and the features."""
    return both[:, :-DIMENSIONS], both[:, -DIMENSIONS:].numpy()


@functools.cache
def _projection(width: int) -> Tensor:
    # Stored references depend on it, and NumPy keeps this generator's stream for good.
    return torch.from_numpy(np.random.RandomState(0).standard_normal((width, DIMENSIONS)) / DIMENSIONS**0.5).float()
