"""Which jobs of a launch can start now: a derived job waits for its parents, and halving goes rung by rung."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import msgspec

from domainbed_ext.errors import UserError
from domainbed_ext.runs import folder as run_folder
from domainbed_ext.runs import halving, metrics, run
from domainbed_ext.runs.states import SETTLED, State
from domainbed_ext.sweeping.jobs import Job
from domainbed_ext.sweeping.planning.plans import Plan
from domainbed_ext.training.config import RunConfig


class Cell(NamedTuple):
    """The samples of one row, target and trial."""

    jobs: dict[int, Job]
    rungs: list[halving.Rung]


def halved_cells(made: Sequence[Plan]) -> list[Cell]:
    by_cell: dict[object, dict[int, Job]] = defaultdict(dict)
    for job in (job for plan in made for job in plan.jobs if not job.parents):
        by_cell[repr(replace(job.args, hparams_seed=0, seed=0))][job.args.hparams_seed] = job
    cells = []
    for jobs in (jobs for jobs in by_cell.values() if len(jobs) > 1):
        config = RunConfig.of(next(iter(jobs.values())).args)
        cells.append(Cell(jobs, halving.rungs(len(jobs), config.steps, config.checkpoint_freq)))
    if not cells:
        raise UserError("--halving chooses among hyperparameter samples, so it needs an --n_hparams of 2 or more.")
    return cells


def halve(cells: Iterable[Cell], found: Mapping[str, State], sweep_dir: Path) -> tuple[dict[str, int | None], set[str]]:
    """By folder: the step that a job is to reach next, where it is its turn; and the jobs that are dropped."""
    to_train: dict[str, int | None] = {}
    dropped = set()
    for jobs, rungs in cells:
        started = {sample for sample, job in jobs.items() if found[job.folder] is not State.NOT_STARTED}
        runs = {s: run.load(sweep_dir / job.folder)[0] if s in started else None for s, job in jobs.items()}
        diverged = [sample for sample, job in jobs.items() if found[job.folder] is State.DIVERGED]
        decision = halving.decide(runs, rungs, metrics.get_metric(jobs[min(jobs)].args.metric), diverged)
        to_train |= {jobs[sample].folder: step for sample, step in decision.to_train.items()}
        dropped |= {jobs[sample].folder for sample in decision.stopped}
    return to_train, dropped


def stopping_after(job: Job, step: int | None) -> Job:
    return msgspec.structs.replace(job, args=replace(job.args, stop_after=step))


def in_lineage_order(jobs: Mapping[str, Job]) -> list[Job]:
    """The derived jobs, each after those that it is made from."""

    def depth(job: Job) -> int:
        return 1 + max((depth(jobs[name]) for name in job.args.parents), default=-1)

    return sorted((job for job in jobs.values() if job.args.parents), key=depth)


def with_changed_parents(
    jobs: Mapping[str, Job], found: Mapping[str, State], to_train: Collection[str], sweep_dir: Path
) -> list[str]:
    """The finished derived runs whose parents are no longer, or are about to be no longer, those that made them."""
    changed: list[str] = []
    for job in (job for job in in_lineage_order(jobs) if found[job.folder] is State.DONE):
        own, parents = run.load(sweep_dir / job.folder)[0], job.args.parents
        done = [run.load(sweep_dir / name)[0] for name in parents if found[name] is State.DONE]
        now = {parent.folder.name: parent.digest for parent in done if parent}
        is_current = own and own.header.lineage and own.header.lineage.parents == now
        if not is_current or any(name in to_train or name in changed for name in parents):
            changed.append(job.folder)
    return changed


def can_start(job: Job, found: Mapping[str, State], missing: Collection[str]) -> bool:
    parents = job.args.parents
    return not parents or (
        all(found[name] in SETTLED and name not in missing for name in parents)
        and any(found[name] is State.DONE for name in parents)
    )


def check_parents_have_models(jobs: Iterable[Job], found: Mapping[str, State], sweep_dir: Path) -> None:
    for job in jobs:
        for name in job.args.parents:
            if found[name] is State.DONE and not (sweep_dir / name / run_folder.SELECTED_MODEL).exists():
                raise UserError(
                    f"{job.description} is made from {sweep_dir / name}, whose model was not kept. Launch into a new "
                    "folder with --keep_models best, or delete the runs that have no model."
                )
