"""Averages of a model's weights over training: exponential, uniform (SMA) and dense (SWAD)."""

from domainbed_ext.networks.averaging.ema import WeightAverage, float_tensors, move_towards

__all__ = ["WeightAverage", "float_tensors", "move_towards"]
