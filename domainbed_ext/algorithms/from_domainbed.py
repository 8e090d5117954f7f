"""Adapts the algorithms of an importable DomainBed checkout to this package's loop and backbones."""

import functools
import importlib.util
import inspect
import re
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from domainbed_ext import networks
from domainbed_ext.algorithms.base import Algorithm, Minibatches
from domainbed_ext.algorithms.forks.featurizers import STAND_INS
from domainbed_ext.algorithms.forks.hparams import AttributeHparams, TheirHparams
from domainbed_ext.algorithms.traits import AlgorithmTraits
from domainbed_ext.datasets.checkout.modules import HOW_TO_GET, checkout_module, is_available
from domainbed_ext.errors import NeedsGpu, UnknownName, UserError
from domainbed_ext.hparam import Context, Hparams, Space

# These compare domains with each other, and cannot train on one.
_NEED_TWO_SOURCES = {"TRM", "EQRM", "RDM", "MLDG"}
_CALL_CUDA = {"RDM", "TRM"}


def defines(name: str) -> bool:
    """Says whether there is a checkout, and its `algorithms` module has an algorithm of this name."""
    try:
        return name in _their_classes()
    except UserError:
        # Otherwise a fork that lacks a package would give way to our method of that name, without a word.
        return is_available() and re.search(rf"^class {re.escape(name)}\(", _their_source(), re.M) is not None


def _their_source() -> str:
    """Returns the text of the checkout's `algorithms` module or package, without importing it."""
    spec: Any = importlib.util.find_spec("domainbed.algorithms")
    paths = [path for folder in spec.submodule_search_locations or () for path in Path(folder).glob("*.py")]
    return "\n".join(path.read_text(errors="replace") for path in paths or map(Path, filter(None, [spec.origin])))


def algorithm_class(name: str, other_names: Sequence[str]) -> type[Algorithm]:
    """Returns the checkout's algorithm of this name, adapted. An error also suggests the `other_names`."""
    if not is_available():
        raise UnknownName("algorithm", name, other_names, HOW_TO_GET)
    classes = _their_classes()
    if name not in classes:
        raise UnknownName("algorithm", name, dict.fromkeys([*other_names, *classes]))
    return _adapt(name, classes[name])


def _their_classes() -> dict[str, type]:
    """Returns the checkout's algorithms by name. As under DomainBed's own `train`, ALGORITHMS need not list them."""
    return {
        name: member
        for name, member in vars(checkout_module("algorithms")).items()
        if isinstance(member, type) and hasattr(member, "update") and hasattr(member, "predict") and name != "Algorithm"
    }


@functools.cache
def _adapt(name: str, their_class: Any) -> type[Algorithm]:
    """Returns a subclass of the checkout's algorithm that also has `AlgorithmTraits`."""
    share_backbones()
    parameters = _update_parameters(name, their_class)
    takes_lists = parameters[:2] == ["x", "y"]
    their_hparams = TheirHparams(name, checkout_module("hparams_registry"), has_config=takes_lists)

    class Adapted(their_class, AlgorithmTraits):
        MIN_SOURCES = 2 if name in _NEED_TWO_SOURCES else 1
        # Fish makes the first two anew in each step.
        TRANSIENT = ("network_inner", "optimizer_inner", *getattr(their_class, "TRANSIENT", ()))
        CANNOT_TAKE = {"averaging": "it predicts with a moving average of its own"} if name == "ERMPlusPlus" else {}

        def __init__(self, input_shape: Sequence[int], num_classes: int, num_domains: int, hparams: Hparams) -> None:
            _check_can_train(name, num_domains, hparams)
            hparams = AttributeHparams(their_hparams.unused | hparams)
            self._init_traits(num_classes, num_domains)
            self.__dict__.update(hparams=hparams, _steps_taken=0)  # a fork's class need not keep its hparams
            # URM asserts that its featurizer is one of DomainBed's classes, and Fishr that BackPACK is there.
            resnet = networks.Featurizer if name == "URM" else STAND_INS["ResNet"]
            with (
                _replaced(checkout_module("networks"), ResNet=resnet),
                _replaced(checkout_module("algorithms"), backpack=True, extend=lambda network: network),
                _refusing_failed_checks(name, input_shape),
                _refusing_cuda(name),
            ):
                super().__init__(input_shape, num_classes, num_domains, hparams)

        def update(self, minibatches: Minibatches, unlabeled: Sequence[Tensor] | None = None) -> dict[str, float]:
            if takes_lists:
                arguments: list[Any] = [[x for x, _ in minibatches], [y for _, y in minibatches]]
            else:
                arguments = [minibatches] if parameters[1:2] in ([], ["step"]) else [minibatches, unlabeled]
            options = {"step": self._steps_taken} if "step" in parameters else {}
            self._steps_taken += 1
            with _refusing_cuda(name):
                return super().update(*arguments, **options)

        @classmethod
        @functools.cache
        def hparam_space(cls, context: Context) -> Space:
            return their_hparams.space(context)

        @classmethod
        def joint_draw(cls, context: Context, seed: int) -> Hparams:
            return their_hparams.sample(context, seed)

        @classmethod
        def check_given(cls, given: Hparams) -> None:
            their_hparams.check_given(given)

    if name == "Fishr":
        Adapted._get_grads = _per_image_gradients
    Adapted.__name__ = Adapted.__qualname__ = name
    return Adapted


def _update_parameters(name: str, their_class: Any) -> list[str]:
    """Returns the names of what the class's `update` takes, and raises if it needs more than our loop has.

    DomainBed passes `minibatches` and `unlabeled`. SWAD's family passes the lists `x` and `y`, and the `step`.
    """
    _, *parameters = inspect.signature(their_class.update).parameters.values()
    names = [parameter.name for parameter in parameters if parameter.kind is not parameter.VAR_KEYWORD]
    takes_lists = names[:2] == ["x", "y"]
    missing = [
        parameter.name
        for parameter in parameters[2 if takes_lists else 1 :]
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        and parameter.default is parameter.empty
        and parameter.name not in ("unlabeled", "step")
    ]
    if takes_lists:
        # A class of SWAD's family names further views of each image in `transforms`.
        missing += getattr(their_class, "transforms", {})
    if missing:
        raise UserError(
            f"{name}.update needs {', '.join(missing)}, which only the checkout's own loop gives. "
            "Run it with the checkout's own train."
        )
    takes_any_keyword = len(names) < len(parameters)
    return [*names, "step"] if takes_lists and takes_any_keyword else names


def _check_can_train(algorithm: str, num_domains: int, hparams: Hparams) -> None:
    """Raises where DomainBed's code would crash in its first step, or would silently learn nothing."""
    if algorithm in _CALL_CUDA and not torch.cuda.is_available():
        raise NeedsGpu(f"DomainBed's {algorithm} calls .cuda(), so it needs a GPU.")
    if algorithm == "MLDG" and num_domains <= hparams.get("n_meta_test", 0):
        raise UserError(
            f"DomainBed's MLDG would learn nothing: n_meta_test takes all {num_domains} source domains. "
            'Set "n_meta_test": 1.'
        )


@contextmanager
def _refusing_failed_checks(algorithm: str, input_shape: Sequence[int]) -> Iterator[None]:
    """Turns a failed check in a fork's constructor, such as one for 224 px, into an error that quotes the check."""
    try:
        yield
    except (AssertionError, NotImplementedError) as error:
        if isinstance(error, UserError):
            raise
        check = traceback.extract_tb(error.__traceback__)[-1]
        raise UserError(
            f"The checkout's {algorithm} does not take these hyperparameters, or images of shape {tuple(input_shape)}. "
            f"It stops at line {check.lineno} of {check.filename}: {check.line}"
        ) from None


@contextmanager
def _refusing_cuda(algorithm: str) -> Iterator[None]:
    """Turns torch's complaint about a call of `.cuda()` without a GPU into an error that names the algorithm."""
    try:
        yield
    except (AssertionError, RuntimeError) as error:
        if torch.cuda.is_available() or not any(word in str(error) for word in ("CUDA", "NVIDIA")):
            raise
        raise NeedsGpu(f"The checkout's {algorithm} asks for CUDA, so it needs a GPU.") from None


@functools.cache
def share_backbones() -> None:
    """Makes the checkout's featurizers return ours whenever the hyperparameters name a `backbone`.

    A fork may import them by name, so they are replaced in each of its modules.
    """
    checkout_module("algorithms")
    for module in [module for name, module in sys.modules.items() if name.partition(".")[0] == "domainbed"]:
        for name in ("Featurizer", "URFeaturizer"):
            if name in vars(module):
                setattr(module, name, functools.partial(_featurizer, STAND_INS[name], getattr(module, name)))


def _featurizer(
    ours: Any, theirs: Any, input_shape: Sequence[int], hparams: Hparams, *rest: Any, **options: Any
) -> Any:
    return (ours if "backbone" in hparams else theirs)(input_shape, hparams, *rest, **options)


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
