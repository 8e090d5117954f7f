"""Decides which jobs can start now. A derived job waits for its parents, and a halved search goes round by round."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from domainbed_ext.errors import Damaged, UserError, counted, examples
from domainbed_ext.runs import halving, metrics, run, selection
from domainbed_ext.runs.storage import run_folder
from domainbed_ext.runs.storage.states import SETTLED, State
from domainbed_ext.sweeping.jobs import Job
from domainbed_ext.sweeping.planning.plans import Plan, PlannedRow
from domainbed_ext.training.start.config import RunConfig

# It returns the metric that a job selects by.
MetricOf = Callable[[Job], metrics.Metric]


@dataclass(frozen=True)
class HalvedSearch:
    """The hyperparameter samples of one row, target and trial, which compete with each other."""

    # By the number of the sample.
    jobs: dict[int, Job]
    steps: int
    rungs: list[halving.Rung]

    @property
    def lengths(self) -> list[int]:
        """The steps that the samples train, from the first to be stopped to the last."""
        return halving.lengths(len(self.jobs), self.steps, self.rungs)

    def decide(self, states: Mapping[str, State], sweep_dir: Path, metric_of: MetricOf) -> halving.Decision:
        """Returns which samples train next, and which are stopped, by the records so far."""
        runs: dict[int, run.Run | None] = dict.fromkeys(self.jobs)
        for sample, job in self.jobs.items():
            if states[job.folder] is not State.NOT_STARTED:
                runs[sample], _, _ = run.load(sweep_dir / job.folder)
        diverged = [sample for sample, job in self.jobs.items() if states[job.folder] is State.DIVERGED]
        return halving.decide(runs, self.rungs, metric_of(self.jobs[min(self.jobs)]), diverged)


def halved_searches(plans: Sequence[Plan]) -> list[HalvedSearch]:
    """Groups the plans' jobs into searches. Raises UserError if there is none to halve.

    A job without rivals is a search too, which never stops it. So a row that shares a run with a search gets it whole.
    """
    distinct = {tuple(job.folder for job in jobs.values()): jobs for plan in plans for jobs in _rivals(plan)}
    searches = []
    for jobs in distinct.values():
        first, rungs = jobs[min(jobs)], []
        other = next((job for job in jobs.values() if job.steps != first.steps), None)
        if other:
            raise UserError(
                f"--halving compares runs of one length, but {first.description} has {first.steps:,} steps, and "
                f"{other.description} has {other.steps:,}. Launch without --halving."
            )
        if len(jobs) > 1:
            rungs = halving.rungs(len(jobs), first.steps, RunConfig.of(first.args).checkpoint_freq)
        searches.append(HalvedSearch(jobs, first.steps, rungs))
    if not any(search.rungs for search in searches):
        raise UserError(
            "--halving chooses among hyperparameter samples, so it needs an --n_hparams of 2 or more, or a recipe's "
            "`search`."
        )
    return searches


def _rivals(plan: Plan) -> Iterable[dict[int, Job]]:
    """Returns the trained jobs of each row, target and trial, by the number of their sample."""
    rows = [row for table in plan.tables for row in table.rows] or [PlannedRow("", list(range(len(plan.jobs))))]
    rivals: dict[tuple[object, ...], dict[int, Job]] = defaultdict(dict)
    for place, row in enumerate(rows):
        for job in map(plan.jobs.__getitem__, row.jobs):
            args = job.args
            if not job.parents:
                rivals[place, args.algorithm, args.dataset, args.trial_seed, *args.test_envs][row.sample_of(job)] = job
    return rivals.values()


def halve(
    searches: Iterable[HalvedSearch], states: Mapping[str, State], sweep_dir: Path, metric_of: MetricOf
) -> tuple[dict[str, int | None], set[str]]:
    """Returns the step that each job of the next round must reach, where None is its end, and the stopped jobs.

    A job that is in several searches goes as far as any of them needs.
    """
    next_steps: dict[str, int | None] = {}
    stopped, alive = set[str](), set[str]()
    for search in searches:
        decision = search.decide(states, sweep_dir, metric_of)
        for sample, job in search.jobs.items():
            (stopped if sample in decision.stopped else alive).add(job.folder)
        for sample, step in decision.to_train.items():
            folder = search.jobs[sample].folder
            next_steps[folder] = max(step, next_steps.get(folder, step), key=lambda stop: stop or math.inf)
    return next_steps, stopped - alive


def describe_round(searches: Iterable[HalvedSearch], starting: Iterable[Job]) -> list[str]:
    """Returns a line for each round of halving that some of the starting jobs are in."""
    rungs = {job.folder: search.rungs for search in searches if search.rungs for job in search.jobs.values()}
    counts: Counter[tuple[int, int, str]] = Counter()
    for job in starting:
        if job.folder in rungs:
            stops = [*(rung.step for rung in rungs[job.folder]), None]
            goal = "the end" if job.args.stop_after is None else f"step {job.args.stop_after:,}"
            counts[stops.index(job.args.stop_after) + 1, len(stops), goal] += 1
    return [
        f"Halving, round {number} of {total}: training {counted(count, 'job')} to {goal}."
        for (number, total, goal), count in sorted(counts.items())
    ]


def in_lineage_order(jobs: Mapping[str, Job]) -> list[Job]:
    """Returns the derived jobs, each after those that it is made from."""

    def depth(job: Job) -> int:
        return 1 + max((depth(jobs[parent]) for parent in job.args.parents), default=-1)

    return sorted((job for job in jobs.values() if job.args.parents), key=depth)


def with_changed_parents(
    jobs: Mapping[str, Job], states: Mapping[str, State], to_train: Collection[str], sweep_dir: Path
) -> list[str]:
    """Returns the folders of the finished derived runs whose parents have changed, or are about to."""
    changed: list[str] = []
    for job in in_lineage_order(jobs):
        if states[job.folder] is not State.DONE:
            continue
        will_change = any(parent in to_train or parent in changed for parent in job.args.parents)
        if will_change or not _is_made_from_its_current_parents(job, states, sweep_dir):
            changed.append(job.folder)
    return changed


def _is_made_from_its_current_parents(job: Job, states: Mapping[str, State], sweep_dir: Path) -> bool:
    derived, _, _ = run.load(sweep_dir / job.folder)
    if derived is None or derived.header.lineage is None:
        return False
    digests = {}
    for folder in job.args.parents:
        if states[folder] is State.DONE:
            parent, _, _ = run.load(sweep_dir / folder)
            if parent:
                digests[folder] = parent.digest
    return derived.header.lineage.parents == digests


def parents_of_another_metric(
    jobs: Iterable[Job], states: Mapping[str, State], sweep_dir: Path, metric_of: MetricOf
) -> list[str]:
    """Returns the folders of the jobs' finished parents that kept another step than the jobs' metric selects."""
    children = {parent: job for job in jobs for parent in job.args.parents if states[parent] is State.DONE}
    folders = []
    for folder, child in children.items():
        parent, _, _ = run.load(sweep_dir / folder)
        if parent and parent.finished and not _has_kept_the_choice_of(metric_of(child), parent):
            folders.append(folder)
    return folders


def _has_kept_the_choice_of(metric: metrics.Metric, parent: run.Run) -> bool:
    if not parent.has(metric.name):
        return parent.header.metric == metric.name
    kept, _ = selection.select_record(parent.header, parent.records, metrics.get_metric(parent.header.metric))
    wanted, _ = selection.select_record(parent.header, parent.records, metric)
    return kept is wanted


def can_start(job: Job, states: Mapping[str, State], missing: Collection[str]) -> bool:
    """Says whether the job has no parents, or whether they have all ended and at least one of them is done."""
    parents = job.args.parents
    if not parents:
        return True
    have_ended = all(states[parent] in SETTLED and parent not in missing for parent in parents)
    return have_ended and any(states[parent] is State.DONE for parent in parents)


def check_records(folders: Iterable[str], states: Mapping[str, State], sweep_dir: Path) -> None:
    """Raises Damaged if one of these runs, whose records other jobs depend on, is done but has damaged records."""
    damaged = []
    for folder in sorted(folders):
        if states[folder] is State.DONE:
            _, state, detail = run.load(sweep_dir / folder)
            if state is State.DAMAGED:
                damaged.append(f"{sweep_dir / folder} ({detail.rstrip('.')})")
    if damaged:
        raise Damaged(
            f"Other jobs depend on the damaged records of {counted(len(damaged), 'finished run')}: "
            f"{examples(damaged, 20)}. Copy such a folder again, or delete it, and the next launch trains it anew."
        )


def check_parents_have_models(jobs: Iterable[Job], states: Mapping[str, State], sweep_dir: Path) -> None:
    """Raises UserError if a job is to be made from a finished run whose model was not kept."""
    for job in jobs:
        for parent in job.args.parents:
            if states[parent] is State.DONE and not (sweep_dir / parent / run_folder.SELECTED_MODEL).exists():
                raise UserError(
                    f"{job.description} is made from {sweep_dir / parent}, whose model was not kept. Launch into a new "
                    "folder with --keep_models best, or delete the runs that have no model."
                )
