"""A path: the settings with which a run is carried out. They change its speed and memory, and its rounding."""

import itertools
from dataclasses import asdict, dataclass, replace

import torch

from domainbed_ext.algorithms import Algorithm, BatchedAlgorithm
from domainbed_ext.algorithms.derived import Derived
from domainbed_ext.errors import is_out_of_memory
from domainbed_ext.hparam import Hparams
from domainbed_ext.training.speed import devices, fold_bn
from domainbed_ext.utils.log import warn, warn_once

SWITCHES = ("fold_bn", "compile", "cuda_graphs")
_WORDS = {
    "fold_bn": "folded batch norm",
    "compile": "compiled",
    "cuda_graphs": "CUDA graphs",
    "activation_checkpointing": "activation checkpointing",
}


class PathFailed(Exception):
    """A switch of the path does not work here. The run can go on without it."""

    def __init__(self, switch: str, cause: Exception) -> None:
        what = "Compiling" if switch == "compile" else "Capturing a CUDA graph"
        super().__init__(f"{what} failed ({first_line(cause)})")
        self.switch = switch


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"[:200]


@dataclass(frozen=True)
class SpeedPath:
    """With every switch off, it is the plain path."""

    precision: str = "fp32"
    fold_bn: bool = False
    compile: bool = False
    cuda_graphs: bool = False
    activation_checkpointing: bool = False
    data_placement: str = "auto"

    def __str__(self) -> str:
        switched_on = [words for name, words in _WORDS.items() if getattr(self, name)]
        streamed = ["streamed data"] if self.data_placement == "stream" else []
        return ", ".join([self.precision, *(switched_on or ["plain"]), *streamed])

    @property
    def plain(self) -> "SpeedPath":
        return replace(self, fold_bn=False, compile=False, cuda_graphs=False)

    def as_hparams(self) -> Hparams:
        return asdict(self) | {"compile": "on" if self.compile else "off"}


def steps_in_batches(algorithm: Algorithm) -> bool:
    """A subclass that overrides `update` means it to be called."""
    return isinstance(algorithm, BatchedAlgorithm) and type(algorithm).update is BatchedAlgorithm.update


def candidates(algorithm: Algorithm, hparams: Hparams, device: torch.device) -> list[SpeedPath]:
    """Each way to set the switches that are `auto` and apply here. In the first they are all off."""
    on_gpu, batched = device.type == "cuda", steps_in_batches(algorithm)
    checkpointing = hparams.get("activation_checkpointing", False)
    replayable = batched and on_gpu and algorithm.step_is_replayable()
    if on_gpu and hparams["cuda_graphs"] is True and not replayable:
        warn_once(f"{type(algorithm).__name__} runs without CUDA graphs: it does not declare STEP_IS_REPLAYABLE.")
    possible = {"fold_bn": fold_bn.can_fold(algorithm), "compile": batched, "cuda_graphs": replayable}
    # On a CPU the time is in the convolutions, and compiling takes minutes to leave them as they are.
    promising = {"fold_bn": hparams["freeze_bn"], "compile": on_gpu, "cuda_graphs": True}

    def values(name: str) -> list[bool]:
        # Recomputing a stage restores the generator's state, which a graph cannot.
        if not possible[name] or (checkpointing and name != "fold_bn"):
            return [False]
        if hparams[name] != "auto":
            return [hparams[name] in (True, "on")]
        return [False, True] if promising[name] else [False]

    # A derived model takes no gradient, so there is no loss to scale.
    takes_fp16 = isinstance(algorithm, Derived) or (batched and algorithm.scales_loss())
    precision = devices.precision(hparams["precision"], device, takes_fp16)
    return [
        SpeedPath(precision, fold, compiled, graphs, checkpointing, hparams["data_placement"])
        for compiled, graphs, fold in itertools.product(*map(values, ("compile", "cuda_graphs", "fold_bn")))
    ]


def untried(algorithm: Algorithm, hparams: Hparams, device: torch.device) -> SpeedPath:
    """The path without autotuning: plain on a GPU, and folded on a CPU, where the tests prove that."""
    return candidates(algorithm, hparams, device)[0 if device.type == "cuda" else -1]


def after(error: Exception, path: SpeedPath, data_on_device: bool) -> SpeedPath | None:
    """The path to go on with, or None if memory is short on them all. An error that is not the path's is raised.

    The batch never shrinks: the methods use its statistics.
    """
    if isinstance(error, PathFailed):
        warn(f"{error}; the run goes on without.")
        return replace(path, **{error.switch: False})  # type: ignore[arg-type]
    if not is_out_of_memory(error):
        raise error
    warn(f"Memory seems to have run out on the path ({path}): {first_line(error)}")
    if data_on_device and path.data_placement != "stream":
        return replace(path, data_placement="stream")
    if not path.activation_checkpointing:
        return replace(path, data_placement="stream", activation_checkpointing=True, compile=False, cuda_graphs=False)
    return None
