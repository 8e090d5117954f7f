"""Draws the figures that need only records, and holds what all of the package's figures share."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from domainbed_ext.errors import UserError
from domainbed_ext.reporting.labels import backbone_of, without_varied
from domainbed_ext.reporting.render import escape
from domainbed_ext.reporting.tables.table import AVERAGE, Report, Row, Table
from domainbed_ext.runs import selection
from domainbed_ext.runs.identity import as_text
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


def check_replaceable(paths: Iterable[Path]) -> None:
    """Raises if a path holds something other than an earlier figure."""
    for path in paths:
        if path.exists() and b"Matplotlib" not in path.read_bytes():
            raise UserError(f"The figure is written as PDF and PNG, and {path} would be lost. Choose another name.")


def save(figure: Figure, paths: Sequence[Path]) -> None:
    """Writes a figure to each path, in the format that its suffix names."""
    for path in paths:
        with files.atomic_file(path) as file:
            figure.savefig(file, format=path.suffix[1:], dpi=150)


def _wrapped_panels(count: int, **options: Any) -> tuple[Figure, Any]:
    """Returns a figure with so many visible panels in rows, which share their vertical axis."""
    columns = min(_MAX_PANELS_IN_A_ROW, count)
    figure, axes = new_figure(math.ceil(count / columns), columns, sharey=True, **options)
    for panel in axes.flat[count:]:
        panel.set_visible(False)
    return figure, axes


class _Study(NamedTuple):
    """The rows of one table that vary one hyperparameter of one method, each with its value."""

    table: Table
    method: str
    hyperparameter: str
    points: list[tuple[Any, Row]]


def sensitivity(report: Report) -> Figure:
    """Draws CMCL's Figure 5: the score against each hyperparameter that a recipe varied, and the control's score."""
    studies = [study for table in report.tables for study in _studies(table)]
    if not studies:
        raise UserError(
            f"{report.sweep.folder} has no finished run of a recipe with `vary`. Launch --recipe cmcl_figure5 first."
        )
    figure, axes = _wrapped_panels(len(studies), width=4.8, height=3.8)
    colours = {AVERAGE: "black"}
    for panel, study in zip(axes.flat, studies, strict=False):
        _draw_study(panel, study, colours)
        # Beside the figure, one legend would have to hold the domains of all datasets.
        panel.legend(title="Target", frameon=False, fontsize=8, loc="center left", bbox_to_anchor=(1, 0.5))
    return figure


def _studies(table: Table) -> list[_Study]:
    points = defaultdict(list)
    for row in table.rows:
        if row.spec.varied and any(row.cells):
            name, value = row.spec.varied
            points[without_varied(row.spec.label, row.spec.varied), name, row.blank].append((value, row))
    return [_Study(table, method, name, each) for (method, name, _), each in points.items()]


def _draw_study(panel: Axes, study: _Study, colours: dict[str, str]) -> None:
    """Draws a line for each target and for their average, and a dashed one for the control."""
    table, points = study.table, study.points
    is_numeric = all(type(value) in (int, float) for value, _ in points)
    values, rows = zip(*(sorted(points, key=lambda point: point[0]) if is_numeric else points), strict=True)
    places = values if is_numeric else range(len(values))
    drawn = [column for column in range(len(table.columns)) if any(row.cells[column] for row in rows)]
    for column in drawn:
        target, cells = table.columns[column], [row.cells[column] for row in rows]
        panel.errorbar(
            places,
            [cell.mean if cell else math.nan for cell in cells],
            [cell.error if cell and cell.error else 0 for cell in cells],
            marker="o",
            markersize=4,
            color=colours.setdefault(target, f"C{(len(colours) - 1) % 10}"),
            linewidth=2 if target == AVERAGE else 1,
            # Nothing lies between two choices.
            linestyle="-" if is_numeric else ":",
            label=literal(target),
        )

    controls = list(dict.fromkeys(row.control for row in rows if row.control))
    # If ERM shares the varied hyperparameter, the recipe's control has one value of it, and may match no row.
    controls = controls or [
        row for row in table.rows if row.spec.control_for == study.method and row.blank == rows[0].blank and row.runs
    ]
    control_name = "control"
    if len(controls) == 1 and study.hyperparameter in controls[0].runs[0].setting.values:
        setting = controls[0].runs[0].setting
        is_searched = study.hyperparameter in (setting.drawn or ())
        control_name += f" ({'searched' if is_searched else as_text(setting.values[study.hyperparameter])})"
    for column in drawn[-1:] if drawn[-1] == len(table.columns) - 1 else drawn:
        target = table.columns[column]
        label = literal(f"{target}, {control_name}")
        style: dict[str, Any] = {"color": colours[target], "linestyle": "--", "label": label}
        if len(controls) > 1:
            cells = [row.control.cells[column] if row.control else None for row in rows]
            panel.plot(places, [cell.mean if cell else math.nan for cell in cells], marker="x", **style)
        elif controls and (cell := controls[0].cells[column]):
            panel.axhline(cell.mean, **style)

    if not is_numeric:
        panel.set_xticks(places, [literal(as_text(value)) for value in values])
        panel.set_xlim(-0.5, len(values) - 0.5)
    elif min(values) > 0 and _suits_a_log_axis(values):
        panel.set_xscale("log")
    elif min(values) == 0 and _suits_a_log_axis(values[1:]):
        panel.set_xscale("symlog", linthresh=values[1])
        panel.set_xlim(-values[1] / 4, values[-1] * 1.5)
    run, method = rows[0].runs[0], study.method
    if rows[0].spec.single_source_method:
        method += f", trained on {table.columns[min(rows[0].blank)]}"
    panel.set(xlabel=literal(study.hyperparameter), ylabel=literal(f"Target {table.metric.heading}"))
    panel.set_title(literal(method, f"{run.header.title}, {backbone_of(run)}"), fontsize=10)


def _suits_a_log_axis(values: Sequence[float]) -> bool:
    """Says whether rising positive values span a decade, and are spread at least as evenly by their logarithms."""

    def widest_gap(places: Sequence[float]) -> float:
        return max(high - low for low, high in itertools.pairwise(places)) / (places[-1] - places[0])

    spans_a_decade = len(values) > 1 and values[-1] > 9.99 * values[0]
    return spans_a_decade and widest_gap([math.log(value) for value in values]) <= widest_gap(values)


def averaging_curves(folders: Sequence[Path]) -> Figure:
    """Draws CMCL's Figure 6: each run's source validation accuracy, for the online and for the averaged model."""
    figure, axes = _wrapped_panels(len(folders))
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
