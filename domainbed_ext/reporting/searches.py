"""Finds the samples of a search. Random searches that differ only in their ranges never share a cell."""

import copy
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec

from domainbed_ext.runs.run import Run
from domainbed_ext.sweeping.jobs import Job
from domainbed_ext.sweeping.planning.plans import PlannedRow

LATEST = "the latest search"


class _SearchLaunch(NamedTuple):
    # When the search was last launched, or 0 if no plan records it.
    time: float
    digest: str


def planned_samples(row: PlannedRow, jobs: Sequence[Job], runs: Mapping[str, Run]) -> list[Run]:
    """Returns the runs of a row whose samples only its plans know: a grid, or the control of a random search.

    For any other row there are none. `jobs` has those of the latest launch first. The runs are copies, numbered as the
    row's samples and with the values that differ marked as drawn, since the same run may stand in other rows too.
    """
    if all(job.point is None for job in jobs):
        return []
    samples: dict[str, Run] = {}
    for job in jobs:
        if job.folder in runs and job.folder not in samples:
            run = samples[job.folder] = copy.copy(runs[job.folder])
            run.sample, run.point = row.sample_of(job), job.point or {}
    settings = [run.setting for run in samples.values()]
    differing = {name for setting in settings for name in setting.differences(settings[0])}
    for run in samples.values():
        drawn = frozenset(differing.union(row.grid) & run.setting.values.keys())
        run.setting = msgspec.structs.replace(run.setting, chosen=run.setting.chosen - drawn, drawn=drawn)
    return list(samples.values())


def split_by_search(runs: Sequence[Run]) -> list[list[Run]]:
    """Splits a row's runs by the search that sampled them. The runs of the default hyperparameters are in each part."""
    defaults = [run for run in runs if not run.header.args.hparams_seed]
    sampled = [run for run in runs if run.header.args.hparams_seed]
    planned_searches = {digest for run in sampled for digest in run.searches}
    if len(planned_searches) < 2 and not _has_conflicting_samples(sampled):
        return [list(runs)]

    by_search = defaultdict(list)
    for run in sampled:
        for digest in _search_digests(run):
            by_search[digest].append(run)
    return [defaults + search for search in by_search.values()]


def search_name(runs: Sequence[Run], all_rows: Sequence[Sequence[Run]]) -> str | None:
    """Returns a name for a row's search if another row differs from it in nothing else, and otherwise None."""
    similar_rows = [other for other in all_rows if other is not runs and other[-1].setting.same_row(runs[-1].setting)]
    other_searches = [search for search in map(_latest_search, similar_rows) if search]
    search = _latest_search(runs) if other_searches else None
    if search is None:
        return None
    return LATEST if search.time and search > max(other_searches) else f"search {search.digest}"


def _search_digests(run: Run) -> list[str]:
    """Returns the digests of the searches that a run is in. Without a plan, the code that sampled it stands in."""
    if run.searches:
        return list(run.searches)
    code_version = run.header.plugin_code.digest or run.header.info.package_version
    return [code_version[:7]]


def _latest_search(runs: Sequence[Run]) -> _SearchLaunch | None:
    """Returns the latest search that all of a row's sampled runs are in."""
    sampled = [run for run in runs if run.header.args.hparams_seed]
    if not sampled:
        return None
    shared_digests = set.intersection(*(set(_search_digests(run)) for run in sampled))
    launches = [_SearchLaunch(max(run.searches.get(digest, 0) for run in sampled), digest) for digest in shared_digests]
    return max(launches, default=None)


def _has_conflicting_samples(sampled: Sequence[Run]) -> bool:
    """Says whether two runs of the same trial and sample have different values."""
    firsts: dict[tuple[int, int], Run] = {}
    for run in sampled:
        first = firsts.setdefault((run.header.args.trial_seed, run.header.args.hparams_seed), run)
        if first.setting.differences(run.setting):
            return True
    return False
