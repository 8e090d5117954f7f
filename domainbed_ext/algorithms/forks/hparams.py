"""Reads the hyperparameters of a checkout's algorithm, and refuses those that can have no effect here."""

import json
import re
from functools import cache, cached_property
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

import yaml

from domainbed_ext import hparam, networks
from domainbed_ext.algorithms.forks.featurizers import STAND_INS
from domainbed_ext.algorithms.forks.source import CheckoutSource
from domainbed_ext.errors import UserError
from domainbed_ext.hparam import Context, Hparam, Hparams, Space
from domainbed_ext.runs.settings import DOMAINBED_UNUSED
from domainbed_ext.utils import limits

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
# Every run records these, even if its algorithm has rates of its own.
_OF_EVERY_LOOP = {"lr", "weight_decay", "batch_size"}
# Our ways to say what a fork says with these names.
_ADVICE = {
    "pretrained": 'For random weights, set "weights": "random".',
    "swad": 'For SWAD, set "averaging": "swad".',
    "val_augment": 'Ours is called "augment_validation".',
}
_CHOOSE_A_NETWORK = '"backbone" and "weights" choose the network here.'


class MissingHparam(UserError, KeyError, AttributeError):
    """A fork's code reads a hyperparameter that only its own script defines."""

    def __str__(self) -> str:
        return (
            f'The algorithm reads the hyperparameter "{self.args[0]}". Add it to the checkout\'s hparams_registry.py.'
        )


class AttributeHparams(dict[str, Any]):
    """Lets SWAD's family read a hyperparameter as `hparams.lr` too."""

    __slots__ = ()

    def __missing__(self, name: str) -> NoReturn:
        raise MissingHparam(name)

    def __getattr__(self, name: str) -> Any:
        return self[name]


class TheirHparams:
    """The hyperparameters of one of a checkout's algorithms.

    Args:
        algorithm: The name of its class.
        registry: The checkout's module `hparams_registry`.
        has_config: Whether `config.yaml` overrides the registry, as in SWAD's family.
    """

    def __init__(self, algorithm: str, registry: ModuleType, has_config: bool) -> None:
        self._algorithm, self._registry = algorithm, registry
        self._package = Path(str(registry.__file__)).parent
        self._config = _read_config(self._package.parent / "config.yaml") if has_config else {}

    def space(self, context: Context) -> Space:
        """Returns the definitions. Of the unused ones only those that are off are left, so no record claims more."""
        defaults = self._all(context)
        space = {
            name: _definition(default)
            for name, default in defaults.items()
            if name not in SHARED_HPARAMS and not (default and name in self.unused)
        }
        return space | {"batch_size": Hparam(defaults["batch_size"], low=1, high=limits.BATCH_SIZE)}

    def sample(self, context: Context, seed: int) -> Hparams:
        """Returns the checkout's random sample for a seed."""
        left_out = SHARED_HPARAMS | self.unused.keys()
        return {name: value for name, value in self._all(context, seed).items() if name not in left_out}

    @cached_property
    def unused(self) -> Hparams:
        """The defaults of those that only the checkout's own featurizers, datasets or loop would read."""
        source = _source(self._package)
        read_elsewhere = source.hparams_read_outside_algorithms() | self._config.keys()
        read = source.hparams_read_by(self._reached - STAND_INS.keys())
        names = read_elsewhere - read - SHARED_HPARAMS - _OF_EVERY_LOOP - DOMAINBED_UNUSED.keys()
        return {name: default for name, default in self._all(Context("PACS")).items() if name in names}

    def check_given(self, given: Hparams) -> None:
        """Raises if the algorithm, the given values or the defaults choose a part of the checkout that is not used."""
        gives_a_network = _source(self._package).gives_a_network(self._algorithm, ("Featurizer", "ResNet"))
        if gives_a_network or self._reached.isdisjoint(STAND_INS):
            raise UserError(
                f"{self._algorithm} builds a network of its own, so its runs would name a backbone that they do not "
                "have. Build it with Featurizer(input_shape, hparams), or run it with the checkout's own train."
            )
        for name in sorted(given.keys() & self.unused.keys()):
            if given[name] or self.unused[name]:
                advice = _ADVICE.get(name, _CHOOSE_A_NETWORK if name in self._of_featurizers else "")
                raise UserError(
                    f'Only the checkout\'s own networks or loop read "{name}", and those are not used here. '
                    f"Leave it out. {advice}".strip()
                )
        if "backbone" in given:
            return
        choices = (self._of_featurizers & self.unused.keys()) | {"backbone", "weights", "vit", "dinov2"}
        for name, default in self._all(Context("PACS")).items():
            if name in choices and _chooses_another_network(name, default):
                raise UserError(
                    f'The checkout\'s default "{name}": {json.dumps(default)} chooses a network of its own, and those '
                    f'are not used here. Name one of ours in "backbone" to train {self._algorithm} on that.'
                )

    @cached_property
    def _reached(self) -> set[str]:
        return _source(self._package).reached_from(self._algorithm, replaced=STAND_INS)

    @cached_property
    def _of_featurizers(self) -> set[str]:
        source = _source(self._package)
        return source.hparams_read_by(name for stand_in in STAND_INS for name in source.reached_from(stand_in))

    def _all(self, context: Context, seed: int | None = None) -> Hparams:
        """Returns the checkout's defaults, or its random sample for a seed."""
        # DomainBed tells from a dataset's name alone whether the network is small.
        if context.small:
            dataset = "RotatedMNIST"
        elif "MNIST" in context.dataset:
            dataset = "PACS"
        else:
            dataset = context.dataset
        if seed is None:
            hparams = self._registry.default_hparams(self._algorithm, dataset)
        else:
            hparams = self._registry.random_hparams(self._algorithm, dataset, seed)
        return {name: hparam.plain(value) for name, value in hparams.items()} | self._config


_source = cache(CheckoutSource)


def _read_config(path: Path) -> Hparams:
    config = (yaml.safe_load(path.read_bytes()) if path.is_file() else None) or {}
    # PyYAML takes 1e-3 for text, where the forks' own reader takes it for a number.
    numbers = {name: float(value) for name, value in config.items() if re.fullmatch(r"[\d.]+e-?\d+", str(value))}
    return config | numbers


def _definition(default: Any) -> Hparam:
    """Returns the definition of one of the checkout's hyperparameters, of which only the default is known."""
    if type(default) is int:  # a search may draw a fraction for it
        return Hparam(default, kind=float)
    if default is None:
        return Hparam(default, kind=str)
    return Hparam(default)


def _chooses_another_network(name: str, default: Any) -> bool:
    """Says whether a default that a fork's featurizer reads asks for anything but a pretrained ResNet-50."""
    if isinstance(default, str):
        return default.lower() not in ("", "none", "auto", "resnet50")
    return default is True and name != "pretrained"
