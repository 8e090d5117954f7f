"""The speed settings of a run. They change its speed, its memory and its rounding, and nothing else."""

import itertools
from dataclasses import asdict, dataclass, replace

import torch

from domainbed_ext.algorithms import Algorithm, BatchedAlgorithm
from domainbed_ext.algorithms.derived import Derived
from domainbed_ext.errors import is_out_of_memory
from domainbed_ext.hparam import Hparams
from domainbed_ext.training.speed import devices, fold_bn
from domainbed_ext.utils.log import warn, warn_once

# The hyperparameters that autotuning sets where they are "auto".
SWITCHES = ("fold_bn", "compile", "cuda_graphs")
_DESCRIPTIONS = {
    "fold_bn": "folded batch norm",
    "compile": "compiled",
    "cuda_graphs": "CUDA graphs",
    "activation_checkpointing": "activation checkpointing",
}


@dataclass(frozen=True)
class SpeedSettings:
    """How the steps of a run are carried out. With every switch off, these are the plain settings."""

    precision: str = "fp32"
    fold_bn: bool = False
    compile: bool = False
    cuda_graphs: bool = False
    activation_checkpointing: bool = False
    data_placement: str = "auto"

    def __str__(self) -> str:
        switched_on = [description for name, description in _DESCRIPTIONS.items() if getattr(self, name)]
        parts = [self.precision, *(switched_on or ["plain"])]
        if self.data_placement == "stream":
            parts.append("streamed data")
        return ", ".join(parts)

    @property
    def plain(self) -> "SpeedSettings":
        """These settings with every switch off."""
        return replace(self, fold_bn=False, compile=False, cuda_graphs=False)

    def as_hparams(self) -> Hparams:
        """Returns the hyperparameters that ask for exactly these settings."""
        return asdict(self) | {"compile": "on" if self.compile else "off"}


class SpeedSettingFailed(Exception):
    """Compiling or capturing a CUDA graph does not work here. The run can go on without it."""

    def __init__(self, switch: str, cause: Exception) -> None:
        action = "Compiling" if switch == "compile" else "Capturing a CUDA graph"
        super().__init__(f"{action} failed ({first_line(cause)})")
        self.switch = switch


def first_line(error: BaseException) -> str:
    """Returns the error's type and the start of its message."""
    message = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {message}"[:200]


def steps_in_batches(algorithm: Algorithm) -> bool:
    """Says whether the loop calls the algorithm's `step`. It calls `update` on a subclass that overrides that."""
    return isinstance(algorithm, BatchedAlgorithm) and type(algorithm).update is BatchedAlgorithm.update


def candidates(algorithm: Algorithm, hparams: Hparams, device: torch.device) -> list[SpeedSettings]:
    """Returns each way to set the switches that are "auto" and apply here. The first has them all off."""
    on_gpu, batched = device.type == "cuda", steps_in_batches(algorithm)
    checkpointing = hparams.get("activation_checkpointing", False)
    replayable = batched and on_gpu and algorithm.step_is_replayable()
    if on_gpu and hparams["cuda_graphs"] is True and not replayable:
        warn_once(f"{type(algorithm).__name__} runs without CUDA graphs: it does not declare STEP_IS_REPLAYABLE.")
    # Activation checkpointing restores the random generator's state, which compiled or captured code cannot do.
    possible = {
        "fold_bn": fold_bn.can_fold(algorithm),
        "compile": batched and not checkpointing,
        "cuda_graphs": replayable and not checkpointing,
    }
    # On a CPU the time is spent in the convolutions, and compiling takes minutes to leave them as they are.
    worth_trying = {"fold_bn": hparams["freeze_bn"], "compile": on_gpu, "cuda_graphs": True}

    def values(switch: str) -> list[bool]:
        if not possible[switch]:
            return [False]
        if hparams[switch] != "auto":
            return [hparams[switch] in (True, "on")]
        return [False, True] if worth_trying[switch] else [False]

    # A derived model takes no gradient, so it has no loss to scale.
    takes_fp16 = isinstance(algorithm, Derived) or (batched and algorithm.scales_loss())
    precision = devices.precision(hparams["precision"], device, takes_fp16)
    return [
        SpeedSettings(precision, folded, compiled, graphs, checkpointing, hparams["data_placement"])
        for compiled, graphs, folded in itertools.product(values("compile"), values("cuda_graphs"), values("fold_bn"))
    ]


def without_autotuning(algorithm: Algorithm, hparams: Hparams, device: torch.device) -> SpeedSettings:
    """Returns the settings of a run that is not autotuned: plain on a GPU, and with folded batch norm on a CPU."""
    options = candidates(algorithm, hparams, device)
    return options[0] if device.type == "cuda" else options[-1]


def fallback_after(error: Exception, settings: SpeedSettings, data_on_device: bool) -> SpeedSettings | None:
    """Returns the settings to go on with after an error, or None if none is left that needs less memory.

    An error that other settings cannot avoid is raised. The batch never shrinks, as the methods use its statistics.
    """
    if isinstance(error, SpeedSettingFailed):
        warn(f"{error}; the run goes on without.")
        return replace(settings, **{error.switch: False})  # type: ignore[arg-type]
    if not is_out_of_memory(error):
        raise error
    warn(f"Memory seems to have run out with these speed settings ({settings}): {first_line(error)}")
    streaming = replace(settings, data_placement="stream")
    if data_on_device and settings != streaming:
        return streaming
    if not settings.activation_checkpointing:
        return replace(streaming, activation_checkpointing=True, compile=False, cuda_graphs=False)
    return None
