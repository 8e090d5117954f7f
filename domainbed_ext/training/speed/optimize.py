"""Sets an algorithm up for a path. Algorithms know none of it."""

import ctypes
import functools
import os
import platform
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from domainbed_ext.algorithms import Algorithm, BatchedAlgorithm
from domainbed_ext.hparam import Hparams
from domainbed_ext.networks import Featurizer
from domainbed_ext.training.speed import configs
from domainbed_ext.training.speed.activation_checkpointing import recompute_activations
from domainbed_ext.training.speed.configs import SpeedPath
from domainbed_ext.training.speed.fold_bn import fold_batch_norm

KEEP_MEMORY_VARIABLE = "DOMAINBED_EXT_KEEP_FREED_MEMORY"
_HALF = {"bf16": torch.bfloat16, "fp16": torch.float16}
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from malloc.h
# torch's 65,536 overflows at first, and each overflow costs a step.
_FIRST_LOSS_SCALE = 4096.0


def evaluation_batch_size(algorithm: Algorithm, input_shape: tuple[int, ...], device: torch.device) -> int:
    if not isinstance(algorithm, BatchedAlgorithm):
        return 64  # DomainBed's: the predictions of ARM and MTL depend on the batch
    pixels = 256 * 224**2 if device.type == "cuda" else 4 * 224**2
    return max(4, min(4096 if device.type == "cuda" else 128, pixels // input_shape[-1] ** 2))


class BackboneRunner:
    """Runs a backbone channels-last and in the chosen precision; `compiled` is set during a step."""

    def __init__(self, precision: str) -> None:
        self.half = _HALF.get(precision)
        self.compiled: Callable[[Tensor], Tensor] | None = None

    def __call__(self, network: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        x = x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x
        # Cached casts would outlive the capture of a CUDA graph.
        with torch.autocast(x.device.type, self.half, cache_enabled=False) if self.half else nullcontext():
            features = (network if self.compiled is None else self.compiled)(x)
        return features.float() if self.half else features


def tune(algorithm: Algorithm, hparams: Hparams, device: torch.device) -> None:
    """For the path that these hyperparameters give without autotuning."""
    apply(algorithm, configs.untried(algorithm, hparams, device), device)


def apply(algorithm: Algorithm, path: SpeedPath, device: torch.device) -> None:
    """Moves the algorithm to the device. Compiling and graphs are the `Stepper`'s part."""
    algorithm.to(device)
    if device.type == "cuda":
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = path.precision != "fp32"
    for module in featurizers(algorithm):
        module.runner = BackboneRunner(path.precision)
        if path.fold_bn:
            fold_batch_norm(module.network)
        if path.activation_checkpointing:
            recompute_activations(module)
        # Other algorithms may flatten their gradients with view(), which needs the usual layout.
        if isinstance(algorithm, BatchedAlgorithm):
            module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    if isinstance(algorithm, BatchedAlgorithm):
        scaler = torch.amp.GradScaler(device.type, _FIRST_LOSS_SCALE) if path.precision == "fp16" else None
        for optimizer in _optimizers(algorithm):
            _tune_optimizer(optimizer, path.cuda_graphs, scaler)


def featurizers(algorithm: Algorithm) -> list[Featurizer]:
    return [module for module in algorithm.modules() if isinstance(module, Featurizer)]


def loss_scaler(algorithm: Algorithm) -> torch.amp.GradScaler | None:
    return next((getattr(optimizer, "loss_scaler", None) for optimizer in _optimizers(algorithm)), None)


def _optimizers(algorithm: Algorithm) -> list[torch.optim.Optimizer]:
    return [value for value in vars(algorithm).values() if isinstance(value, torch.optim.Optimizer)]


def _tune_optimizer(optimizer: Any, capturable: bool, scaler: torch.amp.GradScaler | None) -> None:
    optimizer.loss_scaler = scaler  # `descend` looks for it
    if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD):
        return
    # A fused step skips an overflow on the device, where the scaler would read it back.
    optimizer._step_supports_amp_scaling = True
    for group in optimizer.param_groups:
        group.update({name: value for name, value in (("fused", True), ("capturable", capturable)) if name in group})
        if scaler is not None and group.get("momentum"):
            # Fused SGD would leave its buffers uninitialised if it skipped its first step.
            for parameter in group["params"]:
                optimizer.state[parameter].setdefault("momentum_buffer", torch.zeros_like(parameter))


@functools.cache
def keep_freed_memory() -> None:
    """For training on a CPU: glibc hands each large tensor back to the system, and every step faults it in again."""
    if platform.libc_ver()[0] == "glibc" and os.environ.get(KEEP_MEMORY_VARIABLE) != "0":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def compiled(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    from torch._dynamo import config

    # A worker's jobs share compiled code. By default hooks are not compared, and VAUE would get ERM's code, which
    # has no alignment; and the ninth batch size of a random search, and all after it, would run uncompiled.
    config.skip_nnmodule_hook_guards = False
    config.recompile_limit = config.accumulated_recompile_limit
    # With torch's own generator, compiled code makes the plain path's draws, and the two can be compared.
    return torch.compile(function, dynamic=False, options={"fallback_random": True})
