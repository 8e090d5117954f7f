"""Adapts a model to a stream of unlabelled images by T3A, and scores it while it adapts."""

from collections.abc import Iterable

import torch
from torch import Tensor
from tqdm import tqdm

from domainbed_ext.algorithms.derived import T3A
from domainbed_ext.errors import counted
from domainbed_ext.runs import selection
from domainbed_ext.runs.records import Record
from domainbed_ext.training import evaluator
from domainbed_ext.training.evaluator import Pass
from domainbed_ext.training.scorer import Output, Scored, Scorer
from domainbed_ext.training.setup import RunContext
from domainbed_ext.utils.progress import progress

# The paper's choices for the number of supports of each class, by the words that a run's lineage records.
SUPPORT_LIMITS: dict[str, int | None] = {counted(limit, "support"): limit for limit in (1, 5, 20, 50, 100)}
SUPPORT_LIMITS["all supports"] = None


@torch.no_grad()
def adapt(run: RunContext, t3a: T3A) -> tuple[Record, str]:
    """Sets the model's prototypes from the targets' test images.

    Returns:
        The metrics of each split when the model adapts to it from the start, and the chosen key of `SUPPORT_LIMITS`.
        The choice is the one that does best when each source's validation images stand in for a target.
    """
    t3a.eval().head()  # raises before the long work if there is no linear head
    passes = [one_pass for one_pass in evaluator.passes(run) if len(one_pass.positions)]
    streams: list[tuple[Pass, Scored]] = []
    with progress("Adapting", " images", total=sum(len(one_pass.positions) for one_pass in passes)) as bar:
        for one_pass in passes:
            batches = run.data.evaluation_batches(one_pass.env, one_pass.positions, evaluator.batch_size(run))
            streams.append((one_pass, score_unadapted(t3a, batches, run.data.device, bar)))

    validation = [stream for stream in streams if evaluator.is_source_validation(run, stream[0])]
    merits = {}
    for choice, limit in SUPPORT_LIMITS.items():
        merits[choice] = selection.source_merit(run.header, _metrics_while_adapting(run, t3a, validation, limit))
    best_choice = max(merits, key=merits.__getitem__)
    limit = SUPPORT_LIMITS[best_choice]

    supports = t3a.new_supports(limit)
    for one_pass, scored in streams:
        if evaluator.is_target_test(run, one_pass):
            supports.add(scored.features, scored.scores)
    t3a.prototypes = supports.prototypes.to(next(t3a.parameters()))
    return _metrics_while_adapting(run, t3a, streams, limit), best_choice


def score_unadapted(t3a: T3A, batches: Iterable[tuple[Tensor, Tensor]], device: torch.device, bar: tqdm) -> Scored:
    """Returns the scores and features that the trained model inside a T3A gives to normalised images."""
    member = t3a.members[0]

    def forward(x: Tensor) -> Output:
        return Output(features=member.extract_features(x), scores=member.predict(x))

    return Scorer([member], device).score(forward, batches, bar)


def _metrics_while_adapting(run: RunContext, t3a: T3A, streams: list[tuple[Pass, Scored]], limit: int | None) -> Record:
    record: Record = {}
    for one_pass, scored in streams:
        scores = t3a.classify_while_adapting(scored.features, scored.scores, limit)
        record |= evaluator.as_record(run, one_pass, scores, scored.labels)
    return record
