"""Tells apart random searches that differ only in their ranges, so that their samples never share a cell."""

from collections import defaultdict
from collections.abc import Sequence

from domainbed_ext.runs.run import Run

LATEST = "the latest search"


def split(runs: Sequence[Run]) -> list[list[Run]]:
    """One row's runs by search. The runs of the default hyperparameters are in each."""
    sampled = [run for run in runs if run.header.args.hparams_seed]
    if len({digest for run in sampled for digest in run.searches}) < 2 and not _disagree(sampled):
        return [list(runs)]
    found = defaultdict(list)
    for run in sampled:
        for digest in _digests(run):
            found[digest].append(run)
    return [[run for run in runs if not run.header.args.hparams_seed] + own for own in found.values()]


def name_of(runs: Sequence[Run], groups: Sequence[Sequence[Run]]) -> str | None:
    """Which search this row shows, where another row differs from it in nothing else."""
    alike = [other for other in groups if other is not runs and other[-1].setting.same_row(runs[-1].setting)]
    others = list(filter(None, map(_latest, alike)))
    if not others or (own := _latest(runs)) is None:
        return None
    return LATEST if own[0] and own > max(others) else f"search {own[1]}"


def _digests(run: Run) -> list[str]:
    """Where no plan names the search, the code that sampled it stands in."""
    info = run.header.info
    return list(run.searches) or [(run.header.plugin_code.digest or (info.package_version if info else "unknown"))[:7]]


def _latest(runs: Sequence[Run]) -> tuple[float, str] | None:
    """The time and the digest of the search that all these are in."""
    sampled = [run for run in runs if run.header.args.hparams_seed]
    shared = set.intersection(*(set(_digests(run)) for run in sampled)) if sampled else set()
    return max(((max(run.searches.get(digest, 0) for run in sampled), digest) for digest in shared), default=None)


def _disagree(sampled: Sequence[Run]) -> bool:
    """Whether one sample of one trial has two sets of values."""
    first: dict[tuple[int, int], Run] = {}
    return any(
        first.setdefault((run.header.args.trial_seed, run.header.args.hparams_seed), run).setting.differences(
            run.setting
        )
        for run in sampled
    )
