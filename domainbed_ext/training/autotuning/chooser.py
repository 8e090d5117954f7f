"""Which path a run takes: the one that it was on, the one typed out, or the fastest that passed a trial."""

import hashlib
import importlib.metadata
import json
import platform
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import msgspec
import torch
from filelock import FileLock

from domainbed_ext import files, log, plugins
from domainbed_ext.cache_dir import verdicts_dir
from domainbed_ext.errors import UserError
from domainbed_ext.runs.header import RunHeader
from domainbed_ext.training import devices
from domainbed_ext.training.autotuning import autotune
from domainbed_ext.training.setup import Parts
from domainbed_ext.training.speed import configs
from domainbed_ext.training.speed.configs import SpeedPath
from domainbed_ext.version import __version__

# A trial costs a GPU a few minutes of compiling, and a CPU some tens of steps.
STEPS_THAT_REPAY = {"cuda": 1000, "cpu": 300}


@dataclass(frozen=True)
class Choice:
    path: SpeedPath
    reason: str

    def __str__(self) -> str:
        return f"Path: {self.path}; {self.reason}."


def choose(parts: Parts, earlier: RunHeader | None = None) -> Choice:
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
        return Choice(untried, f"a run of under {STEPS_THAT_REPAY[device.type]:,} steps would not repay a trial")
    try:
        return _fastest(options, _outcomes(parts, options))
    except (OSError, UserError) as error:
        return Choice(options[0], f"the trial could not run ({error})")


def trial_request(parts: Parts, options: Sequence[SpeedPath]) -> autotune.Request:
    args = parts.header.args
    args = replace(args, plugins=[*args.plugins, *plugins.modules_for(args.algorithm, args.dataset)])
    definitions = plugins.pack(args.algorithm, args.dataset)
    tried = list(dict.fromkeys([options[0].plain, *options]))
    device, threads = str(parts.data.device), torch.get_num_threads()
    return autotune.Request(args, parts.header.hparams, parts.header.steps, device, threads, tried, definitions)


def _kept(parts: Parts, earlier: RunHeader) -> Choice | None:
    """On the same kind of device a run keeps its path, but for what is typed out now."""
    hparams, device, info = parts.header.hparams, parts.data.device, earlier.info
    if info is None:
        return None
    # Format 1 recorded no path, but its switches were never left to a trial.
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
        return Choice(options[0], f"the trial's plain path failed: {plain.problem}")
    passed = {o.path: o.seconds_per_step or 0 for o in outcomes if o.path in options and not o.problem}
    failures = "".join(f"; not {o.path}: {o.problem}" for o in outcomes if o.problem)
    if not passed:
        return Choice(options[0], f"no candidate passed the trial{failures}")
    best = min(passed, key=passed.__getitem__)
    times = f"{1000 * passed[best]:,.1f} ms a step against the plain path's {1000 * (plain.seconds_per_step or 0):,.1f}"
    return Choice(best, f"the fastest of {len(passed)} that passed a trial, at {times}{failures}")


def _outcomes(parts: Parts, options: Sequence[SpeedPath]) -> list[autotune.Outcome]:
    file = verdicts_dir() / f"{_verdict_key(parts, options)}.json"
    file.parent.mkdir(parents=True, exist_ok=True)
    # Jobs that start together wait for one trial, and so all take the same path.
    with FileLock(file.with_suffix(".lock")):
        with suppress(FileNotFoundError, msgspec.DecodeError):
            return msgspec.json.decode(file.read_bytes(), type=list[autotune.Outcome])
        log.info(f"Trying {len(options)} paths on this device. The verdict is cached.")
        torch.cuda.empty_cache()  # what a worker's last job left would be missing in the trial
        outcomes = autotune.run(trial_request(parts, options))
        # Without the plain path there is no verdict, and the cause may pass.
        if not outcomes[0].problem:
            files.write_text(file, msgspec.json.encode(outcomes).decode())
        return outcomes


def _verdict_key(parts: Parts, options: Sequence[SpeedPath]) -> str:
    device, hparams = parts.data.device, parts.header.hparams
    if device.type == "cuda":
        hardware = [devices.describe(device), torch.version.cuda, torch.backends.cudnn.version(), _version("triton")]
    else:
        hardware = [platform.machine(), torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()]
    software = [__version__, torch.__version__, _version("timm"), platform.python_version()]
    algorithm = [parts.info.plugin_source, parts.header.args.algorithm, parts.header.args.task]
    shapes = [parts.dataset.input_shape, parts.dataset.num_classes, len(parts.sources)]
    # A rate or a weight changes the operations only by being zero, so a search's draws share verdicts.
    settings = {name: bool(value) if isinstance(value, float) else value for name, value in hparams.items()}
    described = [hardware, software, algorithm, shapes, settings, [vars(path) for path in options]]
    return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()[:24]


def _version(package: str) -> str | None:
    return next((found.version for found in importlib.metadata.distributions(name=package)), None)
