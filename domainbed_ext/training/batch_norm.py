"""Estimates the batch-norm statistics of averaged weights, which are not the mean of the models' statistics."""

import torch
from torch import nn

from domainbed_ext.algorithms import Algorithm
from domainbed_ext.algorithms.addons import averages
from domainbed_ext.training.setup import RunContext

# As in the code of SWAD's authors.
_SWAD_BATCHES = 500


@torch.no_grad()
def estimate_statistics(context: RunContext, algorithm: Algorithm, batches: int) -> None:
    """Sets the statistics of the layers that are not frozen to their means over this many training batches."""
    # A frozen layer stays in evaluation mode when the algorithm trains.
    norms = [module for module in algorithm.train().modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)]
    live = [norm for norm in norms if norm.training]
    if not live:
        return
    algorithm.eval()
    momenta = [norm.momentum for norm in live]
    for norm in live:
        norm.train().reset_running_stats()
        # Without momentum, a layer keeps the plain mean of all batches.
        norm.momentum = None
    for batch in context.data.training_batches(context.sources, context.header.args.seed, range(batches)):
        algorithm.predict_online(context.data.prepare(batch.inputs, batch.draws))
    for norm, momentum in zip(live, momenta, strict=True):
        norm.momentum = momentum
    algorithm.train()


def estimate_for_swad(context: RunContext) -> None:
    """Gives SWAD's last average its own statistics."""
    with averages.averaged_weights(context.algorithm):
        estimate_statistics(context, context.algorithm, min(_SWAD_BATCHES, context.header.steps))
