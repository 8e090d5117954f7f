"""The hyperparameters of an algorithm on a dataset: DomainBed's two functions, and checked overrides."""

import functools

import numpy as np

from domainbed_ext import algorithms, datasets, hparam, networks
from domainbed_ext.errors import UnknownName, UserError
from domainbed_ext.hparam import Context, Hparam, Hparams, Space
from domainbed_ext.networks import backbones
from domainbed_ext.seeding import seed_hash
from domainbed_ext.training import tuning

_RUN_SPACE: Space = {
    "class_balanced": Hparam(False),
    "split": Hparam("domainbed", choices=("domainbed", "official")),
    "validation": Hparam("mean", choices=("mean", "pooled")),
    "score_train_splits": Hparam(True),
}


def default_hparams(algorithm: str, dataset: str) -> Hparams:
    return hparam.defaults(space(algorithm, dataset))


def random_hparams(algorithm: str, dataset: str, seed: int) -> Hparams:
    return _drawn(algorithm, dataset, seed, {})


def space(algorithm: str, dataset: str, overrides: Hparams | None = None) -> Space:
    """Overrides matter because the defaults that train a small network differ from a pretrained one's."""
    context, data_space = _context(dataset, overrides or {})
    own = algorithms.get_algorithm_class(algorithm).hparam_space(context)
    # As in DomainBed, small images are not augmented: most are digits, which a flip would change.
    augmentation = {"data_augmentation": Hparam(not context.small)}
    return {**augmentation, **_RUN_SPACE, **networks.SPACE, **tuning.SPACE, **data_space, **own}


def resolve(algorithm: str, dataset: str, hparams_seed: int, trial_seed: int, overrides: Hparams) -> Hparams:
    """A run's hyperparameters, checked, with the backbone's full name in place of "auto"."""
    valid = space(algorithm, dataset, overrides)
    for name, value in overrides.items():
        if name not in valid:
            raise UnknownName(f"hyperparameter of {algorithm} on {dataset}", name, sorted(valid))
        valid[name].check(name, value)
    if hparams_seed == 0:
        hparams = hparam.defaults(valid)
    else:
        hparams = _drawn(algorithm, dataset, seed_hash(hparams_seed, trial_seed), overrides)
    hparams.update(overrides)
    backbone = backbones.full_name(hparams, _image_side(dataset, overrides))
    if "pixel_mean" in hparams:
        hparams.update(backbones.pixel_statistics(backbone) | overrides)
        if not len(hparams["pixel_mean"]) == len(hparams["pixel_std"]) == 3:
            raise UserError("pixel_mean and pixel_std need three numbers each: red, green and blue.")
    return hparams | {"backbone": backbone}


def default_steps(algorithm: str, dataset: str, hparams: Hparams) -> int:
    context, _ = _context(dataset, hparams)
    return algorithms.get_algorithm_class(algorithm).default_steps(context, hparams)


def _drawn(algorithm: str, dataset: str, seed: int, overrides: Hparams) -> Hparams:
    valid = space(algorithm, dataset, overrides)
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


def _image_side(dataset: str, overrides: Hparams) -> int:
    dataset_class = _dataset_class(dataset)
    side = dataset_class.INPUT_SHAPE[-1]
    if "image_size" not in dataset_class.hparam_space():
        return side
    return overrides.get("image_size", backbones.SMALL_NETWORK_SIDES.get(str(overrides.get("backbone")), side))


def _context(dataset: str, overrides: Hparams) -> tuple[Context, Space]:
    dataset_class = _dataset_class(dataset)
    data_space = dataset_class.hparam_space()
    for name, definition in (networks.SPACE | data_space).items():
        if name in overrides:
            definition.check(name, overrides[name])
    side = _image_side(dataset, overrides)
    if "image_size" in data_space:
        data_space["image_size"] = Hparam(side, low=16, high=2048)
    chosen = backbones.chosen_name(hparam.defaults(networks.SPACE) | overrides, side)
    return Context(dataset, chosen in backbones.SMALL_NETWORK_SIDES, dataset_class.N_STEPS), data_space
