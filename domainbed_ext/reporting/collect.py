"""A sweep's folder to a report: the recipes' tables, and DomainBed's tables for all other runs."""

from pathlib import Path

from domainbed_ext.errors import UnknownName, UserError
from domainbed_ext.reporting.load import add_launches, load_runs
from domainbed_ext.reporting.tables import plain_tables, recipe_tables
from domainbed_ext.reporting.tables.presentation import Presentation
from domainbed_ext.reporting.tables.table import Report
from domainbed_ext.runs.metrics import ACCURACY, get_metric
from domainbed_ext.sweeping.planning import plans
from domainbed_ext.utils.garbage import collector_paused


@collector_paused()
def collect(
    sweep_dir: Path,
    recipe: str | None = None,
    plain: bool = False,
    metric: str = ACCURACY,
    look: Presentation | None = None,
) -> Report:
    """`recipe` keeps one recipe's tables; `plain` tabulates all runs as if no recipe had launched them."""
    look = look or Presentation()
    measure = get_metric(metric)
    runs, left_out = load_runs(sweep_dir, metric)
    launched = plans.load_all(sweep_dir)
    add_launches(runs, launched)
    by_recipe = [plan for plan in launched if plan.recipe and not plain]
    if recipe is not None:
        names = [str(plan.recipe) for plan in by_recipe]
        if Path(recipe).stem not in names:
            raise UnknownName(f"recipe in {sweep_dir}", recipe, names)
        by_recipe = [plan for plan in by_recipe if plan.recipe == Path(recipe).stem]
    if not (runs or left_out or by_recipe):
        raise UserError(f"{sweep_dir} holds no runs: none of its folders has a results.jsonl.")
    tables = recipe_tables.make_tables(by_recipe, runs, measure, sweep_dir, look)
    if recipe is None:
        # A run that a recipe shares with another launch, or took over from DomainBed, is in the tables of both.
        claimed = {job.folder for plan in by_recipe for job in plan.jobs}
        claimed -= {job.folder for plan in launched if not plan.recipe for job in plan.jobs}
        rest = [run for run in runs if run.folder.name not in claimed or not run.header.info]
        recency = {job.folder: plan.launched for plan in launched for job in plan.jobs}
        tables += plain_tables.make_tables(rest, recency, measure, sweep_dir, left_out, look)
    look.check_names()
    if not (tables or left_out):
        raise UserError(f"The runs in {sweep_dir} hold out no domain, so there is no test accuracy to tabulate.")
    left_out = sorted(set(left_out))
    names_left_out = {run.folder for run in left_out}
    finished = [run for run in runs if run.folder.name not in names_left_out]
    return Report(sum(len(run.records) for run in finished), len(finished), tables, left_out)
