"""Scores a run's splits at a checkpoint, and turns the scores into the metrics of its record."""

import statistics
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from torch import Tensor
from torch.nn.functional import cross_entropy

from domainbed_ext.algorithms import BatchedAlgorithm
from domainbed_ext.runs import metrics
from domainbed_ext.runs.metrics import Predictions
from domainbed_ext.runs.records import IN, OUT, UNLABELED, Record, answers_key, pack_answers, score_key
from domainbed_ext.training.scorer import Output, Scored, Scorer
from domainbed_ext.training.setup import RunContext
from domainbed_ext.training.speed import optimize
from domainbed_ext.utils.progress import progress

_CACHED_BATCH_SIZE = 32


class Pass(NamedTuple):
    """One split of one domain, scored by the weights that predict or, if `online`, by those that are being trained."""

    env: int
    positions: np.ndarray
    split: str
    # The domain's number in the record's keys.
    number: int
    online: bool = False


def passes(run: RunContext) -> list[Pass]:
    """Returns the passes that a checkpoint scores."""
    splits = run.data.splits
    result = []
    for env, split in enumerate(splits):
        is_source = env in run.sources
        if run.header.hparams["score_train_splits"] or not is_source:
            result.append(Pass(env, split.inner, IN, env))
        result.append(Pass(env, split.out, OUT, env))
        if run.algorithm.averages_weights and is_source:
            result.append(Pass(env, split.out, OUT, env, online=True))
    # DomainBed numbers the unlabeled splits by their place among the targets.
    envs_with_unlabeled = [env for env, split in enumerate(splits) if len(split.unlabeled)]
    for number, env in enumerate(envs_with_unlabeled):
        result.append(Pass(env, splits[env].unlabeled, UNLABELED, number))
    return result


def is_source_validation(run: RunContext, one_pass: Pass) -> bool:
    """Says whether a pass scores the validation images of a source domain."""
    return one_pass.split == OUT and one_pass.env in run.sources


def is_target_test(run: RunContext, one_pass: Pass) -> bool:
    """Says whether a pass scores the test images of a target domain."""
    return one_pass.split == IN and one_pass.env not in run.sources


def batch_size(run: RunContext) -> int:
    """Returns the number of images that are scored at once."""
    size = optimize.evaluation_batch_size(run.algorithm, run.dataset.input_shape, run.data.device)
    if run.info.cached_prefix:
        # Cached features are small, and so is the rest of the network.
        size = max(size, _CACHED_BATCH_SIZE)
    if run.speed.activation_checkpointing and isinstance(run.algorithm, BatchedAlgorithm):
        # Memory is short, so a batch is no larger than in training.
        size = min(size, run.header.hparams["batch_size"] * run.domains_per_step)
    return size


def validation_loss(run: RunContext) -> float:
    """Returns the online weights' cross-entropy on the validation images, averaged over the source domains."""
    validation_passes = []
    for env in run.sources:
        positions = run.data.splits[env].out
        if len(positions):
            validation_passes.append(Pass(env, positions, OUT, env, online=True))
    results = score_passes(run, validation_passes, "Validating")
    return statistics.fmean(float(cross_entropy(scored.scores, scored.labels)) for _, scored in results)


def score(run: RunContext, chosen_passes: list[Pass], step: int) -> Record:
    """Returns every metric of every pass under the record's keys, and the classes that validation never predicts."""
    augment_seed = (run.header.args.seed, step) if run.header.hparams.get("augment_validation") else None
    return summarise(run, score_passes(run, chosen_passes, augment_seed=augment_seed))


def summarise(run: RunContext, results: Iterator[tuple[Pass, Scored]]) -> Record:
    """Returns what `score` does, for passes that have been scored."""
    record: Record = {}
    labelled, predicted = set(), set()
    for one_pass, scored in results:
        record |= as_record(run, one_pass, scored.scores, scored.labels)
        if is_source_validation(run, one_pass) and not one_pass.online and len(scored.labels):
            labelled.update(scored.labels.tolist())
            predicted.update(scored.scores.argmax(1).tolist())
    record["never_predicted"] = [run.dataset.class_names[label] for label in sorted(labelled - predicted)]
    return record


def as_record(run: RunContext, one_pass: Pass, scores: Tensor, labels: Tensor) -> Record:
    """Returns every metric of one pass's class scores, under the record's keys."""
    predictions = Predictions(labels.numpy(), scores.softmax(1).numpy())
    record: Record = {}
    for name, value in metrics.score(predictions).items():
        record[score_key(one_pass.number, one_pass.split, name, one_pass.online)] = value
    if is_target_test(run, one_pass) and len(labels):
        record[answers_key(one_pass.env)] = pack_answers(predictions.correct)
    return record


def score_passes(
    run: RunContext,
    chosen_passes: list[Pass],
    description: str = "Evaluating",
    augment_seed: tuple[int, int] | None = None,
) -> Iterator[tuple[Pass, Scored]]:
    """Yields each pass with its scores. With `augment_seed`, the sources' images are augmented."""
    algorithm = run.algorithm.eval()
    size = batch_size(run)
    scorer = Scorer([algorithm], run.data.device)

    def predict(x: Tensor) -> Output:
        return Output(algorithm.predict(x))

    def predict_online(x: Tensor) -> Output:
        return Output(algorithm.predict_online(x))

    total = sum(len(one_pass.positions) for one_pass in chosen_passes)
    with progress(description, " images", total=total) as bar:
        for one_pass in chosen_passes:
            seed = augment_seed if one_pass.env in run.sources else None
            batches = run.data.evaluation_batches(one_pass.env, one_pass.positions, size, seed)
            yield one_pass, scorer.score(predict_online if one_pass.online else predict, batches, bar)
    algorithm.train()
