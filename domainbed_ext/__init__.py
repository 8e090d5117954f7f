"""CMCL and VAUE for domain generalization, with DomainBed's interfaces.

Importing the package does not import torch, so that the reporting commands start quickly.
"""

from __future__ import annotations

from os import PathLike
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from domainbed_ext.inference.model import TrainedModel

__version__ = "0.1.0"


def register() -> None:
    """Add CMCL, VAUE, DigitsDG and miniDomainNet to an importable DomainBed checkout."""
    from domainbed_ext import upstream

    upstream.register()


def load_model(run: str | PathLike[str], device: str = "cpu") -> TrainedModel:
    """The weights that training-domain validation selected in a run's folder, as an `nn.Module`."""
    from domainbed_ext.inference import model

    return model.load(run, device)
