"""Finds the featurizers and the heads of any algorithm."""

from typing import Any

from torch import Tensor, nn

from domainbed_ext.networks import Featurizer


def trained_featurizers(algorithm: Any) -> list[Featurizer]:
    """Returns the featurizers of the network that trains, which leaves out those of a teacher or an average."""
    modules = _trained_module(algorithm).modules()
    return [module for module in modules if isinstance(module, Featurizer) and not module.is_frozen_copy]


def feature_parameters(algorithm: Any) -> set[Tensor]:
    """Returns the featurizers' trainable parameters or, if they have none, those of the whole network."""
    parameters: set[Tensor] = set()
    for featurizer in trained_featurizers(algorithm):
        parameters.update(parameter for parameter in featurizer.parameters() if parameter.requires_grad)
    return parameters or set(_trained_module(algorithm).parameters())


def linear_heads(algorithm: Any) -> list[nn.Linear]:
    """Returns every layer that maps features straight to class scores, including those of an average or a teacher.

    The list is empty unless the algorithm trains exactly one featurizer.
    """
    featurizers = trained_featurizers(algorithm)
    if len(featurizers) != 1:
        return []
    head_shape = (len(algorithm.class_names), featurizers[0].n_outputs)
    inside_featurizers: set[nn.Module] = set()
    for module in algorithm.modules():
        if isinstance(module, Featurizer):
            inside_featurizers.update(module.modules())
    layers = [module for module in algorithm.modules() if isinstance(module, nn.Linear)]
    return [layer for layer in layers if layer.weight.shape == head_shape and layer not in inside_featurizers]


def _trained_module(algorithm: Any) -> nn.Module:
    for name in ("network", "featurizer"):
        if name in algorithm._modules:
            return algorithm._modules[name]
    return algorithm
