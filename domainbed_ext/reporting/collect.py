"""Makes a sweep's report: its recipes' tables, and DomainBed's tables for all other runs."""

from collections.abc import Sequence
from pathlib import Path

from domainbed_ext.errors import UnknownName, UserError
from domainbed_ext.reporting import domainbed_specs, recipe_specs
from domainbed_ext.reporting.load import StoredSweep, load_sweep
from domainbed_ext.reporting.tables.build import Rescoring, build_tables
from domainbed_ext.reporting.tables.presentation import Presentation
from domainbed_ext.reporting.tables.table import Report
from domainbed_ext.runs.run import Run
from domainbed_ext.sweeping.planning.plans import Plan


def build_report(
    sweep_dir: Path,
    recipe: str | None = None,
    plain: bool = False,
    metric: str | None = None,
    presentation: Presentation | None = None,
    rescoring: Rescoring | None = None,
) -> Report:
    """Returns the tables of a sweep.

    Args:
        sweep_dir: The sweep's folder, or one run's.
        recipe: Make only this recipe's tables.
        plain: Tabulate all runs as if no recipe had launched them.
        metric: The name of the metric that selects models and fills the cells, if it is not the runs' default.
        presentation: Which rows and columns to show.
        rescoring: Scores the selected models on other images than their targets'.
    """
    if recipe is not None and plain:
        raise UserError("--recipe contradicts --plain. Give one of them.")
    sweep = load_sweep(sweep_dir, metric)
    recipe_plans = [] if plain else _recipe_plans(sweep, recipe)
    if not (sweep.runs or sweep.left_out or recipe_plans):
        raise UserError(f"{sweep_dir} holds no runs: none of its folders has a results.jsonl.")

    specs, repeats = recipe_specs.describe_tables(sweep, recipe_plans)
    left_out = {*sweep.left_out, *repeats}
    if recipe is None:
        other_specs, repeats = domainbed_specs.describe_tables(sweep, _runs_outside(recipe_plans, sweep))
        specs += other_specs
        left_out.update(repeats)
    if not (specs or left_out):
        raise UserError(f"The runs in {sweep_dir} hold out no domain, so there is no test accuracy to tabulate.")

    tables = build_tables(specs, presentation or Presentation(), rescoring, sweep_dir)
    return Report(sweep, tables, sorted(left_out))


def _recipe_plans(sweep: StoredSweep, recipe: str | None) -> list[Plan]:
    """Returns the plans of all recipes that were launched, or those of one, given by its name or its file."""
    plans = [plan for plan in sweep.plans if plan.recipe]
    if recipe is None:
        return plans
    chosen = [plan for plan in plans if plan.recipe == Path(recipe).stem]
    if not chosen:
        raise UnknownName(f"recipe in {sweep.folder}", recipe, [plan.recipe for plan in plans])
    return chosen


def _runs_outside(recipe_plans: Sequence[Plan], sweep: StoredSweep) -> list[Run]:
    """Returns the runs that belong in DomainBed's tables.

    A run that a recipe shares with a launch of no recipe, or took over from DomainBed, is in both kinds of table.
    """
    recipes_only = {job.folder for plan in recipe_plans for job in plan.jobs}
    recipes_only -= {job.folder for plan in sweep.plans if not plan.recipe for job in plan.jobs}
    return [run for name, run in sweep.runs.items() if name not in recipes_only or run.header.is_foreign]
