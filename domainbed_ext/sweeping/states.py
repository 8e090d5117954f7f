"""The state of each job of a sweep, from its files, its lock and the launches that claimed it."""

import os
import subprocess
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from enum import StrEnum
from pathlib import Path

from filelock import FileLock

from domainbed_ext import files, run_folder
from domainbed_ext.errors import warn
from domainbed_ext.sweeping import plans
from domainbed_ext.sweeping.jobs import Job

CLAIMS = ".claims"
# DomainBed's runs hold no lock. One that wrote this recently is taken to be alive.
_DOMAINBED_SILENCE_SECONDS = 3600


class State(StrEnum):
    DONE = "done"
    RUNNING = "running"
    QUEUED = "queued"
    FAILED = "failed"
    DIVERGED = "diverged"
    INTERRUPTED = "interrupted"
    ABANDONED = "left unfinished by DomainBed"
    NOT_STARTED = "not started"


TO_LAUNCH = (State.NOT_STARTED, State.INTERRUPTED, State.FAILED)
TO_DELETE = (State.INTERRUPTED, State.FAILED, State.ABANDONED)


def known_jobs(sweep_dir: Path) -> dict[str, Job]:
    """By folder: what was planned here, and what else has records, such as DomainBed's runs."""
    jobs = {job.folder: job for plan in plans.load_all(sweep_dir) for job in plan.jobs}
    for name in sorted(os.listdir(sweep_dir)) if sweep_dir.is_dir() else []:
        if name not in jobs:
            with suppress(run_folder.DamagedRun):
                if header := run_folder.read_header(sweep_dir / name):
                    jobs[name] = Job(header.args, header.setting, name)
    return jobs


def adopt_folders(jobs: Iterable[Job], sweep_dir: Path) -> None:
    """Points each job at the folder that already holds it, however its arguments were typed then."""
    known = known_jobs(sweep_dir)
    folders: dict[object, str] = {}
    for job in known.values():
        key = job.args.job_key(job.setting)
        if key not in folders or (sweep_dir / job.folder / run_folder.DONE).exists():
            folders[key] = job.folder
    for job in jobs:
        key = job.args.job_key(job.setting)
        if key not in folders and job.folder in known:
            # The same arguments, but another length: DomainBed's train ran one of our methods.
            job.folder = f"{job.folder}-{job.setting.steps}"
        job.folder = folders.setdefault(key, job.folder)


def states(folders: Iterable[str], sweep_dir: Path) -> dict[str, State]:
    claimed = _claimed(sweep_dir)
    return {name: _state(sweep_dir / name, name in claimed) for name in folders}


def _state(folder: Path, claimed: bool) -> State:
    try:
        present = set(os.listdir(folder))
    except FileNotFoundError:
        present = set()
    if run_folder.DONE in present:
        return State.DONE
    if run_folder.LOCK in present and files.is_locked(folder / run_folder.LOCK):
        return State.RUNNING
    if run_folder.DIVERGED in present:
        return State.DIVERGED
    if claimed:
        return State.QUEUED
    if run_folder.FAILED in present:
        return State.FAILED
    if "out.txt" in present and _is_domainbeds(folder):
        silence = time.time() - (folder / "out.txt").stat().st_mtime
        return State.RUNNING if silence < _DOMAINBED_SILENCE_SECONDS else State.ABANDONED
    if run_folder.RECORDS in present and run_folder.RESUME_STATE not in present:
        with suppress(run_folder.DamagedRun):
            if (header := run_folder.read_header(folder)) and not header.info:
                return State.ABANDONED
    return State.INTERRUPTED if present else State.NOT_STARTED


def _is_domainbeds(folder: Path) -> bool:
    with (folder / "out.txt").open("rb") as log:
        return log.readline().strip() == b"Environment:"


def reason(folder: Path) -> str:
    """Why a job failed or diverged."""
    notes = [folder / name for name in (run_folder.DIVERGED, run_folder.FAILED) if (folder / name).exists()]
    return notes[0].read_text(encoding="utf-8", errors="replace").strip() if notes else ""


@contextmanager
def deciding(sweep_dir: Path) -> Iterator[None]:
    """Held from reading the states to acting on them, so that two commands never pick the same job."""
    (sweep_dir / CLAIMS).mkdir(parents=True, exist_ok=True)
    with FileLock(sweep_dir / CLAIMS / "deciding.lock"):
        yield


class Claim:
    """Marks jobs as queued for as long as this process lives, or as Slurm has them."""

    def __init__(self, sweep_dir: Path, folders: Iterable[str]) -> None:
        self._sweep_dir, self._folders = sweep_dir, list(folders)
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
        files.write_versioned_json(self._path, {"folders": self._folders, "slurm_ids": self._slurm_ids})


def _claimed(sweep_dir: Path) -> set[str]:
    claimed: set[str] = set()
    submitted: list[tuple[str, str]] = []
    for path in (sweep_dir / CLAIMS).glob("[!.]*.json"):
        with suppress(FileNotFoundError):  # released meanwhile
            claim = files.read_versioned_json(path)
            submitted += claim["slurm_ids"].items()
            if files.is_locked(path.with_suffix(".lock")):
                # A launch clears old failures when it claims, so these are its own, and it is through with them.
                claimed |= {name for name in claim["folders"] if not (sweep_dir / name / run_folder.FAILED).exists()}
    submitted = [(name, job) for name, job in submitted if not (sweep_dir / name / run_folder.DONE).exists()]
    if submitted:
        in_queue = _slurm_queue()
        claimed |= {name for name, job in submitted if in_queue is None or job in in_queue}
    return claimed


def _slurm_queue() -> set[str] | None:
    """From squeue, since sacct fails on clusters without accounting. None if Slurm cannot be asked."""
    try:
        command = ["squeue", "--noheader", "--all", "--array", "--format=%i"]
        return set(subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout.split())
    except (OSError, subprocess.SubprocessError):
        warn(f"squeue does not answer, so submitted jobs count as queued. If none is, delete {CLAIMS} in the sweep.")
        return None
