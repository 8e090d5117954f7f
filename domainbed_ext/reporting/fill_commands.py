"""Writes the commands that fill a table's empty cells."""

import shlex
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from domainbed_ext import datasets, hparam
from domainbed_ext.reporting.tables.spec import TableSpec
from domainbed_ext.runs import older_runs
from domainbed_ext.runs.identity import ARGUMENTS
from domainbed_ext.runs.run import Run
from domainbed_ext.runs.selection import LEAVE_ONE_OUT, TRAINING_DOMAIN
from domainbed_ext.runs.storage.states import State
from domainbed_ext.utils.options import as_flags

_PASSED_ON_FROM_A_RUN = ("data_dir", "hparams", *ARGUMENTS, "metric", "plugins")


def launch_command(options: Mapping[str, Any], sweep_dir: Path, package: str = "domainbed_ext") -> str:
    """Returns the shell command that launches a sweep with these options."""
    flags = as_flags({**options, "output_dir": sweep_dir})
    return shlex.join(["python", "-m", f"{package}.scripts.sweep", "launch", *flags])


def metric_option(runs: Iterable[Run], table: TableSpec) -> dict[str, str]:
    """Returns the table's metric as an option, if some of these runs selected by another."""
    return {"metric": table.metric.name} if any(run.header.metric != table.metric.name for run in runs) else {}


def command_for_row(runs: Sequence[Run], table: TableSpec, sweep_dir: Path, trials: int) -> str:
    """Returns the launch of a whole row, worked out from the runs that it has. A launch skips the finished jobs."""
    # Sampled runs come last. The run of the defaults may have come from the command of another search.
    model_run = runs[-1]
    header, args = model_run.header, model_run.header.args
    samples = [run.header.args.hparams_seed for run in runs]
    options: dict[str, Any] = {
        "datasets": args.dataset,
        "algorithms": args.algorithm,
        "n_trials": trials,
        "n_hparams": max(samples) + 1,
        "n_hparams_from": min(samples) or None,
    }
    if table.folds:
        options["folds"] = table.folds
    elif table.rule is not LEAVE_ONE_OUT:
        options["single_test_envs"] = True

    options |= {name: value for name, value in args.given.items() if name in _PASSED_ON_FROM_A_RUN}
    # Without --halving the stopped runs go on, as the other selection rules need.
    if table.rule is TRAINING_DOMAIN and any(run.state is State.STOPPED for run in runs):
        options |= {"halving": True} | metric_option(runs, table)
    # DomainBed's sweep knows its jobs by the text of --hparams as it was typed, so that text is kept for its runs.
    if not header.is_foreign:
        has_only_older_runs = all(run.header.info.older_defaults for run in runs)
        overrides = (older_runs.former_overrides(header) if has_only_older_runs else {}) | args.overrides
        options["hparams"] = hparam.format_overrides(overrides) if overrides else None

    needs_their_code = header.is_foreign and (header.extra_args or not datasets.find_dataset_class(args.dataset))
    if not needs_their_code:
        return launch_command(options, sweep_dir)
    options |= {name: value for name, value in header.extra_args.items() if value and name in model_run.setting.values}
    return launch_command(options | {"command_launcher": "local"}, sweep_dir, "domainbed")
