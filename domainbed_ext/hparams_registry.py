"""Gives the hyperparameters of an algorithm on a dataset: defaults, random samples, and checked overrides."""

import functools
import json
from dataclasses import replace

import numpy as np

from domainbed_ext import algorithms, datasets, hparam, networks
from domainbed_ext.errors import UnknownName, UserError
from domainbed_ext.hparam import Context, Hparam, Hparams, Needs, Space
from domainbed_ext.networks.backbones import build
from domainbed_ext.runs.settings import DOMAINBED_UNUSED, RUN_SPACE, SPEED_SPACE
from domainbed_ext.utils import limits
from domainbed_ext.utils.log import warn_once
from domainbed_ext.utils.seeding import seed_hash

# How many samples `_jointly_drawn` looks at.
_PROBED_SAMPLES = 32


def default_hparams(algorithm: str, dataset: str) -> Hparams:
    """Returns the default hyperparameters, as DomainBed's function of this name does."""
    return hparam.defaults(space(algorithm, dataset))


def random_hparams(algorithm: str, dataset: str, seed: int) -> Hparams:
    """Returns one sample of a random search, as DomainBed's function of this name does."""
    return sample(algorithm, dataset, seed, {}, space(algorithm, dataset))


def space(algorithm: str, dataset: str, overrides: Hparams | None = None) -> Space:
    """Returns the definitions of all of a run's hyperparameters.

    They depend on the overrides, because defaults differ by backbone and an add-on brings hyperparameters of its own.
    """
    overrides = overrides or {}
    context, data_space = _context_and_data_space(dataset, overrides)
    algorithm_space = hparam.expanded(algorithms.get_algorithm_class(algorithm).whole_space(context), overrides)
    if "mild_search" in algorithm_space and overrides.get("mild_search"):
        algorithm_space |= _mild_ranges(algorithm_space)
    return {
        "data_augmentation": _augmentation_hparam(dataset, context, overrides),
        **RUN_SPACE,
        **networks.SPACE,
        **SPEED_SPACE,
        **data_space,
        **algorithm_space,
    }


def _augmentation_hparam(dataset: str, context: Context, overrides: Hparams) -> Hparam:
    """Returns `data_augmentation`, which is on by default except for small networks and frozen blocks.

    Small images are mostly digits, which a flip would change. The output of frozen blocks can be cached only if the
    images stay the same, or if `cached_views` asks for several versions of each.
    """
    has_frozen_blocks = overrides.get("train_last_blocks") is not None
    augments = bool(overrides.get("cached_views")) or not (context.small or has_frozen_blocks)
    needs_files = Needs("a dataset of image files", lambda hparams: "image_size" in hparams or _is_plugin(dataset))
    return Hparam(augments, needs=needs_files)


def _mild_ranges(algorithm_space: Space) -> Space:
    """Returns DiWA's search ranges (Rame et al. 2022), within which fine-tuned networks can still be averaged."""
    rates = (1e-5, 3e-5, 5e-5)
    lr = algorithm_space["lr"]
    return {
        "lr": replace(lr, default=min(lr.default, max(rates)), draw=hparam.one_of(*rates)),
        "weight_decay": replace(algorithm_space["weight_decay"], draw=hparam.one_of(1e-4, 1e-6)),
        "batch_size": replace(algorithm_space["batch_size"], draw=None),
    }


def accepted_names(algorithm: str, dataset: str, overrides: Hparams) -> set[str]:
    """Returns the names that `--hparams` may hold. They include those that DomainBed records for every run."""
    return {*space(algorithm, dataset, overrides), *DOMAINBED_UNUSED}


def resolve(
    algorithm: str, dataset: str, hparams_seed: int, trial_seed: int, overrides: Hparams, valid: Space | None = None
) -> Hparams:
    """Returns all of a run's hyperparameters, with the backbone's full name in place of "auto".

    Args:
        algorithm: The algorithm's name.
        dataset: The dataset's name.
        hparams_seed: The number of the random sample. 0 stands for the defaults.
        trial_seed: The trial, which also seeds the sample.
        overrides: The values that the user gave. One that is not valid raises, and one without effect warns.
        valid: The result of `space`, if the caller has it already.
    """
    valid = valid or space(algorithm, dataset, overrides)
    algorithm_class = algorithms.get_algorithm_class(algorithm)
    algorithm_class.check_given(overrides)
    overrides = _without_domainbeds_unused(overrides, valid)
    for name, value in overrides.items():
        if name not in valid:
            raise UnknownName(f"hyperparameter of {algorithm} on {dataset}", name, sorted(valid))
        valid[name].check(name, value)

    if hparams_seed == 0:
        hparams = hparam.defaults(valid)
    else:
        hparams = sample(algorithm, dataset, seed_hash(hparams_seed, trial_seed), overrides, valid)
    backbone = build.full_name(hparams | overrides, _image_side(dataset, overrides))
    if "pixel_mean" in hparams:
        # Only own data has `find_copies`. The benchmarks keep their backbone's normalisation, whatever a file states.
        hparams |= build.pixel_statistics(backbone, overrides.get("weights") if "find_copies" in hparams else None)
    implied = algorithm_class.implied_by(overrides)
    hparams |= overrides | implied | {"backbone": backbone}
    hparams |= algorithm_class.settled(hparams, valid)

    _check_pixel_settings(hparams)
    if algorithm_class.SECOND_VIEW:
        _check_second_view(algorithm, dataset, hparams)
    _warn_of_overrides_without_effect(overrides, implied, hparams, valid)
    return hparams


def _without_domainbeds_unused(overrides: Hparams, valid: Space) -> Hparams:
    """Leaves out the names that DomainBed records and that mean nothing here, and objects to those that are set."""
    kept = {}
    for name, value in overrides.items():
        if name in valid or name not in DOMAINBED_UNUSED:
            kept[name] = value
        elif name in ("vit", "dinov2") and value:
            raise UserError(f'DomainBed\'s "{name}" has no meaning here. Name a transformer in "backbone".')
        elif value != DOMAINBED_UNUSED[name]:
            warn_once(f'DomainBed\'s "{name}" has no effect here.')
    return kept


def _check_pixel_settings(hparams: Hparams) -> None:
    if "pixel_mean" in hparams and not len(hparams["pixel_mean"]) == len(hparams["pixel_std"]) == 3:
        raise UserError("pixel_mean and pixel_std need three numbers each: red, green and blue.")


def _check_second_view(algorithm: str, dataset: str, hparams: Hparams) -> None:
    """Raises where the second view of an image would be the same as the first."""
    needs = f"{algorithm} needs two augmented views of each image"
    if "image_size" not in hparams:
        raise UserError(f"{needs}, and {dataset} is no dataset of image files.")
    if not hparams["data_augmentation"]:
        raise UserError(f'{needs}. Set "data_augmentation": true.')
    if hparams["cached_views"] == 1:
        raise UserError(f'{needs}. Set "cached_views" to 2 or more.')


def _warn_of_overrides_without_effect(overrides: Hparams, implied: Hparams, hparams: Hparams, valid: Space) -> None:
    if overrides.get("ema_rate") and not hparams["ema_rate"]:
        warn_once(f'"ema_rate" has no effect with "averaging": "{hparams["averaging"]}".')
    for name, value in overrides.items():
        needs = valid[name].needs
        if needs and value != valid[name].default and not needs.holds(hparams):
            warn_once(f'"{name}" has no effect without {needs.text}.')
        if name in implied and implied[name] != value:
            warn_once(f'"{name}" is set to {json.dumps(implied[name])}, so that the other given values take effect.')


def default_steps(algorithm: str, dataset: str, hparams: Hparams) -> int:
    """Returns the length of a run for which `--steps` is not given."""
    context, _ = _context_and_data_space(dataset, hparams)
    return algorithms.get_algorithm_class(algorithm).default_steps(context, hparams)


def searched_names(algorithm: str, dataset: str, overrides: Hparams, valid: Space | None = None) -> set[str]:
    """Returns the names of the hyperparameters that a random search draws unless they are given."""
    valid = valid or space(algorithm, dataset, overrides)
    names = {name for name, definition in valid.items() if definition.draw is not None}
    context, _ = _context_and_data_space(dataset, overrides)
    return names | _jointly_drawn(algorithms.get_algorithm_class(algorithm), context)  # type: ignore[arg-type]


@functools.cache
def _jointly_drawn(algorithm_class: type[algorithms.Algorithm], context: Context) -> frozenset[str]:
    """Returns the names that `joint_draw` moves away from their defaults. Its result may hold constants too."""
    defaults = hparam.defaults(algorithm_class.hparam_space(context))
    names: set[str] = set()
    for seed in range(_PROBED_SAMPLES):
        drawn = algorithm_class.joint_draw(context, seed)
        names.update(name for name, value in drawn.items() if value != defaults.get(name))
    return frozenset(names)


def sample(algorithm: str, dataset: str, seed: int, overrides: Hparams, valid: Space) -> Hparams:
    """Draws one sample of a random search. As in DomainBed, each name has a seed of its own."""
    hparams = hparam.defaults(valid)
    state = _random_state()
    for name, definition in valid.items():
        if definition.draw is not None:
            state.seed(seed_hash(seed, name))
            hparams[name] = definition.draw(state)
    context, _ = _context_and_data_space(dataset, overrides)
    hparams.update(algorithms.get_algorithm_class(algorithm).joint_draw(context, seed))
    return {name: hparam.plain(value) for name, value in hparams.items()}


@functools.cache
def _random_state() -> np.random.RandomState:
    """Returns one shared generator. Reseeding it is far cheaper than making one, over thousands of planned jobs."""
    return np.random.RandomState()


def _dataset_class(name: str) -> type[datasets.MultipleDomainDataset]:
    """Returns a dataset's class, or the base class for one that only DomainBed has and asks about after `register`."""
    return datasets.find_dataset_class(name) or datasets.MultipleDomainDataset


@functools.cache
def _data_space(dataset_class: type[datasets.MultipleDomainDataset]) -> Space:
    return dataset_class.hparam_space()


def _is_plugin(dataset: str) -> bool:
    return _dataset_class(dataset).__module__.partition(".")[0] != "domainbed_ext"


def _image_side(dataset: str, overrides: Hparams) -> int:
    """Returns the side of the network's input: the one given, or else a small network's own, or the dataset's."""
    dataset_class = _dataset_class(dataset)
    side = dataset_class.INPUT_SHAPE[-1]
    if "image_size" not in _data_space(dataset_class):  # type: ignore[arg-type]
        return side
    return overrides.get("image_size", build.SMALL_NETWORK_SIDES.get(str(overrides.get("backbone")), side))


def _context_and_data_space(dataset: str, overrides: Hparams) -> tuple[Context, Space]:
    """Returns what the defaults depend on, and the dataset's hyperparameters. It checks the overrides that it reads."""
    dataset_class = _dataset_class(dataset)
    data_space = dict(_data_space(dataset_class))  # type: ignore[arg-type]
    for name, definition in (networks.SPACE | data_space).items():
        if name in overrides:
            definition.check(name, overrides[name])
    side = _image_side(dataset, overrides)
    if "image_size" in data_space:
        data_space["image_size"] = Hparam(side, low=16, high=limits.IMAGE_SIDE)
    return networks.context(overrides, side, dataset, dataset_class.N_STEPS), data_space
