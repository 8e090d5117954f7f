"""Launchers, which decide where a sweep's jobs run."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from domainbed_ext import plugins
from domainbed_ext.errors import UnknownName, UserError
from domainbed_ext.sweeping.launchers import shell
from domainbed_ext.sweeping.launchers.base import LAUNCHERS, Launcher
from domainbed_ext.sweeping.launchers.local import Local, MultiGpu
from domainbed_ext.sweeping.launchers.slurm import Slurm
from domainbed_ext.utils import limits, log
from domainbed_ext.utils.options import Option, options_of_class, values_for

BUILTIN = (Local, MultiGpu, Slurm)


def registered_options() -> list[Option]:
    """Returns the options of every registered launcher, those of plugins included."""
    plugins.load_installed()
    options = []
    for name, launcher_class in LAUNCHERS.items():
        for option in options_of_class(launcher_class):
            options.append(replace(option, help=option.help or f"An option of the {name} launcher."))
    return options


def make(name: str, values: Mapping[str, Any]) -> Launcher:
    """Returns the launcher of this name, set up with those of a sweep's options that are its own."""
    plugins.load_installed()
    function = shell.REGISTRY.get(name)
    used = {}
    launcher: Launcher
    # A user's function is taken even if it has the name of a built-in launcher.
    if function and (name not in LAUNCHERS or function.__module__ != shell.__name__):
        launcher = shell.FunctionLauncher(function)
    elif name in LAUNCHERS:
        used = values_for(LAUNCHERS[name], values)
        try:
            launcher = LAUNCHERS[name](**used)
        except TypeError as error:  # an option without a default was not given
            raise UserError(f"The {name} launcher cannot be set up: {error}") from None
    else:
        raise UnknownName("launcher", name, dict.fromkeys([*LAUNCHERS, *shell.REGISTRY]))
    launcher_options = {option.name for option in registered_options()}
    for unused in sorted(launcher_options.intersection(values).difference(used)):
        log.warn(f"--{unused} has no effect under the {name} launcher.")
    limits.check("The number of jobs at a time", launcher.jobs_at_once(), limits.PARALLEL_JOBS)
    return launcher
