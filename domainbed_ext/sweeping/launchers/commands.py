"""Launchers as DomainBed has them: functions of a list of shell commands."""

import subprocess
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import ClassVar

from domainbed_ext.sweeping import slurm_queue
from domainbed_ext.sweeping.jobs import Job
from domainbed_ext.sweeping.launchers.base import Launcher
from domainbed_ext.sweeping.launchers.local import Local, MultiGpu
from domainbed_ext.sweeping.launchers.slurm import Slurm  # noqa: F401  (importing registers it)
from domainbed_ext.sweeping.launchers.workers import Task


class CommandLauncher(Launcher):
    """Stands for such a function, which may well return before its commands end."""

    WAITS: ClassVar[bool] = False
    # It may also just print them.
    MARKS_JOBS: ClassVar[bool] = False

    def __init__(self, function: Callable[[list[str]], None]) -> None:
        self._function = function

    def launch(self, jobs: Sequence[Job]) -> None:
        self._function([job.command() for job in jobs])


def local_launcher(commands: Sequence[str], parallel_jobs: int | None = None) -> None:
    """Runs the commands on this machine, one at a time unless told otherwise."""
    Local(parallel_jobs or 1).run(_in_shells(commands))  # type: ignore[call-arg]


def dummy_launcher(commands: Sequence[str]) -> None:
    """Prints the commands, and runs nothing."""
    for command in commands:
        print(f"Dummy launcher: {command}")


def multi_gpu_launcher(commands: Sequence[str], jobs_per_gpu: int = 1) -> None:
    """Runs the commands on all visible GPUs at once."""
    MultiGpu(jobs_per_gpu).run(_in_shells(commands))  # type: ignore[call-arg]


def slurm_launcher(
    commands: Sequence[str],
    options: slurm_queue.SlurmOptions | None = None,
    log_dir: Path = Path(slurm_queue.LOGS),
    parallel_jobs: int | None = None,
    on_submitted: Callable[[dict[str, str]], None] = lambda job_ids: None,
) -> None:
    """Submits the commands as job arrays, and returns without waiting for them."""
    slurm_queue.check_available()
    for ids in slurm_queue.submit(_in_shells(commands), options or slurm_queue.SlurmOptions(), log_dir, parallel_jobs):
        on_submitted({commands[number]: job_id for number, job_id in ids.items()})


def _in_shells(commands: Sequence[str]) -> list[Task]:
    return [partial(subprocess.call, command, shell=True) for command in commands]


REGISTRY: dict[str, Callable[..., None]] = {
    "local": local_launcher,
    "dummy": dummy_launcher,
    "multi_gpu": multi_gpu_launcher,
    "slurm": slurm_launcher,
}
