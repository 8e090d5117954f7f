"""What the commands of `sweep` return."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from domainbed_ext.errors import EXIT_FAILED
from domainbed_ext.runs.storage.states import State

if TYPE_CHECKING:
    from domainbed_ext.training.speed.feature_cache import MissingFeatures


@dataclass(frozen=True)
class Cost:
    """What the missing jobs of a sweep would need on this machine.

    Attributes:
        seconds: The time until all have ended.
        disk_bytes: The disk space that they keep in the sweep's folder.
        running_disk_bytes: The further disk space of one job while it runs, for its resume state.
        host_bytes: The peak memory of one job.
        gpu_bytes: The peak GPU memory of one job.
        missing_features: The features that the cache still lacks, by the description of their frozen backbone.
    """

    seconds: float
    disk_bytes: int
    running_disk_bytes: int
    host_bytes: int
    gpu_bytes: int
    missing_features: dict[str, "MissingFeatures"]


@dataclass(frozen=True)
class SweepResult:
    """The state of a sweep after one of its commands.

    Attributes:
        folder: The sweep's folder.
        states: The state of each job, by the name of its folder.
        summary: The command's closing lines. After a launch, they are those of `sweep status`.
        exit_code: The command's exit code. It is 1 if a job failed or is damaged, and else 3 if one diverged.
        cost: After `check`, the time, memory and disk space that the missing jobs need.
    """

    folder: Path
    states: dict[str, State]
    summary: str = ""
    exit_code: int = 0
    cost: Cost | None = None

    @property
    def failed(self) -> bool:
        """Whether a job that was to run is not done, for any cause but divergence."""
        return self.exit_code == EXIT_FAILED

    def __fspath__(self) -> str:
        """Lets the result stand for its folder, as in `collect(result)`."""
        return str(self.folder)

    def __str__(self) -> str:
        return self.summary
