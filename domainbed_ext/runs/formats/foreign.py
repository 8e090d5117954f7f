"""Adapts the runs of DomainBed and of its forks, whose records have no `run` key, to our own header."""

import re
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any, get_args

import msgspec

from domainbed_ext.hparam import Hparams
from domainbed_ext.runs.arguments import Task, TrainArgs
from domainbed_ext.runs.formats import migrate
from domainbed_ext.runs.records import Record, environment_count

UNKNOWN = "unknown"
# No format of ours has this version.
FORMAT_VERSION = 0
# The length of DomainBed's runs on all its datasets, unless --steps is given.
DOMAINBED_STEPS = 5001
# The arguments that we have added to DomainBed's. A fork may use these names for something else.
ADDED_ARGUMENTS = {
    "plugins", "keep_models", "device", "metric", "log_to", "parents", "stop_after", "init_from", "parent_data",
    "without_parent_data",
}  # fmt: skip

_NAMES_A_NETWORK = re.compile(
    r"(^|_)(arch|architecture|backbone|model|net|network|encoder|featurizer)(_?name|_?type)?$"
)
_NAMES_A_RUN_OR_A_MACHINE = re.compile(
    r"(^|_)((run|exp|experiment|unique|job)_?(name|id)|dir|root|gpus?|device|workers|port|time)$|^name$"
)
_DOMAINBED_ARGUMENTS = TrainArgs.__dataclass_fields__.keys() - ADDED_ARGUMENTS
# What DomainBed's train does, and has no hyperparameter for.
_IMPLIED_HPARAMS = {"optimizer": "adam", "ema_rate": 0.0, "freeze_bn": True}
_SMALL_IMAGE_DATASETS = ("Debug28", "RotatedMNIST", "ColoredMNIST")
# DomainBed's runs hold no lock. One that has written to its log this recently is taken to be alive.
_SILENCE_SECONDS = 3600


def arguments(stored: dict[str, Any]) -> tuple[TrainArgs, dict[str, Any]]:
    """Returns DomainBed's arguments, and those that only a fork has. Raises ValidationError for a wrong type."""
    extra_args = {name: value for name, value in stored.items() if name not in _DOMAINBED_ARGUMENTS}
    task = stored.get("task")
    has_its_own_task = isinstance(task, str) and task not in get_args(Task)
    if has_its_own_task:
        extra_args["task"] = task
    args = msgspec.convert({name: value for name, value in stored.items() if name not in extra_args}, TrainArgs)
    if has_its_own_task:
        # The task is part of a run's identity, so the fork's value stays.
        args = replace(args, task=stored["task"])
    return args, extra_args


def run_info(record: Record, args: TrainArgs, hparams: Hparams, extra_args: dict[str, Any]) -> dict[str, Any]:
    """Returns the fields of a `RunInfo`, as far as a run's first record shows them."""
    domains = [str(env) for env in range(environment_count(record))]
    steps = args.steps or DOMAINBED_STEPS
    return migrate.ABSENT_FIELDS | {
        "format_version": FORMAT_VERSION,
        "package_version": UNKNOWN,
        "title": args.dataset,
        "environments": domains,
        "domains": domains,
        "counts": [],
        "validation_counts": [],
        "inner_counts": [None] * len(domains),
        "stand_in_holdout": 0.0,
        "backbone": _backbone(args.dataset, hparams, extra_args),
        "steps": steps,
        "default_steps": DOMAINBED_STEPS,
        "gradient_steps": steps,
        "checkpoint_freq": args.checkpoint_freq,
        "min_sources": 1,
        "device": UNKNOWN,
        "precision": UNKNOWN,
        "speed": {},
        "chosen": [*args.overrides, *extra_args, "checkpoint_freq"],
    }


def _backbone(dataset: str, hparams: Hparams, extra_args: dict[str, Any]) -> str:
    """Returns the name of the run's network and weights. A fork's own network is unknown."""
    if hparams.get("weights") and "backbone" in hparams:
        return f"{hparams['backbone']} from {PurePath(str(hparams['weights'])).name}"
    if hparams.get("backbone", "auto") != "auto":
        return str(hparams["backbone"])
    network_choices = [
        f"{name}={value}"
        for name, value in (hparams | extra_args).items()
        if isinstance(value, str) and name != "backbone" and _NAMES_A_NETWORK.search(name)
    ]
    if network_choices:
        return f"{UNKNOWN} ({', '.join(network_choices)})"
    # DomainBed records this switch in every run.
    if "resnet18" not in hparams:
        return UNKNOWN
    if dataset == "DigitsDG":
        return "convnet"
    if dataset in _SMALL_IMAGE_DATASETS:
        return "mnist_cnn"
    if hparams.get("vit"):
        return "dinov2"
    # In DomainBed this switch wins over resnet18.
    if hparams.get("resnet50_augmix"):
        return "resnet50.ram_in1k"
    return "resnet18.tv_in1k" if hparams["resnet18"] else "resnet50.tv_in1k"


def all_settings(hparams: Hparams, extra_args: dict[str, Any]) -> Hparams:
    """Returns a run's hyperparameters, with a fork's arguments and with what DomainBed does without being asked."""
    return _IMPLIED_HPARAMS | hparams | extra_args | {"split": "domainbed"}


def ignored_arguments(extra_args: dict[str, Any]) -> list[str]:
    """Returns those of a fork's arguments that name a run or its machine, and so are no settings."""
    return [name for name in extra_args if _NAMES_A_RUN_OR_A_MACHINE.search(name)]


def unseeded_names(runs: Iterable[tuple[TrainArgs, dict[str, Any], Hparams]]) -> set[str]:
    """Returns the hyperparameters that a fork set anew for each run, given the runs' arguments of both kinds.

    They differ between the targets of one sample. One that differs between two runs of the very same arguments is
    not among them, since the fork's code has then changed. Neither is a constant that was edited between targets.
    """
    of_sample: dict[str, Hparams] = {}
    of_arguments: dict[str, Hparams] = {}
    of_target: dict[str, list[Hparams]] = {}
    unseeded, edited = set(), set()
    for args, extra_args, hparams in runs:
        ignored = ignored_arguments(extra_args)
        settings = [item for item in extra_args.items() if item[0] not in ignored]
        sample = repr((args.trial_seed, args.hparams_seed, args.steps, args.holdout_fraction, settings))
        unseeded |= _differing(of_sample.setdefault(sample, hparams), hparams)
        edited |= _differing(of_arguments.setdefault(f"{sample}{args.test_envs}{args.seed}", hparams), hparams)
        of_target.setdefault(repr(args.test_envs), []).append(hparams)
    return {name for name in unseeded - edited if not _is_edited_constant(name, list(of_target.values()))}


def _is_edited_constant(name: str, by_target: list[list[Hparams]]) -> bool:
    """Says whether all of a target's several runs have one value, which other targets may share but not all do."""
    values = [{repr(hparams.get(name)) for hparams in runs} for runs in by_target]
    is_constant = any(len(runs) > 1 for runs in by_target) and all(len(of_target) == 1 for of_target in values)
    # A value that differs for every target only records which target that is.
    return is_constant and len(set().union(*values)) < len(values)


def _differing(first: Hparams, second: Hparams) -> set[str]:
    return set() if first == second else {name for name in first.keys() & second.keys() if first[name] != second[name]}


def steps_without_a_record(args: TrainArgs, hparams: Hparams, records: Sequence[Record]) -> int:
    """Returns how many steps a finished run may have taken after its last record.

    Before 2021, DomainBed wrote no record of its last step. A run that records `freeze_bn` is later than that.
    """
    if "freeze_bn" in hparams:
        return 0
    interval = args.checkpoint_freq
    if not interval and len(records) > 1:
        interval = records[-1]["step"] - records[-2]["step"]
    return max((interval or 0) - 1, 0)


def is_domainbeds_log(path: Path) -> bool:
    """Returns whether a run's log starts as DomainBed's do."""
    try:
        with path.open("rb") as log:
            return log.readline().strip() == b"Environment:"
    except (FileNotFoundError, NotADirectoryError):
        return False


def is_still_written(log: Path) -> bool:
    """Returns whether the run that writes this log seems to be alive."""
    return time.time() - log.stat().st_mtime < _SILENCE_SECONDS
