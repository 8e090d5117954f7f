"""A grid holds a list of values for each of some hyperparameters. Its points are all their combinations."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

from domainbed_ext.hparam import Hparams

Grid = dict[str, list[Any]]


def size(grid: Grid) -> int:
    return math.prod(map(len, grid.values()))


def points(grid: Grid) -> Iterator[Hparams]:
    """Yields the points, in an order that does not depend on the order of the names."""
    names = sorted(grid)
    for values in itertools.product(*(grid[name] for name in names)):
        yield dict(zip(names, values, strict=True))


def first_point(grid: Grid) -> Hparams:
    return {name: values[0] for name, values in grid.items()}


def number_of(point: Hparams, grid: Grid) -> int:
    """Returns the place of a point among `points`."""
    number = 0
    for name in sorted(grid):
        number = number * len(grid[name]) + grid[name].index(point[name])
    return number


def covers(grid: Grid, other: Grid) -> bool:
    """Says whether every point of the other grid is one of this grid's."""
    return grid.keys() == other.keys() and all(value in grid[name] for name in other for value in other[name])
