"""Moves whole groups across a split, so that each class is on both sides where it can be.

Stored runs depend on the exact result, including the order in which ties are broken.
"""

from collections import defaultdict

import numpy as np


def stratify(is_held_out: np.ndarray, groups: np.ndarray, labels: np.ndarray, size: int) -> np.ndarray:
    """Returns which images are held out once groups have been moved. Nothing moves unless a class is on one side only.

    Args:
        is_held_out: Which images are held out now. They come shuffled, and ties go to the group that comes first.
        groups: Each image's group.
        labels: Each image's class.
        size: The number of images that should be held out.
    """
    one_sided = np.setxor1d(labels[is_held_out], labels[~is_held_out]).tolist()
    if not one_sided:
        return is_held_out
    sides = _Sides(is_held_out, groups, labels)
    has_moved = False
    # The class with the fewest groups has the least choice.
    for label in sorted(one_sided, key=lambda label: len(sides.groups_of[label])):
        if not sides.is_on_both(label):
            has_moved |= sides.spread(label)
    if has_moved:
        sides.approach(size)
    # If each class is one group, all would train, and nothing would validate.
    if not sides.held_out_images:
        return is_held_out
    return np.isin(groups, [group for group, held_out in sides.is_held_out.items() if held_out])


class _Sides:
    """Tracks which side each group is on."""

    def __init__(self, is_held_out: np.ndarray, groups: np.ndarray, labels: np.ndarray) -> None:
        self.is_held_out: dict[int, bool] = dict(zip(groups.tolist(), is_held_out.tolist(), strict=True))
        self.held_out_images = int(is_held_out.sum())
        self.group_sizes = np.bincount(groups).tolist()
        self.labels_of: dict[int, list[int]] = defaultdict(list)
        self.groups_of: dict[int, list[int]] = defaultdict(list)
        # The number of groups that have a class, by that class and by whether they are held out.
        self.group_counts: dict[tuple[int, bool], int] = defaultdict(int)
        for group, label in dict.fromkeys(zip(groups.tolist(), labels.tolist(), strict=True)):
            self.labels_of[group].append(label)
            self.groups_of[label].append(group)
            self.group_counts[label, self.is_held_out[group]] += 1

    def is_on_both(self, label: int) -> bool:
        return self.group_counts[label, False] > 0 and self.group_counts[label, True] > 0

    def spread(self, label: int) -> bool:
        """Moves one of a class's groups across, if need be in exchange for others. Returns whether it did."""
        if self._is_settled(label):
            return False
        # Groups that no class depends on come first, and small ones before large ones.
        candidates = sorted(
            self.groups_of[label], key=lambda group: (bool(self._dependent_labels(group)), self.group_sizes[group])
        )
        for group in candidates:
            dependent_labels = self._dependent_labels(group)
            self._move(group)
            exchanged = self._refill(dependent_labels)
            if all(map(self._is_settled, dependent_labels)):
                return True
            for moved in [group, *exchanged]:
                self._move(moved)
        return False

    def approach(self, size: int) -> None:
        """Moves groups that no class depends on, wherever that brings the held-out side nearer to `size`."""
        for group in self.is_held_out:
            is_nearer = abs(self._size_after_moving(group) - size) < abs(self.held_out_images - size)
            if is_nearer and not self._dependent_labels(group):
                self._move(group)

    def _refill(self, labels: list[int]) -> list[int]:
        """Moves the smallest free group of each of these classes that is on one side only, and returns those groups."""
        moved = []
        for label in labels:
            if self.is_on_both(label):
                continue
            free_groups = [group for group in self.groups_of[label] if not self._dependent_labels(group)]
            if free_groups:
                smallest = min(free_groups, key=lambda group: self.group_sizes[group])
                self._move(smallest)
                moved.append(smallest)
        return moved

    def _is_settled(self, label: int) -> bool:
        """Says whether a class is on both sides or, if it is in one group alone, trains."""
        if len(self.groups_of[label]) == 1:
            return self.group_counts[label, False] > 0
        return self.is_on_both(label)

    def _dependent_labels(self, group: int) -> list[int]:
        """Returns the group's classes that have no other group on its side."""
        return [label for label in self.labels_of[group] if self.group_counts[label, self.is_held_out[group]] == 1]

    def _size_after_moving(self, group: int) -> int:
        if self.is_held_out[group]:
            return self.held_out_images - self.group_sizes[group]
        return self.held_out_images + self.group_sizes[group]

    def _move(self, group: int) -> None:
        was_held_out = self.is_held_out[group]
        for label in self.labels_of[group]:
            self.group_counts[label, was_held_out] -= 1
            self.group_counts[label, not was_held_out] += 1
        self.held_out_images = self._size_after_moving(group)
        self.is_held_out[group] = not was_held_out
