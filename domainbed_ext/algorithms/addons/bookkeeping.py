"""Former names, until their callers have switched."""

from typing import Any

from domainbed_ext.algorithms.addons.averages import adopt_average, average_of, averaged_weights, online_model
from domainbed_ext.algorithms.addons.wrapping import wrapped_step as training_step

__all__ = ["adopt_average", "average_of", "online_model", "training_step", "weights"]


def weights(algorithm: Any, averaged: bool) -> Any:
    return averaged_weights(algorithm)
