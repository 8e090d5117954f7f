"""Groups runs by their data, and then into the rows of a table."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from domainbed_ext.reporting import searches
from domainbed_ext.reporting.load import LeftOut, Problem
from domainbed_ext.runs.identity import DataFingerprints
from domainbed_ext.runs.run import Run

# A table starts with the baselines and ends with this package's two methods. All others stand between them.
_PLACES = {"ERM": 0, "CORAL": 1, "CMCL": 3, "VAUE": 3}
_PLACE_OF_OTHERS = 2


def group_by_data(runs: Iterable[Run]) -> list[list[Run]]:
    """Groups runs by data fingerprint. A run with a partial one joins a group only if exactly one matches."""
    by_fingerprint = defaultdict(list)
    for run in runs:
        by_fingerprint[run.header.identity.data].append(run)
    fullest_first = sorted(by_fingerprint, key=lambda data: (not data.content, not data.sizes, str(data)))

    groups: dict[DataFingerprints, list[Run]] = {}
    for data in fullest_first:
        matches = [other for other in groups if other.same(data)]
        key = matches[0] if len(matches) == 1 else data
        groups.setdefault(key, []).extend(by_fingerprint[data])
    return list(groups.values())


def group_into_rows(runs: Iterable[Run]) -> list[list[Run]]:
    """Returns the runs of each row, in the table's order. A row's runs differ only in what a random search drew.

    A run of the default hyperparameters is sample 0 of every search that agrees with it, so it can be in several rows.
    """
    finished_first = sorted(runs, key=lambda run: not run.finished)
    default_groups = _group_by_setting([run for run in finished_first if not run.header.args.hparams_seed])
    sampled_groups = _group_by_setting([run for run in finished_first if run.header.args.hparams_seed])

    rows, joined = [], set()
    for defaults in default_groups:
        for sampled in sampled_groups:
            if defaults[0].setting.same_row(sampled[0].setting):
                rows.append(defaults + sampled)
                joined |= {defaults[0], sampled[0]}
    rows += [group for group in default_groups + sampled_groups if group[0] not in joined]
    return [search for row in sorted(rows, key=_row_order) for search in searches.split_by_search(row)]


def separate_repeats(runs: Sequence[Run], preferred: Sequence[str] = ()) -> tuple[list[Run], list[LeftOut]]:
    """Returns a row's runs with one for each target, trial and sample, and those that repeat one of them.

    A run gives way to the one that today's defaults put in its place, even while that is unfinished. Of other repeats,
    the one whose folder is first in `preferred` stays, and otherwise the first by name.
    """
    replacements = {run.header.identity.place: run for run in runs if run.header.info.acting}
    repeats: dict[Run, LeftOut] = {}
    for run in runs if replacements else ():
        replacement = replacements.get(run.header.identity.place)
        if replacement and run.header.info.older_defaults:
            detail = f"{replacement.folder.name} has today's defaults, and takes its place"
            repeats[run] = LeftOut(run.folder.name, Problem.REPEATED, detail)

    places = {folder: place for place, folder in enumerate(preferred)}
    firsts: dict[tuple[object, ...], Run] = {}
    counted = [run for run in runs if run.counts and run not in repeats]
    for run in sorted(counted, key=lambda run: (places.get(run.folder.name, 0), run.folder.name)):
        identity = run.header.identity
        first = firsts.setdefault((identity.test_envs, identity.trial_seed, run.sample), run)
        if first is not run:
            differing = ", ".join(run.setting.differences(first.setting))
            detail = f"same setting, trial and sample as {first.folder.name}"
            detail += f", but for its {differing}" if differing else "; vary --trial_seed"
            repeats[run] = LeftOut(run.folder.name, Problem.REPEATED, detail)
    return [run for run in runs if run not in repeats], list(repeats.values())


def _group_by_setting(runs: Sequence[Run]) -> list[list[Run]]:
    """Groups runs so that any two of a group belong in one row."""
    # Runs with equal fixed values behave alike, so that comparing one of each kind is enough.
    kinds = defaultdict(list)
    for run in runs:
        setting = run.setting
        drawn = setting.drawn or ()
        fixed_values = [item for item in setting.values.items() if item[0] not in drawn]
        kinds[setting.algorithm, repr(fixed_values), setting.chosen, setting.drawn].append(run)

    groups: list[list[list[Run]]] = []
    for kind in kinds.values():
        for group in groups:
            if all(kind[0].setting.same_row(other[0].setting) for other in group):
                group.append(kind)
                break
        else:
            groups.append([kind])
    return [[run for kind in group for run in kind] for group in groups]


def _row_order(runs: list[Run]) -> tuple[object, ...]:
    setting = runs[0].setting
    place = _PLACES.get(setting.algorithm, _PLACE_OF_OTHERS)
    return place, setting.algorithm, len(runs[-1].setting.chosen), repr(sorted(setting.values.items()))
