"""Estimates the batch-norm statistics of averaged weights, which are not the mean of the models' statistics."""

import torch
from torch import nn

from domainbed_ext.algorithms import Algorithm
from domainbed_ext.algorithms.addons import bookkeeping
from domainbed_ext.training.setup import RunContext

# As in the code of SWAD's authors.
_SWAD_BATCHES = 500


@torch.no_grad()
def estimate_statistics(parts: RunContext, algorithm: Algorithm, batches: int) -> None:
    """Sets the statistics of the layers that are not frozen to their means over so many training batches."""
    live = [m for m in algorithm.train().modules() if isinstance(m, nn.modules.batchnorm._BatchNorm) and m.training]
    if not live:
        return
    algorithm.eval()
    momenta = [norm.momentum for norm in live]
    for norm in live:
        norm.train().reset_running_stats()
        norm.momentum = None
    for batch in parts.data.training_batches(parts.sources, parts.header.args.seed, range(batches)):
        algorithm.predict_online(parts.data.prepare(batch.inputs, batch.draws))
    for norm, momentum in zip(live, momenta, strict=True):
        norm.momentum = momentum
    algorithm.train()


def estimate_for_swad(parts: RunContext) -> None:
    """Gives SWAD's last average its own statistics."""
    with bookkeeping.weights(parts.algorithm, averaged=True):
        estimate_statistics(parts, parts.algorithm, min(_SWAD_BATCHES, parts.header.steps))
