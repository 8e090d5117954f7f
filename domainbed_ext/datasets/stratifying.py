"""Moves whole groups across a split, so that each class is on both sides where it can be."""

from collections import defaultdict

import numpy as np


def mended(first: np.ndarray, groups: np.ndarray, labels: np.ndarray, size: int) -> np.ndarray:
    """`first` says which images are on the side that should have `size`. It stays as it is unless a class is one-sided.

    The images come shuffled, and ties go to the group that comes first.
    """
    one_sided = np.setxor1d(labels[first], labels[~first]).tolist()
    if not one_sided:
        return first
    sides = _Sides(first, groups, labels)
    moved = False
    # The class with the fewest groups has the least choice.
    for label in sorted(one_sided, key=lambda label: len(sides.groups_of[label])):
        if 0 in sides.counts[label]:
            moved |= sides.spread(label)
    if moved:
        sides.approach(size)
    # Where each class is one group, all would train, and nothing validate.
    return np.isin(groups, [group for group, side in sides.side.items() if side]) if sides.size else first


class _Sides:
    def __init__(self, first: np.ndarray, groups: np.ndarray, labels: np.ndarray) -> None:
        self.side: dict[int, bool] = dict(zip(groups.tolist(), first.tolist(), strict=True))
        self.sizes, self.size = np.bincount(groups).tolist(), int(first.sum())
        self.labels_of: dict[int, list[int]] = defaultdict(list)
        self.groups_of: dict[int, list[int]] = defaultdict(list)
        # Of each class, its groups on the other side and on the first.
        self.counts: dict[int, list[int]] = defaultdict(lambda: [0, 0])
        for group, label in dict.fromkeys(zip(groups.tolist(), labels.tolist(), strict=True)):
            self.labels_of[group].append(label)
            self.groups_of[label].append(group)
            self.counts[label][self.side[group]] += 1

    def spread(self, label: int) -> bool:
        """Moves one of the class's groups across, if need be in exchange for others."""
        if len(self.groups_of[label]) == 1 and self.counts[label][0]:
            return False
        for group in sorted(self.groups_of[label], key=lambda g: (bool(self._needing(g)), self.sizes[g])):
            needing, moves = self._needing(group), [group]
            self._move(group)
            for other in needing:
                if 0 in self.counts[other] and (free := [g for g in self.groups_of[other] if not self._needing(g)]):
                    moves.append(min(free, key=self.sizes.__getitem__))
                    self._move(moves[-1])
            # A class that is in one group alone had better train.
            if all(self.counts[o][0] and (self.counts[o][1] or len(self.groups_of[o]) == 1) for o in needing):
                return True
            for undone in moves:
                self._move(undone)
        return False

    def approach(self, size: int) -> None:
        for group, side in self.side.items():
            after = self.size + self.sizes[group] * (-1 if side else 1)
            if abs(after - size) < abs(self.size - size) and not self._needing(group):
                self._move(group)

    def _needing(self, group: int) -> list[int]:
        """The classes that have no other group on its side."""
        return [label for label in self.labels_of[group] if self.counts[label][self.side[group]] == 1]

    def _move(self, group: int) -> None:
        side = self.side[group]
        for label in self.labels_of[group]:
            self.counts[label][side] -= 1
            self.counts[label][not side] += 1
        self.side[group], self.size = not side, self.size + self.sizes[group] * (-1 if side else 1)
