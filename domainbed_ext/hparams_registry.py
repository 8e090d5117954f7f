"""The hyperparameters of an algorithm on a dataset: DomainBed's two functions, and checked overrides."""

import functools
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


def default_hparams(algorithm: str, dataset: str) -> Hparams:
    return hparam.defaults(space(algorithm, dataset))


def random_hparams(algorithm: str, dataset: str, seed: int) -> Hparams:
    return sample(algorithm, dataset, seed, {}, space(algorithm, dataset))


def space(algorithm: str, dataset: str, overrides: Hparams | None = None) -> Space:
    """Overrides matter because the defaults that train a small network differ from a pretrained one's."""
    context, data_space = _context(dataset, overrides or {})
    own = hparam.expanded(algorithms.get_algorithm_class(algorithm).whole_space(context), overrides or {})
    # As in DomainBed, small images are not augmented: most are digits, which a flip would change.
    from_files = Needs("a dataset of image files", lambda hparams: "image_size" in hparams or _is_plugin(dataset))
    # Nor are those of frozen blocks, whose output could then not be cached, unless views are asked for.
    given = overrides or {}
    augments = bool(given.get("cached_views")) or not (context.small or given.get("train_last_blocks") is not None)
    augmentation = {"data_augmentation": Hparam(augments, needs=from_files)}
    if "mild_search" in own and given.get("mild_search"):
        own = own | _mild_ranges(own)
    return {**augmentation, **RUN_SPACE, **networks.SPACE, **SPEED_SPACE, **data_space, **own}


def _mild_ranges(own: Space) -> Space:
    """Returns DiWA's search ranges (Rame et al. 2022), within which fine-tuned networks can still be averaged."""
    rates = (1e-5, 3e-5, 5e-5)
    return {
        "lr": replace(own["lr"], default=min(own["lr"].default, max(rates)), draw=hparam.one_of(*rates)),
        "weight_decay": replace(own["weight_decay"], draw=hparam.one_of(1e-4, 1e-6)),
        "batch_size": replace(own["batch_size"], draw=None),
    }


def accepted_names(algorithm: str, dataset: str, overrides: Hparams) -> set[str]:
    """With those that DomainBed records for every run, so that its hyperparameters can be passed back."""
    return {*space(algorithm, dataset, overrides), *DOMAINBED_UNUSED}


def resolve(
    algorithm: str, dataset: str, hparams_seed: int, trial_seed: int, overrides: Hparams, valid: Space | None = None
) -> Hparams:
    """A run's hyperparameters, checked, with the backbone's full name in place of "auto"."""
    valid = valid or space(algorithm, dataset, overrides)
    for name in sorted(DOMAINBED_UNUSED.keys() & overrides.keys() - valid.keys()):
        _check_unused(name, overrides[name])
    overrides = {name: value for name, value in overrides.items() if name in valid or name not in DOMAINBED_UNUSED}
    for name, value in overrides.items():
        if name not in valid:
            raise UnknownName(f"hyperparameter of {algorithm} on {dataset}", name, sorted(valid))
        valid[name].check(name, value)
    if hparams_seed == 0:
        hparams = hparam.defaults(valid)
    else:
        hparams = sample(algorithm, dataset, seed_hash(hparams_seed, trial_seed), overrides, valid)
    algorithm_class = algorithms.get_algorithm_class(algorithm)
    hparams.update(overrides | algorithm_class.implied_by(overrides))
    backbone = build.full_name(hparams, _image_side(dataset, overrides))
    if "pixel_mean" in hparams:
        hparams |= {name: value for name, value in build.pixel_statistics(backbone).items() if name not in overrides}
        if not len(hparams["pixel_mean"]) == len(hparams["pixel_std"]) == 3:
            raise UserError("pixel_mean and pixel_std need three numbers each: red, green and blue.")
    hparams["backbone"] = backbone
    given_rate = overrides.get("ema_rate")
    hparams |= algorithm_class.settled(hparams, valid)
    if given_rate and not hparams["ema_rate"]:
        warn_once(f'"ema_rate" has no effect with "averaging": "{hparams["averaging"]}".')
    if (given := hparams.get("pixel_range")) is not None and not (len(given) == 2 and given[0] < given[1]):
        raise UserError("pixel_range needs two numbers: the value of black, and the greater one of white.")
    for name, value in overrides.items():
        needs = valid[name].needs
        if needs and value != valid[name].default and not needs.holds(hparams):
            warn_once(f'"{name}" has no effect without {needs.text}.')
    return hparams


def _check_unused(name: str, value: object) -> None:
    if name in ("vit", "dinov2") and value:
        raise UserError(f'DomainBed\'s "{name}" has no meaning here. Name a transformer in "backbone".')
    if value != DOMAINBED_UNUSED[name]:
        warn_once(f'DomainBed\'s "{name}" has no effect here.')


def default_steps(algorithm: str, dataset: str, hparams: Hparams) -> int:
    context, _ = _context(dataset, hparams)
    return algorithms.get_algorithm_class(algorithm).default_steps(context, hparams)


def searched_names(algorithm: str, dataset: str, overrides: Hparams, valid: Space | None = None) -> set[str]:
    """Those that a random search draws, unless they are given."""
    valid = valid or space(algorithm, dataset, overrides)
    names = {name for name, definition in valid.items() if definition.draw is not None}
    context, algorithm_class = _context(dataset, overrides)[0], algorithms.get_algorithm_class(algorithm)
    return names | _jointly_drawn(algorithm_class, context)  # type: ignore[arg-type]


@functools.cache
def _jointly_drawn(algorithm_class: type[algorithms.Algorithm], context: Context) -> frozenset[str]:
    """A joint draw may hold constants too, so these are the names that move in some draws."""
    defaults = hparam.defaults(algorithm_class.hparam_space(context))
    draws = [algorithm_class.joint_draw(context, seed) for seed in range(32)]
    return frozenset(name for draw in draws for name, value in draw.items() if value != defaults.get(name))


def sample(algorithm: str, dataset: str, seed: int, overrides: Hparams, valid: Space) -> Hparams:
    hparams = hparam.defaults(valid)
    for name, definition in valid.items():
        if definition.draw is not None:
            state = _random_state()
            state.seed(seed_hash(seed, name))
            hparams[name] = definition.draw(state)
    context, _ = _context(dataset, overrides)
    hparams.update(algorithms.get_algorithm_class(algorithm).joint_draw(context, seed))
    return {name: hparam.plain(value) for name, value in hparams.items()}


@functools.cache
def _random_state() -> np.random.RandomState:
    # Reseeding is many times cheaper than constructing, which shows when planning thousands of jobs.
    return np.random.RandomState()


def _dataset_class(name: str) -> type[datasets.MultipleDomainDataset]:
    # Under `register()`, DomainBed asks about datasets that only it has.
    return datasets.find_dataset_class(name) or datasets.MultipleDomainDataset


@functools.cache
def _data_space(dataset_class: type[datasets.MultipleDomainDataset]) -> Space:
    return dataset_class.hparam_space()


def _is_plugin(dataset: str) -> bool:
    return _dataset_class(dataset).__module__.partition(".")[0] != "domainbed_ext"


def _image_side(dataset: str, overrides: Hparams) -> int:
    dataset_class = _dataset_class(dataset)
    side = dataset_class.INPUT_SHAPE[-1]
    if "image_size" not in _data_space(dataset_class):  # type: ignore[arg-type]
        return side
    return overrides.get("image_size", build.SMALL_NETWORK_SIDES.get(str(overrides.get("backbone")), side))


def _context(dataset: str, overrides: Hparams) -> tuple[Context, Space]:
    dataset_class = _dataset_class(dataset)
    data_space = dict(_data_space(dataset_class))  # type: ignore[arg-type]
    for name, definition in (networks.SPACE | data_space).items():
        if name in overrides:
            definition.check(name, overrides[name])
    side = _image_side(dataset, overrides)
    if "image_size" in data_space:
        data_space["image_size"] = Hparam(side, low=16, high=limits.IMAGE_SIDE)
    return networks.context(overrides, side, dataset, dataset_class.N_STEPS), data_space
