"""The one loop that runs a model over images. Training, derived runs and every command that scores a model use it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from tqdm import tqdm

from domainbed_ext.algorithms import Algorithm
from domainbed_ext.training.checkpoint.snapshot import Snapshot

Inputs = TypeVar("Inputs")
_EMPTY = torch.empty(0)


class Output(NamedTuple):
    """What a model computes for one batch, with a row for each image. A part that is not needed stays empty."""

    scores: Tensor = _EMPTY
    features: Tensor = _EMPTY


class Scored(NamedTuple):
    """The class scores, features and labels of some images."""

    scores: Tensor
    features: Tensor
    labels: Tensor

    @classmethod
    def concatenate(cls, batches: Sequence["Scored"]) -> "Scored":
        """Joins the results of several batches."""
        if not batches:
            return cls(torch.empty(0, 0), torch.empty(0, 0), torch.empty(0))
        scores, features, labels = zip(*batches, strict=True)
        return cls(torch.cat(scores), torch.cat(features), torch.cat(labels))

    def on_host(self) -> "Scored":
        """Returns a copy on the CPU, with the scores and features in float64."""
        return Scored(self.scores.cpu().double(), self.features.cpu().double(), self.labels.cpu())


class Scorer:
    """Scores sets of images, each from the state that the algorithms had when the scorer was made.

    A `predict` may adapt to its input or draw random numbers. The state is restored after each set, so that one set
    affects neither another set nor training. A `predict` may also depend on the rest of its batch, so callers pass the
    images in a shuffled order.
    """

    def __init__(self, algorithms: Sequence[Algorithm], device: torch.device) -> None:
        self._snapshots = [Snapshot(algorithm, device) for algorithm in algorithms]

    def score(self, forward: Callable[[Inputs], Output], batches: Iterable[tuple[Inputs, Tensor]], bar: tqdm) -> Scored:
        """Returns the scores, features and labels of one set of images. It waits for the device once, at the end."""
        return Scored.concatenate(list(self.score_batches(forward, batches, bar))).on_host()

    @torch.no_grad()
    def score_batches(
        self, forward: Callable[[Inputs], Output], batches: Iterable[tuple[Inputs, Tensor]], bar: tqdm
    ) -> Iterator[Scored]:
        """Yields the results of one set of images batch by batch, on the device."""
        for inputs, labels in batches:
            output = forward(inputs)
            bar.update(len(labels))
            yield Scored(output.scores, output.features, labels)
        for snapshot in self._snapshots:
            snapshot.restore()
