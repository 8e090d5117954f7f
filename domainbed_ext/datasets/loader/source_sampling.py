"""Chooses the source domains that a step sees, under `domains_per_batch`.

The N sources, in their order, are cut into K groups of N / K, and a step takes one source from each. An algorithm
sees K domains, so its heads and pairs belong to the groups. A source that lies on a cut is in two groups.
"""

import numpy as np


def per_step(sources: int, wanted: int) -> int:
    """Returns how many of the sources a step sees. A `wanted` of 0 means all of them."""
    return min(sources, wanted or sources)


def sample(random: np.random.Generator, sources: int, count: int) -> np.ndarray:
    """Returns `count` different places among the sources. Each is taken with the probability count / sources."""
    groups = np.arange(count)
    # Evenly spaced points give the sources on the cuts their share, and never give one twice.
    places = (groups * sources + random.integers(sources)) // count
    first = np.ceil(groups * sources / count).astype(int)
    end = (groups + 1) * sources // count
    # Among those that lie wholly in a group the choice is free, so that all pairs of them meet.
    free = first + (random.random(count) * (end - first)).astype(int)
    return np.where((first <= places) & (places < end), free, places)
