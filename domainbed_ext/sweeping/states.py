"""The state of each job of a sweep, from its files, its lock and the launches that claimed it."""

import os
import time
from collections.abc import Iterable
from contextlib import suppress
from enum import StrEnum
from pathlib import Path

from domainbed_ext import files, run_folder
from domainbed_ext.sweeping import claims, plans, slurm
from domainbed_ext.sweeping.jobs import Job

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
    claimed = claims.queued(sweep_dir)
    slurm_ids = claims.slurm_ids(sweep_dir)
    return {name: _state(sweep_dir / name, name in claimed, slurm_ids.get(name)) for name in folders}


def _state(folder: Path, claimed: bool, slurm_id: str | None) -> State:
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
    # A job that Slurm started and no longer has was killed, or crashed before it could say why.
    if run_folder.FAILED in present or (slurm_id and slurm.error_log(folder.parent, slurm_id).exists()):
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


def reasons(folders: Iterable[str], sweep_dir: Path) -> dict[str, str]:
    """Why each of these jobs failed or diverged."""
    slurm_ids = claims.slurm_ids(sweep_dir)

    def reason(name: str) -> str:
        for note in (run_folder.DIVERGED, run_folder.FAILED):
            with suppress(FileNotFoundError):
                return (sweep_dir / name / note).read_text(encoding="utf-8", errors="replace").strip()
        return slurm.last_words(sweep_dir, slurm_ids[name]) if name in slurm_ids else ""

    return {name: reason(name) for name in folders}
