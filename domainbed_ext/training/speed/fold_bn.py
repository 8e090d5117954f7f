"""Folds frozen batch norm into the convolution before it, in timm's ResNets.

The folded weight is computed on each call, so gradients still reach the norm's scale and shift, and the
state dict is unchanged. It saves a pass over every feature map, forward and backward.
"""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn


class _FoldedConv(nn.Conv2d):
    # In a tuple, so that the norm does not become a submodule with a second name in the state dict.
    following: tuple[Any]

    def forward(self, x: Tensor) -> Tensor:
        (norm,) = self.following
        if norm.training:
            return super().forward(x)
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        return self._conv_forward(x, self.weight * scale[:, None, None, None], norm.bias - norm.running_mean * scale)


class _FoldedNorm(nn.BatchNorm2d):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) if self.training else x


def fold_batch_norm(network: Any) -> None:
    """Changes a network in place, so that it computes the same function with fewer passes over its feature maps."""
    # Max pooling commutes with the stem's ReLU. If it comes first, the ReLU sees only a quarter of the largest map.
    stem = type(getattr(network, "act1", None)), type(getattr(network, "maxpool", None))
    if type(network).__module__ == "timm.models.resnet" and stem == (nn.ReLU, nn.MaxPool2d):
        network.act1, network.maxpool = network.maxpool, network.act1
    for convolution, norm in list(_pairs(network)):
        convolution.__class__, norm.__class__ = _FoldedConv, _FoldedNorm
        convolution.following = (norm,)


def can_fold(network: nn.Module) -> bool:
    return any(_pairs(network))


def _pairs(network: nn.Module) -> Iterator[tuple[Any, Any]]:
    """Yields each convolution and the batch norm that can be folded into it."""
    for convolution, norm in _neighbours(network):
        if type(convolution) is nn.Conv2d and type(norm) is nn.BatchNorm2d and convolution.bias is None:
            yield convolution, norm


def _neighbours(network: nn.Module) -> Iterator[tuple[Any, Any]]:
    """Yields the pairs of layers where the forward pass is known to feed the first straight into the second."""
    for module in network.modules():
        if type(module).__module__ != "timm.models.resnet":
            continue
        for number in "123":
            yield getattr(module, f"conv{number}", None), getattr(module, f"bn{number}", None)
        shortcut = getattr(module, "downsample", None)
        if isinstance(shortcut, nn.Sequential) and len(shortcut) >= 2:
            yield shortcut[-2], shortcut[-1]
