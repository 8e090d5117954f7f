"""What each launch into a sweep's folder asked for: the jobs, the command, and a recipe's tables."""

import hashlib
import json
import time
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from domainbed_ext.errors import Damaged
from domainbed_ext.runs import versions
from domainbed_ext.runs.arguments import TrainArgs
from domainbed_ext.runs.identity import Data, Setting
from domainbed_ext.sweeping.jobs import Job, seed_of
from domainbed_ext.utils.log import warn
from domainbed_ext.utils.plugin_code import PluginCode

PLANS = "plans"


class PlannedRow(Struct):
    label: str
    # Places in the plan's jobs. None are given for a row that --algorithms passed over.
    jobs: list[int]
    # At draw 0; format 1 had none.
    setting: Setting | None = None
    # The label of the paper's row that this one is compared with.
    quoted_as: str | None = None
    # The hyperparameter and value, for a row of a sensitivity study.
    varied: tuple[str, float] | None = None


class PlannedTable(Struct):
    title: str
    dataset: str
    environments: list[str]
    protocol: str
    rows: list[PlannedRow]
    quoted: str | None = None
    # How the launch differed from the recipe.
    departures: list[str] = []
    remark: str | None = None
    data: Data = Data()
    recommend: bool = False


class Plan(Struct):
    jobs: list[Job]
    # The flags of `sweep launch`, without --output_dir: the folder may move.
    flags: list[str]
    recipe: str | None = None
    tables: list[PlannedTable] = []
    # Seconds since 1970.
    launched: float = 0.0
    # By `kind_of` a job: the user's code at the time of the launch.
    code: dict[str, PluginCode] = {}

    @property
    def folds(self) -> int | None:
        return int(self.flags[self.flags.index("--folds") + 1]) if "--folds" in self.flags else None

    @property
    def shares_seeds(self) -> bool:
        """Whether no job that trains has a seed of its algorithm's own."""
        return all(job.args.seed == seed_of(job.args, shared=True) for job in self.jobs if not job.parents)


def kind_of(args: TrainArgs) -> str:
    return f"{args.algorithm} on {args.dataset}"


def save(plan: Plan, sweep_dir: Path) -> None:
    """The same launch again replaces its plan, and so becomes the latest."""
    asked = [sorted(job.folder for job in plan.jobs), [[row.label for row in table.rows] for table in plan.tables]]
    digest = hashlib.sha256(json.dumps(asked).encode()).hexdigest()[:10]
    plan.launched = time.time()
    content = msgspec.to_builtins(plan, order="deterministic")
    for job, fields in zip(plan.jobs, content["jobs"], strict=True):
        fields["args"] = job.args.given
    versions.PLAN.write_json(sweep_dir / PLANS / f"{plan.recipe or 'sweep'}-{digest}.json", content)


def load_all(sweep_dir: Path) -> list[Plan]:
    """From the earliest launch to the latest."""
    found = []
    for path in sorted((sweep_dir / PLANS).glob("[!.]*.json")):
        try:
            content = versions.PLAN.read_json(path)
            found.append(msgspec.convert(_from_format_1(content) if content["format_version"] == 1 else content, Plan))
        except (Damaged, msgspec.ValidationError, LookupError, TypeError):
            warn(f"{path} is cut off or damaged, and is passed over. Launch its sweep again, or delete it.")
    return sorted(found, key=lambda plan: plan.launched)


def _from_format_1(content: dict[str, Any]) -> dict[str, Any]:
    """There a setting was a list that began with the title, algorithm, overrides and steps, and tied rows to jobs."""
    settings = [job["setting"] for job in content["jobs"].values()]
    jobs = [
        {"args": job["args"], "folder": folder, "title": job["setting"][0], "steps": job["setting"][3]}
        for folder, job in content["jobs"].items()
    ]
    for table in content["tables"]:
        table["protocol"] = json.loads(table["rows"][0]["setting"][2]).get("split", "domainbed")
        for row in table["rows"]:
            wanted = row.pop("setting")
            row["jobs"] = [place for place, setting in enumerate(settings) if setting == wanted]
    return content | {"jobs": jobs}
