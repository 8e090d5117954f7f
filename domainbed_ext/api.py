"""The Python API. Keywords are the commands' flags; errors are raised, and messages go to `logging`."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from domainbed_ext import datasets, hparam, log, plugins
from domainbed_ext.errors import JobsFailed, UnknownName, UserError
from domainbed_ext.runs.arguments import TrainArgs
from domainbed_ext.runs.metrics import ACCURACY
from domainbed_ext.runs.states import State

if TYPE_CHECKING:
    import pandas as pd

    from domainbed_ext.sweeping.launchers.base import Launcher
    from domainbed_ext.sweeping.launching import SweepResult
    from domainbed_ext.sweeping.request import Request
    from domainbed_ext.training.session import TrainResult

_LISTS = ("test_envs", "plugins", "datasets", "algorithms", "recipe", "log_to")


def train(**flags: Any) -> TrainResult:
    """Trains, resumes or, if it is finished, only reads one run. Raises UserError or Diverged.

    `hparams` is a dict; `algorithm` and `dataset` may be classes; `test_envs` takes numbers or names.
    """
    if "test_env" in flags:
        flags["test_envs"] = flags.pop("test_env")
    given = _normalized(flags, TrainArgs.__dataclass_fields__)
    targets = given.pop("test_envs", [0])
    args = _typed(TrainArgs.from_dict, given)
    args.test_envs = datasets.resolve_test_envs(args.dataset, args.data_dir, targets, args.overrides)
    args.check()
    from domainbed_ext.training import session  # imports torch

    return session.train(args)


def sweep(output_dir: str | os.PathLike[str], **flags: Any) -> SweepResult:
    """Launches what is missing of a sweep, without asking. Raises UserError, or after the last job JobsFailed."""
    from domainbed_ext.sweeping import launching

    request, launcher = sweep_request(flags)
    result = launching.launch(request, Path(output_dir), launcher)
    if result.failed:
        raise JobsFailed(result.summary)
    if State.DIVERGED in result.states.values():
        log.warn(result.summary)
    return result


def collect(
    input_dir: str | os.PathLike[str],
    *,
    metric: str = ACCURACY,
    recipe: str | None = None,
    plain: bool = False,
    plugins: Collection[str] = (),
    baseline: str | None = None,
    rows: Sequence[str] = (),
    rename: Mapping[str, str] | None = None,
    columns: Sequence[str] = (),
) -> pd.DataFrame:
    """A line for each cell of a sweep's tables, with its figure in the column named after the metric."""
    from domainbed_ext.reporting import collecting, formats
    from domainbed_ext.reporting.presenting import Presentation

    _normalized({"plugins": plugins}, ["plugins"])
    report = collecting.collect(
        Path(input_dir), recipe, plain, metric, Presentation(rows, rename or {}, baseline, columns)
    )
    for line in formats.left_out_lines(report):
        log.warn(line)
    return formats.as_frame(report)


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
