"""A short form of each image's features, which is taken in the same pass as its class scores."""

import functools
from collections.abc import Callable
from contextlib import ExitStack

import numpy as np
import torch
from torch import Tensor, nn

from domainbed_ext.inference.site.shift import DIMENSIONS
from domainbed_ext.networks import Featurizer
from domainbed_ext.training.scorer import Output


def with_projected_features(model: nn.Module, predict: Callable[[Tensor], Tensor], x: Tensor) -> Output:
    """Returns the scores of `predict`, and the features that the model's featurizers computed on the way.

    The features are scaled to unit length and projected at random to `DIMENSIONS` numbers. A projection that was
    fitted to the reference images would set those apart from all others.
    """
    featurizer_outputs: list[Tensor] = []

    def record(featurizer: nn.Module, inputs: object, output: Tensor) -> None:
        featurizer_outputs.append(output)

    with ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, Featurizer):
                hooks.enter_context(module.register_forward_hook(record))
        scores = predict(x)

    per_image = [output.flatten(1) for output in featurizer_outputs if len(output) == len(scores)]
    # For an algorithm without a featurizer, the scores stand in for the features.
    features = torch.cat(per_image, dim=1) if per_image else scores
    projection = _projection(features.shape[1]).to(features.device)
    return Output(scores, nn.functional.normalize(features.float()) @ projection)


@functools.cache
def _projection(width: int) -> Tensor:
    # Stored references depend on this matrix, and NumPy guarantees that RandomState's stream never changes.
    matrix = np.random.RandomState(0).standard_normal((width, DIMENSIONS)) / DIMENSIONS**0.5
    return torch.from_numpy(matrix).float()
