"""CMCL and VAUE for domain generalization, with DomainBed's interfaces.

Importing the package does not import torch, so that the reporting commands start quickly.
"""

from __future__ import annotations

import importlib
from os import PathLike
from typing import TYPE_CHECKING

from domainbed_ext.version import __version__

if TYPE_CHECKING:
    from domainbed_ext.api.cache import cache
    from domainbed_ext.api.data import download, inspect_data
    from domainbed_ext.api.domainbed import register, upstream
    from domainbed_ext.api.models import calibrate, export, predict
    from domainbed_ext.api.site import evaluate, inspect_site
    from domainbed_ext.api.sweeps import sweep
    from domainbed_ext.api.tables import collect, collect_results, list_top_hparams, plot
    from domainbed_ext.api.training import train
    from domainbed_ext.inference.model import TrainedModel

__all__ = [
    "__version__",
    "cache",
    "calibrate",
    "collect",
    "collect_results",
    "download",
    "evaluate",
    "export",
    "inspect_data",
    "inspect_site",
    "list_top_hparams",
    "load_model",
    "plot",
    "predict",
    "register",
    "sweep",
    "train",
    "upstream",
]

_API_MODULES = ("training", "sweeps", "tables", "models", "site", "data", "cache", "domainbed")


def __getattr__(name: str) -> object:
    """Imports a function of the API on first use, so that any one module can be imported without the rest."""
    if name in __all__:
        for module_name in _API_MODULES:
            function = getattr(importlib.import_module(f"{__name__}.api.{module_name}"), name, None)
            if callable(function):
                return function
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def load_model(
    run: str | PathLike[str], device: str = "cpu", calibration: str | PathLike[str] | None = None
) -> TrainedModel:
    """Loads the weights that training-domain validation selected, with their calibration if there is one.

    Args:
        run: A run's folder, or a model file.
        device: Where the model is put.
        calibration: A file from `calibrate --output`, in place of the one beside the model.

    Returns:
        An `nn.Module` from images, as uint8 or in [0, 1], to class scores.

    Examples:
        >>> import torch
        >>> import domainbed_ext
        >>> model = domainbed_ext.load_model("runs/erm")
        >>> probabilities, uncertainty = model.predict(torch.rand(2, *model.input_shape))
        >>> probabilities.shape
        torch.Size([2, 10])
    """
    from domainbed_ext.inference import model

    return model.load(run, device, calibration=calibration)
