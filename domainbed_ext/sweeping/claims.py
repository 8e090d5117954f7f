"""The one record of which jobs are queued.

A launch claims the jobs that it takes on, in a file under the sweep's `.claims`. It holds them while it lives. Before
it ends, it may pass them on to Slurm, or to another launcher that does not wait for them.
"""

import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import msgspec
from filelock import FileLock

from domainbed_ext.errors import Damaged
from domainbed_ext.runs.formats import versions
from domainbed_ext.runs.storage import run_folder
from domainbed_ext.sweeping import slurm_queue
from domainbed_ext.utils import files, log

CLAIMS = ".claims"


class _StoredClaim(msgspec.Struct):
    """A claim's file. Jobs are named by their folders."""

    # The jobs that the launch holds for as long as it holds the claim's lock.
    folders: list[str]
    # The jobs that Slurm took, with their ids.
    slurm_ids: dict[str, str] = {}
    # The jobs that another launcher took, with the size that each one's log had. A job that starts adds to its log.
    log_sizes: dict[str, int] = {}

    def write(self, path: Path) -> None:
        versions.CLAIM.write_json(path, msgspec.structs.asdict(self))


@contextmanager
def deciding(sweep_dir: Path) -> Iterator[None]:
    """Holds the sweep's lock from reading the states to acting on them, so that no two commands pick the same job."""
    (sweep_dir / CLAIMS).mkdir(parents=True, exist_ok=True)
    with FileLock(sweep_dir / CLAIMS / "deciding.lock"):
        yield


class Claim:
    """Makes jobs count as queued until it is released, or for as long as those who took them over have them."""

    def __init__(self, sweep_dir: Path, folders: Iterable[str]) -> None:
        self._sweep_dir = sweep_dir
        self._stored = _StoredClaim(list(folders))
        self._log_sizes = {folder: _log_size(sweep_dir / folder) for folder in self._stored.folders}
        self._path = sweep_dir / CLAIMS / f"{uuid.uuid4().hex}.json"
        self._lock = FileLock(self._path.with_suffix(".lock"))
        self._lock.acquire()
        self._stored.write(self._path)

    def hand_to_slurm(self, job_ids: Mapping[str, str]) -> None:
        """Keeps these jobs queued for as long as Slurm has them."""
        self._stored.slurm_ids.update(job_ids)
        self._stored.write(self._path)

    def hand_to_launcher(self) -> None:
        """Keeps each job queued until it starts, or until its folder is deleted."""
        for folder in self._stored.folders:
            (self._sweep_dir / folder).mkdir(exist_ok=True)
        self._stored.log_sizes = self._log_sizes
        self._stored.write(self._path)

    def release(self) -> None:
        if not (self._stored.slurm_ids or self._stored.log_sizes):
            self._path.unlink(missing_ok=True)
        self._lock.release()
        self._path.with_suffix(".lock").unlink(missing_ok=True)


def queued(sweep_dir: Path) -> set[str]:
    """Returns the folders of the jobs that someone is still to run or finish."""
    # The live launches are read first, because one may pass its jobs on and end in the meantime.
    return _with_live_launches(sweep_dir) | with_launchers(sweep_dir) | _with_slurm(sweep_dir)


def with_launchers(sweep_dir: Path) -> set[str]:
    """Returns the folders of the jobs that a launcher took without waiting, and that have not started."""
    folders = set()
    for claim in _read_all(sweep_dir).values():
        for folder, size in claim.log_sizes.items():
            path = sweep_dir / folder
            if path.is_dir() and _log_size(path) == size and not _has_failed(path):
                folders.add(folder)
    return folders


def slurm_ids(sweep_dir: Path) -> dict[str, str]:
    """Returns, by folder, the id of each job whose last launch went to Slurm."""
    return {folder: job_id for claim in _read_all(sweep_dir).values() for folder, job_id in claim.slurm_ids.items()}


def forget(sweep_dir: Path, folders: Collection[str]) -> None:
    """Forgets who took these jobs, so that an old launch does not decide the state of a deleted or relaunched job."""
    forgotten = set(folders)
    for path, claim in _read_all(sweep_dir).items():
        affected = forgotten & {*claim.slurm_ids, *claim.log_sizes}
        for folder in affected:
            claim.slurm_ids.pop(folder, None)
            claim.log_sizes.pop(folder, None)
        if affected:
            claim.write(path)


def _with_live_launches(sweep_dir: Path) -> set[str]:
    folders: set[str] = set()
    for path, claim in _read_all(sweep_dir).items():
        if files.is_locked(path.with_suffix(".lock")):
            folders.update(folder for folder in claim.folders if not _has_failed(sweep_dir / folder))
    return folders


def _with_slurm(sweep_dir: Path) -> set[str]:
    submitted = slurm_ids(sweep_dir)
    unfinished = {folder for folder in submitted if not (sweep_dir / folder / run_folder.DONE).exists()}
    if not unfinished:
        return set()
    in_queue = slurm_queue.queue()
    if in_queue is None:
        log.warn(f"squeue does not answer, so submitted jobs count as queued. If none is, delete {sweep_dir / CLAIMS}.")
        return unfinished
    return {folder for folder in unfinished if submitted[folder] in in_queue}


def _has_failed(folder: Path) -> bool:
    """Says whether a claimed job has failed since. A launch clears earlier failures when it claims."""
    return (folder / run_folder.FAILED).exists()


def _log_size(folder: Path) -> int:
    try:
        return (folder / run_folder.OUTPUT).stat().st_size
    except FileNotFoundError:
        return 0


def _read_all(sweep_dir: Path) -> dict[Path, _StoredClaim]:
    claims = {}
    for path in (sweep_dir / CLAIMS).glob("[!.]*.json"):
        try:
            claims[path] = msgspec.convert(versions.CLAIM.read_json(path), _StoredClaim)
        except FileNotFoundError:  # it has just been released
            continue
        except (Damaged, msgspec.ValidationError):
            raise Damaged(
                f"{path} is cut off or damaged. It lists jobs that a launch took on. Once none of those is queued, "
                "delete it."
            ) from None
    return claims
