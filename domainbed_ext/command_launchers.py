"""Launchers for plugins. Subclass `Launcher` or, as in DomainBed, add a function of shell commands to REGISTRY."""

from domainbed_ext.sweeping.jobs import Job
from domainbed_ext.sweeping.launchers.base import Launcher, register_launcher
from domainbed_ext.sweeping.launchers.local import visible_gpus
from domainbed_ext.sweeping.launchers.shell import REGISTRY, dummy_launcher, local_launcher, multi_gpu_launcher

__all__ = [
    "REGISTRY",
    "Job",
    "Launcher",
    "dummy_launcher",
    "local_launcher",
    "multi_gpu_launcher",
    "register_launcher",
    "visible_gpus",
]
