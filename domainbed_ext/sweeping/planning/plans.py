"""A plan is what one launch into a sweep's folder asked for: its options, its jobs, and a recipe's tables."""

import hashlib
import json
import time
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from domainbed_ext.errors import Damaged
from domainbed_ext.runs.arguments import TrainArgs
from domainbed_ext.runs.formats import versions
from domainbed_ext.runs.identity import DataFingerprints, Setting
from domainbed_ext.sweeping.jobs import Job, seed_of
from domainbed_ext.sweeping.planning import grids, older_formats
from domainbed_ext.sweeping.planning.quoted import QuotedRow, read_built_in
from domainbed_ext.sweeping.planning.request import Request, check_types
from domainbed_ext.sweeping.planning.wording import Wording
from domainbed_ext.utils import log
from domainbed_ext.utils.plugin_code import PluginCode

PLANS = "plans"


class PlannedRow(Struct):
    label: str
    # Positions in the plan's jobs. A row that --algorithms left out has none.
    jobs: list[int]
    # The setting with the default hyperparameters, if it is known.
    setting: Setting | None = None
    # The label of the paper's row that this one is compared with.
    quoted_as: str | None = None
    # The hyperparameter and its value, for a row of a sensitivity study.
    varied: tuple[str, bool | int | float | str] | None = None
    # The grid that the row searches, if it has one.
    grid: grids.Grid = {}
    # The label that the recipe gives the method, if this row is its control.
    control_for: str | None = None

    def sample_of(self, job: Job) -> int:
        """Returns the number of a job's sample. Under a grid, the job may be from a launch of a part of that grid."""
        return grids.number_of(job.point or {}, self.grid) if self.grid else job.args.hparams_seed


class PlannedTable(Struct):
    title: str
    dataset: str
    environments: list[str]
    protocol: str
    rows: list[PlannedRow]
    # The name of the file that holds the paper's figures.
    quoted: str | None = None
    # How the launch differed from the recipe.
    departures: list[str] = []
    remark: str | None = None
    data: DataFingerprints = DataFingerprints()
    recommend: bool = False
    wording: Wording = msgspec.field(default_factory=Wording)

    @property
    def quoted_rows(self) -> list[QuotedRow]:
        return read_built_in(self.quoted) if self.quoted else self.wording.quoted


class Plan(Struct):
    jobs: list[Job]
    # The options of the launch's `Request`. The sweep's folder is not among them, because it may move.
    options: dict[str, Any]
    recipe: str | None = None
    tables: list[PlannedTable] = []
    # The time of the launch, in seconds since 1970.
    launched: float = 0.0
    # The user's code at the time of the launch, by `kind_of` the jobs that use it.
    code: dict[str, PluginCode] = {}

    @property
    def folds(self) -> int | None:
        return self.options.get("folds")

    @property
    def single_source(self) -> bool:
        return self.options.get("single_source", False)

    @property
    def shares_seeds(self) -> bool:
        """Whether the seed of every job that trains is independent of its algorithm."""
        return all(job.args.seed == seed_of(job.args, shared=True) for job in self.jobs if not job.parents)


def kind_of(args: TrainArgs) -> str:
    """Names the algorithm and the dataset, which together decide the user's code that a job runs."""
    return f"{args.algorithm} on {args.dataset}"


def save(plan: Plan, sweep_dir: Path) -> None:
    """Stores the plan. A launch of the same jobs and rows replaces its earlier plan, and so becomes the latest."""
    folders = sorted(job.folder for job in plan.jobs)
    labels = [[row.label for row in table.rows] for table in plan.tables]
    digest = hashlib.sha256(json.dumps([folders, labels]).encode()).hexdigest()[:10]
    plan.launched = time.time()
    content = msgspec.to_builtins(plan, order="deterministic")
    for job, stored_job in zip(plan.jobs, content["jobs"], strict=True):
        stored_job["args"] = job.args.given
    versions.PLAN.write_json(sweep_dir / PLANS / f"{plan.recipe or 'sweep'}-{digest}.json", content)


def load_all(sweep_dir: Path) -> list[Plan]:
    """Returns the sweep's plans, from the earliest launch to the latest. A damaged one is skipped with a warning."""
    plans = []
    for path in sorted((sweep_dir / PLANS).glob("[!.]*.json")):
        try:
            plans.append(_load(path, sweep_dir))
        except (Damaged, msgspec.ValidationError, LookupError, TypeError, ValueError):
            log.warn(f"{path} is cut off or damaged, and is skipped. Launch its sweep again, or delete the file.")
    return sorted(plans, key=lambda plan: plan.launched)


def _load(path: Path, sweep_dir: Path) -> Plan:
    plan = msgspec.convert(older_formats.current_plan(versions.PLAN.read_json(path), sweep_dir), Plan)
    check_types(plan.options)
    plan.options = Request.of(plan.options).options
    return plan
