"""The functions that turn runs into tables and figures."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from domainbed_ext.api.old_keywords import (
    _FIGURES,
    PathLike,
    _normalized,
    _plain,
)
from domainbed_ext.errors import UnknownName, UserError
from domainbed_ext.runs import outputs
from domainbed_ext.runs.metrics import ACCURACY
from domainbed_ext.utils import log
from domainbed_ext.utils.text import visible

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

    from domainbed_ext.reporting.tables.presentation import Rescoring


def collect(
    input_dir: PathLike,
    *,
    metric: str = ACCURACY,
    recipe: str | None = None,
    plain: bool = False,
    plugins: Collection[str] = (),
    baseline: str | None = None,
    rows: Sequence[str] = (),
    rename: Mapping[str, str] | None = None,
    columns: Sequence[str] = (),
    replay_halving: bool = False,
    images: PathLike | None = None,
) -> pd.DataFrame:
    """Reads a sweep's tables.

    Args:
        input_dir: A sweep's folder, ours or DomainBed's, or one run's.
        metric: What selects and is tabulated.
        recipe: Only this recipe's tables.
        plain: DomainBed's tables, under all three selection rules, also for a recipe's runs.
        plugins: Modules to import first, for their metrics.
        baseline: The label of the row that all others are compared with.
        rows: Only the rows with these labels, in this order.
        rename: New labels, by the old ones.
        columns: Costs to add: `"time"`, `"memory"`, `"parameters"` and `"steps"`.
        replay_halving: Add the rows that a launch with `halving` would have given.
        images: A labelled folder or manifest to score the selected models on. Their scores are kept beside them.

    Returns:
        A line for each cell, with its figure in the column named after the metric. Shares are in percent.
        `folders` has those of the runs that the cell selected, one for each trial, joined by `os.pathsep`.

    Examples:
        >>> import domainbed_ext
        >>> cells = domainbed_ext.collect("runs/erm")
        >>> cells.dropna(subset="accuracy")[["row", "column"]].values[0].tolist()
        ['ERM', 'photo']
    """
    from domainbed_ext.reporting import collect as collecting
    from domainbed_ext.reporting.render import text_formats
    from domainbed_ext.reporting.tables.presentation import Presentation

    _normalized({"plugins": plugins}, ["plugins"])
    look = Presentation(rows, rename or {}, baseline, columns, replay_halving, rescoring(images, metric))
    report = collecting.collect(Path(input_dir), recipe, plain, metric, look)
    for line in text_formats.left_out_lines(report):
        log.warn(line)
    return text_formats.as_frame(report)


def plot(
    figure: str,
    *,
    runs: PathLike | Sequence[PathLike] = (),
    input_dir: PathLike | None = None,
    data_dir: PathLike | None = None,
    output: PathLike | None = None,
    plugins: Collection[str] = (),
) -> Figure:
    """Draws a figure.

    Args:
        figure: `"curves"`, `"tsne"` or `"uncertainty"`, of `runs`; or `"lambdas"`, of `input_dir`.
        runs: Run folders.
        input_dir: A sweep's folder.
        data_dir: The runs' data, if it has moved.
        output: Where to save it, as PDF and as PNG.
        plugins: Modules to import first.

    Returns:
        The Matplotlib figure.

    Examples:
        >>> import domainbed_ext
        >>> len(domainbed_ext.plot("uncertainty", runs="runs/erm").axes) > 0
        True
    """
    from domainbed_ext.reporting.render import figures

    if figure not in _FIGURES:
        raise UnknownName("figure", figure, _FIGURES)
    _normalized({"plugins": plugins}, ["plugins"])
    folders = [Path(run) for run in ([runs] if isinstance(runs, str | os.PathLike) else runs)]
    if not (input_dir if figure == "lambdas" else folders):
        raise UserError(f"The figure {figure} needs `{'input_dir' if figure == 'lambdas' else 'runs'}`.")
    written = figures.paths_of(Path(output)) if output else []
    outputs.check(written, folders)
    if figure == "lambdas":
        drawn = figures.sensitivity(Path(input_dir or ""))
    elif figure == "curves":
        drawn = figures.averaging_curves(folders)
    else:
        from domainbed_ext.inference.reports import model_figures  # imports torch

        drawn = getattr(model_figures, figure)(folders, _plain(data_dir), written)
    if output:
        log.info("Wrote " + " and ".join(map(str, figures.save(drawn, Path(output)))))
    return drawn


def rescoring(images: PathLike | None, metric: str) -> Rescoring | None:
    if images is None:
        return None
    from domainbed_ext.inference.rescore import Rescorer  # imports torch
    from domainbed_ext.reporting.tables.presentation import Rescoring

    return Rescoring(visible(Path(images).resolve().name), Rescorer(Path(images), metric))
