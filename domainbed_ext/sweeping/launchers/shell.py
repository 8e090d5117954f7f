"""Launchers as DomainBed has them: functions that take a list of shell commands."""

import subprocess
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import ClassVar

from domainbed_ext.sweeping.jobs import Job
from domainbed_ext.sweeping.launchers.base import Launcher
from domainbed_ext.sweeping.launchers.local import InWorkers, Local, MultiGpu
from domainbed_ext.utils import log


class FunctionLauncher(Launcher):
    """Runs a sweep's jobs through such a function, which may return before its commands end."""

    WAITS: ClassVar[bool] = False

    def __init__(self, function: Callable[[list[str]], None]) -> None:
        self._function = function

    def launch(self, jobs: Sequence[Job]) -> Iterable[dict[str, str]]:
        self._function([job.command() for job in jobs])
        # The function may only have printed the commands, so no job counts as queued.
        return []


def local_launcher(commands: Sequence[str], parallel_jobs: int | None = None) -> None:
    """Runs the commands on this machine, one at a time unless told otherwise."""
    _run_in_shells(commands, Local(parallel_jobs or 1))  # type: ignore[call-arg]


def dummy_launcher(commands: Sequence[str]) -> None:
    """Prints the commands, and runs nothing."""
    for command in commands:
        print(f"Dummy launcher: {command}")


def multi_gpu_launcher(commands: Sequence[str], jobs_per_gpu: int = 1) -> None:
    """Runs the commands on all visible GPUs at once."""
    _run_in_shells(commands, MultiGpu(jobs_per_gpu))  # type: ignore[call-arg]


def _run_in_shells(commands: Sequence[str], launcher: InWorkers) -> None:
    def warn_of_failure(position: int, failure: str | None) -> None:
        if failure:
            log.warn(f"{failure} Its command was: {commands[position]}")

    launcher.run([partial(subprocess.call, command, shell=True) for command in commands], warn_of_failure)


REGISTRY: dict[str, Callable[..., None]] = {
    "local": local_launcher,
    "dummy": dummy_launcher,
    "multi_gpu": multi_gpu_launcher,
}
