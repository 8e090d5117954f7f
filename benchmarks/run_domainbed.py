"""Runs the `train` of an unchanged DomainBed checkout on given timm weights, and times its evaluations.

python -m benchmarks.run_domainbed BACKBONE WEIGHTS TIMES_FILE [train's flags], with the checkout on PYTHONPATH.
"""

import importlib
import json
import runpy
import sys
import time
import types
from pathlib import Path
from typing import Any

import safetensors.torch
import torchvision


def stand_in_for_wilds() -> None:
    """DomainBed imports WILDS for two datasets that are not used here."""
    for name in ("wilds", "wilds.datasets", "wilds.datasets.camelyon17_dataset", "wilds.datasets.fmow_dataset"):
        module = sys.modules.setdefault(name, types.ModuleType(name))
        vars(module).update(Camelyon17Dataset=None, FMoWDataset=None)


def stand_in_for_download(backbone: str, weights: str) -> None:
    """torchvision's ResNet, with timm's weights in place of its own download."""
    architecture = backbone.split(".")[0]
    build = getattr(torchvision.models, architecture)

    def with_weights(pretrained: bool) -> Any:
        network = build()
        network.load_state_dict(safetensors.torch.load_file(weights))
        return network

    setattr(torchvision.models, architecture, with_weights)


def main() -> None:
    backbone, weights, times_file, *flags = sys.argv[1:]
    stand_in_for_wilds()
    stand_in_for_download(backbone, weights)
    misc: Any = importlib.import_module("domainbed.lib.misc")
    accuracy, seconds = misc.accuracy, []

    def timed_accuracy(*arguments: Any) -> float:
        started = time.perf_counter()
        result = accuracy(*arguments)
        seconds.append(time.perf_counter() - started)
        return result

    misc.accuracy = timed_accuracy
    sys.argv = ["train", *flags]
    runpy.run_module("domainbed.scripts.train", run_name="__main__")
    Path(times_file).write_text(json.dumps(seconds))


if __name__ == "__main__":
    main()
