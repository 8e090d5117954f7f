"""The launchers for this machine."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import ClassVar

from domainbed_ext.errors import UserError
from domainbed_ext.runs.arguments import TrainArgs
from domainbed_ext.sweeping import time_left
from domainbed_ext.sweeping.jobs import Job
from domainbed_ext.sweeping.launchers import workers
from domainbed_ext.sweeping.launchers.base import PARALLEL_JOBS_HELP, Launcher, Positive, register_launcher
from domainbed_ext.utils import log
from domainbed_ext.utils.options import option
from domainbed_ext.utils.processes import Worker


@register_launcher("dummy")
class Dummy(Launcher):
    """Prints each job's command, and runs nothing."""

    TRAINS: ClassVar[bool] = False

    def launch(self, jobs: Sequence[Job]) -> None:
        if jobs:
            log.info("\n".join(f"Dummy launcher: {job.command()}" for job in jobs))


class InWorkers(Launcher):
    """Runs the jobs in worker processes, and waits for them."""

    # The workers that wait for the next round, while a launch has several.
    _idle: list[Worker] | None = None

    def launch(self, jobs: Sequence[Job]) -> None:
        progress = _Progress(jobs, self.jobs_at_once())
        self.run([job.run for job in jobs], progress.on_end)

    def run(self, tasks: Sequence[workers.Task], on_end: workers.OnEnd) -> None:
        """Runs any tasks in this launcher's workers."""
        threads = {"OMP_NUM_THREADS": str(self.threads_per_job())} if self._shares_cores() else {}
        environments = [variables | threads for variables in self.device_variables()]
        workers.run_in_workers(tasks, environments, on_end, self._idle)

    def device_variables(self) -> list[dict[str, str]]:
        """Returns, for each worker, the environment variables that give it its device."""
        return [{} for _ in range(self.jobs_at_once())]

    @contextmanager
    def over_rounds(self) -> Iterator[None]:
        idle: list[Worker] = []
        self._idle = idle
        try:
            yield
        finally:
            self._idle = None
            for worker in idle:
                worker.stop()

    def check(self, template: TrainArgs) -> None:
        from domainbed_ext.training.speed import devices  # imports torch

        devices.check(template.device)

    def threads_per_job(self) -> int:
        # torch counts the cores that this process may use, which on a shared node are only some of its cores.
        threads = super().threads_per_job()
        return max(1, threads // self.jobs_at_once()) if self._shares_cores() else threads

    def _shares_cores(self) -> bool:
        """Says whether the cores are to be divided among the workers, because the user has set no number of threads."""
        return self.jobs_at_once() > 1 and "OMP_NUM_THREADS" not in os.environ


@register_launcher("local")
class Local(InWorkers):
    """Runs the jobs on this machine's default device."""

    parallel_jobs: Positive = option(1, PARALLEL_JOBS_HELP)

    def jobs_at_once(self) -> int:
        return self.parallel_jobs


@register_launcher("multi_gpu")
class MultiGpu(InWorkers):
    """Runs the jobs on all visible GPUs, each job on one."""

    jobs_per_gpu: Positive = option(1, "The jobs at a time on each GPU, under the multi_gpu launcher.")

    def device_variables(self) -> list[dict[str, str]]:
        return [{"CUDA_VISIBLE_DEVICES": gpu} for gpu in visible_gpus() * self.jobs_per_gpu]

    def check(self, template: TrainArgs) -> None:
        if template.device not in (None, "cuda"):
            raise UserError(
                f"The multi_gpu launcher gives each job its GPU, so it cannot take --device {template.device}."
            )
        visible_gpus()  # raises if there is none
        super().check(template)

    def jobs_at_once(self) -> int:
        return len(visible_gpus()) * self.jobs_per_gpu


def visible_gpus() -> list[str]:
    """Returns the GPUs that this process may use, as CUDA_VISIBLE_DEVICES names them. Raises if there is none."""
    import torch

    count = torch.cuda.device_count()
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if count == 0:
        setting = "" if listed is None else f" with CUDA_VISIBLE_DEVICES={listed!r}"
        raise UserError(f"The multi_gpu launcher finds no GPU{setting}. Use --command_launcher local.")
    if listed is None:
        return [str(gpu) for gpu in range(count)]
    # CUDA stops reading the list at the first entry that is no GPU.
    return [gpu.strip() for gpu in listed.split(",") if gpu.strip()][:count]


class _Progress:
    """Logs a line as each job ends, with the time that the others still need."""

    def __init__(self, jobs: Sequence[Job], at_once: int) -> None:
        self._total = len(jobs)
        self._at_once = at_once
        self._remaining = dict(enumerate(jobs))
        self._time_left = time_left.TimeLeft()
        for job in jobs:  # some may resume
            self._observe(job)

    def on_end(self, position: int, failure: str | None) -> None:
        job = self._remaining.pop(position)
        self._observe(job)
        if failure:
            job.note_failure(failure)
            outcome = "did not finish"
        else:
            outcome = "is done" if job.args.stop_after is None else "is paused"
        estimate = self._time_left.describe(self._remaining.values(), self._at_once)
        if estimate:
            outcome += f"; time left: {estimate}"
        log.info(f"== Job {self._total - len(self._remaining)} of {self._total} {outcome} ==\n")

    def _observe(self, job: Job) -> None:
        self._time_left.observe(job, time_left.read_records(Path(job.args.output_dir)))
