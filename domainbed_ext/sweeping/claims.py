"""Which jobs of a sweep a live launch, or Slurm, has taken on."""

import uuid
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from domainbed_ext.errors import Damaged
from domainbed_ext.runs import folder as run_folder
from domainbed_ext.runs import versions
from domainbed_ext.sweeping import slurm_queue
from domainbed_ext.utils import files
from domainbed_ext.utils.log import warn

CLAIMS = ".claims"


@contextmanager
def deciding(sweep_dir: Path) -> Iterator[None]:
    """Held from reading the states to acting on them, so that two commands never pick the same job."""
    (sweep_dir / CLAIMS).mkdir(parents=True, exist_ok=True)
    with FileLock(sweep_dir / CLAIMS / "deciding.lock"):
        yield


class Claim:
    """Marks jobs as queued for as long as this process lives, or as Slurm has them."""

    def __init__(self, sweep_dir: Path, folders: Iterable[str]) -> None:
        self._folders = list(folders)
        self._path = sweep_dir / CLAIMS / f"{uuid.uuid4().hex}.json"
        self._lock = FileLock(self._path.with_suffix(".lock"))
        self._slurm_ids: dict[str, str] = {}
        self._lock.acquire()
        self._write()

    def hand_to_slurm(self, job_ids: dict[str, str]) -> None:
        self._slurm_ids |= job_ids
        self._write()

    def release(self) -> None:
        if not self._slurm_ids:
            self._path.unlink(missing_ok=True)
        self._lock.release()
        self._path.with_suffix(".lock").unlink(missing_ok=True)

    def _write(self) -> None:
        versions.CLAIM.write_json(self._path, {"folders": self._folders, "slurm_ids": self._slurm_ids})


def queued(sweep_dir: Path) -> set[str]:
    """The folders of the jobs that someone is still to run or finish."""
    found: set[str] = set()
    for path, claim in _read_all(sweep_dir):
        if files.is_locked(path.with_suffix(".lock")):
            # A launch clears old failures when it claims, so these are its own, and it is through with them.
            found |= {name for name in claim["folders"] if not (sweep_dir / name / run_folder.FAILED).exists()}
    # Read again: a launch may have handed its jobs to Slurm, and let go of its lock, since the first reading.
    submitted = slurm_ids(sweep_dir)
    unfinished = {name: job for name, job in submitted.items() if not (sweep_dir / name / run_folder.DONE).exists()}
    in_queue = slurm_queue.queue() if unfinished else set()
    if in_queue is None:
        warn(f"squeue does not answer, so submitted jobs count as queued. If none is, delete {CLAIMS} in the sweep.")
    return found | {name for name, job in unfinished.items() if in_queue is None or job in in_queue}


def slurm_ids(sweep_dir: Path) -> dict[str, str]:
    """By folder, for the jobs whose last launch went to Slurm."""
    return {name: job for _, claim in _read_all(sweep_dir) for name, job in claim["slurm_ids"].items()}


def forget_slurm_ids(sweep_dir: Path, folders: Collection[str]) -> None:
    """For jobs that are deleted or launched again, so that how they once ended is not taken for their state."""
    forgotten = set(folders)
    for path, claim in _read_all(sweep_dir):
        if forgotten & claim["slurm_ids"].keys():
            kept = {name: job for name, job in claim["slurm_ids"].items() if name not in forgotten}
            versions.CLAIM.write_json(path, claim | {"slurm_ids": kept})


def _read_all(sweep_dir: Path) -> list[tuple[Path, dict[str, Any]]]:
    found = []
    for path in (sweep_dir / CLAIMS).glob("[!.]*.json"):
        try:
            with suppress(FileNotFoundError):  # released meanwhile
                found.append((path, versions.CLAIM.read_json(path)))
        except Damaged as error:
            raise Damaged(
                f"{error} It lists jobs that a launch took on. Once none of those is queued, delete it."
            ) from None
    return found
