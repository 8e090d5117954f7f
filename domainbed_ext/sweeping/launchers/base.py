"""The base class of all launchers, and their registry."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Annotated, ClassVar, TypeVar

import msgspec

from domainbed_ext.runs.arguments import TrainArgs
from domainbed_ext.sweeping.jobs import Job

Positive = Annotated[int, msgspec.Meta(ge=1)]
# Two launchers have this option, and it has one entry in the help.
PARALLEL_JOBS_HELP = "The jobs at a time. By default the local launcher runs one, and Slurm as many as it can."


@dataclass
class Launcher:
    """Decides where a sweep's jobs run. A subclass's annotated attributes become flags and keywords of `sweep`.

    Attributes:
        TRAINS: Whether its jobs are trained at all.
        WAITS: Whether they have ended when `launch` returns. If not, they count as queued until they start.

    Examples:
        >>> @register_launcher("one_by_one")
        ... class OneByOne(Launcher):
        ...     limit: int = 100
        ...
        ...     def launch(self, jobs):
        ...         for job in jobs[: self.limit]:
        ...             job.run()
    """

    TRAINS: ClassVar[bool] = True
    WAITS: ClassVar[bool] = True
    # Whether it holds a job back until the Slurm jobs in the job's `after` have ended.
    ORDERS_JOBS: ClassVar[bool] = False

    def launch(self, jobs: Sequence[Job]) -> Iterable[dict[str, str]] | None:
        """Calls each job's `run`, here or in another process, or has a shell run its `command`.

        A launcher that hands jobs to Slurm yields their ids by folder. Just those jobs then count as queued, for as
        long as Slurm has them.
        """
        raise NotImplementedError

    def queued(self, jobs: Sequence[Job]) -> Iterable[Job]:
        """Returns those of its earlier jobs that it still has in its queue. None of the given jobs has started.

        The others are launched again. Override this to ask your scheduler. By default all are taken to be queued.
        """
        return jobs

    def over_rounds(self) -> AbstractContextManager[None]:
        """Returns a context around the several calls of `launch` that halving and derived rows take."""
        return nullcontext()

    def check(self, template: TrainArgs) -> None:
        """Raises UserError, before any work, if jobs with these arguments cannot run here."""

    def jobs_at_once(self) -> int:
        """Returns how many jobs run side by side."""
        return 1

    def threads_per_job(self) -> int:
        """Returns how many CPU threads each job gets."""
        import torch

        return torch.get_num_threads()


LAUNCHERS: dict[str, type[Launcher]] = {}
_LauncherClass = TypeVar("_LauncherClass", bound=type[Launcher])


def register_launcher(name: str) -> Callable[[_LauncherClass], _LauncherClass]:
    """Returns a class decorator that makes a launcher available to `--command_launcher`. `Launcher` has an example.

    Args:
        name: The launcher's name on the command line.
    """

    def register(launcher_class: _LauncherClass) -> _LauncherClass:
        LAUNCHERS[name] = dataclass(launcher_class)
        return launcher_class

    return register
