"""Launchers, as in DomainBed: functions of a list of shell commands. Add your own to REGISTRY."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from domainbed_ext.errors import UserError
from domainbed_ext.sweeping import slurm, workers


def local_launcher(commands: Sequence[str], parallel_jobs: int | None = None) -> None:
    """Runs the commands on this machine, one at a time unless told otherwise."""
    workers.run_in_workers(commands, _sharing_cores([{}] * (parallel_jobs or 1)))


def dummy_launcher(commands: Sequence[str]) -> None:
    """Prints the commands, and runs nothing."""
    for command in commands:
        print(f"Dummy launcher: {command}")


def multi_gpu_launcher(commands: Sequence[str], jobs_per_gpu: int = 1) -> None:
    """Runs the commands on all visible GPUs at once."""
    gpus = visible_gpus()
    workers.run_in_workers(commands, _sharing_cores([{"CUDA_VISIBLE_DEVICES": gpu} for gpu in gpus * jobs_per_gpu]))


def slurm_launcher(
    commands: Sequence[str],
    options: slurm.SlurmOptions | None = None,
    log_dir: Path = Path(slurm.LOGS),
    parallel_jobs: int | None = None,
    on_submitted: Callable[[dict[str, str]], None] = lambda job_ids: None,
) -> None:
    """Submits the commands as job arrays, and returns without waiting for them."""
    slurm.check_available()
    slurm.submit(commands, options or slurm.SlurmOptions(), log_dir, parallel_jobs, on_submitted)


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


def _sharing_cores(environments: list[dict[str, str]]) -> list[dict[str, str]]:
    if len(environments) == 1 or "OMP_NUM_THREADS" in os.environ:
        return environments
    import torch

    # torch counts the cores that this process may use, which on a shared node are few of all.
    threads = str(max(1, torch.get_num_threads() // len(environments)))
    return [environment | {"OMP_NUM_THREADS": threads} for environment in environments]


REGISTRY: dict[str, Callable[..., None]] = {
    "local": local_launcher,
    "dummy": dummy_launcher,
    "multi_gpu": multi_gpu_launcher,
    "slurm": slurm_launcher,
}
