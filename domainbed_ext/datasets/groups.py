"""Groups that several domains have, such as a patient seen at two sites. Each stays on one side of every split."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from domainbed_ext.datasets.index import Index
from domainbed_ext.datasets.splits import Split
from domainbed_ext.errors import UserError, counted
from domainbed_ext.utils.log import warn_once

_ADVICE = 'If each site numbers its own groups, set "groups_within_domains": true.'


def kept_whole(index: Index, splits: Sequence[Split], targets: Sequence[int]) -> list[Split]:
    """A group that a target has leaves the sources. One that only sources share takes its side in the first of them."""
    shared = [domain.shared_groups for domain in index.domains]
    if all(own is None for own in shared):
        return list(splits)
    count = 1 + max(int(own.max()) for own in shared if own is not None)
    # One more, which the number -1 of a group that is not shared refers to.
    tested, trained, validated = np.zeros((3, count + 1), bool)
    for env in targets:
        if (own := shared[env]) is not None:
            tested[own[own >= 0]] = True
    found = list(splits)
    for env, (own, split) in enumerate(zip(shared, splits, strict=True)):
        if own is None or env in targets:
            continue
        inner, out = (part[~tested[own[part]]] for part in (split.inner, split.out))
        left_out = len(split.inner) + len(split.out) - len(inner) - len(out)
        leaves_inner, leaves_out = validated[own[inner]], trained[own[out]]
        inner, out = np.r_[inner[~leaves_inner], out[leaves_out]], np.r_[out[~leaves_out], inner[leaves_inner]]
        if not len(inner):
            raise UserError(
                f"All groups of {index.domains[env].name} are in a target too, or validate at another site, so it has "
                f"nothing to train on. {_ADVICE}"
            )
        trained[own[inner]], validated[own[out]] = True, True
        trained[-1] = validated[-1] = False
        found[env] = replace(split, inner=inner, out=out, left_out=left_out)
    if total := sum(split.left_out for split in found):
        warn_once(f"Left out {counted(total, 'source image')} whose group is in a target too. {_ADVICE}")
    return found
