"""The launchers for this machine."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import ClassVar

from domainbed_ext.errors import UserError
from domainbed_ext.runs.arguments import TrainArgs
from domainbed_ext.sweeping.jobs import Job
from domainbed_ext.sweeping.launchers import workers
from domainbed_ext.sweeping.launchers.base import Launcher, Positive, option, register_launcher
from domainbed_ext.utils import log


@register_launcher("dummy")
class Dummy(Launcher):
    TRAINS: ClassVar[bool] = False

    def launch(self, jobs: Sequence[Job]) -> None:
        if jobs:
            log.info("\n".join(f"Dummy launcher: {job.command()}" for job in jobs))


class InWorkers(Launcher):
    _idle: list[workers.Worker] | None = None

    @contextmanager
    def over_rounds(self) -> Iterator[None]:
        idle: list[workers.Worker] = []
        self._idle = idle
        try:
            yield
        finally:
            self._idle = None
            for worker in idle:
                worker.stop()

    def devices(self) -> list[dict[str, str]]:
        """What each worker's environment needs for its device."""
        return [{}] * self.jobs_at_once()

    def launch(self, jobs: Sequence[Job]) -> None:
        self.run([job.run for job in jobs], lambda number, reason: jobs[number].note_failure(reason))

    def run(self, tasks: Sequence[workers.Task], on_failure: workers.OnFailure | None = None) -> None:
        threads = {"OMP_NUM_THREADS": str(self.threads_per_job())} if self._shares_cores() else {}
        workers.run_in_workers(tasks, [device | threads for device in self.devices()], on_failure, self._idle)

    def check(self, template: TrainArgs) -> None:
        from domainbed_ext.training.speed import devices  # imports torch

        devices.check(template.device)

    def threads_per_job(self) -> int:
        # torch counts the cores that this process may use, which on a shared node are few of all.
        return max(1, super().threads_per_job() // (self.jobs_at_once() if self._shares_cores() else 1))

    def _shares_cores(self) -> bool:
        return self.jobs_at_once() > 1 and "OMP_NUM_THREADS" not in os.environ


@register_launcher("local")
class Local(InWorkers):
    parallel_jobs: Positive = option(1, "local: jobs at a time (default 1); slurm: a cap on them")

    def jobs_at_once(self) -> int:
        return self.parallel_jobs


@register_launcher("multi_gpu")
class MultiGpu(InWorkers):
    jobs_per_gpu: Positive = option(1, "for multi_gpu")

    def devices(self) -> list[dict[str, str]]:
        return [{"CUDA_VISIBLE_DEVICES": gpu} for gpu in visible_gpus() * self.jobs_per_gpu]

    def check(self, template: TrainArgs) -> None:
        if template.device not in (None, "cuda"):
            raise UserError(
                f"The multi_gpu launcher gives each job its GPU, so it cannot take --device {template.device}."
            )
        visible_gpus()
        super().check(template)

    def jobs_at_once(self) -> int:
        return len(visible_gpus()) * self.jobs_per_gpu


def visible_gpus() -> list[str]:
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
