"""The registry of algorithms, under DomainBed's names."""

from typing import TypeVar

from domainbed_ext import plugins
from domainbed_ext.algorithms import from_domainbed
from domainbed_ext.algorithms.base import Algorithm, BatchedAlgorithm, descend
from domainbed_ext.algorithms.cmcl import CMCL
from domainbed_ext.algorithms.coral import CORAL
from domainbed_ext.algorithms.derived import T3A, Derived, Ensemble, Soup
from domainbed_ext.algorithms.erm import ERM
from domainbed_ext.algorithms.rivals.baselines import DSU, SWAD, EFDMix, MixStyle
from domainbed_ext.algorithms.rivals.fact import FACT
from domainbed_ext.algorithms.rivals.miro import MIRO
from domainbed_ext.algorithms.rivals.sagm import SAGM
from domainbed_ext.algorithms.vaue import VAUE
from domainbed_ext.algorithms.zero_shot import ZeroShot

__all__ = [
    "ALGORITHMS",
    "CMCL",
    "CORAL",
    "DSU",
    "ERM",
    "FACT",
    "MIRO",
    "SAGM",
    "SWAD",
    "VAUE",
    "Algorithm",
    "BatchedAlgorithm",
    "EFDMix",
    "MixStyle",
    "ZeroShot",
    "descend",
    "get_algorithm_class",
    "register_algorithm",
    "swept_by_default",
]

_CLASSES: dict[str, type[Algorithm]] = {"ERM": ERM, "CORAL": CORAL, "CMCL": CMCL, "VAUE": VAUE}
# A plugin's or a fork's class of the same name takes the place of one of these.
_RIVALS: dict[str, type[Algorithm]] = {
    rival.__name__: rival for rival in (MixStyle, DSU, EFDMix, SWAD, FACT, SAGM, MIRO, ZeroShot)
}
# These do not train. A recipe makes their runs from the runs of other rows.
_DERIVED: dict[str, type[Algorithm]] = {f"Derived{kind.__name__}": kind for kind in (Soup, Ensemble, T3A)}
ALGORITHMS = [*_CLASSES, *_RIVALS]

_Class = TypeVar("_Class", bound=type[Algorithm])


def register_algorithm(algorithm_class: _Class) -> _Class:
    """Makes an algorithm available to every command, under its class name. Use it as a class decorator.

    Args:
        algorithm_class: A subclass of `Algorithm`.

    Returns:
        The same class.

    Examples:
        >>> @register_algorithm
        ... class TwoSourceERM(ERM):
        ...     MIN_SOURCES = 2
        >>> get_algorithm_class("TwoSourceERM") is TwoSourceERM
        True
    """
    name = algorithm_class.__name__
    plugins.admit("algorithm", name, algorithm_class, _CLASSES.get(name), register_algorithm, Algorithm)
    if name not in ALGORITHMS:
        ALGORITHMS.append(name)
    _CLASSES[name] = algorithm_class
    return algorithm_class


def get_algorithm_class(algorithm_name: str) -> type[Algorithm]:
    """Returns the built-in or registered algorithm of this name, or else that of an importable DomainBed checkout."""
    plugins.load_installed()
    if algorithm_name in _CLASSES:
        return _CLASSES[algorithm_name]
    if algorithm_name in _DERIVED:
        return _DERIVED[algorithm_name]
    if algorithm_name in _RIVALS and not from_domainbed.defines(algorithm_name):
        return _RIVALS[algorithm_name]
    return from_domainbed.algorithm_class(algorithm_name, ALGORITHMS)


Derived.find_class = staticmethod(get_algorithm_class)


def swept_by_default() -> list[str]:
    """Returns the algorithms of a sweep that names none: ERM, CORAL, CMCL, VAUE and the registered ones."""
    plugins.load_installed()
    return list(_CLASSES)
