"""The import paths of earlier releases. Each gives the very module or object that has taken its place."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_PACKAGE = "domainbed_ext."
MODULES = {
    "algorithms.parts": "algorithms.addons",
    "algorithms.rivals": "algorithms.baselines",
    "datasets.benchmarks": "datasets.published",
    "inference.calibrating": "inference.fit_calibration",
    "networks.draws": "networks.styles.draws",
    "networks.dsu": "networks.styles.dsu",
    "networks.efdmix": "networks.styles.efdmix",
    "networks.fourier": "networks.styles.fourier",
    "networks.mixstyle": "networks.styles.mixstyle",
    "networks.restyling": "networks.styles.restyling",
    "networks.sma": "networks.averaging.sma",
    "networks.style": "networks.styles.alignment",
    "networks.swad": "networks.averaging.swad",
    "sweeping.checking": "sweeping.estimate",
    "sweeping.launchers.cluster": "sweeping.launchers.slurm",
    "sweeping.locating": "sweeping.match_runs",
    "sweeping.planning": "sweeping.planner",
    "sweeping.slurm": "sweeping.slurm_queue",
    "training.attributes": "training.object_state",
    "training.choosing": "training.autotuning.chooser",
    "training.folding": "training.speed.fold_bn",
    "training.graphs": "training.speed.cuda_graphs",
    "training.identifying": "training.fingerprints",
    "training.paths": "training.speed.configs",
    "training.prefixing": "training.feature_cache",
    "training.probing": "training.autotuning.measure",
    "training.recomputing": "training.speed.activation_checkpointing",
    "training.trial": "training.autotuning.autotune",
    "training.trial_process": "training.autotuning.worker",
    "training.tuning": "training.speed.optimize",
}
# By today's module: the names that it no longer defines, and where they are.
NAMES = {
    "plugins": {"source_digest": "plugin_code.source_digest"},
    "training.setup": {"Parts": "training.setup.RunContext"}
    | {name: f"legacy.{name}" for name in ("resolve", "hparams_and_steps", "build_algorithm", "open_run")},
    "training.fingerprints": {"setting_of": "legacy.setting_of"},
}


class _MovedModules:
    """A finder and loader for `sys.meta_path`."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        moved = name.startswith(_PACKAGE) and name.removeprefix(_PACKAGE) in MODULES
        return importlib.util.spec_from_loader(name, self) if moved else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        # An import returns what is in sys.modules afterwards.
        sys.modules[module.__name__] = _load(MODULES[module.__name__.removeprefix(_PACKAGE)])


def install() -> None:
    sys.meta_path.append(_MovedModules())


def moved_names(module: str) -> Callable[[str], Any]:
    """The `__getattr__` of a module in NAMES."""

    def find(name: str) -> Any:
        place = NAMES[module.removeprefix(_PACKAGE)].get(name)
        if place is None:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        home, _, new_name = place.rpartition(".")
        return getattr(_load(home), new_name)

    return find


def _load(name: str) -> ModuleType:
    return importlib.import_module(_PACKAGE + name)
