"""The one evaluator: from batches to predictions, which the metrics then read."""

import statistics
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from tqdm import tqdm

from domainbed_ext.algorithms import BatchedAlgorithm
from domainbed_ext.runs import metrics
from domainbed_ext.runs.metrics import Predictions
from domainbed_ext.runs.records import IN, OUT, UNLABELED, Record, answers_key, pack_answers, score_key
from domainbed_ext.training.checkpoint.snapshot import Snapshot
from domainbed_ext.training.setup import RunContext
from domainbed_ext.training.speed import optimize
from domainbed_ext.utils.progress import progress

_CACHED_BATCH_SIZE = 32


class Pass(NamedTuple):
    """One split through one of the algorithm's two models."""

    env: int
    positions: np.ndarray
    split: str
    # The domain's number in the record's keys.
    number: int
    online: bool = False


@torch.no_grad()
def gather(
    predict: Callable[[Tensor], Tensor], batches: Iterable[tuple[Tensor, Tensor]], bar: tqdm
) -> tuple[Tensor, Tensor]:
    """All class scores, in float64, and labels, on the host. The device is waited for once, at the end."""
    scores, labels = [], []
    for x, y in batches:
        scores.append(predict(x))
        labels.append(y)
        bar.update(len(y))
    if not scores:
        return torch.empty(0, 0), torch.empty(0)
    return torch.cat(scores).cpu().double(), torch.cat(labels).cpu()


def passes(parts: RunContext) -> list[Pass]:
    """What a checkpoint scores."""
    algorithm, splits = parts.algorithm, parts.data.splits
    found = []
    for env, split in enumerate(splits):
        if parts.header.hparams["score_train_splits"] or env not in parts.sources:
            found.append(Pass(env, split.inner, IN, env))
        found.append(Pass(env, split.out, OUT, env))
        if algorithm.averages_weights and env in parts.sources:
            found.append(Pass(env, split.out, OUT, env, online=True))
    # DomainBed numbers these by their place among the targets.
    with_unlabeled = [env for env, split in enumerate(splits) if len(split.unlabeled)]
    return found + [Pass(env, splits[env].unlabeled, UNLABELED, place) for place, env in enumerate(with_unlabeled)]


def batch_size(parts: RunContext) -> int:
    size = optimize.evaluation_batch_size(parts.algorithm, parts.dataset.input_shape, parts.data.device)
    if parts.info.cached_prefix:  # no image is held, and what is left of the network is small
        size = max(size, _CACHED_BATCH_SIZE)
    if parts.path.activation_checkpointing and isinstance(parts.algorithm, BatchedAlgorithm):  # memory is short
        return min(size, parts.header.hparams["batch_size"] * parts.domains_per_step)
    return size


def validation_loss(parts: RunContext) -> float:
    """The mean over the source domains of the online model's cross-entropy."""
    work = [Pass(env, out, OUT, env, online=True) for env in parts.sources if len(out := parts.data.splits[env].out)]
    return statistics.fmean(float(cross_entropy(*found)) for _, found in _scores(parts, work, "Validating"))


def score(parts: RunContext, work: list[Pass], step: int) -> Record:
    """Every metric of every pass, under the record's keys."""
    record: Record = {}
    seed = (parts.header.args.seed, step) if parts.header.hparams.get("augment_validation") else None
    for item, (scores, labels) in _scores(parts, work, "Evaluating", seed):
        record |= as_record(parts, item, scores, labels)
    return record


def as_record(parts: RunContext, item: Pass, scores: Tensor, labels: Tensor) -> Record:
    """Returns every metric of one pass's class scores, under the record's keys."""
    predictions = Predictions(labels.numpy(), scores.softmax(1).numpy())
    values = metrics.score(predictions)
    record: Record = {score_key(item.number, item.split, name, item.online): value for name, value in values.items()}
    if item.split == IN and item.env not in parts.sources and len(labels):
        record[answers_key(item.env)] = pack_answers(predictions.correct)
    return record


def _scores(
    parts: RunContext, work: list[Pass], description: str, augment_seed: tuple[int, int] | None = None
) -> Iterator[tuple[Pass, tuple[Tensor, Tensor]]]:
    """Each pass starts from the trained state, so that the target's images reach neither training nor selection."""
    algorithm, size = parts.algorithm.eval(), batch_size(parts)
    snapshot = Snapshot(algorithm, parts.data.device)
    with progress(description, " images", total=sum(len(item.positions) for item in work)) as bar:
        for item in work:
            seed = augment_seed if item.env in parts.sources else None
            batches = parts.data.evaluation_batches(item.env, item.positions, size, seed)
            found = gather(algorithm.predict_online if item.online else algorithm.predict, batches, bar)
            snapshot.restore()
            yield item, found
    algorithm.train()
