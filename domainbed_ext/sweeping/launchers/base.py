"""The protocol that all launchers stand behind."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, TypeVar

import msgspec

from domainbed_ext.runs.arguments import TrainArgs
from domainbed_ext.sweeping.jobs import Job

Positive = Annotated[int, msgspec.Meta(ge=1)]


@dataclass
class Launcher:
    """Where a sweep's jobs run. A subclass's annotated attributes are its options, and become flags of `sweep`.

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
    # Whether jobs that it does not wait for are marked as queued in their folders.
    MARKS_JOBS: ClassVar[bool] = True
    # Whether it holds a job back until the Slurm jobs in its `after` have ended.
    ORDERS_JOBS: ClassVar[bool] = False

    def launch(self, jobs: Sequence[Job]) -> Iterable[dict[str, str]] | None:
        """Call each job's `run`, here or in another process, or have a shell run its `command`.

        A launcher that hands jobs to Slurm yields their ids by folder, so that they count as queued.
        """
        raise NotImplementedError

    def queued(self, jobs: Sequence[Job]) -> Iterable[Job]:
        """Of the jobs that it was given earlier and that have not started: those that it still has in its queue.

        The others are launched again. Override this to ask your scheduler; by default it has them all.
        """
        return jobs

    def over_rounds(self) -> AbstractContextManager[None]:
        """Returns a context around the several calls of `launch` that halving and derived rows take."""
        return nullcontext()

    def check(self, template: TrainArgs) -> None:
        """Raises UserError, before any work, if jobs like this cannot run here."""

    def jobs_at_once(self) -> int:
        return 1

    def threads_per_job(self) -> int:
        import torch

        return torch.get_num_threads()


LAUNCHERS: dict[str, type[Launcher]] = {}
_Class = TypeVar("_Class", bound=type[Launcher])


def register_launcher(name: str) -> Callable[[_Class], _Class]:
    """A class decorator that makes a launcher available to `--command_launcher`. `Launcher` has an example.

    Args:
        name: What the flag calls it.
    """

    def register(launcher_class: _Class) -> _Class:
        LAUNCHERS[name] = dataclass(launcher_class)
        return launcher_class

    return register


def option(default: Any, description: str) -> Any:
    return field(default=default, metadata={"help": description})
