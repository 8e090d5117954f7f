"""Lists the hyperparameter samples that won for one target, and the commands that run them again."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from domainbed_ext import hparam
from domainbed_ext.datasets.targets import resolve_domain
from domainbed_ext.errors import UnknownName, UserError
from domainbed_ext.reporting import grouping, labels, recipe_specs
from domainbed_ext.reporting.load import StoredSweep, column_names
from domainbed_ext.runs import older_runs, selection
from domainbed_ext.runs.identity import as_text
from domainbed_ext.runs.metrics import ACCURACY, Metric
from domainbed_ext.runs.run import Run


class Ranking(NamedTuple):
    """The best samples of one row in one trial under one selection rule, with the winner first."""

    row: str
    dataset: str
    target: str
    trial: int
    rule: str
    choices: list[selection.Selection]


def rank_samples(
    sweep: StoredSweep, dataset: str, algorithm: str, test_env: int | str, top: int, metric: Metric
) -> list[Ranking]:
    """Returns the `top` samples of each row of an algorithm, for each selection rule and trial."""
    runs = _finished_runs(sweep, dataset, algorithm, metric)
    row_labels, rows = _labelled_rows(sweep, runs)
    data_differs = len({row[0].header.identity.data for row in rows}) > 1

    rankings = []
    for label, row in zip(row_labels, rows, strict=True):
        header, short_names = row[0].header, column_names(row[0])
        full_names = short_names if header.is_foreign else header.info.domains
        target = resolve_domain(test_env, full_names, short_names, dataset)
        title = f"{header.title} [data {header.identity.data}]" if data_differs else header.title
        distinct_runs, _ = grouping.separate_repeats(row)
        for rule in selection.RULES:
            # Under the official split, the oracle would select on the test images.
            if rule is selection.ORACLE and header.protocol == "official":
                continue
            for trial, choices in selection.rank(distinct_runs, rule, target, metric).items():
                rankings.append(Ranking(label, title, short_names[target], trial, rule.name, choices[:top]))
    if not rankings:
        raise UserError(f"No finished run of {algorithm} on {dataset} holds out domain {test_env} alone.")
    return rankings


def _labelled_rows(sweep: StoredSweep, runs: Sequence[Run]) -> tuple[list[str], list[list[Run]]]:
    """Groups runs into rows, and labels those. Which runs make up a grid, or its control, only the plans know."""
    specs, _ = recipe_specs.describe_tables(sweep, [plan for plan in sweep.plans if plan.recipe])
    wanted = {run.folder for run in runs}
    searched: dict[frozenset[Path], tuple[str, list[Run]]] = {}
    for row in (row for spec in specs if spec.is_current for row in spec.rows):
        samples = [run for run in row.runs if run.point is not None and run.folder in wanted]
        if samples:
            searched.setdefault(frozenset(run.folder for run in samples), (row.label, samples))

    also_elsewhere = {job.folder for plan in sweep.plans for job in plan.jobs if job.point is None}
    in_a_search = {folder.name for folders in searched for folder in folders} - also_elsewhere
    others = [run for run in runs if run.folder.name not in in_a_search]
    rows = [row for same_data in grouping.group_by_data(others) for row in grouping.group_into_rows(same_data)]
    labelled = [*searched.values(), *zip(labels.label_rows(rows)[0] if rows else [], rows, strict=True)]
    return [label for label, _ in labelled], [row for _, row in labelled]


def format_rankings(rankings: Sequence[Ranking], metric: Metric) -> str:
    """Returns the rankings as the command prints them."""
    by_metric = "" if metric.name == ACCURACY else f", by {metric.title}"
    lines = []
    for row, dataset, target, trial, rule, choices in rankings:
        lines.append(f"{row} on {dataset}, target {target}, trial {trial}, {rule}{by_metric}:")
        for place, choice in enumerate(choices, 1):
            header = choice.run.header
            scores = f"validation {metric.text(choice.validation)}, test {metric.text(choice.test)}"
            settings = ", ".join(f"{name}={value}" for name, value in sorted(header.hparams.items()))
            point = "".join(f", {name}={as_text(value)}" for name, value in (choice.run.point or {}).items())
            lines += [
                f"  {place}. sample {choice.run.sample}{point}, step {choice.step:,}: {scores}",
                f"     settings: {settings}",
                f"     folder: {choice.run.folder}",
                f"     run again: {_rerun_command(choice.run)}",
            ]
        lines.append("")
    return "\n".join(lines)


def rankings_frame(rankings: Sequence[Ranking], metric: Metric) -> pd.DataFrame:
    """Returns a line for each sample of each ranking. Shares are in percent, as in the tables."""
    lines = []
    for ranking in rankings:
        for place, choice in enumerate(ranking.choices, 1):
            lines.append(
                {
                    "row": ranking.row,
                    "dataset": ranking.dataset,
                    "target": ranking.target,
                    "selection": ranking.rule,
                    "trial": ranking.trial,
                    "place": place,
                    "sample": choice.run.sample,
                    "step": choice.step,
                    "validation": metric.in_tables(choice.validation),
                    "test": metric.in_tables(choice.test),
                    "hparams": choice.run.header.hparams,
                    "folder": str(choice.run.folder),
                    "command": _rerun_command(choice.run),
                }
            )
    return pd.DataFrame(lines)


def _finished_runs(sweep: StoredSweep, dataset: str, algorithm: str, metric: Metric) -> list[Run]:
    """Returns the finished runs of an algorithm on a dataset, or raises an error that says what the sweep has."""
    runs = [run for run in sweep.runs.values() if run.counts]
    if not runs:
        raise UserError(f"{sweep.folder} holds no finished run with a recorded {metric.title}.")
    for argument, wanted in (("dataset", dataset), ("algorithm", algorithm)):
        present = {getattr(run.header.args, argument) for run in runs}
        if wanted not in present:
            raise UnknownName(f"{argument} among the finished runs", wanted, sorted(present))
        runs = [run for run in runs if getattr(run.header.args, argument) == wanted]
    return runs


def _rerun_command(run: Run) -> str:
    """Returns the command that trains a run again in a new folder, with the program that trained it."""
    args = replace(run.header.args, output_dir=f"rerun_{run.folder.name[:8]}")
    if run.header.is_foreign:
        return args.command().replace("domainbed_ext.", "domainbed.", 1)
    overrides = older_runs.former_overrides(run.header) | args.overrides
    if overrides != args.overrides:
        args.hparams = hparam.format_overrides(overrides)
    return args.command(domains=run.header.info.domains)
