"""Submits jobs as Slurm arrays, through submitit, and asks what became of them."""

import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from domainbed_ext.errors import UserError, counted
from domainbed_ext.utils import extras, log

LOGS = "slurm_logs"
_DEFAULT_ARRAY_LIMIT = 1000
# The last is srun's note of the exit code, and the cause comes before it.
_LOG_LINES_SHOWN = 3
_SET_BY_THE_LAUNCHER = ("array", "output", "error", "wrap")
# As in QOSMaxSubmitJobPerUserLimit, AssocMaxSubmitJobLimit and AssocGrpSubmitJobsLimit.
_SUBMIT_LIMIT = re.compile(r"\w*SubmitJob\w*")


@dataclass(frozen=True)
class SlurmOptions:
    partition: str | None = None
    minutes: int = 240
    gpus: int = 1
    cpus: int = 4
    memory_gb: int | None = None
    account: str | None = None
    # Further options of sbatch, as `sbatch_parameters` reads them.
    options: str = ""


def sbatch_parameters(text: str) -> dict[str, str | bool]:
    """Reads options of sbatch, typed as `qos=long exclusive` or `--qos=long --exclusive`, under submitit's names."""
    try:
        words = shlex.split(re.sub(r"(?<!\S)(--[\w-]+)\s+(?=[^\s-])", r"\1=", text))
    except ValueError as error:
        raise UserError(f"--slurm_options cannot be read ({error}): {text}") from None
    parameters: dict[str, str | bool] = {}
    for word in words:
        name, has_value, value = word.removeprefix("--").partition("=")
        if not re.fullmatch(r"[a-z][\w-]+", name) or "\n" in value:
            raise UserError(f'--slurm_options takes the long names of sbatch, as in "qos=long", not {word!r}.')
        if name in _SET_BY_THE_LAUNCHER:
            raise UserError(f"--slurm_options cannot set {name}, which the launcher needs for itself.")
        parameters[name.replace("-", "_")] = value if has_value else True
    return parameters


class SlurmJob:
    """A job resumes from its folder, so requeueing it is running it again."""

    def __call__(self, task: Callable[[], int]) -> None:
        if code := task():
            raise RuntimeError(f"exit code {code}")

    def checkpoint(self, task: Callable[[], int]) -> Any:
        import submitit

        return submitit.helpers.DelayedSubmission(self, task)


def check_available() -> None:
    extras.require("slurm", "The slurm launcher")
    if shutil.which("sbatch") is None:
        raise UserError("The slurm launcher needs sbatch, which is not on PATH. Run it on a cluster's login node.")


def submit(
    tasks: Sequence[Callable[[], int]],
    options: SlurmOptions,
    log_dir: Path,
    parallel_jobs: int | None,
    after: Sequence[str] = (),
) -> Iterator[dict[int, str]]:
    """Yields the job id of each task by its number, array by array. None starts before the jobs `after` have ended.

    Where the cluster caps a user's queued jobs, only the first tasks are submitted, as many as the cap allows.
    """
    import submitit

    executor = submitit.SlurmExecutor(log_dir, max_num_timeout=100)
    further = sbatch_parameters(options.options)
    asks_for_gpus = any(name.startswith("gpus") for name in further)
    parameters = {
        "partition": options.partition,
        "account": options.account,
        "gres": f"gpu:{options.gpus}" if options.gpus and not asks_for_gpus else None,
        "mem": f"{options.memory_gb}G" if options.memory_gb else None,
    }
    size, submitted, previous = array_limit(), 0, None
    while chunk := tasks[submitted : submitted + size]:
        extra = {"requeue": True} | further
        # Slurm caps each array alone, so under a cap the arrays run one after another.
        if awaited := [*after, *([previous] if parallel_jobs and previous else [])]:
            ours = ":".join(["afterany", *awaited])
            extra["dependency"] = f"{further['dependency']},{ours}" if "dependency" in further else ours
        executor.update_parameters(
            job_name="domainbed_ext",
            time=options.minutes,
            cpus_per_task=options.cpus,
            array_parallelism=parallel_jobs or len(chunk),
            additional_parameters=extra,
            **{name: value for name, value in parameters.items() if value is not None},
        )
        try:
            with _outside_the_allocation():
                jobs = executor.map_array(SlurmJob(), chunk)
        except submitit.core.utils.FailedJobError as error:
            if not (limit := _SUBMIT_LIMIT.search(str(error))):
                raise UserError(f"Slurm refused the jobs, after taking {submitted:,}: {str(error).strip()}") from None
            # The room that is left depends on several limits and on the user's other jobs, so it is found by trying.
            if size := len(chunk) // 2:
                continue
            log.info(
                f"Slurm took {submitted:,} of {counted(len(tasks), 'job')}, which is all that its cap on queued jobs "
                f"({limit[0]}) allows now. Once some have ended, launch again with the same flags."
            )
            return
        previous = jobs[0].job_id.split("_")[0]
        yield {number: job.job_id for number, job in enumerate(jobs, submitted)}
        submitted += len(chunk)
        log.info(f"Submitted {counted(len(chunk), 'job')} as Slurm job {previous}.")


@contextmanager
def _outside_the_allocation() -> Iterator[None]:
    """Jobs inherit the environment, and with it the settings of an allocation that the launch runs in."""
    import submitit

    if "SLURM_JOB_ID" not in os.environ:
        yield
        return
    # These are the user's own: where the cluster is, and defaults for sbatch.
    kept = {name: value for name, value in os.environ.items() if name == "SLURM_CONF" or name.startswith("SBATCH_")}
    with submitit.helpers.clean_env(extra_names=("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS")):
        os.environ.update(kept)
        yield


def array_limit() -> int:
    config = subprocess.run(["scontrol", "show", "config"], capture_output=True, text=True).stdout
    limits = re.findall(r"(?:MaxArraySize\s*= |max_array_tasks=)(\d+)", config)
    return max(1, min(map(int, limits), default=_DEFAULT_ARRAY_LIMIT))


def queue() -> set[str] | None:
    """From squeue, since sacct fails on clusters without accounting. None if Slurm cannot be asked."""
    try:
        command = ["squeue", "--noheader", "--all", "--array", "--format=%i"]
        return set(subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout.split())
    except (OSError, subprocess.SubprocessError):
        return None


def error_log(sweep_dir: Path, job_id: str) -> Path:
    """As submitit names it. Slurm creates it when the job starts."""
    return sweep_dir / LOGS / f"{job_id}_0_log.err"


def last_words(sweep_dir: Path, job_id: str) -> str:
    file = error_log(sweep_dir, job_id)
    lines = [line.strip() for line in file.read_text(encoding="utf-8", errors="replace").splitlines() if line.strip()]
    return "\n    ".join([f"Slurm job {job_id} ended early. The end of {file}:", *lines[-_LOG_LINES_SHOWN:]])
