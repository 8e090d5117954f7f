"""Gives an algorithm a weight average, moves it, and lets the algorithm's own code predict with it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from domainbed_ext.algorithms.addons.state import refuse
from domainbed_ext.hparam import Hparams
from domainbed_ext.networks.averaging import WeightAverage, float_tensors
from domainbed_ext.networks.averaging.sma import UniformAverage
from domainbed_ext.networks.averaging.swad import DenseAverage


def attach_average(algorithm: Any, hparams: Hparams) -> None:
    """Sets `algorithm.average` to a copy of its `network` or, if it declares none, of all its weights."""
    if hparams["averaging"] == "none":
        return
    if "averaging" in algorithm.CANNOT_TAKE:
        refuse(algorithm, "averaging", algorithm.CANNOT_TAKE["averaging"])
    if getattr(algorithm, "average", None) is not None:
        refuse(algorithm, "averaging", "it has an attribute `average` of its own")
    state = algorithm._addon_state
    if not algorithm.declares_network():
        # Unlike `named_children`, this lists a module that is registered twice under both of its names.
        members = algorithm._modules | algorithm._parameters
        members = {name: member for name, member in members.items() if not getattr(member, "is_frozen_copy", False)}
        state.averaged_names = [name for name, member in members.items() if member is not None]
        if not float_tensors(online_model(algorithm)):
            refuse(algorithm, "averaging", "its constructor makes no parameter")
    algorithm.average = _make_average(online_model(algorithm), hparams)
    state.has_average = True


def _make_average(online: nn.Module, hparams: Hparams) -> WeightAverage:
    if hparams["averaging"] == "sma":
        return UniformAverage(online, hparams["sma_start"])
    if hparams["averaging"] == "swad":
        return DenseAverage(
            online,
            evaluations=hparams["swad_evaluations"],
            n_start=hparams["swad_n_start"],
            n_end=hparams["swad_n_end"],
            tolerance=hparams["swad_tolerance"],
        )
    return WeightAverage(online, hparams["ema_rate"], hparams["ema_warmup"])


def average_of(algorithm: Any) -> WeightAverage | None:
    """Returns the algorithm's weight average, or None if it has none."""
    return algorithm._modules.get("average") if algorithm._addon_state.has_average else None


def online_model(algorithm: Any) -> nn.Module:
    """Returns the part of the algorithm that the average is a copy of."""
    names = algorithm._addon_state.averaged_names
    if names is None:
        return algorithm.network
    model = nn.Module()
    for name in names:
        setattr(model, name, getattr(algorithm, name))
    return model


def move_average(algorithm: Any) -> None:
    """Moves the average, if there is one, towards the online weights."""
    average = average_of(algorithm)
    if average is None:
        return
    online = online_model(algorithm)
    if algorithm._addon_state.averaged_names is not None and _shapes(online) != _shapes(average.model):
        refuse(algorithm, "averaging", "its modules gain or resize tensors as it trains. Make them in the constructor")
    average.follow(online)


def _shapes(model: nn.Module) -> list[torch.Size]:
    return [tensor.shape for tensor in float_tensors(model)]


@contextmanager
def averaged_weights(algorithm: Any) -> Iterator[None]:
    """Swaps the averaged weights into the algorithm's own modules for the duration of the block.

    It does nothing inside a training step, or inside a block of `online_weights`.
    """
    state = algorithm._addon_state
    average = average_of(algorithm)
    if average is None or state.is_stepping or state.weights_are_chosen:
        yield
        return
    tensors = float_tensors(online_model(algorithm))
    online_data = [tensor.data for tensor in tensors]
    state.weights_are_chosen = True
    try:
        for tensor, averaged in zip(tensors, float_tensors(average.model), strict=True):
            tensor.data = averaged.data
        yield
    finally:
        state.weights_are_chosen = False
        for tensor, data in zip(tensors, online_data, strict=True):
            tensor.data = data


@contextmanager
def online_weights(algorithm: Any) -> Iterator[None]:
    """Keeps `predict` from swapping the averaged weights in for the duration of the block."""
    state = algorithm._addon_state
    were_chosen = state.weights_are_chosen
    state.weights_are_chosen = True
    try:
        yield
    finally:
        state.weights_are_chosen = were_chosen


@torch.no_grad()
def adopt_average(algorithm: Any) -> None:
    """Replaces the online weights with their average for good, so that `predict` can be traced."""
    average = average_of(algorithm)
    if average is None:
        return
    torch._foreach_copy_(float_tensors(online_model(algorithm)), float_tensors(average.model))
    algorithm.average = None
    algorithm._addon_state.has_average = False
