"""Draws the figures that need only records, and holds what all of the package's figures share."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from domainbed_ext.errors import UserError
from domainbed_ext.reporting.labels import backbone_of
from domainbed_ext.reporting.render import escape
from domainbed_ext.reporting.tables.table import Report, Row, Table
from domainbed_ext.runs import selection
from domainbed_ext.runs.records import IN, score_key
from domainbed_ext.runs.storage import run_folder
from domainbed_ext.utils import files

_MAX_PANELS_IN_A_ROW = 4


def new_figure(rows: int, columns: int, width: float = 4.2, height: float = 3.3, **options: Any) -> tuple[Figure, Any]:
    """Returns a figure and its two-dimensional array of panels, each of this width and height in inches."""
    figure = Figure(figsize=(width * columns, height * rows), layout="constrained")
    axes = figure.subplots(rows, columns, squeeze=False, **options)
    for panel in axes.flat:
        panel.spines[["top", "right"]].set_visible(False)
    return figure, axes


def literal(*lines: str) -> str:
    """Returns lines of text that Matplotlib draws as they are. A line break within one of them is spelled out."""
    # Matplotlib reads $...$ as mathematics, and hides legend entries that start with an underscore.
    text = "\n".join(escape.readable(line).replace("$", r"\$") for line in lines)
    return f" {text}" if text.startswith("_") else text


def paths_of(output: Path) -> list[Path]:
    """Returns the paths of the PDF and the PNG. `output` may have either suffix, or none."""
    stem = output.with_suffix("") if output.suffix.lower() in (".pdf", ".png") else output
    return [stem.with_name(f"{stem.name}.{suffix}") for suffix in ("pdf", "png")]


def check_unnamed(paths: Iterable[Path]) -> None:
    """Raises if a path whose suffix the user did not give holds something other than an earlier figure."""
    for path in paths:
        if path.exists() and b"Matplotlib" not in path.read_bytes():
            raise UserError(f"The figure is written as PDF and PNG, and {path} would be lost. Choose another name.")


def save(figure: Figure, paths: Sequence[Path]) -> None:
    """Writes a figure to each path, in the format that its suffix names."""
    for path in paths:
        with files.atomic_file(path) as file:
            figure.savefig(file, format=path.suffix[1:], dpi=150)


class _Study(NamedTuple):
    """The rows of one table that vary one hyperparameter, each with its value, in the order of the values."""

    table: Table
    hyperparameter: str
    points: list[tuple[float, Row]]


def sensitivity(report: Report) -> Figure:
    """Draws CMCL's Figure 5: the accuracy against each hyperparameter that a recipe varied."""
    studies = [study for table in report.tables for study in _studies(table)]
    if not studies:
        raise UserError(
            f"{report.sweep.folder} has no finished run of a recipe with `vary`. Launch --recipe cmcl_figure5 first."
        )
    figure, axes = new_figure(1, len(studies), width=4.8, height=3.8, sharey=True)
    colours: dict[str, str] = {}
    legend = {}
    for panel, (table, hyperparameter, points) in zip(axes[0], studies, strict=True):
        values, rows = zip(*points, strict=True)
        for column, target in enumerate(table.columns):
            cells = [row.cells[column] for row in rows]
            if not any(cells):
                continue
            means = [cell.mean if cell else math.nan for cell in cells]
            errors = [cell.error if cell and cell.error else 0 for cell in cells]
            if column == len(table.columns) - 1:
                colour, line_width = "black", 2
            else:
                colour, line_width = colours.setdefault(target, f"C{len(colours) % 10}"), 1
            legend[literal(target)] = panel.errorbar(
                values, means, errors, marker="o", markersize=4, color=colour, linewidth=line_width
            )
        run = rows[0].runs[0]
        panel.set(xscale="log" if min(values) > 0 else "linear", xlabel=literal(hyperparameter))
        panel.set_title(literal(f"{run.header.title}, {backbone_of(run)}, {run.header.steps:,} steps"), fontsize=10)
    axes[0, 0].set_ylabel("Target accuracy (%)")
    axes[0, -1].legend(
        legend.values(), legend.keys(), title="Target", frameon=False, loc="center left", bbox_to_anchor=(1, 0.5)
    )
    return figure


def _studies(table: Table) -> list[_Study]:
    points_by_name = defaultdict(list)
    for row in table.rows:
        if row.spec.varied and any(row.cells):
            name, value = row.spec.varied
            points_by_name[name].append((value, row))
    return [_Study(table, name, sorted(points, key=lambda point: point[0])) for name, points in points_by_name.items()]


def averaging_curves(folders: Sequence[Path]) -> Figure:
    """Draws CMCL's Figure 6: each run's source validation accuracy, for the online and for the averaged model."""
    columns = min(_MAX_PANELS_IN_A_ROW, len(folders))
    figure, axes = new_figure(math.ceil(len(folders) / columns), columns, sharey=True)
    for panel in axes.flat[len(folders) :]:
        panel.set_visible(False)
    for panel, folder in zip(axes.flat, folders, strict=False):
        if not (folder / run_folder.RECORDS).exists():
            raise UserError(f"{folder} is not a run: it has no {run_folder.RECORDS}.")
        header, records = run_folder.read_records(folder)
        if header.is_foreign or not any(key.startswith("online_") for key in records[0]):
            raise UserError(f"The run in {folder} did not average its weights, so it has no second curve.")
        steps = [record["step"] for record in records]
        for online, label in ((True, "online"), (False, "averaged")):
            accuracies = [100 * score for score in selection.validation_scores(header, records, online=online)]
            panel.plot(steps, accuracies, marker=".", label=label)
        targets = ", ".join(header.info.domains[env] for env in header.args.test_envs) or "none"
        panel.set_title(literal(f"{header.args.algorithm} on {header.title}", f"target {targets}"), fontsize=10)
        panel.set_xlabel("Step")
    for panel in axes[:, 0]:
        panel.set_ylabel("Source validation accuracy (%)")
    axes[0, 0].legend(frameon=False)
    return figure


def table_curves(table: Table) -> Figure:
    """Draws, for each target, the source and target curves of the run that each row selected in its first trial."""
    targets, metric = table.columns[:-1], table.metric
    figure, (source_panels, target_panels) = new_figure(2, len(targets), width=3, height=2.5, sharex=True, sharey="row")
    legend = {}
    for place, row in enumerate(table.rows):
        colour = f"C{place % 10}"
        for target in row.held_out:
            if not row.rankings[target]:
                continue
            choice = row.winners(target)[0]
            header, records = choice.run.header, choice.run.records
            steps = [record["step"] for record in records]
            on_sources = [
                metric.in_tables(score) for score in selection.validation_scores(header, records, metric.name)
            ]
            on_target = [metric.in_tables(record[score_key(target, IN, metric.name)]) for record in records]
            (legend[literal(row.label)],) = source_panels[target].plot(steps, on_sources, color=colour)
            target_panels[target].plot(steps, on_target, color=colour)
            target_panels[target].plot(choice.step, metric.in_tables(choice.test), "o", color=colour)
    for target, name in enumerate(targets):
        source_panels[target].set_title(literal(f"Target {name}"), fontsize=10)
        target_panels[target].set_xlabel("Step")
    source_panels[0].set_ylabel(literal("Source validation", metric.heading))
    target_panels[0].set_ylabel("Target; dot: selected")
    figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=3, frameon=False, fontsize=9)
    return figure
