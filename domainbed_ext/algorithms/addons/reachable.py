"""The earlier name of `walker.walk`."""

from domainbed_ext.algorithms.walker import walk as reachable

__all__ = ["reachable"]
