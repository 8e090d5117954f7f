"""Loads a sweep's runs and plans, and names the runs that cannot enter a table."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

import msgspec

from domainbed_ext import datasets
from domainbed_ext.errors import UserError
from domainbed_ext.runs.metrics import ACCURACY, get_metric
from domainbed_ext.runs.run import Run, infer_drawn, load
from domainbed_ext.runs.storage import run_folder, states
from domainbed_ext.runs.storage.states import SETTLED, State
from domainbed_ext.sweeping.planning import plans
from domainbed_ext.sweeping.planning.plans import Plan


class Problem(StrEnum):
    """Why a run is left out of the tables."""

    UNFINISHED = "unfinished"
    DIVERGED = "diverged"
    DAMAGED = "damaged"
    # Like damaged, but the run may be another program's, so that no launch replaces it.
    UNREADABLE = "unreadable"
    REPEATED = "repeated"
    WITHOUT_METRIC = "metric-less"
    OUTDATED = "outdated"
    # A derived run that another metric than the table's has put together.
    OTHER_METRIC = "otherwise selected"


class LeftOut(NamedTuple):
    """A run that is in no table, by the name of its folder."""

    folder: str
    problem: Problem
    detail: str


@dataclass
class StoredSweep:
    """What a sweep's folder holds."""

    folder: Path
    # Every run whose header can be read, finished or not, by the name of its folder.
    runs: dict[str, Run]
    # From the earliest launch to the latest.
    plans: list[Plan]
    left_out: list[LeftOut]
    # The name of the metric of each dataset's tables.
    metrics: dict[str, str]


def load_sweep(sweep_dir: Path, metric: str | None = None) -> StoredSweep:
    """Reads a sweep's runs and plans. A single run's folder counts as a sweep of that run.

    Without a metric, each dataset takes the one that its runs select by when they are given none.
    """
    get_metric(metric or ACCURACY)  # refuses an unknown name
    if not sweep_dir.is_dir():
        raise UserError(f"{sweep_dir} is not a folder.")
    is_single_run = (sweep_dir / run_folder.RECORDS).exists()
    if is_single_run:
        folders = [sweep_dir]
    else:
        names = sorted(entry.name for entry in os.scandir(sweep_dir) if entry.is_dir())
        folders = [sweep_dir / name for name in names]

    sweep = StoredSweep(sweep_dir, {}, plans.load_all(sweep_dir), [], defaultdict(lambda: metric or ACCURACY))
    for folder in folders:
        _add_run(sweep, folder, metric or ACCURACY)
    if metric is None:
        _follow_default_metrics(sweep)
    for run in sweep.runs.values():
        _check_metric(sweep, run)
    infer_drawn(list(sweep.runs.values()))
    _annotate_from_plans(sweep)
    if not is_single_run:
        _leave_out_outdated(sweep)
    return sweep


def column_names(run: Run) -> Sequence[str]:
    """Returns the short names of a run's domains. DomainBed records none, so they come from its dataset's class."""
    if run.header.is_foreign:
        dataset_class = datasets.find_dataset_class(run.header.args.dataset)
        names = dataset_class.ENVIRONMENTS if dataset_class else None
        if names and run.domain_count in (0, len(names)):
            return names
    return run.header.info.environments


def _add_run(sweep: StoredSweep, folder: Path, metric: str) -> None:
    """Loads one folder into the sweep."""
    run, state, detail = load(folder, metric)
    if run:
        sweep.runs[folder.name] = run
    if run and run.finished:
        return
    problem = _problem_of(folder, run, state)
    if problem:
        sweep.left_out.append(LeftOut(folder.name, problem, detail))


def _follow_default_metrics(sweep: StoredSweep) -> None:
    """Gives a dataset the metric other than accuracy that some of its runs took by default, and reads its scores."""
    headers = [run.header for run in sweep.runs.values()]
    defaults = {each.args.dataset: each.metric for each in headers if not each.args.metric and each.metric != ACCURACY}
    sweep.metrics.update(defaults)
    for run in sweep.runs.values():
        if run.header.args.dataset in defaults:
            again, _, _ = load(run.folder, defaults[run.header.args.dataset])
            run.records = again.records[: len(run.records)] if again else []


def _check_metric(sweep: StoredSweep, run: Run) -> None:
    """Leaves out a finished run that has no figure which its table's metric would have selected."""
    header, metric = run.header, sweep.metrics[run.header.args.dataset]
    if header.lineage:
        # The derived runs of all metrics share a row, whose cells take those of the table's.
        values = {name: value for name, value in run.setting.values.items() if name != "metric"}
        run.setting = msgspec.structs.replace(run.setting, values=values, chosen=run.setting.chosen - {"metric"})
    if not run.finished:
        return
    if header.lineage and header.metric != metric:
        problem, detail = Problem.OTHER_METRIC, f"it was made by {header.metric}, and not by {metric}"
    elif metric != ACCURACY and not run.has(metric):
        problem, detail = Problem.WITHOUT_METRIC, f"its records lack {metric}"
    else:
        return
    run.counts = False
    sweep.left_out.append(LeftOut(run.folder.name, problem, detail))


def _problem_of(folder: Path, run: Run | None, state: State) -> Problem | None:
    """Returns what is wrong with a folder that holds no finished run, or None if it was never meant to hold one."""
    has_bad_header = run is None and (folder / run_folder.RECORDS).exists()
    if (state is State.DAMAGED or has_bad_header) and states.is_foreign(folder, run.header if run else None):
        return Problem.UNREADABLE
    if state is State.DAMAGED:
        return Problem.DAMAGED
    if state is State.DIVERGED:
        return Problem.DIVERGED
    if run and state is State.STOPPED:
        return None
    has_started = any((folder / name).exists() for name in (run_folder.RECORDS, run_folder.OUTPUT, run_folder.FAILED))
    return Problem.UNFINISHED if has_started else None


def _annotate_from_plans(sweep: StoredSweep) -> None:
    """Gives each run what only the plans show: how it was launched, and whether its plugin has been edited since."""
    for plan in sweep.plans:
        folds, single_source = plan.folds, plan.single_source
        for job in plan.jobs:
            run = sweep.runs.get(job.folder)
            if run is None:
                continue
            if job.search:
                run.searches[job.search] = plan.launched
            if folds:
                run.folds |= {folds}
            if single_source:
                run.single_source = True

    latest_code = {kind: code for plan in sweep.plans for kind, code in plan.code.items()}
    for run in sweep.runs.values():
        code = latest_code.get(plans.kind_of(run.header.args))
        if code:
            run.edits = code.edits_since(run.header.plugin_code)


def _leave_out_outdated(sweep: StoredSweep) -> None:
    """Leaves out each derived run whose parents are no longer those that it was made from."""

    def is_current(run: Run) -> bool:
        if run.header.lineage is None:
            return True
        parents = [sweep.runs[name] for name in run.header.args.parents if name in sweep.runs]
        digests = {parent.folder.name: parent.digest for parent in parents if parent.finished and is_current(parent)}
        return digests == run.header.lineage.parents and all(parent.state in SETTLED for parent in parents)

    for name, run in sweep.runs.items():
        if run.counts and not is_current(run):
            run.counts = False
            detail = "a run that it was made from is missing, or has changed"
            sweep.left_out.append(LeftOut(name, Problem.OUTDATED, detail))
