"""Applies speed settings to an algorithm, which itself knows nothing of them."""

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
from domainbed_ext.networks import Featurizer
from domainbed_ext.training.speed.activation_checkpointing import recompute_activations
from domainbed_ext.training.speed.fold_bn import fold_batch_norm
from domainbed_ext.training.speed.settings import SpeedSettings

KEEP_MEMORY_VARIABLE = "DOMAINBED_EXT_KEEP_FREED_MEMORY"
_HALF = {"bf16": torch.bfloat16, "fp16": torch.float16}
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from malloc.h
# torch's default of 65,536 overflows in the first steps, and each overflow costs a step.
_FIRST_LOSS_SCALE = 4096.0


def evaluation_batch_size(algorithm: Algorithm, input_shape: tuple[int, ...], device: torch.device) -> int:
    """Returns the number of images to score at a time."""
    if not isinstance(algorithm, BatchedAlgorithm):
        return 64  # This is DomainBed's size, and the predictions of ARM and MTL depend on it.
    images_of_224_px, most_images = (256, 4096) if device.type == "cuda" else (4, 128)
    return max(4, min(most_images, images_of_224_px * 224**2 // input_shape[-1] ** 2))


class BackboneRunner:
    """Runs a backbone channels-last and in the chosen precision. During a step, `compiled` may stand in for it."""

    def __init__(self, precision: str) -> None:
        self.half = _HALF.get(precision)
        self.compiled: Callable[[Tensor], Tensor] | None = None

    def __call__(self, network: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        x = x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x
        # Cached casts would outlive the capture of a CUDA graph.
        with torch.autocast(x.device.type, self.half, cache_enabled=False) if self.half else nullcontext():
            features = (network if self.compiled is None else self.compiled)(x)
        return features.float() if self.half else features


def apply(algorithm: Algorithm, settings: SpeedSettings, device: torch.device) -> None:
    """Moves the algorithm to the device and applies the settings. The `Stepper` compiles it and captures graphs."""
    algorithm.to(device)
    if device.type == "cuda":
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = settings.precision != "fp32"
    for module in featurizers(algorithm):
        module.runner = BackboneRunner(settings.precision)
        if settings.fold_bn:
            fold_batch_norm(module.network)
        if settings.activation_checkpointing:
            recompute_activations(module)
        # Other algorithms may flatten their gradients with view(), which needs the usual layout.
        if isinstance(algorithm, BatchedAlgorithm):
            module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    if isinstance(algorithm, BatchedAlgorithm):
        scaler = torch.amp.GradScaler(device.type, _FIRST_LOSS_SCALE) if settings.precision == "fp16" else None
        for optimizer in _optimizers(algorithm):
            _tune_optimizer(optimizer, settings.cuda_graphs, scaler)


def featurizers(algorithm: Algorithm) -> list[Featurizer]:
    return [module for module in algorithm.modules() if isinstance(module, Featurizer)]


def loss_scaler(algorithm: Algorithm) -> torch.amp.GradScaler | None:
    """Returns the scaler of an algorithm that trains in fp16."""
    return next((getattr(optimizer, "loss_scaler", None) for optimizer in _optimizers(algorithm)), None)


def _optimizers(algorithm: Algorithm) -> list[torch.optim.Optimizer]:
    return [value for value in vars(algorithm).values() if isinstance(value, torch.optim.Optimizer)]


def _tune_optimizer(optimizer: Any, capturable: bool, scaler: torch.amp.GradScaler | None) -> None:
    """Switches an optimiser to its fused kernel, and gives it the loss scaler that `descend` looks for."""
    optimizer.loss_scaler = scaler
    if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD):
        return
    # A fused step skips an overflow on the device, where the scaler would read it back.
    optimizer._step_supports_amp_scaling = True
    for group in optimizer.param_groups:
        if "fused" in group:
            group["fused"] = True
        if "capturable" in group:
            group["capturable"] = capturable
        if scaler is not None and group.get("momentum"):
            # Fused SGD would leave its buffers uninitialised if it skipped its first step.
            for parameter in group["params"]:
                optimizer.state[parameter].setdefault("momentum_buffer", torch.zeros_like(parameter))


@functools.cache
def keep_freed_memory() -> None:
    """Tells glibc to keep freed memory. Otherwise each step on a CPU would fetch its large tensors' pages again."""
    if platform.libc_ver()[0] == "glibc" and os.environ.get(KEEP_MEMORY_VARIABLE) != "0":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def compiled(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Compiles a function with torch, in such a way that it computes what the plain function does."""
    from torch._dynamo import config

    # A worker's jobs share compiled code. By default hooks are not compared, and VAUE would get ERM's code, which
    # has no alignment; and the ninth batch size of a random search, and all after it, would run uncompiled.
    config.skip_nnmodule_hook_guards = False
    config.recompile_limit = config.accumulated_recompile_limit
    # With torch's own generator, compiled code makes the same random draws as plain code, and the two can be compared.
    return torch.compile(function, dynamic=False, options={"fallback_random": True})
