"""The launcher for Slurm."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import ClassVar, Literal

import msgspec

from domainbed_ext.runs.arguments import TrainArgs
from domainbed_ext.sweeping import slurm_queue
from domainbed_ext.sweeping.jobs import Job
from domainbed_ext.sweeping.launchers.base import Launcher, Positive, option, register_launcher
from domainbed_ext.sweeping.slurm_queue import SlurmOptions
from domainbed_ext.utils import log


@register_launcher("slurm")
class Slurm(Launcher):
    WAITS: ClassVar[bool] = False
    # squeue says what is queued.
    MARKS_JOBS: ClassVar[bool] = False
    ORDERS_JOBS: ClassVar[bool] = True

    parallel_jobs: Positive | None = option(None, "local: jobs at a time (default 1); slurm: a cap on them")
    slurm_partition: str | None = None
    slurm_account: str | None = None
    slurm_minutes: Positive = option(SlurmOptions.minutes, "time limit per attempt")
    slurm_gpus: Literal[0, 1] = option(SlurmOptions.gpus, "per job, 0 or 1; a run uses one")
    slurm_cpus: Positive = SlurmOptions.cpus
    slurm_memory_gb: Positive | None = None
    slurm_options: str = option("", 'any other options of sbatch, such as "qos=long gres=gpu:a100:1"')

    def check(self, template: TrainArgs) -> None:
        slurm_queue.sbatch_parameters(self.slurm_options)
        slurm_queue.check_available()

    def launch(self, jobs: Sequence[Job]) -> Iterator[dict[str, str]]:
        options = SlurmOptions(**{name: getattr(self, f"slurm_{name}") for name in SlurmOptions.__dataclass_fields__})
        # A job that holds a GPU must not go on without it.
        device = jobs[0].args.device or ("cuda" if self.slurm_gpus else None)
        tasks = [partial(_run, msgspec.structs.replace(job, args=replace(job.args, device=device))) for job in jobs]
        log_dir = Path(jobs[0].args.output_dir).parent / slurm_queue.LOGS
        after = sorted({job_id.partition("_")[0] for job in jobs for job_id in job.after})
        for ids in slurm_queue.submit(tasks, options, log_dir, self.parallel_jobs, after):
            yield {jobs[number].folder: job_id for number, job_id in ids.items()}

    def jobs_at_once(self) -> int:
        return self.parallel_jobs or 1

    def threads_per_job(self) -> int:
        return min(self.slurm_cpus, super().threads_per_job())


def _run(job: Job) -> int:
    with log.on_console():
        code = job.run()
    if code:
        job.note_failure(f"The job ended with exit code {code}; see {slurm_queue.LOGS}.")
    return code
