"""The settings that a run takes over from the model that `--init_from` names, which is its parent."""

import os
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from domainbed_ext import algorithms, datasets, hparam, hparams_registry, plugins
from domainbed_ext.algorithms.derived import MemberSpec
from domainbed_ext.datasets import ImageDataset
from domainbed_ext.datasets.images import reading, transform
from domainbed_ext.datasets.index import name_key
from domainbed_ext.datasets.sheets import file_types
from domainbed_ext.errors import UnknownName, UserError
from domainbed_ext.hparam import Hparams
from domainbed_ext.runs import lineage, older_runs
from domainbed_ext.runs.arguments import TrainArgs
from domainbed_ext.runs.formats import changed_defaults
from domainbed_ext.runs.header import RunHeader
from domainbed_ext.runs.settings import INCIDENTAL, SPEED_SPACE
from domainbed_ext.runs.storage import model_file
from domainbed_ext.training.checkpoint import torch_files

# These shape the weights, so the new run cannot change them.
_FIXED = ("backbone", "lora_rank", "nonlinear_classifier")
_NETWORK = (*_FIXED, "train_last_blocks", "freeze_bn")
PREPROCESSING = ("image_size", "pixel_mean", "pixel_std")
# These hold under any algorithm, even if the parent had them by default.
_IMAGES = {*reading.NAMES, *transform.NAMES, "data_augmentation", "cache_size"}
# These say where the parent began, and how long it trained.
_NEVER = {"weights", "keep_head", "head_init", "resnet18", "resnet50_augmix", "inherit_split", "n_outer"}
_OF_THE_DATA = (INCIDENTAL - SPEED_SPACE.keys() - {"score_train_splits", "score_first_step"}) | {"split"}
_HEADINGS = {"group_column", "path_column", "label_column", "domain_column"}
# These hold for the parent's sources, and so for any data that those join.
_OF_THE_SOURCES = {"groups_within_domains", "allow_constant_images"}


def with_parents_settings(args: TrainArgs, given: Collection[str]) -> tuple[TrainArgs, RunHeader | None]:
    """Returns the arguments with the parent's settings under the `given` ones. Raises if those contradict the parent.

    It also returns the parent's header, unless the run began before there were updates and so keeps its behaviour.
    """
    assert args.init_from
    plugins.load(args.plugins)
    saved = torch_files.load_model(model_file.model_path(Path(args.init_from)))
    parent, is_update = RunHeader.of_model(saved), older_runs.is_update(args)
    if is_update:
        parent = _as_trained(parent, saved)
        args = replace(args, **_arguments(args, given, parent))
    _check_overrides(args, parent.hparams)
    inherited = _values(parent, set(_NETWORK))
    # A head that began as text reads features of unit length, and so must the child's.
    if parent.hparams.get("head_init") == "text":
        inherited |= _values(parent, {"head_init", "prompt"})
    if issubclass(datasets.get_dataset_class(args.dataset), ImageDataset):
        inherited |= _values(parent, {*PREPROCESSING, "pixel_range"}) | {"class_order": saved["class_names"]}
    inherited = _training_settings(args, parent, inherited) | _data_settings(args, parent) | inherited
    metric, overrides = parent.args.metric, args.overrides
    if is_update and "class_order" in inherited and overrides.get("class_order"):
        # An update keeps all of the parent's classes.
        overrides["class_order"] = list(dict.fromkeys([*overrides["class_order"], *saved["class_names"]]))
    # A run that resumes takes over no more than it did when it began.
    earlier = older_runs.header_in_output_dir(args)
    if earlier and (older_runs.is_older(earlier) or not is_update):
        inherited = {name: value for name, value in inherited.items() if name in earlier.args.overrides}
        metric = metric if earlier.args.metric else None
    args = replace(args, hparams=hparam.format_overrides(inherited | overrides), metric=args.metric or metric)
    return args, parent if is_update else None


def default_targets(args: TrainArgs, parent: RunHeader, names: Sequence[str]) -> list[int]:
    """Returns the domains that an update holds out unless it is told otherwise: those that its parent held out."""
    is_own_data = issubclass(datasets.get_dataset_class(args.dataset), datasets.ImageFolder | datasets.Manifest)
    if not is_own_data and args.dataset != parent.args.dataset:
        return [0] if len(names) > 1 else []
    held_out = {name_key(parent.info.domains[env]) for env in parent.args.test_envs}
    targets = [env for env, name in enumerate(names) if name_key(name) in held_out]
    return targets if len(targets) < len(names) else []


def _as_trained(parent: RunHeader, saved: dict[str, Any]) -> RunHeader:
    """Returns the parent's header. That of a soup gets the algorithm and the settings of the runs that it averages."""
    if parent.args.algorithm != lineage.SOUP:
        return parent
    member = MemberSpec(*saved["model_dict"]["_extra_state"][0])
    hparams = {name: value for name, value in member.hparams.items() if name not in ("averaging", "ema_rate")}
    return replace(parent, args=replace(parent.args, algorithm=member.algorithm), hparams=hparams)


def _arguments(args: TrainArgs, given: Collection[str], parent: RunHeader) -> dict[str, Any]:
    """Returns the arguments that an update takes from its parent, because they were not given."""
    values: dict[str, Any] = {"dataset": parent.args.dataset}
    if args.data_dir is None:
        if "dataset" not in given or args.dataset == parent.args.dataset:
            values["data_dir"] = parent.args.data_dir
    elif Path(args.data_dir).expanduser().is_file():
        values["dataset"] = "Manifest"
    elif parent.args.dataset == "Manifest" and not file_types.is_sheet(Path(args.data_dir).expanduser()):
        values["dataset"] = "ImageFolder"
    # A model that was not trained, such as a zero-shot one, has no algorithm to go on with.
    if "algorithm" not in given and parent.info.gradient_steps:
        _check_is_registered(parent.args)
        values["algorithm"] = parent.args.algorithm
    is_same_algorithm = values.get("algorithm", args.algorithm) == parent.args.algorithm
    if is_same_algorithm and parent.info.gradient_steps and not parent.lineage:
        values["checkpoint_freq"] = parent.info.checkpoint_freq
        if "n_outer" not in args.overrides:
            values["steps"] = parent.steps
    return {name: value for name, value in values.items() if name not in given}


def _check_is_registered(parent: TrainArgs) -> None:
    try:
        algorithms.get_algorithm_class(parent.algorithm)
    except UnknownName:
        raise UserError(
            f"The parent's algorithm, {parent.algorithm}, is not registered. Give --plugins "
            f"{' '.join(parent.plugins) or 'with its module'}, or in Python import it first."
        ) from None


def _values(parent: RunHeader, names: set[str] | frozenset[str]) -> Hparams:
    return {name: value for name, value in parent.hparams.items() if name in names}


def _check_overrides(args: TrainArgs, parent_hparams: Hparams) -> None:
    run, overrides = args.init_from, args.overrides
    for name in overrides.keys() & parent_hparams.keys() & set(_FIXED):
        value = parent_hparams[name]
        # A backbone may be given without the tag of its pretrained weights.
        if overrides[name] not in (value, str(value).split(".")[0]):
            raise UserError(f'{run} has "{name}": {value}, so a run that starts from it must have that too.')
    for name in ("weights", "keep_head"):
        if overrides.get(name):
            raise UserError(f'--init_from gives all weights, so "{name}" has no meaning beside it.')
    head_init = "text" if parent_hparams.get("head_init") == "text" else "random"
    if overrides.get("head_init", head_init) != head_init:
        raise UserError('--init_from gives the head, so "head_init" has no meaning beside it.')


def _training_settings(args: TrainArgs, parent: RunHeader, network: Hparams) -> Hparams:
    """Returns the parent's hyperparameters that this run has too, and that make a difference to it.

    Another algorithm keeps its own defaults, and takes only what the parent was given or has drawn.
    """
    subject, given = (args.algorithm, args.dataset), network | args.overrides
    names = {*_IMAGES, *parent.args.overrides, *(parent.info.drawn or ())}
    if args.algorithm == parent.args.algorithm:
        defaults = hparams_registry.resolve(*subject, 0, 0, network)
        moved = {name for name, value in parent.hparams.items() if value != defaults.get(name)}
        names |= moved - changed_defaults.DECIDED_BY_DATA
    if args.hparams_seed:
        names -= hparams_registry.searched_names(*subject, given)
    values = _values(parent, names - _NEVER - _OF_THE_DATA - SPEED_SPACE.keys())
    space = hparams_registry.space(*subject, values | given)
    hparams = hparam.defaults(space) | values | given
    hparams |= algorithms.get_algorithm_class(args.algorithm).settled(hparams, space)

    def has_effect(name: str) -> bool:
        needs = space[name].needs
        return values[name] == hparams[name] != space[name].default and (needs is None or needs.holds(hparams))

    return {name: value for name, value in values.items() if name in space and has_effect(name)}


def _data_settings(args: TrainArgs, parent: RunHeader) -> Hparams:
    """Returns how the parent was told to read its data: all of it for the same data, or the headings that fit."""
    given = _OF_THE_DATA.intersection(parent.args.overrides)
    always = _values(parent, given & _OF_THE_SOURCES & datasets.get_dataset_class(args.dataset).hparam_space().keys())
    if args.dataset != parent.args.dataset:
        return always
    if os.path.abspath(args.data_dir or "") == os.path.abspath(parent.args.data_dir or ""):
        return _values(parent, given)
    for names in (given & _HEADINGS, given & {"group_column"}):
        try:
            datasets.list_domains(args.dataset, args.data_dir, _values(parent, names) | args.overrides)
        except UserError:
            continue
        return always | _values(parent, names)
    return always
