"""The functions that run sweeps."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from domainbed_ext.api.old_keywords import (
    Domains,
    Names,
    PathLike,
    _keywords,
    _normalized,
    _typed,
)
from domainbed_ext.errors import JobsFailed
from domainbed_ext.hparam import Hparams
from domainbed_ext.runs.arguments import TrainArgs
from domainbed_ext.runs.states import State
from domainbed_ext.utils import log

if TYPE_CHECKING:
    from domainbed_ext.sweeping.launchers.base import Launcher
    from domainbed_ext.sweeping.launching import SweepResult
    from domainbed_ext.sweeping.planning.request import Request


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


def sweep_request(flags: dict[str, Any]) -> tuple[Request, Launcher]:
    from domainbed_ext.sweeping import launchers
    from domainbed_ext.sweeping.jobs import Search
    from domainbed_ext.sweeping.planning import request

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
