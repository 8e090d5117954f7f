"""CMCL and VAUE for domain generalization, with DomainBed's interfaces.

Importing the package does not import torch, so that the reporting commands start quickly.
"""

from __future__ import annotations

from os import PathLike
from typing import TYPE_CHECKING

from domainbed_ext import aliases
from domainbed_ext.version import __version__

if TYPE_CHECKING:
    from domainbed_ext.api import collect, sweep, train
    from domainbed_ext.inference.model import TrainedModel

__all__ = ["__version__", "collect", "load_model", "register", "sweep", "train"]

aliases.install()


def __getattr__(name: str) -> object:
    """The API is imported on first use, so that any one module can be imported without the rest."""
    if name not in ("collect", "sweep", "train"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from domainbed_ext import api

    return getattr(api, name)


def register() -> None:
    """Add CMCL, VAUE, DigitsDG and miniDomainNet to an importable DomainBed checkout."""
    from domainbed_ext import upstream

    upstream.register()


def load_model(run: str | PathLike[str], device: str = "cpu") -> TrainedModel:
    """The weights that training-domain validation selected in a run's folder, as an `nn.Module`."""
    from domainbed_ext.inference import model

    return model.load(run, device)
