"""The functions that turn runs into tables and figures."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import msgspec

from domainbed_ext.api.command import command, options_of
from domainbed_ext.errors import UserError
from domainbed_ext.inference.options import ScoringOptions
from domainbed_ext.reporting.collect import build_report
from domainbed_ext.reporting.load import load_sweep
from domainbed_ext.reporting.output import OutputOptions, write_report
from domainbed_ext.reporting.tables.build import Rescoring
from domainbed_ext.reporting.tables.presentation import Presentation
from domainbed_ext.runs.metrics import get_metric
from domainbed_ext.runs.storage import outputs
from domainbed_ext.utils import log
from domainbed_ext.utils.garbage import collector_paused
from domainbed_ext.utils.options import values_for
from domainbed_ext.utils.text import visible

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


@command(Presentation, OutputOptions, ScoringOptions)
@collector_paused()
def collect_results(
    input_dir: Path,
    *,
    metric: str | None = None,
    recipe: str | None = None,
    plain: bool = False,
    images: Path | None = None,
    auto_lr: bool = False,
    **options: Any,
) -> "pd.DataFrame":
    """Makes a sweep's tables, prints them, and writes them into its folder or to `output`.

    Args:
        input_dir: The folder of a sweep, ours or DomainBed's, or of one run.
        metric: The metric that selects the models and fills the cells, such as macro_f1. By default it is accuracy,
            and balanced accuracy on your own data if its classes are imbalanced.
        recipe: Make only this recipe's tables.
        plain: Make DomainBed's tables, under all three selection rules, for the runs of recipes too.
        images: Score the selected models on this labelled folder or manifest, in place of their targets.

    Returns:
        A line for each cell, with its figure in the column that is named after the metric. Shares are in percent.
        The column `folders` has the folder of the run that the cell selected in each trial, joined by `os.pathsep`.

    Examples:
        >>> import domainbed_ext
        >>> cells = domainbed_ext.collect_results("runs/erm", latex=True)
        >>> open("runs/erm/results.tex").readline().strip()
        '\\\\documentclass{article}'
    """
    if auto_lr:
        raise UserError("--auto_lr belongs to DomainBed's train_autolr, which domainbed_ext does not have.")
    output_options = OutputOptions(**values_for(OutputOptions, options))
    presentation = Presentation(**values_for(Presentation, options))
    rescoring, stem = None, "results"
    if images is not None:
        from domainbed_ext.inference.commands.rescore import Rescorer  # imports torch

        scoring_options = ScoringOptions(**values_for(ScoringOptions, options))
        rescoring = Rescoring(visible(images.resolve().name), partial(Rescorer, images, options=scoring_options))
        stem = f"results_{images.resolve().stem}"

    paths = output_options.paths(input_dir / stem)
    report = build_report(input_dir, recipe, plain, metric, presentation, rescoring)
    write_report(report, output_options, paths)
    from domainbed_ext.reporting.render import frame  # pandas is slow to import

    return frame.as_frame(report)


@command(options_of(collect_results))
def collect(input_dir: Path, **options: Any) -> "pd.DataFrame":
    """Returns a sweep's tables as `collect_results` does, but writes no file unless a format is asked for.

    Args:
        input_dir: The folder of a sweep, ours or DomainBed's, or of one run.

    Returns:
        The DataFrame of `collect_results`.

    Examples:
        >>> import domainbed_ext
        >>> cells = domainbed_ext.collect("runs/erm")
        >>> cells.dropna(subset="accuracy")[["row", "column"]].values[0].tolist()
        ['ERM', 'photo']
    """
    options.setdefault("text", False)
    return collect_results(input_dir, **options)


@command()
def list_top_hparams(
    input_dir: Path,
    *,
    dataset: str,
    algorithm: str,
    test_env: int | str,
    top: Annotated[int, msgspec.Meta(ge=1)] = 3,
    metric: str | None = None,
) -> "pd.DataFrame":
    """Prints the hyperparameter samples that won for one target domain, and the commands that run them again.

    Args:
        input_dir: The folder of a sweep, ours or DomainBed's, or of one run.
        dataset: The name of the dataset.
        algorithm: The name of the algorithm.
        test_env: The target domain, by number or name.
        top: The number of samples to list for each trial.
        metric: The metric that selects the step and the sample. The default is that of `collect_results`.

    Returns:
        A line for each listed sample, with its `row`, `selection` rule, `trial`, `place`, `step`, `validation` and
        `test` scores, `hparams`, `folder` and `command`. Shares are in percent.

    Examples:
        >>> import domainbed_ext
        >>> best = domainbed_ext.list_top_hparams("runs/erm", dataset="DemoDigits", algorithm="ERM", test_env="photo")
        >>> "lr" in best.hparams[0]
        True
    """
    from domainbed_ext.reporting import top_hparams  # pandas is slow to import

    sweep = load_sweep(input_dir, metric)
    chosen_metric = get_metric(sweep.metrics[dataset])
    rankings = top_hparams.rank_samples(sweep, dataset, algorithm, test_env, top, chosen_metric)
    log.info(top_hparams.format_rankings(rankings, chosen_metric))
    return top_hparams.rankings_frame(rankings, chosen_metric)


@command()
def plot(
    figure: Literal["curves", "tsne", "uncertainty", "lambdas"],
    *,
    runs: list[Path] | None = None,
    input_dir: Path | None = None,
    data_dir: str | None = None,
    output: Path | None = None,
) -> "Figure":
    """Draws a figure, and saves it as PDF and PNG.

    Args:
        figure: What to draw. `curves` is the online and the averaged model's accuracy during training. `tsne` is the
            features by domain and by class. `uncertainty` is the uncertainty on source and unseen domains. `lambdas`
            is the accuracy against the hyperparameters that a recipe varied.
        runs: The folders of the runs to draw, for all figures but `lambdas`.
        input_dir: The sweep's folder, for `lambdas`.
        data_dir: The runs' data, if it has moved.
        output: The path of the two files, with or without .pdf or .png. In Python, nothing is saved without it.

    Returns:
        The Matplotlib figure.

    Examples:
        >>> import domainbed_ext
        >>> len(domainbed_ext.plot("uncertainty", runs="runs/erm").axes) > 0
        True
    """
    from domainbed_ext.reporting.render import figures  # Matplotlib is slow to import

    paths = figures.paths_of(output) if output else []
    outputs.check(paths, runs or [])
    figures.check_replaceable(paths)
    if figure == "lambdas":
        if input_dir is None:
            raise UserError("The figure lambdas needs `input_dir` (--input_dir).")
        drawing = figures.sensitivity(build_report(input_dir))
    elif not runs:
        raise UserError(f"The figure {figure} needs `runs` (--runs).")
    elif figure == "curves":
        drawing = figures.averaging_curves(runs)
    else:
        from domainbed_ext.inference.reports import model_figures  # imports torch

        draw = model_figures.tsne if figure == "tsne" else model_figures.uncertainty
        drawing = draw(runs, data_dir, paths)

    if paths:
        figures.save(drawing, paths)
        log.info(f"Wrote {paths[0]} and {paths[1]}")
    return drawing
