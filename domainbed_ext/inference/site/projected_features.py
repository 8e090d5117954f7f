"""A short form of each image's features, which is taken in the same pass as its class scores."""

import functools
import threading
from collections.abc import Callable
from contextlib import ExitStack

import numpy as np
import torch
from torch import Tensor, nn

from domainbed_ext.networks import Featurizer
from domainbed_ext.training.scorer import Output

DIMENSIONS = 64
STORED_DTYPE = np.dtype("<f2")
# The projection of this many features takes half a megabyte in an exported file.
_FOLDED_WIDTH = 2048


def with_projected_features(model: nn.Module, predict: Callable[[Tensor], Tensor], x: Tensor, fold: bool) -> Output:
    """Returns the scores of `predict`, and the features that the model's featurizers computed on the way.

    The features are scaled to unit length and projected at random to `DIMENSIONS` numbers. A projection that was
    fitted to the reference images would set those apart from all others. With `fold`, wide features such as an
    ensemble's are first cut into pieces, which are added up.
    """
    featurizer_outputs: list[Tensor] = []
    thread = threading.get_ident()

    def record(featurizer: nn.Module, inputs: object, output: Tensor) -> None:
        # A server's threads may share the model. And torch.export lists a module under each of its names, so that it
        # gets this hook twice.
        if threading.get_ident() == thread and not any(output is earlier for earlier in featurizer_outputs):
            featurizer_outputs.append(output)

    with ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, Featurizer):
                hooks.enter_context(module.register_forward_hook(record))
        scores = predict(x)

    per_image = [output.flatten(1) for output in featurizer_outputs if output.shape[0] == scores.shape[0]]
    # For an algorithm without a featurizer, the scores stand in for the features.
    features = (torch.cat(per_image, dim=1) if per_image else scores).float()
    if fold and features.shape[1] > _FOLDED_WIDTH:
        padded = nn.functional.pad(features, (0, -features.shape[1] % _FOLDED_WIDTH))
        features = padded.unflatten(1, (-1, _FOLDED_WIDTH)).sum(1)
    projection = _projection(features.shape[1]).to(features.device)
    return Output(scores, nn.functional.normalize(features) @ projection)


def pack(features: np.ndarray) -> bytes:
    """Returns projected features as a calibration stores them."""
    return features[:, :DIMENSIONS].astype(STORED_DTYPE).tobytes()


def unpack(packed: bytes) -> np.ndarray:
    """Returns stored features, with a row for each image."""
    return np.frombuffer(packed, STORED_DTYPE).reshape(-1, DIMENSIONS).astype(np.float32)


@functools.cache
def _projection(width: int) -> Tensor:
    # Stored references depend on this matrix, and NumPy guarantees that RandomState's stream never changes.
    matrix = np.random.RandomState(0).standard_normal((width, DIMENSIONS)) / DIMENSIONS**0.5
    return torch.from_numpy(matrix).float()
