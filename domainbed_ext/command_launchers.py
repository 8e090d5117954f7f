"""For plugins: launchers. Subclass `Launcher`, or add a function of shell commands to REGISTRY, as in DomainBed."""

from domainbed_ext.sweeping.jobs import Job
from domainbed_ext.sweeping.launchers.base import Launcher, register_launcher
from domainbed_ext.sweeping.launchers.commands import (
    REGISTRY,
    dummy_launcher,
    local_launcher,
    multi_gpu_launcher,
    slurm_launcher,
)
from domainbed_ext.sweeping.launchers.local import visible_gpus

__all__ = [
    "REGISTRY",
    "Job",
    "Launcher",
    "dummy_launcher",
    "local_launcher",
    "multi_gpu_launcher",
    "register_launcher",
    "slurm_launcher",
    "visible_gpus",
]
