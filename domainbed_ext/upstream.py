"""The bridge to an unchanged DomainBed checkout, in both directions."""

import functools
import importlib
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from domainbed_ext import algorithms, datasets, hparams_registry, networks
from domainbed_ext.algorithms.base import Algorithm, AlgorithmTraits
from domainbed_ext.errors import NeedsGpu, UnknownName, UserError
from domainbed_ext.hparam import Context, Hparam, Hparams, Space

HOW_TO_GET = (
    "To use DomainBed's algorithms, run `git clone https://github.com/facebookresearch/DomainBed` "
    "and put that folder on PYTHONPATH."
)
_OUR_ALGORITHMS = ("CMCL", "VAUE")
_OUR_DATASETS = ("DigitsDG", "miniDomainNet")
# Ours decide the backbone and the data, whichever algorithm runs on them.
_NOT_THEIRS = {
    *networks.SPACE,
    "data_augmentation",
    "class_balanced",
    "vit",
    "dinov2",
    "vit_attn_tune",
    "vit_dropout",
}
# These compare domains with each other, and cannot train on one.
_NEED_TWO_SOURCES = {"TRM", "EQRM", "RDM", "MLDG"}
_CALL_CUDA = {"RDM", "TRM"}


def is_available() -> bool:
    try:
        return importlib.util.find_spec("domainbed.algorithms") is not None
    except ModuleNotFoundError:
        return False


def algorithm_class(name: str) -> type[Algorithm]:
    """DomainBed's algorithm of this name, on our backbones."""
    if not is_available():
        raise UnknownName("algorithm", name, algorithms.ALGORITHMS, HOW_TO_GET)
    theirs = _module("algorithms").ALGORITHMS
    if name not in theirs:
        raise UnknownName("algorithm", name, dict.fromkeys([*algorithms.ALGORITHMS, *theirs]))
    return _adapted(name)


def register() -> None:
    """Adds our methods and datasets to DomainBed's registries, in this process. Calling it again does nothing."""
    their_algorithms, their_datasets, their_hparams = map(_module, ("algorithms", "datasets", "hparams_registry"))
    if _OUR_ALGORITHMS[0] in their_algorithms.ALGORITHMS:
        return
    for name in _OUR_ALGORITHMS:
        setattr(their_algorithms, name, algorithms.get_algorithm_class(name))
        their_algorithms.ALGORITHMS.append(name)
    for name in _OUR_DATASETS:
        setattr(their_datasets, name, datasets.get_dataset_class(name))
        their_datasets.DATASETS.append(name)
    for function in ("default_hparams", "random_hparams"):
        setattr(
            their_hparams,
            function,
            _with_ours(getattr(their_hparams, function), getattr(hparams_registry, function)),
        )
    _share_backbones()


def _module(name: str) -> ModuleType:
    if not is_available():
        raise UserError(f"DomainBed cannot be imported. {HOW_TO_GET}")
    try:
        return importlib.import_module(f"domainbed.{name}")
    except ImportError as error:
        raise UserError(f"DomainBed's {name}.py needs a package that is not installed: {error}") from None


def _with_ours(theirs: Callable[..., Hparams], ours: Callable[..., Hparams]) -> Callable[..., Hparams]:
    def hparams(algorithm: str, dataset: str, *seed: int) -> Hparams:
        if algorithm in _OUR_ALGORITHMS:
            return ours(algorithm, dataset, *seed)
        if dataset not in _OUR_DATASETS:
            return theirs(algorithm, dataset, *seed)
        # On our datasets their algorithms get the backbone and preprocessing that ours get.
        shared = ours("ERM", dataset, *seed)
        keep = {*_NOT_THEIRS, *datasets.get_dataset_class(dataset).hparam_space()}
        stand_in = "RotatedMNIST" if dataset == "DigitsDG" else dataset
        return theirs(algorithm, stand_in, *seed) | {name: shared[name] for name in keep & set(shared)}

    return hparams


@functools.cache
def _share_backbones() -> None:
    """DomainBed's algorithms get our featurizer when given our hyperparameters, and otherwise their own."""
    their_networks: Any = _module("networks")
    original = their_networks.Featurizer

    def featurizer(input_shape: Sequence[int], hparams: Hparams) -> torch.nn.Module:
        return (networks.Featurizer if "backbone" in hparams else original)(input_shape, hparams)

    their_networks.Featurizer = featurizer


@contextmanager
def _replaced(module: ModuleType, **stand_ins: object) -> Iterator[None]:
    before = dict(vars(module))
    vars(module).update(stand_ins)
    try:
        yield
    finally:
        for name in stand_ins:
            setattr(module, name, before.get(name))


def _per_image_gradients(fishr: Any, logits: Tensor, y: Tensor) -> dict[str, Tensor]:
    """Each image's gradient of Fishr's classifier, by autograd.

    DomainBed takes these from BackPACK, whose pinned release does not import with today's torch, and whose
    later ones leave them unset.
    """
    names, parameters = zip(*fishr.classifier.named_parameters(), strict=True)
    losses = F.cross_entropy(logits, y, reduction="none")
    rows = torch.eye(len(y), dtype=losses.dtype, device=losses.device)
    gradients = torch.autograd.grad(losses, parameters, rows, create_graph=True, is_grads_batched=True)
    return {name: gradient.flatten(1) for name, gradient in zip(names, gradients, strict=True)}


@functools.cache
def _adapted(name: str) -> type[Algorithm]:
    _share_backbones()
    their_algorithms = _module("algorithms")
    their_class = their_algorithms.get_algorithm_class(name)

    def their_hparams(context: Context, seed: int | None = None) -> Hparams:
        registry = _module("hparams_registry")
        # DomainBed knows small images by these names alone.
        dataset = "RotatedMNIST" if context.small else "PACS" if "MNIST" in context.dataset else context.dataset
        values = (
            registry.default_hparams(name, dataset) if seed is None else registry.random_hparams(name, dataset, seed)
        )
        return {key: value for key, value in values.items() if key not in _NOT_THEIRS}

    class Adapted(their_class, AlgorithmTraits):  # type: ignore[valid-type, misc]
        MIN_SOURCES = 2 if name in _NEED_TWO_SOURCES else 1

        def __init__(self, input_shape: Sequence[int], num_classes: int, num_domains: int, hparams: Hparams) -> None:
            if name in _CALL_CUDA and not torch.cuda.is_available():
                raise NeedsGpu(f"DomainBed's {name} calls .cuda(), so it needs a GPU.")
            if name == "MLDG" and num_domains <= hparams["n_meta_test"]:
                raise UserError(
                    f"DomainBed's MLDG would learn nothing: n_meta_test takes all {num_domains} source domains. "
                    'Set "n_meta_test": 1.'
                )
            # URM asserts that its featurizer is one of DomainBed's classes, and Fishr that BackPACK is there.
            with (
                _replaced(_module("networks"), ResNet=networks.Featurizer),
                _replaced(their_algorithms, backpack=True, extend=lambda module: module),
            ):
                super().__init__(input_shape, num_classes, num_domains, hparams)

        @classmethod
        @functools.cache
        def hparam_space(cls, context: Context) -> Space:
            # Their whole-number defaults may be drawn as fractions.
            space = {k: Hparam(v, kind=float if type(v) is int else None) for k, v in their_hparams(context).items()}
            return space | {"batch_size": Hparam(space["batch_size"].default, low=1)}

        @classmethod
        def joint_draw(cls, context: Context, seed: int) -> Hparams:
            return their_hparams(context, seed)

    if name == "Fishr":
        Adapted._get_grads = _per_image_gradients
    Adapted.__name__ = Adapted.__qualname__ = name
    return Adapted
