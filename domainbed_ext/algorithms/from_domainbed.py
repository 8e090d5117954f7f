"""The algorithms of an importable DomainBed checkout, on our backbones."""

import functools
import importlib
import importlib.util
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from domainbed_ext import networks
from domainbed_ext.algorithms.base import Algorithm, AlgorithmTraits
from domainbed_ext.errors import NeedsGpu, UnknownName, UserError
from domainbed_ext.hparam import Context, Hparam, Hparams, Space
from domainbed_ext.runs.header import NAMES_A_NETWORK
from domainbed_ext.utils import limits
from domainbed_ext.utils.log import warn_once

HOW_TO_GET = (
    "To use DomainBed's algorithms, run `git clone https://github.com/facebookresearch/DomainBed` "
    "and put that folder on PYTHONPATH."
)
# Ours decide the backbone and the data, whichever algorithm runs on them.
NOT_THEIRS = {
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


def defines(name: str) -> bool:
    with suppress(UserError):
        return isinstance(getattr(module("algorithms"), name, None), type)
    return False


def algorithm_class(name: str, ours: Sequence[str]) -> type[Algorithm]:
    """DomainBed's algorithm of this name, on our backbones."""
    if not is_available():
        raise UnknownName("algorithm", name, ours, HOW_TO_GET)
    theirs = module("algorithms")
    # As under their own train, any of the module's algorithms will do, listed or not.
    found = getattr(theirs, name, None)
    if not (isinstance(found, type) and hasattr(found, "update") and hasattr(found, "predict")) or name == "Algorithm":
        raise UnknownName("algorithm", name, dict.fromkeys([*ours, *theirs.ALGORITHMS]))
    return _adapted(name)


def module(name: str) -> ModuleType:
    if not is_available():
        raise UserError(f"DomainBed cannot be imported. {HOW_TO_GET}")
    try:
        return importlib.import_module(f"domainbed.{name}")
    except ImportError as error:
        raise UserError(f"DomainBed's {name}.py needs a package that is not installed: {error}") from None


@functools.cache
def share_backbones() -> None:
    """DomainBed's algorithms get our featurizer when given our hyperparameters, and otherwise their own."""
    their_networks: Any = module("networks")
    original = their_networks.Featurizer

    def featurizer(input_shape: Sequence[int], hparams: Hparams) -> torch.nn.Module:
        return (networks.Featurizer if "backbone" in hparams else original)(input_shape, hparams)

    their_networks.Featurizer = featurizer


@contextmanager
def _replaced(owner: ModuleType, **stand_ins: object) -> Iterator[None]:
    before = dict(vars(owner))
    vars(owner).update(stand_ins)
    try:
        yield
    finally:
        for name in stand_ins:
            setattr(owner, name, before.get(name))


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


def _foreign_backbone(their_defaults: Hparams) -> list[str]:
    """The hyperparameters with which a fork chooses a network of its own."""
    choosing = [name for name in their_defaults if NAMES_A_NETWORK.search(name) or name in ("weights", "vit", "dinov2")]
    return [name for name in choosing if their_defaults[name]]


@functools.cache
def _adapted(name: str) -> type[Algorithm]:
    share_backbones()
    their_algorithms = module("algorithms")
    their_class = their_algorithms.get_algorithm_class(name)

    def all_their_hparams(context: Context, seed: int | None = None) -> Hparams:
        registry = module("hparams_registry")
        # DomainBed knows small images by these names alone.
        dataset = "RotatedMNIST" if context.small else "PACS" if "MNIST" in context.dataset else context.dataset
        return registry.default_hparams(name, dataset) if seed is None else registry.random_hparams(name, dataset, seed)

    def their_hparams(context: Context, seed: int | None = None) -> Hparams:
        return {key: value for key, value in all_their_hparams(context, seed).items() if key not in NOT_THEIRS}

    class Adapted(their_class, AlgorithmTraits):  # type: ignore[valid-type, misc]
        MIN_SOURCES = 2 if name in _NEED_TWO_SOURCES else 1
        # Fish makes these anew in each step.
        TRANSIENT = ("network_inner", "optimizer_inner")
        CANNOT_TAKE = {"averaging": "it predicts with a moving average of its own"} if name == "ERMPlusPlus" else {}

        def __init__(self, input_shape: Sequence[int], num_classes: int, num_domains: int, hparams: Hparams) -> None:
            if name in _CALL_CUDA and not torch.cuda.is_available():
                raise NeedsGpu(f"DomainBed's {name} calls .cuda(), so it needs a GPU.")
            if name == "MLDG" and num_domains <= hparams["n_meta_test"]:
                raise UserError(
                    f"DomainBed's MLDG would learn nothing: n_meta_test takes all {num_domains} source domains. "
                    'Set "n_meta_test": 1.'
                )
            if dropped := _foreign_backbone(all_their_hparams(Context("PACS"))):
                warn_once(
                    f"The checkout's own networks are not used, so {', '.join(dropped)} has no effect on {name} here. "
                    f'The backbone is {hparams.get("backbone")}; "backbone" chooses it.'
                )
            self._init_traits(num_classes, num_domains)
            self.__dict__.update(hparams=hparams)  # a fork's class need not keep them
            # URM asserts that its featurizer is one of DomainBed's classes, and Fishr that BackPACK is there.
            with (
                _replaced(module("networks"), ResNet=networks.Featurizer),
                _replaced(their_algorithms, backpack=True, extend=lambda network: network),
            ):
                super().__init__(input_shape, num_classes, num_domains, hparams)

        @classmethod
        @functools.cache
        def hparam_space(cls, context: Context) -> Space:
            # Their whole-number defaults may be drawn as fractions.
            space = {
                k: Hparam(v, kind=float if type(v) is int else str if v is None else None)
                for k, v in their_hparams(context).items()
            }
            return space | {"batch_size": Hparam(space["batch_size"].default, low=1, high=limits.BATCH_SIZE)}

        @classmethod
        def joint_draw(cls, context: Context, seed: int) -> Hparams:
            return their_hparams(context, seed)

    if name == "Fishr":
        Adapted._get_grads = _per_image_gradients
    Adapted.__name__ = Adapted.__qualname__ = name
    return Adapted
