"""Where a sweep's jobs run."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import msgspec

from domainbed_ext import plugins
from domainbed_ext.errors import UnknownName, UserError
from domainbed_ext.sweeping.launchers import commands
from domainbed_ext.sweeping.launchers.base import LAUNCHERS, Launcher
from domainbed_ext.utils import limits
from domainbed_ext.utils.log import warn


def options() -> dict[str, dataclasses.Field[Any]]:
    """Those of every registered launcher."""
    plugins.load_installed()
    return {option.name: option for launcher in LAUNCHERS.values() for option in dataclasses.fields(launcher)}


def make(name: str, given: Mapping[str, Any]) -> Launcher:
    plugins.load_installed()
    function = commands.REGISTRY.get(name)
    # A user's function wins, also under the name of one of ours.
    if function and (name not in LAUNCHERS or function.__module__ != commands.__name__):
        launcher: Launcher = commands.CommandLauncher(function)
        own = set()
    elif name in LAUNCHERS:
        own = {option.name for option in dataclasses.fields(LAUNCHERS[name])}
        try:
            launcher = msgspec.convert({key: given[key] for key in own & given.keys()}, LAUNCHERS[name], strict=False)
        except msgspec.ValidationError as error:
            raise UserError(f"An option of the {name} launcher is wrong: {error}") from None
    else:
        raise UnknownName("launcher", name, dict.fromkeys([*commands.REGISTRY, *LAUNCHERS]))
    for option in sorted(given.keys() - own):
        warn(f"--{option} has no effect under the {name} launcher.")
    limits.check("The number of jobs at a time", launcher.jobs_at_once(), limits.PARALLEL_JOBS)
    return launcher
