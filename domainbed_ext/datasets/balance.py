"""Decides whether a user's classes are imbalanced, so that sampling and selection must weigh them equally."""

from collections.abc import Collection
from typing import Any

import numpy as np

from domainbed_ext.hparam import Hparam, Hparams, Space

OWN_DATA_SPACE: Space = {"class_balanced": Hparam("auto", choices=("auto", True, False))}
# Up to this ratio of the commonest class to the rarest, the classes count as balanced.
MOST_EVEN_RATIO = 3


def is_imbalanced(dataset: Any, test_envs: Collection[int]) -> bool:
    """Says whether a dataset is the user's own, and the classes of its pooled sources are imbalanced.

    All images of the sources count, whatever their split, so that all trials agree.
    """
    is_own_data = dataset.hparam_space().get("class_balanced") is OWN_DATA_SPACE["class_balanced"]
    if not is_own_data:
        return False
    labels = [domain.labels for env, domain in enumerate(dataset.index.domains) if env not in test_envs]
    if not labels:
        return False
    _, counts = np.unique(np.concatenate(labels), return_counts=True)
    return bool(counts.max() > MOST_EVEN_RATIO * counts.min())


def is_balanced(dataset: Any, test_envs: Collection[int], hparams: Hparams) -> bool:
    """Says whether a run draws each class of a source equally often."""
    if hparams["class_balanced"] == "auto":
        return is_imbalanced(dataset, test_envs)
    return bool(hparams["class_balanced"])
