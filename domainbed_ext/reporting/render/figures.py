"""Figures that need records alone."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from domainbed_ext.errors import UserError
from domainbed_ext.reporting.collect import collect
from domainbed_ext.reporting.render import escape
from domainbed_ext.reporting.tables import labels
from domainbed_ext.reporting.tables.table import Table
from domainbed_ext.runs import folder as run_folder
from domainbed_ext.runs import selection
from domainbed_ext.runs.records import IN, score_key
from domainbed_ext.utils import files


def new_figure(rows: int, columns: int, width: float = 4.2, height: float = 3.3, **options: Any) -> tuple[Figure, Any]:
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
    """A PDF and a PNG, whichever of the two suffixes `output` has, if any."""
    stem = output.with_suffix("") if output.suffix.lower() in (".pdf", ".png") else output
    return [stem.with_name(f"{stem.name}.{kind}") for kind in ("pdf", "png")]


def save(figure: Figure, output: Path) -> list[Path]:
    paths = paths_of(output)
    for path in paths:
        with files.atomic_file(path) as file:
            figure.savefig(file, format=path.suffix[1:], dpi=150)
    return paths


def sensitivity(sweep_dir: Path) -> Figure:
    """CMCL's Figure 5: accuracy against each hyperparameter that a recipe varied."""
    studies = defaultdict(list)
    for number, table in enumerate(collect(sweep_dir).tables):
        for row in table.rows:
            if row.varied and any(row.cells):
                studies[number, row.varied[0]].append((row.varied[1], row, table))
    if not studies:
        raise UserError(f"{sweep_dir} has no finished run of a recipe with `vary`. Launch --recipe cmcl_figure5 first.")
    figure, axes = new_figure(1, len(studies), width=4.8, height=3.8, sharey=True)
    drawn = {}
    colours: dict[str, str] = defaultdict(lambda: f"C{len(colours) % 10}")
    for panel, ((_, name), points) in zip(axes[0], studies.items(), strict=True):
        points.sort(key=lambda point: point[0])
        values, table = [value for value, _, _ in points], points[0][2]
        for column, target in enumerate(table.columns):
            cells = [row.cells[column] for _, row, _ in points]
            if not any(cells):
                continue
            means = [cell.mean if cell else float("nan") for cell in cells]
            is_average = column == len(table.columns) - 1
            look = {"color": "black" if is_average else colours[target], "linewidth": 1 + is_average}
            errors = [cell.error or 0 if cell else 0 for cell in cells]
            drawn[literal(target)] = panel.errorbar(values, means, errors, marker="o", markersize=4, **look)
        run = points[0][1].runs[0]
        panel.set(xscale="log" if min(values) > 0 else "linear", xlabel=name)
        panel.set_title(
            literal(f"{run.header.title}, {labels.backbone_of(run)}, {run.header.steps:,} steps"), fontsize=10
        )
    axes[0, 0].set_ylabel("Target accuracy (%)")
    axes[0, -1].legend(
        drawn.values(), drawn.keys(), title="Target", frameon=False, loc="center left", bbox_to_anchor=(1, 0.5)
    )
    return figure


def averaging_curves(folders: Sequence[Path]) -> Figure:
    """CMCL's Figure 6: source validation accuracy of the online and the averaged model."""
    columns = min(4, len(folders))
    figure, axes = new_figure(-(-len(folders) // columns), columns, sharey=True)
    for panel in axes.flat[len(folders) :]:
        panel.set_visible(False)
    for panel, folder in zip(axes.flat, folders, strict=False):
        if not (folder / run_folder.RECORDS).exists():
            raise UserError(f"{folder} is not a run: it has no {run_folder.RECORDS}.")
        header, records = run_folder.read_records(folder)
        if header.info is None or not any(key.startswith("online_") for key in records[0]):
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
    """For each target, the curves of the run that each row selected in its first trial."""
    targets, metric = table.columns[:-1], table.metric
    figure, axes = new_figure(2, len(targets), width=3, height=2.5, sharex=True, sharey="row")
    handles = {}
    for number, row in enumerate(table.rows):
        for target, ranking in enumerate(row.rankings):
            if not ranking:
                continue
            choice = ranking[min(ranking)][0]
            records = choice.run.records
            steps, colour = [record["step"] for record in records], f"C{number % 10}"
            sources = list(map(metric.in_tables, selection.validation_scores(choice.run.header, records, metric.name)))
            (handles[literal(row.label)],) = axes[0, target].plot(steps, sources, color=colour)
            axes[1, target].plot(
                steps,
                [metric.in_tables(record[score_key(target, IN, metric.name)]) for record in records],
                color=colour,
            )
            axes[1, target].plot(choice.step, metric.in_tables(choice.test), "o", color=colour)
    for target, name in enumerate(targets):
        axes[0, target].set_title(literal(f"Target {name}"), fontsize=10)
        axes[1, target].set_xlabel("Step")
    axes[0, 0].set_ylabel(literal("Source validation", metric.heading))
    axes[1, 0].set_ylabel("Target; dot: selected")
    figure.legend(handles.values(), handles.keys(), loc="outside lower center", ncols=3, frameon=False, fontsize=9)
    return figure
