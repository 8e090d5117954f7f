"""Submits jobs as Slurm arrays, through submitit, and asks what became of them."""

import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from domainbed_ext.errors import UserError, counted
from domainbed_ext.utils import extras, log

LOGS = "slurm_logs"
_DEFAULT_ARRAY_LIMIT = 1000
# The last line of a log is srun's note of the exit code, and the cause comes before it.
_LOG_LINES_SHOWN = 3
_SET_BY_THE_LAUNCHER = ("array", "output", "error", "wrap")
# This matches QOSMaxSubmitJobPerUserLimit, AssocMaxSubmitJobLimit and AssocGrpSubmitJobsLimit.
_SUBMIT_LIMIT = re.compile(r"\w*SubmitJob\w*")
_FLAG_BEFORE_ITS_VALUE = re.compile(r"(?<!\S)(--[\w-]+)\s+(?=[^\s-])")
_MOST_REQUEUES = 100


def sbatch_parameters(text: str) -> dict[str, str | bool]:
    """Reads options of sbatch, typed as `qos=long exclusive` or `--qos=long --exclusive`, under submitit's names."""
    try:
        words = shlex.split(_FLAG_BEFORE_ITS_VALUE.sub(r"\1=", text))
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
    """Runs a task on a node. A job resumes from its folder, so a requeued one is simply run again."""

    def __call__(self, task: Callable[[], int]) -> None:
        code = task()
        if code:
            raise RuntimeError(f"exit code {code}")

    def checkpoint(self, task: Callable[[], int]) -> Any:
        import submitit

        return submitit.helpers.DelayedSubmission(self, task)


def check_available() -> None:
    """Raises UserError if jobs cannot be submitted from this machine."""
    extras.require("slurm", "The slurm launcher")
    if shutil.which("sbatch") is None:
        raise UserError("The slurm launcher needs sbatch, which is not on PATH. Run it on a cluster's login node.")


def submit(
    tasks: Sequence[Callable[[], int]],
    resources: Mapping[str, Any],
    further: Mapping[str, str | bool],
    log_dir: Path,
    parallel_jobs: int | None,
    after: Sequence[str] = (),
) -> Iterator[dict[int, str]]:
    """Submits the tasks, and yields for each array the job ids of its tasks, by their positions.

    Where the cluster caps a user's queued jobs, only as many tasks as the cap allows are submitted.

    Args:
        tasks: Functions that can be pickled, and return an exit code.
        resources: What each task needs, as parameters of submitit's executor.
        further: Any other options of sbatch, from `sbatch_parameters`.
        log_dir: The folder for Slurm's logs and submitit's files.
        parallel_jobs: The most tasks that may run at a time.
        after: The Slurm jobs that must end before any task starts.
    """
    import submitit

    executor = submitit.SlurmExecutor(log_dir, max_num_timeout=_MOST_REQUEUES)
    array_size, submitted, awaited = array_limit(), 0, list(after)
    while submitted < len(tasks):
        array = tasks[submitted : submitted + array_size]
        executor.update_parameters(
            job_name="domainbed_ext",
            array_parallelism=parallel_jobs or len(array),
            additional_parameters={"requeue": True} | _with_dependency(further, awaited),
            **resources,
        )
        try:
            with _outside_the_allocation():
                jobs = executor.map_array(SlurmJob(), array)
        except submitit.core.utils.FailedJobError as error:
            limit = _SUBMIT_LIMIT.search(str(error))
            if limit is None:
                raise UserError(f"Slurm refused the jobs, after taking {submitted:,}: {str(error).strip()}") from None
            # The room that is left depends on several limits and on the user's other jobs, so it is found by trying.
            array_size = len(array) // 2
            if array_size:
                continue
            log.info(
                f"Slurm took {submitted:,} of {counted(len(tasks), 'job')}, which is all that its cap on queued jobs "
                f"({limit[0]}) allows now. Once some have ended, launch again with the same flags."
            )
            return
        yield {position: job.job_id for position, job in enumerate(jobs, submitted)}
        submitted += len(array)
        array_id = array_of(jobs[0].job_id)
        log.info(f"Submitted {counted(len(array), 'job')} as Slurm job {array_id}.")
        if parallel_jobs:  # Slurm caps each array alone, so the arrays must run one after another
            awaited = [*after, array_id]


def array_of(job_id: str) -> str:
    """Returns the id of the array that a task belongs to."""
    return job_id.partition("_")[0]


def _with_dependency(options: Mapping[str, str | bool], awaited: Sequence[str]) -> dict[str, str | bool]:
    """Returns the options of sbatch with a wait for these jobs added to any dependency that the user has set."""
    if not awaited:
        return dict(options)
    dependency = ":".join(["afterany", *awaited])
    if "dependency" in options:
        dependency = f"{options['dependency']},{dependency}"
    return {**options, "dependency": dependency}


@contextmanager
def _outside_the_allocation() -> Iterator[None]:
    """Hides the settings of an allocation that the launch runs in, which its jobs would otherwise inherit."""
    import submitit

    if "SLURM_JOB_ID" not in os.environ:
        yield
        return
    # These belong to the user: they say where the cluster is, and set defaults for sbatch.
    kept = {name: value for name, value in os.environ.items() if name == "SLURM_CONF" or name.startswith("SBATCH_")}
    with submitit.helpers.clean_env(extra_names=("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS")):
        os.environ.update(kept)
        yield


def array_limit() -> int:
    """Returns the most tasks that the cluster takes in one array."""
    config = subprocess.run(["scontrol", "show", "config"], capture_output=True, text=True).stdout
    limits = re.findall(r"(?:MaxArraySize\s*= |max_array_tasks=)(\d+)", config)
    return max(1, min(map(int, limits), default=_DEFAULT_ARRAY_LIMIT))


def queue() -> set[str] | None:
    """Returns the ids of the jobs that Slurm has, or None if it does not answer.

    This asks squeue, because sacct fails on clusters without accounting.
    """
    try:
        command = ["squeue", "--noheader", "--all", "--array", "--format=%i"]
        return set(subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout.split())
    except (OSError, subprocess.SubprocessError):
        return None


def error_log(sweep_dir: Path, job_id: str) -> Path:
    """Returns the path that submitit gives a job's error log. Slurm creates the file when the job starts."""
    return sweep_dir / LOGS / f"{job_id}_0_log.err"


def end_of_log(sweep_dir: Path, job_id: str) -> str:
    """Returns the last lines of a job's error log, as the reason why it ended early."""
    file = error_log(sweep_dir, job_id)
    lines = [line.strip() for line in file.read_text(encoding="utf-8", errors="replace").splitlines() if line.strip()]
    return "\n    ".join([f"Slurm job {job_id} ended early. The end of {file}:", *lines[-_LOG_LINES_SHOWN:]])
