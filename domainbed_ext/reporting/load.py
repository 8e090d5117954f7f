"""Loads a sweep's runs, ours and DomainBed's, and names those that cannot count."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from domainbed_ext import datasets
from domainbed_ext.errors import UserError
from domainbed_ext.runs import folder as run_folder
from domainbed_ext.runs import states
from domainbed_ext.runs.metrics import ACCURACY
from domainbed_ext.runs.run import Run, load
from domainbed_ext.runs.states import SETTLED, State
from domainbed_ext.sweeping.planning import plans

UNFINISHED, DIVERGED, DAMAGED, REPEATED = "unfinished", "diverged", "damaged", "repeated"
UNREADABLE, WITHOUT_METRIC, OUTDATED = "unreadable", "metric-less", "outdated"
# A fork's arguments that name a run or its machine.
_NO_SETTING = re.compile(
    r"(^|_)((run|exp|experiment|unique|job)_?(name|id)|dir|root|gpus?|device|workers|port|time)$|^name$"
)


class LeftOut(NamedTuple):
    folder: str
    problem: str
    detail: str


def load_runs(sweep_dir: Path, metric: str = ACCURACY) -> tuple[list[Run], list[LeftOut]]:
    """Every run whose header can be read, and all that is left out. A run's own folder is a sweep of one."""
    if not sweep_dir.is_dir():
        raise UserError(f"{sweep_dir} is not a folder.")
    single = (sweep_dir / run_folder.RECORDS).exists()
    folders = [sweep_dir] if single else sorted(Path(entry) for entry in os.scandir(sweep_dir) if entry.is_dir())
    runs, left_out = [], []
    for folder in folders:
        run, state, detail = load(folder, metric)
        runs += [run] if run else []
        if run and run.finished:
            if metric != ACCURACY and not run.has(metric):
                run.counts = False
                left_out.append(LeftOut(folder.name, WITHOUT_METRIC, f"its records lack {metric}"))
        elif state is State.DAMAGED or (
            run is None and (folder / run_folder.RECORDS).exists() and not _is_ours(folder, run)
        ):
            left_out.append(LeftOut(folder.name, DAMAGED if _is_ours(folder, run) else UNREADABLE, detail))
        elif run and state is State.STOPPED:
            continue
        elif state is State.DIVERGED:
            left_out.append(LeftOut(folder.name, DIVERGED, detail))
        elif any((folder / name).exists() for name in (run_folder.RECORDS, run_folder.OUTPUT, run_folder.FAILED)):
            left_out.append(LeftOut(folder.name, UNFINISHED, detail))
    _complete_settings(runs)
    return runs, left_out + ([] if single else _orphans(runs))


def _orphans(runs: Sequence[Run]) -> list[LeftOut]:
    """A derived run counts only while its parents are those that made it."""
    by_name, found = {run.folder.name: run for run in runs}, []

    def is_current(run: Run) -> bool:
        if run.header.lineage is None:
            return True
        parents = [by_name.get(name) for name in run.header.args.parents]
        finished = {p.folder.name: p.digest for p in parents if p and p.finished and is_current(p)}
        return finished == run.header.lineage.parents and all(p is None or p.state in SETTLED for p in parents)

    for run in (run for run in runs if run.finished and not is_current(run)):
        run.counts = False
        found.append(LeftOut(run.folder.name, OUTDATED, "a run that it was made from is missing, or has changed"))
    return found


def add_launches(runs: Sequence[Run], launched: Sequence[plans.Plan]) -> None:
    """What only the plans show: each run's searches, and whether its plugin has been edited since."""
    latest_code = {kind: code for plan in launched for kind, code in plan.code.items()}
    by_folder = {run.folder.name: run for run in runs}
    for plan in launched:
        folds = frozenset(filter(None, [plan.folds]))
        for job in plan.jobs:
            if run := by_folder.get(job.folder):
                run.searches |= {job.search: plan.launched} if job.search else {}
                run.folds |= folds
                run.single_source |= "--single_source" in plan.flags
    for run in runs:
        if code := latest_code.get(plans.kind_of(run.header.args)):
            run.edits = code.edits_since(run.header.plugin_code)


def environments(run: Run) -> tuple[str, ...]:
    if run.header.info:
        return tuple(run.header.info.environments)
    known = datasets.find_dataset_class(run.header.args.dataset)
    if known and known.ENVIRONMENTS and run.domain_count in (0, len(known.ENVIRONMENTS)):
        return tuple(known.ENVIRONMENTS)
    return tuple(str(env) for env in range(run.domain_count))


def passed_over(run: Run) -> list[str]:
    return [name for name in run.header.extra_args if _NO_SETTING.search(name)]


def _is_ours(folder: Path, run: Run | None) -> bool:
    if run:
        return not run.header.is_foreign
    return (folder / run_folder.LOCK).exists() and not states.has_domainbeds_log(folder)


def _complete_settings(runs: Sequence[Run]) -> None:
    """Where records do not say what a search drew, it is what varies between the draws of one command."""
    searches = defaultdict(list)
    for run in runs:
        if names := passed_over(run):
            values = {name: value for name, value in run.setting.values.items() if name not in names}
            run.setting = msgspec.structs.replace(run.setting, values=values, chosen=run.setting.chosen - set(names))
        args = run.header.args
        if run.setting.drawn is None or not (run.header.info and run.header.info.drawn is not None):
            searches[args.dataset, args.algorithm, repr(sorted(args.overrides.items())), not run.header.info].append(
                run
            )
    for search in searches.values():
        # What differs between runs of the same draw and trial was not drawn.
        by_draw: dict[tuple[int, int], dict[str, object]] = {}
        first, varies, fixed = search[0].header.hparams, set(), set()
        for run in search:
            args, hparams = run.header.args, run.header.hparams
            same_draw = by_draw.setdefault((args.hparams_seed, args.hparams_seed and args.trial_seed), hparams)
            if hparams != same_draw:
                fixed |= {name for name, value in hparams.items() if same_draw.get(name) != value}
            elif same_draw is hparams:
                varies |= {name for name, value in hparams.items() if first.get(name, value) != value}
        for run in search:
            if run.setting.drawn is None:
                drawn = frozenset(varies - fixed - run.setting.chosen - {"backbone"})
                run.setting = msgspec.structs.replace(run.setting, drawn=drawn)
