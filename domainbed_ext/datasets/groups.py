"""Keeps a group that several domains have, such as a patient seen at two sites, on one side of every split."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from domainbed_ext.datasets.index import Index
from domainbed_ext.datasets.splits import Split
from domainbed_ext.errors import UserError, counted
from domainbed_ext.utils.log import warn_once

_ADVICE = 'If each site numbers its own groups, set "groups_within_domains": true.'


def keep_groups_whole(index: Index, splits: Sequence[Split], targets: Sequence[int]) -> list[Split]:
    """Returns the splits with each shared group on one side.

    A group that a target has leaves the sources. A group that only sources share takes its side in the first of them.
    """
    groups_by_env = {
        env: domain.shared_groups for env, domain in enumerate(index.domains) if domain.shared_groups is not None
    }
    tested = trained = validated = np.zeros(0, int)
    for env in groups_by_env.keys() & set(targets):
        tested = _with_shared(tested, groups_by_env[env])
    new_splits = list(splits)
    for env, groups in groups_by_env.items():
        if env in targets:
            continue
        split = splits[env]
        untested = split.without(np.flatnonzero(np.isin(groups, tested)).tolist())
        to_validation = np.isin(groups[untested.inner], validated)
        to_training = np.isin(groups[untested.out], trained)
        inner = np.concatenate([untested.inner[~to_validation], untested.out[to_training]])
        out = np.concatenate([untested.out[~to_training], untested.inner[to_validation]])
        if not len(inner):
            raise UserError(
                f"All groups of {index.domains[env].name} are in a target too, or validate at another site, so it has "
                f"nothing to train on. {_ADVICE}"
            )
        trained = _with_shared(trained, groups[inner])
        validated = _with_shared(validated, groups[out])
        left_out = len(split.inner) + len(split.out) - len(inner) - len(out)
        new_splits[env] = replace(split, inner=inner, out=out, left_out=left_out)
    total_left_out = sum(split.left_out for split in new_splits)
    if total_left_out:
        warn_once(f"Left out {counted(total_left_out, 'source image')} whose group is in a target too. {_ADVICE}")
    return new_splits


def _with_shared(known: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Returns the known groups together with these, except for the -1 of groups that are not shared."""
    return np.union1d(known, groups[groups >= 0])
