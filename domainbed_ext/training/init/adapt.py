"""Adapts a model to a stream of unlabelled images by T3A, and scores it as it goes."""

from typing import NamedTuple

import torch
from torch import Tensor

from domainbed_ext.algorithms import Algorithm
from domainbed_ext.algorithms.addons import catalog
from domainbed_ext.algorithms.derived import T3A, Soup, Supports
from domainbed_ext.errors import UserError, counted
from domainbed_ext.runs import selection
from domainbed_ext.runs.records import IN, OUT, Record
from domainbed_ext.training import evaluator
from domainbed_ext.training.evaluator import Pass
from domainbed_ext.training.setup import RunContext
from domainbed_ext.utils.progress import progress

# The paper's choices for the number of supports of each class. None keeps all.
_LIMITS = (1, 5, 20, 50, 100, None)


class _Stream(NamedTuple):
    """One split's images, in its own shuffled order, as the model sees them before it adapts."""

    item: Pass
    features: Tensor
    scores: Tensor
    labels: Tensor


@torch.no_grad()
def adapt(parts: RunContext, adapted: T3A) -> Record:
    """Sets the model's prototypes, and returns the scores of each split when it is adapted to from the start.

    The number of supports is that which does best when each source's validation images stand for a target.
    """
    member = adapted.members[0].eval()
    weight, bias = _head(member)
    streams = [_stream(parts, member, item) for item in evaluator.passes(parts) if len(item.positions)]

    def scored(some: list[_Stream], limit: int | None) -> Record:
        record: Record = {}
        for item, features, scores, labels in some:
            batch_size = adapted.hparams["t3a_batch_size"] or len(labels)
            adapted_scores = Supports(weight, bias, limit).classify(features, scores, batch_size)
            record |= evaluator.as_record(parts, item, adapted_scores, labels)
        return record

    validation = [stream for stream in streams if stream.item.split == OUT and stream.item.env in parts.sources]
    limit = max(_LIMITS, key=lambda limit: selection.source_merit(parts.header, scored(validation, limit)))
    assert parts.info.lineage is not None
    parts.info.lineage.choice = counted(limit, "support") if limit else "all supports"

    supports = Supports(weight, bias, limit)
    for stream in streams:
        if stream.item.split == IN and stream.item.env not in parts.sources:
            supports.add(stream.features, stream.scores)
    adapted.prototypes = supports.prototypes.to(next(member.parameters()))
    return scored(streams, limit)


def _head(member: Algorithm) -> tuple[Tensor, Tensor]:
    """Returns the weight and bias of the mean of the heads, of which VAUE and CMCL have several."""
    trained = member.members[0] if isinstance(member, Soup) else member
    if not (heads := catalog.linear_heads(trained)):
        raise UserError(f"T3A needs a linear head, and {type(trained).__name__} has none here.")
    weight = torch.stack([head.weight for head in heads]).mean(0)
    bias = torch.stack([h.weight.new_zeros(len(weight)) if h.bias is None else h.bias for h in heads]).mean(0)
    return weight.cpu().double(), bias.cpu().double()


def _stream(parts: RunContext, member: Algorithm, item: Pass) -> _Stream:
    batches = parts.data.evaluation_batches(item.env, item.positions, evaluator.batch_size(parts))
    with progress("Adapting", " images", total=len(item.positions)) as bar:
        both, labels = evaluator.gather(
            lambda x: torch.cat([member.extract_features(x), member.predict(x)], 1), batches, bar
        )
    classes = parts.dataset.num_classes
    return _Stream(item, both[:, :-classes], both[:, -classes:], labels)
