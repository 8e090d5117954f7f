"""Caches the outcomes of autotuning, so that it runs once for all runs of the same shape on the same machine."""

import hashlib
import importlib.metadata
import json
import platform
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import msgspec
import torch
from filelock import FileLock

from domainbed_ext import plugins
from domainbed_ext.training.autotuning import autotune
from domainbed_ext.training.autotuning.comparison import Outcome, Request
from domainbed_ext.training.setup import RunContext
from domainbed_ext.training.speed import devices
from domainbed_ext.training.speed.settings import SpeedSettings
from domainbed_ext.utils import files, log
from domainbed_ext.utils.cache_dir import autotuning_dir
from domainbed_ext.version import __version__

# A candidate that keeps running out of memory or time rests for a day, or each job of a sweep would wait for it.
_SHORTAGES_BEFORE_A_REST = 3
_REST_SECONDS = 86_400


def outcomes_for(run: RunContext, candidates: Sequence[SpeedSettings]) -> list[Outcome]:
    """Returns the outcome of the plain settings and of each candidate, from the cache or by autotuning."""
    file = autotuning_dir() / f"{_cache_key(run, candidates)}.json"
    file.parent.mkdir(parents=True, exist_ok=True)
    # Jobs that start together wait for one verdict, and so they all take the same settings.
    with FileLock(file.with_suffix(".lock")):
        request, cached = request_for(run, candidates), _read(file)
        if cached:
            request.candidates[1:] = _worth_another_try(cached, file)
            if len(request.candidates) == 1:
                return list(cached.values())
        outcomes = _autotune(request)
        if outcomes[0].problem:
            # Without the plain steps there is no verdict, and the cause may pass.
            return list(cached.values()) or outcomes
        for outcome in outcomes:
            if outcome.shortages and outcome.settings in cached:
                outcome.shortages += cached[outcome.settings].shortages
            cached[outcome.settings] = outcome
        files.write_text(file, msgspec.json.encode(list(cached.values())).decode())
        return list(cached.values())


def request_for(run: RunContext, candidates: Sequence[SpeedSettings]) -> Request:
    """Returns the request to try the plain settings and these candidates on a run."""
    args = run.header.args
    return Request(
        args=replace(args, plugins=[*args.plugins, *plugins.modules_for(args.algorithm, args.dataset)]),
        hparams=run.header.hparams,
        steps=run.header.steps,
        device=str(run.data.device),
        threads=torch.get_num_threads(),
        candidates=list(dict.fromkeys([candidates[0].plain, *candidates])),
        definitions=plugins.pack(args.algorithm, args.dataset),
    )


def _autotune(request: Request) -> list[Outcome]:
    log.info(f"Autotuning tries {len(request.candidates)} speed settings on this device. Its verdict is cached.")
    devices.release_cached_memory()
    outcomes = autotune.run(request)
    if devices.is_taken(outcomes[0].problem or ""):
        return autotune.run_here(request)
    return outcomes


def _read(file: Path) -> dict[SpeedSettings, Outcome]:
    try:
        outcomes = msgspec.json.decode(file.read_bytes(), type=list[Outcome])
    except (FileNotFoundError, msgspec.DecodeError):
        return {}
    return {outcome.settings: outcome for outcome in outcomes}


def _worth_another_try(cached: dict[SpeedSettings, Outcome], file: Path) -> list[SpeedSettings]:
    """Returns the candidates that ran out of memory or time, unless they have just done so several times."""
    has_rested = time.time() - file.stat().st_mtime > _REST_SECONDS
    return [
        outcome.settings
        for outcome in cached.values()
        if outcome.shortages and (has_rested or outcome.shortages < _SHORTAGES_BEFORE_A_REST)
    ]


def _cache_key(run: RunContext, candidates: Sequence[SpeedSettings]) -> str:
    """Returns a hash of everything that decides which operations a step takes, and how fast they are."""
    device, hparams = run.data.device, run.header.hparams
    if device.type == "cuda":
        hardware = [devices.describe(device), torch.version.cuda, torch.backends.cudnn.version(), _version("triton")]
    else:
        hardware = [platform.machine(), torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()]
    software = [__version__, torch.__version__, _version("timm"), platform.python_version()]
    algorithm = [run.info.plugin_modules, run.header.args.algorithm, run.header.args.task]
    shapes = [run.dataset.input_shape, run.dataset.num_classes, run.domains_per_step]
    # A rate or a weight changes the operations only by being zero, so the samples of a search share a verdict.
    operations = dict(hparams)
    for name, value in hparams.items():
        if type(value) is float or (type(value) is int and name in run.config.searchable):
            operations[name] = value != 0
    # What holds for one batch size holds for its neighbours: 2 to 7, 8 to 31, 32 to 127 and so on.
    operations["batch_size"] = hparams["batch_size"].bit_length() // 2
    description = [hardware, software, algorithm, shapes, operations, [vars(settings) for settings in candidates]]
    return hashlib.sha256(json.dumps(description, sort_keys=True).encode()).hexdigest()[:24]


def _version(package: str) -> str | None:
    return next((distribution.version for distribution in importlib.metadata.distributions(name=package)), None)
