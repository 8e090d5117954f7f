"""The Python API. Keywords are the commands' flags; errors are raised, and messages go to `logging`."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from domainbed_ext import datasets, hparam, log, plugins
from domainbed_ext.datasets import resolve_test_envs
from domainbed_ext.errors import JobsFailed, UnknownName, UserError
from domainbed_ext.hparam import Hparams
from domainbed_ext.runs import outputs
from domainbed_ext.runs.arguments import TrainArgs
from domainbed_ext.runs.metrics import ACCURACY
from domainbed_ext.runs.states import State
from domainbed_ext.typed_text import visible

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

    from domainbed_ext.inference.scoring import Scores
    from domainbed_ext.reporting.presenting import Rescoring
    from domainbed_ext.sweeping.launchers.base import Launcher
    from domainbed_ext.sweeping.launching import SweepResult
    from domainbed_ext.sweeping.request import Request
    from domainbed_ext.training.session import TrainResult

PathLike = str | os.PathLike[str]
Names = str | Sequence[str]
Domains = int | str | Sequence[int | str]

_LISTS = ("test_envs", "plugins", "datasets", "algorithms", "recipe", "log_to", "parents")
_READING, _READING_LABELS = (
    ("path_column", "encoding", "image_root"),
    ("label_column", "domain_column", "skip_unlabeled"),
)
_FIGURES = ("curves", "tsne", "uncertainty", "lambdas")


def train(
    *,
    dataset: str | type | None = None,
    data_dir: PathLike | None = None,
    algorithm: str | type | None = None,
    test_envs: Domains | None = None,
    output_dir: PathLike | None = None,
    hparams: Hparams | str | None = None,
    split: str | None = None,
    steps: int | None = None,
    checkpoint_freq: int | None = None,
    hparams_seed: int | None = None,
    trial_seed: int | None = None,
    seed: int | None = None,
    holdout_fraction: float | None = None,
    task: str | None = None,
    uda_holdout_fraction: float | None = None,
    keep_models: str | None = None,
    skip_model_save: bool | None = None,
    save_model_every_checkpoint: bool | None = None,
    metric: str | None = None,
    device: str | None = None,
    log_to: Names | None = None,
    plugins: Names | None = None,
    stop_after: int | None = None,
    parents: Names | None = None,
    init_from: PathLike | None = None,
    **other: Any,
) -> TrainResult:
    """Trains one run, resumes it or, if it is finished, only reads it. A keyword that is None takes its default.

    Args:
        dataset: A name or a class. By default `RotatedMNIST`, as in DomainBed.
        data_dir: The folder of the data, or a manifest.
        algorithm: A name or a class. By default `ERM`.
        test_envs: The held-out domains, by number or name. By default the first, if there are several;
            `[]` trains on all.
        output_dir: The run's folder. By default `train_output`.
        hparams: Hyperparameters that override the defaults.
        split: `"domainbed"` or `"official"`; short for that hyperparameter.
        steps: By default the algorithm's on this dataset.
        checkpoint_freq: The steps between evaluations. By default the dataset's.
        hparams_seed: 0 for the default hyperparameters, or the number of a random-search sample.
        trial_seed: Seeds the split and the sample.
        seed: Seeds everything else.
        holdout_fraction: Each domain's share for validation. By default 0.2.
        task: `"domain_generalization"` or `"domain_adaptation"`.
        uda_holdout_fraction: The share of the target that domain adaptation sees without labels.
        keep_models: `"all"` (the last and the selected model), `"best"` or `"none"`.
        skip_model_save: The same as `keep_models="none"`.
        save_model_every_checkpoint: Also keep each checkpoint's model.
        metric: What selects the step, on the source domains. By default `"accuracy"`.
        device: `"cpu"`, `"cuda"` or `"cuda:N"`. By default a GPU if there is one.
        log_to: `"tensorboard"`, `"wandb"` or both.
        plugins: Modules to import first.
        stop_after: Pause at the first checkpoint from this step on. The result is then that so far.
        init_from: A run whose model this one starts from, head included.
        parents: For a recipe's derived row, which sets it.
        **other: `test_env` stands for `test_envs`. Any other is refused.

    Returns:
        The selected step, its source validation score, and the targets' scores.

    Raises:
        UserError: For bad input.
        Diverged: If a loss or a source domain's score is not finite.

    Examples:
        >>> import domainbed_ext
        >>> result = domainbed_ext.train(
        ...     dataset="DemoDigits", algorithm="VAUE", test_envs="photo", steps=3, output_dir="runs/vaue",
        ...     hparams={"batch_size": 8, "image_size": 16, "backbone": "convnet"},
        ... )
        >>> 0 <= result.scores["photo"]["accuracy"] <= 1
        True
    """
    flags = _keywords(locals())
    if "test_env" in flags:
        flags["test_envs"] = flags.pop("test_env")
    given = _normalized(flags, TrainArgs.__dataclass_fields__)
    targets = given.pop("test_envs", None)
    args = _typed(TrainArgs.from_dict, given)
    if args.init_from:
        from domainbed_ext.training import warm_start  # imports torch

        args.hparams = hparam.format_overrides(warm_start.inherited(args.init_from, args.dataset, args.overrides))
    if targets is None:
        targets = [0] * (datasets.num_environments(args.dataset, args.data_dir, args.overrides) > 1)
    args.test_envs = resolve_test_envs(args.dataset, args.data_dir, targets, args.overrides)
    args.check()
    from domainbed_ext.training import session  # imports torch

    return session.train(args)


def sweep(
    output_dir: PathLike,
    *,
    recipe: PathLike | Sequence[PathLike] | None = None,
    datasets: str | type | Sequence[str | type] | None = None,
    data_dir: PathLike | None = None,
    algorithms: str | type | Sequence[str | type] | None = None,
    hparams: Hparams | str | None = None,
    split: str | None = None,
    weights_tag: str | None = None,
    n_trials: int | None = None,
    n_hparams: int | None = None,
    n_hparams_from: int | None = None,
    single_test_envs: bool | None = None,
    single_source: bool | None = None,
    folds: int | None = None,
    test_envs: Domains | None = None,
    halving: bool | None = None,
    steps: int | None = None,
    checkpoint_freq: int | None = None,
    holdout_fraction: float | None = None,
    task: str | None = None,
    uda_holdout_fraction: float | None = None,
    keep_models: str | None = None,
    skip_model_save: bool | None = None,
    metric: str | None = None,
    device: str | None = None,
    log_to: Names | None = None,
    plugins: Names | None = None,
    retrain_edited: bool | None = None,
    resubmit: bool | None = None,
    command_launcher: str | None = None,
    parallel_jobs: int | None = None,
    **other: Any,
) -> SweepResult:
    """Launches what is missing of a sweep, without asking. The keywords that it shares with `train` mean the same.

    Args:
        output_dir: The sweep's folder.
        recipe: Built-in recipes, TOML files, or `"all"`. The other keywords override them.
        datasets: Names or classes. By default the image benchmarks; with a recipe, it picks the tables.
        algorithms: Names or classes. By default ERM, CORAL, CMCL and VAUE; with a recipe, it picks the rows.
        weights_tag: With a recipe: other timm weights for its backbones, such as `"a1_in1k"`.
        n_trials: Repeats, each with its own split and seeds. By default 3.
        n_hparams: One past the last hyperparameter sample. By default 20; 1 runs the defaults alone.
        n_hparams_from: The first sample.
        single_test_envs: Do not hold out pairs of domains.
        single_source: Train on each domain alone, and test on all others.
        folds: Hold out this many groups of domains, in place of each domain in turn.
        test_envs: Hold out just these domains, in place of each in turn.
        halving: Stop the worse samples of each cell early, by their source validation scores.
        retrain_edited: Train anew the runs of a plugin that has been edited since.
        resubmit: Launch again the jobs that a launcher of your own has queued.
        command_launcher: `"local"`, `"multi_gpu"`, `"slurm"`, `"dummy"` or a registered one.
        parallel_jobs: The jobs at a time.
        **other: The launcher's further options, such as `jobs_per_gpu` or `slurm_partition`.

    Returns:
        The state of each job.

    Raises:
        UserError: For bad input, before any job starts.
        JobsFailed: Once all jobs have ended, if some failed.

    Examples:
        >>> import domainbed_ext
        >>> result = domainbed_ext.sweep(
        ...     "runs/sweep", datasets="DemoDigits", algorithms=["ERM", "CORAL"], n_trials=1, n_hparams=1,
        ...     test_envs="photo", steps=1, hparams={"batch_size": 8, "image_size": 16, "backbone": "convnet"},
        ... )
        >>> [str(state) for state in result.states.values()]
        ['done', 'done']
    """
    flags = _keywords(locals(), "output_dir")
    from domainbed_ext.sweeping import launching

    request, launcher = sweep_request(flags)
    result = launching.launch(request, Path(output_dir), launcher)
    if result.failed:
        raise JobsFailed(result.summary)
    if State.DIVERGED in result.states.values():
        log.warn(result.summary)
    return result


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
    from domainbed_ext.reporting import collecting, formats
    from domainbed_ext.reporting.presenting import Presentation

    _normalized({"plugins": plugins}, ["plugins"])
    look = Presentation(rows, rename or {}, baseline, columns, replay_halving, rescoring(images, metric))
    report = collecting.collect(Path(input_dir), recipe, plain, metric, look)
    for line in formats.left_out_lines(report):
        log.warn(line)
    return formats.as_frame(report)


def evaluate(
    model: PathLike | Sequence[PathLike],
    *,
    images: PathLike | None = None,
    data_dir: PathLike | None = None,
    coverage: float | Sequence[float] | None = None,
    calibration: PathLike | None = None,
    output: PathLike | None = None,
    thumbnails: bool = True,
    device: str | None = None,
    skip_bad_files: bool = False,
    plugins: Collection[str] = (),
    **reading: Any,
) -> Scores:
    """Scores a run's selected model, or an ensemble of several, on labelled images.

    Args:
        model: Run folders or model files.
        images: A labelled folder or manifest. By default the run's own validation and test images.
        data_dir: The run's data, if it has moved.
        coverage: Shares of images to answer, for a calibrated model. By default 0.9 and 0.8.
        calibration: A file from `calibrate --output`, in place of the model's own.
        output: A JSON file to write or, if its name ends in `.html`, a page.
        thumbnails: Whether the page shows images.
        device: By default a GPU if there is one.
        skip_bad_files: Leave out files that are missing or broken.
        plugins: Modules to import first.
        **reading: How to read a manifest: `path_column`, `label_column`, `domain_column`, `encoding`, `image_root`
            and `skip_unlabeled`.

    Returns:
        By domain: every metric, the confusions, and under `"errors"` the wrong answers, the most confident first.

    Examples:
        >>> import domainbed_ext
        >>> scores = domainbed_ext.evaluate("runs/erm")
        >>> 0 <= scores["photo (target)"]["accuracy"] <= 1
        True
    """
    from domainbed_ext.inference import pages, scoring  # imports torch

    columns = _normalized(reading | {"plugins": plugins}, [*_READING, *_READING_LABELS, "plugins"])
    runs = [Path(run) for run in ([model] if isinstance(model, str | os.PathLike) else model)]
    shares = [coverage] if isinstance(coverage, int | float) else coverage
    if images and data_dir:
        raise UserError("`images` takes the place of the run's own data, so `data_dir` has no meaning beside it.")
    found = scoring.evaluated(
        runs,
        _path(images),
        _plain(data_dir),
        device,
        skip_bad_files,
        shares,
        columns,
        _path(calibration),
        _path(output),
    )
    if output and pages.is_page(Path(output)):
        pages.write_evaluation(found, Path(output), thumbnails)
    elif output:
        scoring.write_json(found.scores, Path(output))
    return found.scores


def inspect_site(
    model: PathLike,
    images: PathLike | Sequence[PathLike],
    *,
    output: PathLike | None = None,
    calibration: PathLike | None = None,
    save_calibration: PathLike | None = None,
    thumbnails: bool = True,
    device: str | None = None,
    skip_bad_files: bool = False,
    plugins: Collection[str] = (),
    **reading: Any,
) -> dict[str, Any]:
    """Tells, without labels, how a new site's images differ from the sources' and how well the model may do there.

    Args:
        model: A calibrated run's folder, or its model file.
        images: Image files, folders of them, or manifests.
        output: A JSON file to write or, if its name ends in `.html`, a page.
        calibration: A file from `calibrate --output`, in place of the model's own.
        save_calibration: Where to write a calibration whose thresholds for abstaining are set on these images.
        thumbnails: Whether the page shows images.
        device: By default a GPU if there is one.
        skip_bad_files: Leave out files that are missing or broken.
        plugins: Modules to import first.
        **reading: How to read a manifest: `path_column`, `encoding` and `image_root`.

    Returns:
        The report, with `shift_p_value`, `estimated_accuracy`, `class_shares`, `nearest_source` and `least_familiar`.

    Raises:
        UserError: If there are too few images, or the model is not calibrated.

    Examples:
        >>> import domainbed_ext
        >>> report = domainbed_ext.inspect_site("runs/erm", "new_site")  # doctest: +SKIP
        >>> report["shift_p_value"], report["estimated_accuracy"]  # doctest: +SKIP
    """
    from domainbed_ext.inference import new_site, pages  # imports torch

    columns = _normalized(reading | {"plugins": plugins}, [*_READING, "plugins"])
    places = [Path(place) for place in ([images] if isinstance(images, str | os.PathLike) else images)]
    found = new_site.inspect(
        Path(model), places, device, skip_bad_files, columns, _path(calibration), _path(save_calibration), _path(output)
    )
    if output and pages.is_page(Path(output)):
        pages.write_site(found, Path(output), thumbnails)
    elif output:
        new_site.write_json(found.report, Path(output))
    return found.report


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
    from domainbed_ext.reporting import figures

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
        from domainbed_ext.inference import model_figures  # imports torch

        drawn = getattr(model_figures, figure)(folders, _plain(data_dir), written)
    if output:
        log.info("Wrote " + " and ".join(map(str, figures.save(drawn, Path(output)))))
    return drawn


def _path(given: PathLike | None) -> Path | None:
    return None if given is None else Path(given)


def rescoring(images: PathLike | None, metric: str) -> Rescoring | None:
    if images is None:
        return None
    from domainbed_ext.inference.rescoring import Rescorer  # imports torch
    from domainbed_ext.reporting.presenting import Rescoring

    return Rescoring(visible(Path(images).resolve().name), Rescorer(Path(images), metric))


def sweep_request(flags: dict[str, Any]) -> tuple[Request, Launcher]:
    from domainbed_ext.sweeping import launchers, request
    from domainbed_ext.sweeping.jobs import Search

    _normalized({"plugins": flags.get("plugins")}, ["plugins"])  # they may bring a launcher
    options = launchers.options()
    given = _normalized(
        flags, [*request.FLAGS, *request.ACTIONS, *options, "command_launcher", "seed", "skip_confirmation"]
    )
    if given.get("seed"):
        log.warn("--seed changes nothing, as in DomainBed. For repeats, use --n_trials.")
    made = request.Request.of(given)
    _typed(TrainArgs.from_dict, made.train)
    _typed(lambda values: msgspec.convert(values, Search), made.search)
    chosen = {name: value for name, value in given.items() if name in options}
    return made, launchers.make(given.get("command_launcher", "local"), chosen)


def _keywords(arguments: dict[str, Any], *left_out: str) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if name not in ("other", *left_out)} | arguments["other"]


def _normalized(flags: dict[str, Any], known: Collection[str]) -> dict[str, Any]:
    """As the command line would give them, and with their plugins loaded. None is the default."""
    for name in flags.keys() - {*known, "split"}:
        raise UnknownName("keyword", name, [*known, "split"], "Hyperparameters go in `hparams`.")
    given: dict[str, Any] = {}
    for name, value in flags.items():
        if value is not None and name in _LISTS:
            items = value if isinstance(value, list | tuple | range) else [value]
            given[name] = [_plain(item) for item in items]
        elif value is not None:
            given[name] = _plain(value)
    if isinstance(given.get("hparams"), dict):
        try:
            given["hparams"] = json.dumps(given["hparams"], sort_keys=True, default=_json) if given["hparams"] else None
        except TypeError as error:
            raise UserError(f"`hparams` holds {error}, which is no number, text or list.") from None
    if "hparams" in given or "split" in given:
        given["hparams"] = hparam.with_split(given.get("hparams"), given.pop("split", None))
    plugins.load(given.get("plugins", []))
    return {
        name: value
        for name, value in given.items()
        if value is not None and (value or name not in ("plugins", "log_to"))
    }


def _plain(value: Any) -> Any:
    """A class is registered, and stands for its name."""
    if isinstance(value, type) and issubclass(value, datasets.MultipleDomainDataset):
        return datasets.register_dataset(value).__name__
    if isinstance(value, type):
        from domainbed_ext import algorithms

        return algorithms.register_algorithm(value).__name__
    return os.fspath(value) if isinstance(value, os.PathLike) else hparam.plain(value)


def _json(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(repr(value))


def _typed(make: Callable[[dict[str, Any]], Any], values: dict[str, Any]) -> Any:
    try:
        return make(values)
    except msgspec.ValidationError as error:
        raise UserError(f"A keyword has the wrong type: {error}") from None
