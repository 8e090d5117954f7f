"""The commands that fill a table's empty cells."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from domainbed_ext import datasets, hparam
from domainbed_ext.runs.arguments import flag
from domainbed_ext.runs.identity import ARGUMENTS
from domainbed_ext.runs.run import Run
from domainbed_ext.runs.states import State


def launch_command(flags: Sequence[str], sweep_dir: Path, package: str = "domainbed_ext") -> str:
    return shlex.join(["python", "-m", f"{package}.scripts.sweep", "launch", *flags, *flag("output_dir", sweep_dir)])


def without(flags: Sequence[str], *names: str) -> list[str]:
    kept, keeping = [], True
    for word in flags:
        if word.startswith("--"):
            keeping = word[2:].partition("=")[0] not in names
        kept += [word] * keeping
    return kept


def fill_command(runs: Sequence[Run], trials: int, sweep_dir: Path, pairs: bool, folds: int | None = None) -> str:
    """The launch that runs what a row lacks. Finished jobs are recognised, and not run again."""
    # A run of the defaults may have come from another search's command.
    header = runs[-1].header
    args, draws = header.args, [run.header.args.hparams_seed for run in runs]
    values: dict[str, Any] = {"datasets": args.dataset, "algorithms": args.algorithm}
    values |= {"n_trials": trials, "n_hparams": max(draws) + 1}
    if min(draws):
        values["n_hparams_from"] = min(draws)
    if folds:
        values["folds"] = folds
    elif not pairs:
        values["single_test_envs"] = True
    # Without the flag the stopped runs would go on. Halving cannot hold out pairs.
    if not pairs and (stopped := [run for run in runs if run.state is State.STOPPED]):
        values["halving"] = True
        if metric := stopped[-1].header.args.given.get("metric"):
            values["metric"] = metric
    values |= {
        name: value for name, value in args.given.items() if name in ("data_dir", "hparams", *ARGUMENTS, "plugins")
    }
    if header.info and args.hparams:  # DomainBed's own sweep knows its jobs by the text as typed
        values["hparams"] = hparam.format_overrides(args.overrides)
    flags = [word for name, value in values.items() for word in flag(name, value)]
    if header.info or (datasets.find_dataset_class(args.dataset) and not header.extra_args):
        return launch_command(flags, sweep_dir)
    flags += [
        word
        for name, value in header.extra_args.items()
        if name in runs[-1].setting.values and value
        for word in flag(name, value)
    ]
    return launch_command([*flags, "--command_launcher", "local"], sweep_dir, "domainbed")
