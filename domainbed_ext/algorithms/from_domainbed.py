"""Adapts the algorithms of an importable DomainBed checkout to this package's loop and backbones."""

import functools
import importlib
import importlib.util
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from domainbed_ext import networks
from domainbed_ext.algorithms.base import Algorithm
from domainbed_ext.algorithms.traits import AlgorithmTraits
from domainbed_ext.errors import NeedsGpu, UnknownName, UserError
from domainbed_ext.hparam import Context, Hparam, Hparams, Space
from domainbed_ext.runs.foreign import NAMES_A_NETWORK
from domainbed_ext.utils import limits
from domainbed_ext.utils.log import warn_once

_HOW_TO_GET = (
    "To use DomainBed's algorithms, run `git clone https://github.com/facebookresearch/DomainBed` "
    "and put that folder on PYTHONPATH."
)
# These choose the backbone and the data, so this package defines them for DomainBed's algorithms too.
SHARED_HPARAMS = {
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
    """Says whether a DomainBed checkout can be imported."""
    try:
        return importlib.util.find_spec("domainbed.algorithms") is not None
    except ModuleNotFoundError:
        return False


def checkout_module(name: str) -> ModuleType:
    """Imports one of DomainBed's modules, such as "algorithms"."""
    if not is_available():
        raise UserError(f"DomainBed cannot be imported. {_HOW_TO_GET}")
    try:
        return importlib.import_module(f"domainbed.{name}")
    except ImportError as error:
        raise UserError(f"DomainBed's {name}.py needs a package that is not installed: {error}") from None


def defines(name: str) -> bool:
    """Says whether there is a checkout, and its `algorithms` module has a class of this name."""
    try:
        return isinstance(getattr(checkout_module("algorithms"), name, None), type)
    except UserError:
        return False


def algorithm_class(name: str, other_names: Sequence[str]) -> type[Algorithm]:
    """Returns the checkout's algorithm of this name, adapted. An error also suggests the `other_names`."""
    if not is_available():
        raise UnknownName("algorithm", name, other_names, _HOW_TO_GET)
    their_algorithms = checkout_module("algorithms")
    # As under DomainBed's own `train`, the class need not be listed in ALGORITHMS.
    candidate = getattr(their_algorithms, name, None)
    is_algorithm = isinstance(candidate, type) and hasattr(candidate, "update") and hasattr(candidate, "predict")
    if not is_algorithm or name == "Algorithm":
        raise UnknownName("algorithm", name, dict.fromkeys([*other_names, *their_algorithms.ALGORITHMS]))
    return _adapt(name)


@functools.cache
def share_backbones() -> None:
    """Makes DomainBed's `Featurizer` return ours whenever the hyperparameters name a `backbone`."""
    their_networks: Any = checkout_module("networks")
    their_featurizer = their_networks.Featurizer

    def featurizer(input_shape: Sequence[int], hparams: Hparams) -> torch.nn.Module:
        if "backbone" in hparams:
            return networks.Featurizer(input_shape, hparams)
        return their_featurizer(input_shape, hparams)

    their_networks.Featurizer = featurizer


@functools.cache
def _adapt(name: str) -> type[Algorithm]:
    """Returns a subclass of the checkout's algorithm that also has `AlgorithmTraits`."""
    share_backbones()
    their_algorithms = checkout_module("algorithms")
    their_class = their_algorithms.get_algorithm_class(name)

    class Adapted(their_class, AlgorithmTraits):  # type: ignore[valid-type, misc]
        MIN_SOURCES = 2 if name in _NEED_TWO_SOURCES else 1
        # Fish makes these anew in each step.
        TRANSIENT = ("network_inner", "optimizer_inner")
        CANNOT_TAKE = {"averaging": "it predicts with a moving average of its own"} if name == "ERMPlusPlus" else {}

        def __init__(self, input_shape: Sequence[int], num_classes: int, num_domains: int, hparams: Hparams) -> None:
            _check_can_train(name, num_domains, hparams)
            _warn_of_unused_networks(name, hparams)
            self._init_traits(num_classes, num_domains)
            self.__dict__.update(hparams=hparams)  # a fork's class need not keep them
            # URM asserts that its featurizer is one of DomainBed's classes, and Fishr that BackPACK is there.
            with (
                _replaced(checkout_module("networks"), ResNet=networks.Featurizer),
                _replaced(their_algorithms, backpack=True, extend=lambda network: network),
            ):
                super().__init__(input_shape, num_classes, num_domains, hparams)

        @classmethod
        @functools.cache
        def hparam_space(cls, context: Context) -> Space:
            defaults = _without_shared(_their_hparams(name, context))
            space = {key: _definition(default) for key, default in defaults.items()}
            return space | {"batch_size": Hparam(defaults["batch_size"], low=1, high=limits.BATCH_SIZE)}

        @classmethod
        def joint_draw(cls, context: Context, seed: int) -> Hparams:
            return _without_shared(_their_hparams(name, context, seed))

    if name == "Fishr":
        Adapted._get_grads = _per_image_gradients
    Adapted.__name__ = Adapted.__qualname__ = name
    return Adapted


def _their_hparams(algorithm: str, context: Context, seed: int | None = None) -> Hparams:
    """Returns the checkout's default hyperparameters for an algorithm, or its random sample for a seed."""
    # DomainBed tells from a dataset's name alone whether the network is small.
    if context.small:
        dataset = "RotatedMNIST"
    elif "MNIST" in context.dataset:
        dataset = "PACS"
    else:
        dataset = context.dataset
    registry = checkout_module("hparams_registry")
    if seed is None:
        return registry.default_hparams(algorithm, dataset)
    return registry.random_hparams(algorithm, dataset, seed)


def _without_shared(hparams: Hparams) -> Hparams:
    return {name: value for name, value in hparams.items() if name not in SHARED_HPARAMS}


def _definition(default: Any) -> Hparam:
    """Returns the definition of one of the checkout's hyperparameters, of which only the default is known."""
    if type(default) is int:  # a search may draw a fraction for it
        return Hparam(default, kind=float)
    if default is None:
        return Hparam(default, kind=str)
    return Hparam(default)


def _check_can_train(algorithm: str, num_domains: int, hparams: Hparams) -> None:
    """Raises where DomainBed's code would crash in its first step, or would silently learn nothing."""
    if algorithm in _CALL_CUDA and not torch.cuda.is_available():
        raise NeedsGpu(f"DomainBed's {algorithm} calls .cuda(), so it needs a GPU.")
    if algorithm == "MLDG" and num_domains <= hparams["n_meta_test"]:
        raise UserError(
            f"DomainBed's MLDG would learn nothing: n_meta_test takes all {num_domains} source domains. "
            'Set "n_meta_test": 1.'
        )


def _warn_of_unused_networks(algorithm: str, hparams: Hparams) -> None:
    """Warns if a fork's defaults choose a network of its own, since this package's backbones are used instead."""
    unused = []
    for name, default in _their_hparams(algorithm, Context("PACS")).items():
        chooses_a_network = NAMES_A_NETWORK.search(name) or name in ("weights", "vit", "dinov2")
        if chooses_a_network and default:
            unused.append(name)
    if unused:
        warn_once(
            f"The checkout's own networks are not used, so {', '.join(unused)} has no effect on {algorithm} here. "
            f'The backbone is {hparams.get("backbone")}; "backbone" chooses it.'
        )


@contextmanager
def _replaced(module: ModuleType, **stand_ins: object) -> Iterator[None]:
    """Replaces some names of a module for the duration of the block."""
    originals = {name: getattr(module, name, None) for name in stand_ins}
    vars(module).update(stand_ins)
    try:
        yield
    finally:
        vars(module).update(originals)


def _per_image_gradients(fishr: Any, logits: Tensor, y: Tensor) -> dict[str, Tensor]:
    """Returns each image's gradient of Fishr's classifier, computed by autograd.

    DomainBed takes these from BackPACK, whose pinned release does not import with today's torch, and whose
    later ones leave them unset.
    """
    names, parameters = zip(*fishr.classifier.named_parameters(), strict=True)
    losses = F.cross_entropy(logits, y, reduction="none")
    one_per_image = torch.eye(len(y), dtype=losses.dtype, device=losses.device)
    gradients = torch.autograd.grad(losses, parameters, one_per_image, create_graph=True, is_grads_batched=True)
    return {name: gradient.flatten(1) for name, gradient in zip(names, gradients, strict=True)}
