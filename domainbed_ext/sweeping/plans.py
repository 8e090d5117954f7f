"""What was launched into a sweep's folder: the jobs, the command, and a recipe's tables."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from domainbed_ext import files
from domainbed_ext.sweeping.jobs import Job
from domainbed_ext.training.arguments import Setting, TrainArgs

PLANS = "plans"


@dataclass
class PlannedRow:
    label: str
    setting: Setting
    # The label of the paper's row that this one is compared with.
    quoted_as: str | None = None
    # The hyperparameter and value, for a row of a sensitivity study.
    varied: tuple[str, float] | None = None


@dataclass
class PlannedTable:
    title: str
    dataset: str
    environments: list[str]
    rows: list[PlannedRow]
    quoted: str | None = None
    # How the launch differed from the recipe.
    departures: list[str] = field(default_factory=list)
    remark: str | None = None


@dataclass
class Plan:
    jobs: list[Job]
    # The flags of `sweep launch`, without --output_dir: the folder may move.
    flags: list[str]
    recipe: str | None = None
    tables: list[PlannedTable] = field(default_factory=list)


def save(plan: Plan, sweep_dir: Path) -> None:
    """A plan for the same settings is extended, so that more trials add to a table and make no second one."""
    settings = sorted({job.setting for job in plan.jobs}, key=repr)
    rows = [row.setting for table in plan.tables for row in table.rows]
    digest = hashlib.sha256(json.dumps(rows or settings).encode()).hexdigest()[:10]
    path = sweep_dir / PLANS / f"{plan.recipe or 'sweep'}-{digest}.json"
    earlier = _read(path) if path.exists() else plan
    jobs = {job.folder: job for job in [*earlier.jobs, *plan.jobs]}
    larger = plan if len(plan.jobs) >= len(earlier.jobs) else earlier
    defaults = vars(TrainArgs())
    content = {
        "recipe": plan.recipe,
        "flags": larger.flags,
        "tables": [asdict(table) for table in larger.tables],
        "jobs": {
            folder: {"setting": job.setting, "args": {k: v for k, v in vars(job.args).items() if v != defaults[k]}}
            for folder, job in jobs.items()
        },
    }
    files.write_versioned_json(path, content)


def load_all(sweep_dir: Path) -> list[Plan]:
    return [_read(path) for path in sorted((sweep_dir / PLANS).glob("[!.]*.json"))]


def _read(path: Path) -> Plan:
    content = files.read_versioned_json(path)
    jobs = [Job(TrainArgs.from_dict(j["args"]), Setting(*j["setting"]), name) for name, j in content["jobs"].items()]
    tables = []
    for table in content["tables"]:
        rows = [PlannedRow(**row | {"setting": Setting(*row["setting"])}) for row in table["rows"]]
        tables.append(PlannedTable(**table | {"rows": rows}))
    return Plan(jobs, content["flags"], content["recipe"], tables)
