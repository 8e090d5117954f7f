"""The accuracies of a checkpoint's record."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from domainbed_ext.algorithms import BatchedAlgorithm
from domainbed_ext.progress import progress
from domainbed_ext.training import tuning
from domainbed_ext.training.setup import Run


@torch.no_grad()
def accuracy(predict: Callable[[Tensor], Tensor], batches: Iterable[tuple[Tensor, Tensor]]) -> float | None:
    """None for no images, and NaN if any score is NaN."""
    correct, total = [], 0
    for x, y in batches:
        scores = predict(x)
        correct.append((scores.argmax(1) == y).sum().double().masked_fill(scores.isnan().any(), torch.nan))
        total += len(y)
    return torch.stack(correct).sum().item() / total if total else None


def score_splits(run: Run, step: int) -> dict[str, float | None]:
    algorithm, data, hparams = run.algorithm, run.data, run.header.hparams
    work = []
    for env, split in enumerate(data.splits):
        if hparams["score_train_splits"] or env not in run.sources:
            work.append((f"env{env}_in_acc", algorithm.predict, env, split.inner))
        work.append((f"env{env}_out_acc", algorithm.predict, env, split.out))
        if isinstance(algorithm, BatchedAlgorithm) and algorithm.average is not None and env in run.sources:
            work.append((f"online_env{env}_out_acc", algorithm.network, env, split.out))
    # DomainBed numbers these by their place among the targets.
    with_unlabeled = [env for env, split in enumerate(data.splits) if len(split.unlabeled)]
    for place, env in enumerate(with_unlabeled):
        work.append((f"env{place}_uda_acc", algorithm.predict, env, data.splits[env].unlabeled))

    size = tuning.evaluation_batch_size(algorithm, run.dataset.input_shape, data.device)
    if run.path.activation_checkpointing and isinstance(algorithm, BatchedAlgorithm):  # memory is short
        size = min(size, hparams["batch_size"] * len(run.sources))
    scores = {}
    algorithm.eval()
    with progress("Evaluating", " images", total=sum(len(item[-1]) for item in work)) as bar:

        def counted(batches: Iterable[tuple[Tensor, Tensor]]) -> Iterable[tuple[Tensor, Tensor]]:
            for x, y in batches:
                yield x, y
                bar.update(len(y))

        for key, predict, env, positions in work:
            augmented = hparams.get("augment_validation") and env in run.sources
            seed = (run.header.args.seed, step) if augmented else None
            scores[key] = accuracy(predict, counted(data.evaluation_batches(env, positions, size, seed)))
    algorithm.train()
    return scores
