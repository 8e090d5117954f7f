"""Brings what earlier releases stored into today's format, as it is loaded.

A missing fact is filled in only if it follows from the stored data, or from what that release could do. Otherwise it
is marked as unknown. Most steps look for a missing key and not at the version, because a run that is resumed by a
later release can end with a model file that holds an older header.
"""

from collections.abc import Hashable, Iterable
from typing import Any

import msgspec

from domainbed_ext.hparam import Hparams
from domainbed_ext.runs import lineage
from domainbed_ext.runs.arguments import TrainArgs
from domainbed_ext.runs.formats import changed_defaults
from domainbed_ext.runs.settings import SPEED_SPACE

# Runs from before release 0.4 lack these hyperparameters.
ADDED_HPARAMS = ("divide_moment_loss", "swad_final", "mild_search")
# These are on by default, and were off in a run that did not record them.
_OFF_UNLESS_RECORDED = ("stratify_groups",)

# What a missing or null field of the header means.
ABSENT_FIELDS: dict[str, Any] = {
    # The run did not use the feature.
    "precision": "fp32",
    "cached_prefix": False,
    "restyled": [],
    "grouped": False,
    "split_passed_over": False,
    "stand_in_domains": [],
    "not_validated": {},
    "not_trained": {},
    "left_out_of_sources": 0,
    "plugin_source": None,
    "plugin_modules": {},
    "lineage": None,
    "init_from": None,
    "acting": [],
    "balances_selection": False,
    "older_defaults": True,
    # The fact is not known.
    "fingerprint": None,
    "size_fingerprint": None,
    "checkpoint_freq": None,
    "drawn": None,
    "majority": None,
    "trained_parameters": None,
    "stand_in_holdout": None,
    "copied_counts": [],
    "unseen_classes": [],
}

# In format 1, the official protocol tested on a target's validation list, or on the whole target.
_TESTED_ON_VALIDATION = ("miniDomainNet",)
_TESTED_ON_EVERYTHING = ("PACS", "VLCS", "OfficeHome", "TerraIncognita", "DomainNet", "DigitsDG", "ImageFolder")


class _Format1(msgspec.Struct):
    """The fields of a format 1 header from which later fields are worked out."""

    counts: list[int]
    validation_counts: list[int]
    precision: str


def run_info(stored: dict[str, Any], args: TrainArgs, hparams: Hparams) -> dict[str, Any]:
    """Returns the `run` key of a stored header with all of today's fields."""
    info = ABSENT_FIELDS | {name: value for name, value in stored.items() if value is not None}
    if not info.keys() >= {"speed", "chosen", "inner_counts"}:
        info = _inferred_fields(info, args, hparams) | info
    if info["format_version"] == 1:
        _reinterpret_format_1(info, args, hparams)
    return info


def _inferred_fields(info: dict[str, Any], args: TrainArgs, hparams: Hparams) -> dict[str, Any]:
    """Returns the fields that format 2 added and that follow from the rest of a header."""
    recorded = msgspec.convert(info, _Format1)
    # The speed settings were hyperparameters, and were never left to autotuning.
    speed = {name: hparams[name] for name in SPEED_SPACE if name in hparams}
    # A run that moved to another device recorded its precision as "bf16, then fp32".
    speed |= {"precision": recorded.precision.rpartition(" ")[2], "reason": "as the run began"}
    return {
        "speed": speed,
        "chosen": [*args.overrides, "checkpoint_freq"],
        "inner_counts": _inner_counts(recorded, args, is_official=hparams.get("split") == "official"),
    }


def _reinterpret_format_1(info: dict[str, Any], args: TrainArgs, hparams: Hparams) -> None:
    is_official = hparams.get("split") == "official"
    # The one fingerprint covered only the classes and the files' sizes.
    info["size_fingerprint"] = info["size_fingerprint"] or info["fingerprint"]
    info["fingerprint"] = None
    info["checkpoint_freq"] = info["checkpoint_freq"] or args.checkpoint_freq
    # Of the built-in datasets, only OfficeHome could replace a missing official split by a seeded one.
    is_built_in = args.dataset in (*_TESTED_ON_VALIDATION, *_TESTED_ON_EVERYTHING)
    may_have_stood_in = is_official and (args.dataset == "OfficeHome" or not is_built_in)
    if info["stand_in_holdout"] is None and not may_have_stood_in:
        info["stand_in_holdout"] = 0.0


def _inner_counts(recorded: _Format1, args: TrainArgs, is_official: bool) -> list[int | None]:
    """Returns the size of each domain's `in` split, where it follows from the counts that format 1 recorded."""

    def size(env: int, total: int, validation: int) -> int | None:
        is_target = env in args.test_envs
        if is_target and args.uda_holdout_fraction:
            return None
        if not is_official:
            return total - validation
        if is_target and args.dataset in _TESTED_ON_VALIDATION:
            return validation
        if is_target and args.dataset in _TESTED_ON_EVERYTHING:
            return total
        return None

    pairs = zip(recorded.counts, recorded.validation_counts, strict=False)
    return [size(env, total, validation) for env, (total, validation) in enumerate(pairs)]


def hyperparameters(algorithm: str, recorded: Hparams, format_version: int) -> Hparams:
    """Returns a stored run's hyperparameters, with those that say how the release which trained it differed."""
    added: Hparams = {}
    if format_version < changed_defaults.FORMAT_VERSION and "image_size" in recorded:
        added |= changed_defaults.ADDED
    reduction = recorded.get("ce_reduction")
    was_divided = reduction == "mean" or (reduction == "auto" and recorded.get("optimizer") == "sgd")
    if was_divided and (recorded.get("lambda_mean") or recorded.get("lambda_cov")):
        added["divide_moment_loss"] = False
    if recorded.get("averaging") == "swad":
        added["swad_final"] = False
    if algorithm == lineage.ADAPTED:
        added["t3a_batch_size"] = 0
    return added | recorded if added else recorded


def as_started(hparams: Hparams, recorded: Hparams) -> Hparams:
    """Returns the hyperparameters without those that are on by default, and that a stored run did not record."""
    return {name: value for name, value in hparams.items() if name in recorded or name not in _OFF_UNLESS_RECORDED}


def varying_names(samples: Iterable[tuple[Hashable, Hparams]]) -> set[str]:
    """Returns the hyperparameters that a search drew, for runs that did not record that.

    Each item is one run of the search: the key of its sample, and its hyperparameters. A name was drawn if it differs
    between samples, and never between the runs of one sample.
    """
    by_sample: dict[Hashable, Hparams] = {}
    not_drawn: set[str] = set()
    for key, hparams in samples:
        same_sample = by_sample.setdefault(key, hparams)
        if hparams != same_sample:
            not_drawn.update(name for name, value in hparams.items() if same_sample.get(name) != value)
    first, *others = by_sample.values()
    varying = {name for hparams in others for name, value in hparams.items() if first.get(name, value) != value}
    return varying - not_drawn


def model(stored: dict[str, Any]) -> dict[str, Any]:
    """Returns the content of a model file with all of today's keys. `seen_images` is empty if it is not known."""
    hparams = hyperparameters(stored["args"]["algorithm"], stored["model_hparams"], stored["run"]["format_version"])
    if "image_size" in hparams:
        hparams = {"pixel_range": None} | hparams
    absent: dict[str, Any] = {"seen_images": {}, "inherited_images": {}, "backbone_config": None, "attributes": {}}
    return absent | stored | {"model_hparams": hparams}


def resume_state(stored: dict[str, Any]) -> dict[str, Any]:
    """Returns a run's resume state with all of today's keys."""
    # Up to format 2 the state held all records, so none lie in a file beside it.
    state: dict[str, Any] = {"earlier_records": 0, "hooks": {}, "frozen": None, "loss_scale": None} | stored
    for attributes in (state["algorithm"], *state["hooks"].values()):
        attributes.setdefault("submodules", {})
        attributes.setdefault("identities", {})
    return state
