"""The settings that a run takes over from the model that `--init_from` names, which is its parent."""

import os
from dataclasses import replace
from pathlib import Path

from domainbed_ext import algorithms, datasets, hparam, hparams_registry, plugins
from domainbed_ext.datasets import ImageDataset
from domainbed_ext.datasets.images import reading, transform
from domainbed_ext.errors import UserError
from domainbed_ext.hparam import Hparams
from domainbed_ext.runs import older_runs
from domainbed_ext.runs.arguments import TrainArgs
from domainbed_ext.runs.formats import changed_defaults
from domainbed_ext.runs.header import RunHeader
from domainbed_ext.runs.settings import INCIDENTAL, SPEED_SPACE
from domainbed_ext.runs.storage import model_file
from domainbed_ext.training.checkpoint import torch_files

# These shape the weights, so the new run cannot change them.
_FIXED = ("backbone", "lora_rank", "nonlinear_classifier")
_NETWORK = (*_FIXED, "train_last_blocks", "freeze_bn")
_PREPROCESSING = ("image_size", "pixel_mean", "pixel_std", "pixel_range")
# These hold under any algorithm, even if the parent had them by default.
_IMAGES = {*reading.NAMES, *transform.NAMES, "data_augmentation", "cache_size"}
# These say where the parent began, and how long it trained.
_NEVER = {"weights", "keep_head", "head_init", "resnet18", "resnet50_augmix", "inherit_split", "n_outer"}
_OF_THE_DATA = (INCIDENTAL - SPEED_SPACE.keys()) | {"split"}
_GROUPS = {"group_column", "groups_within_domains"}
_HEADINGS = {*_GROUPS, "path_column", "label_column", "domain_column"}


def with_parents_settings(args: TrainArgs) -> TrainArgs:
    """Returns the arguments with the parent's settings under the given ones. Raises if those contradict the parent."""
    assert args.init_from
    plugins.load(args.plugins)
    saved = torch_files.load_model(model_file.model_path(Path(args.init_from)))
    parent = RunHeader.of_model(saved)
    _check_overrides(args.init_from, args.overrides, parent.hparams)
    inherited = _values(parent, set(_NETWORK))
    if issubclass(datasets.get_dataset_class(args.dataset), ImageDataset):
        inherited |= _values(parent, set(_PREPROCESSING)) | {"class_order": saved["class_names"]}
    inherited = _training_settings(args, parent, inherited) | _data_settings(args, parent) | inherited
    metric = parent.args.metric
    # A run that resumes takes over no more than it did when it began.
    earlier = older_runs.header_in_output_dir(args)
    if earlier and older_runs.is_older(earlier):
        inherited = {name: value for name, value in inherited.items() if name in earlier.args.overrides}
        metric = None
    return replace(args, hparams=hparam.format_overrides(inherited | args.overrides), metric=args.metric or metric)


def _values(parent: RunHeader, names: set[str] | frozenset[str]) -> Hparams:
    return {name: value for name, value in parent.hparams.items() if name in names}


def _check_overrides(run: str, overrides: Hparams, parent_hparams: Hparams) -> None:
    for name in overrides.keys() & parent_hparams.keys() & set(_FIXED):
        value = parent_hparams[name]
        # A backbone may be given without the tag of its pretrained weights.
        if overrides[name] not in (value, str(value).split(".")[0]):
            raise UserError(f'{run} has "{name}": {value}, so a run that starts from it must have that too.')
    for name in ("weights", "keep_head"):
        if overrides.get(name):
            raise UserError(f'--init_from gives all weights, so "{name}" has no meaning beside it.')
    if overrides.get("head_init", "random") != "random":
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
    if args.dataset != parent.args.dataset:
        return {}
    given = _OF_THE_DATA.intersection(parent.args.overrides)
    if os.path.abspath(args.data_dir or "") == os.path.abspath(parent.args.data_dir or ""):
        return _values(parent, given)
    for names in (given & _HEADINGS, given & _GROUPS):
        try:
            datasets.list_domains(args.dataset, args.data_dir, _values(parent, names) | args.overrides)
        except UserError:
            continue
        return _values(parent, names)
    return {}
