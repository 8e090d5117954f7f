"""The launcher for Slurm."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Literal

from domainbed_ext.runs.arguments import TrainArgs
from domainbed_ext.sweeping import slurm_queue
from domainbed_ext.sweeping.jobs import Job
from domainbed_ext.sweeping.launchers.base import PARALLEL_JOBS_HELP, Launcher, Positive, register_launcher
from domainbed_ext.utils import log
from domainbed_ext.utils.options import option


@register_launcher("slurm")
class Slurm(Launcher):
    """Submits the jobs as arrays, and does not wait for them."""

    WAITS: ClassVar[bool] = False
    ORDERS_JOBS: ClassVar[bool] = True

    parallel_jobs: Positive | None = option(None, PARALLEL_JOBS_HELP)
    slurm_partition: str | None = option(None, "The Slurm partition to submit to.")
    slurm_account: str | None = option(None, "The Slurm account to charge.")
    slurm_minutes: Positive = option(240, "The time limit of a Slurm job, after which it is requeued and resumes.")
    slurm_gpus: Literal[0, 1] = option(1, "The GPUs of a Slurm job. A run uses at most one.")
    slurm_cpus: Positive = option(4, "The CPU cores of a Slurm job.")
    slurm_memory_gb: Positive | None = option(None, "The memory of a Slurm job, in GB.")
    slurm_options: str | None = option(None, 'Any other options of sbatch, such as "qos=long gres=gpu:a100:1".')

    def check(self, template: TrainArgs) -> None:
        slurm_queue.sbatch_parameters(self.slurm_options or "")
        slurm_queue.check_available()

    def launch(self, jobs: Sequence[Job]) -> Iterator[dict[str, str]]:
        # A job that holds a GPU must not go on without it.
        device = jobs[0].args.device or ("cuda" if self.slurm_gpus else None)
        tasks = [partial(_run_on_node, job.with_args(device=device)) for job in jobs]
        further = slurm_queue.sbatch_parameters(self.slurm_options or "")
        log_dir = Path(jobs[0].args.output_dir).parent / slurm_queue.LOGS
        after = sorted({slurm_queue.array_of(job_id) for job in jobs for job_id in job.after})
        for job_ids in slurm_queue.submit(tasks, self._resources(further), further, log_dir, self.parallel_jobs, after):
            yield {jobs[position].folder: job_id for position, job_id in job_ids.items()}

    def jobs_at_once(self) -> int:
        return self.parallel_jobs or 1

    def threads_per_job(self) -> int:
        return min(self.slurm_cpus, super().threads_per_job())

    def _resources(self, further: Mapping[str, object]) -> dict[str, Any]:
        """Returns what a job asks for, under submitit's names. `further` may ask for GPUs in its own way."""
        resources: dict[str, Any] = {"time": self.slurm_minutes, "cpus_per_task": self.slurm_cpus}
        if self.slurm_partition:
            resources["partition"] = self.slurm_partition
        if self.slurm_account:
            resources["account"] = self.slurm_account
        if self.slurm_memory_gb:
            resources["mem"] = f"{self.slurm_memory_gb}G"
        if self.slurm_gpus and not any(name.startswith("gpus") for name in further):
            resources["gres"] = f"gpu:{self.slurm_gpus}"
        return resources


def _run_on_node(job: Job) -> int:
    with log.on_console():
        code = job.run()
    if code:
        job.note_failure(f"The job ended with exit code {code}; see {slurm_queue.LOGS}.")
    return code
