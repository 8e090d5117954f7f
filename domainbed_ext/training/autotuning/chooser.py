"""Which path a run takes: the one that it was on, the one typed out, or the fastest that passed autotuning."""

import hashlib
import importlib.metadata
import json
import platform
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import msgspec
import torch
from filelock import FileLock

from domainbed_ext import plugins
from domainbed_ext.errors import UserError
from domainbed_ext.runs.header import RunHeader
from domainbed_ext.training.autotuning import autotune, worker
from domainbed_ext.training.setup import RunContext
from domainbed_ext.training.speed import configs, devices
from domainbed_ext.training.speed.configs import SpeedPath
from domainbed_ext.utils import files, log
from domainbed_ext.utils.cache_dir import verdicts_dir
from domainbed_ext.version import __version__

# Autotuning costs a GPU a few minutes of compiling, and a CPU some tens of steps.
STEPS_THAT_REPAY = {"cuda": 1000, "cpu": 300}
# A candidate that keeps running out of memory or time rests for a day, or each job of a sweep would wait for it.
_SHORTAGES_BEFORE_A_REST, _REST_SECONDS = 3, 86_400


@dataclass(frozen=True)
class Choice:
    path: SpeedPath
    reason: str

    def __str__(self) -> str:
        return f"Path: {self.path}; {self.reason}."


def choose(parts: RunContext, earlier: RunHeader | None = None) -> Choice:
    """`earlier` is the header of the run that is being resumed."""
    hparams, device = parts.header.hparams, parts.data.device
    if earlier and (kept := _kept(parts, earlier)):
        return kept
    options = configs.candidates(parts.algorithm, hparams, device)
    if len(options) == 1:
        typed = any(hparams[name] != "auto" for name in configs.SWITCHES)
        return Choice(options[0], "as the hyperparameters ask" if typed else "there is no other for this network here")
    untried = configs.untried(parts.algorithm, hparams, device)
    if parts.header.steps < STEPS_THAT_REPAY[device.type]:
        return Choice(untried, f"a run of under {STEPS_THAT_REPAY[device.type]:,} steps would not repay autotuning")
    try:
        return _fastest(options, _outcomes(parts, options))
    except (OSError, UserError) as error:
        return Choice(options[0], f"autotuning could not run ({error})")


def trial_request(parts: RunContext, options: Sequence[SpeedPath]) -> autotune.Request:
    args = parts.header.args
    args = replace(args, plugins=[*args.plugins, *plugins.modules_for(args.algorithm, args.dataset)])
    definitions = plugins.pack(args.algorithm, args.dataset)
    tried = list(dict.fromkeys([options[0].plain, *options]))
    device, threads = str(parts.data.device), torch.get_num_threads()
    return autotune.Request(args, parts.header.hparams, parts.header.steps, device, threads, tried, definitions)


def _kept(parts: RunContext, earlier: RunHeader) -> Choice | None:
    """On the same kind of device a run keeps its path, but for what is typed out now."""
    hparams, device, info = parts.header.hparams, parts.data.device, earlier.info
    if info is None:
        return None
    # Format 1 recorded no path, but its switches were never left to autotuning.
    before = info.speed or {**earlier.hparams, "precision": info.precision, "reason": "as the run began"}
    native = before["precision"] in (*devices.native_precisions(device), hparams["precision"])
    if info.device != devices.describe(device) or not native:
        return None
    inherited = {name: before[name] for name in SpeedPath().as_hparams() if hparams[name] == "auto"}
    if before.get("activation_checkpointing"):
        inherited["activation_checkpointing"] = True
    path = configs.untried(parts.algorithm, hparams | inherited, device)
    same = info.speed is None or path.as_hparams().items() <= before.items()
    return Choice(path, before["reason"] if same else "as the hyperparameters ask")


def _fastest(options: Sequence[SpeedPath], outcomes: Sequence[autotune.Outcome]) -> Choice:
    plain = outcomes[0]
    if plain.problem:
        return Choice(options[0], f"in autotuning the plain path failed: {plain.problem}")
    passed = {o.path: o.seconds_per_step or 0 for o in outcomes if o.path in options and not o.problem}
    failures = "".join(f"; not {o.path}: {o.problem}" for o in outcomes if o.problem)
    if not passed:
        return Choice(options[0], f"no candidate passed autotuning{failures}")
    best = min(passed, key=passed.__getitem__)
    times = f"{1000 * passed[best]:,.1f} ms a step against the plain path's {1000 * (plain.seconds_per_step or 0):,.1f}"
    return Choice(best, f"the fastest of {len(passed)} that passed autotuning, at {times}{failures}")


def _outcomes(parts: RunContext, options: Sequence[SpeedPath]) -> list[autotune.Outcome]:
    file = verdicts_dir() / f"{_verdict_key(parts, options)}.json"
    file.parent.mkdir(parents=True, exist_ok=True)
    # Jobs that start together wait for one verdict, and so all take the same path.
    with FileLock(file.with_suffix(".lock")):
        known: dict[SpeedPath, autotune.Outcome] = {}
        request = trial_request(parts, options)
        with suppress(FileNotFoundError, msgspec.DecodeError):
            known = {o.path: o for o in msgspec.json.decode(file.read_bytes(), type=list[autotune.Outcome])}
            rested = time.time() - file.stat().st_mtime > _REST_SECONDS
            again = [
                o.path for o in known.values() if o.shortages and (rested or o.shortages < _SHORTAGES_BEFORE_A_REST)
            ]
            if not again:
                return list(known.values())
            request.paths[1:] = again
        log.info(f"Autotuning: trying {len(request.paths)} paths on this device. The verdict is cached.")
        devices.release_cached_memory()
        outcomes = autotune.run(request)
        if devices.is_taken(outcomes[0].problem or ""):
            outcomes = worker.run_here(request)
        if outcomes[0].problem:  # without the plain path there is no verdict, and the cause may pass
            return list(known.values()) or outcomes
        for outcome in outcomes:
            outcome.shortages += known[outcome.path].shortages if outcome.shortages and outcome.path in known else 0
            known[outcome.path] = outcome
        files.write_text(file, msgspec.json.encode(list(known.values())).decode())
        return list(known.values())


def _verdict_key(parts: RunContext, options: Sequence[SpeedPath]) -> str:
    device, hparams = parts.data.device, parts.header.hparams
    if device.type == "cuda":
        hardware = [devices.describe(device), torch.version.cuda, torch.backends.cudnn.version(), _version("triton")]
    else:
        hardware = [platform.machine(), torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()]
    software = [__version__, torch.__version__, _version("timm"), platform.python_version()]
    algorithm = [parts.info.plugin_modules, parts.header.args.algorithm, parts.header.args.task]
    shapes = [parts.dataset.input_shape, parts.dataset.num_classes, parts.domains_per_step]
    # A rate or a weight changes the operations only by being zero, so a search's samples share verdicts.
    sampled = parts.config.searchable
    settings = {n: bool(v) if type(v) is float or (type(v) is int and n in sampled) else v for n, v in hparams.items()}
    # What holds for one batch size holds for its neighbours: 2 to 7, 8 to 31, 32 to 127 and so on.
    settings["batch_size"] = hparams["batch_size"].bit_length() // 2
    described = [hardware, software, algorithm, shapes, settings, [vars(path) for path in options]]
    return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()[:24]


def _version(package: str) -> str | None:
    return next((found.version for found in importlib.metadata.distributions(name=package)), None)
