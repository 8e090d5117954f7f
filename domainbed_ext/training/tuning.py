"""Every choice that makes a run fast without changing what it computes. Algorithms know none of it."""

import ctypes
import functools
import platform
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from domainbed_ext.algorithms import Algorithm, BatchedAlgorithm
from domainbed_ext.errors import warn
from domainbed_ext.hparam import Hparam, Hparams, Space
from domainbed_ext.networks import Featurizer
from domainbed_ext.training.folding import fold_batch_norm

SPACE: Space = {
    "precision": Hparam("auto", choices=("auto", "bf16", "fp32")),
    "fold_bn": Hparam(True),
    "compile": Hparam("off", choices=("off", "auto", "on")),
    "cuda_graphs": Hparam(False),
    "data_placement": Hparam("auto", choices=("auto", "device", "stream")),
}
# Compiling takes about half a minute, and saves a few milliseconds a step.
_STEPS_THAT_REPAY_COMPILING = 3000
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from malloc.h

_said: set[str] = set()


def say_once(message: str) -> None:
    if message not in _said:
        _said.add(message)
        warn(message)


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def precision(hparams: Hparams, device: torch.device) -> str:
    """The backbone's precision. Heads and losses are always in full."""
    wanted = hparams["precision"]
    if device.type != "cuda":
        return "bf16" if wanted == "bf16" else "fp32"
    if wanted != "fp32" and not torch.cuda.is_bf16_supported(including_emulation=False):
        say_once("This GPU has no bf16; the run goes on in full precision.")
        return "fp32"
    return "fp32" if wanted == "fp32" else "bf16"


def evaluation_batch_size(algorithm: Algorithm, input_shape: tuple[int, ...], device: torch.device) -> int:
    if not isinstance(algorithm, BatchedAlgorithm):
        return 64  # DomainBed's: the predictions of ARM and MTL depend on the batch
    pixels = 256 * 224**2 if device.type == "cuda" else 4 * 224**2
    return max(4, min(4096 if device.type == "cuda" else 128, pixels // input_shape[-1] ** 2))


class BackboneRunner:
    """Runs a backbone channels-last and in the chosen precision; compiled, for batches of one size."""

    def __init__(self, bfloat16: bool) -> None:
        self.bfloat16 = bfloat16
        self.compiled: dict[int, Callable[[Tensor], Tensor]] = {}

    def __call__(self, network: nn.Module, x: Tensor) -> Tensor:
        x = x.contiguous(memory_format=torch.channels_last)
        # Cached casts would outlive the capture of a CUDA graph.
        with torch.autocast(x.device.type, torch.bfloat16, cache_enabled=False) if self.bfloat16 else nullcontext():
            features = self.compiled.get(len(x), network)(x)
        return features.float() if self.bfloat16 else features


def tune(algorithm: Algorithm, hparams: Hparams, device: torch.device) -> None:
    """Moves the algorithm to the device and applies what is always on."""
    algorithm.to(device)
    bfloat16 = precision(hparams, device) == "bf16"
    if device.type == "cuda":
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = hparams["precision"] != "fp32"
    else:
        _keep_freed_memory()
    for module in algorithm.modules():
        if isinstance(module, Featurizer):
            module.runner = BackboneRunner(bfloat16)
            if hparams["fold_bn"]:
                fold_batch_norm(module.network)
            # Other algorithms may flatten their gradients with view(), which needs the usual layout.
            if isinstance(algorithm, BatchedAlgorithm):
                module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    if isinstance(algorithm, BatchedAlgorithm):
        _tune_optimizers(algorithm, fused=True, capturable=uses_graphs(algorithm, hparams, device))


@functools.cache
def _keep_freed_memory() -> None:
    """glibc hands each large tensor back to the system, and every step then pays to fault it in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def uses_graphs(algorithm: Algorithm, hparams: Hparams, device: torch.device) -> bool:
    return hparams["cuda_graphs"] and device.type == "cuda" and isinstance(algorithm, BatchedAlgorithm)


def _tune_optimizers(algorithm: Algorithm, **options: bool) -> None:
    for optimizer in vars(algorithm).values():
        if type(optimizer) in (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD):
            for group in optimizer.param_groups:
                group.update({name: value for name, value in options.items() if name in group})


def wants_compiling(algorithm: Algorithm, hparams: Hparams, device: torch.device, steps_left: int) -> bool:
    if hparams["compile"] == "off" or not isinstance(algorithm, BatchedAlgorithm):
        return False
    return hparams["compile"] == "on" or (device.type == "cuda" and steps_left >= _STEPS_THAT_REPAY_COMPILING)


def compile_backbones(algorithm: Algorithm, example: Tensor) -> None:
    """Compiles the trained backbones for batches like `example`, and tries them without a trace in the run."""
    for module in algorithm.modules():
        if isinstance(module, Featurizer) and module.training and isinstance(module.runner, BackboneRunner):
            module.runner.compiled[len(example)] = compiled_or_plain(module.network)
            buffers = [buffer.clone() for buffer in module.buffers()]
            with torch.random.fork_rng(devices=[example.device] if example.is_cuda else []):
                try:  # the backward pass is compiled only when it first runs
                    module(example).sum().backward()
                except Exception as error:
                    _say_compiling_failed(error)
                    module.runner.compiled.clear()
            module.zero_grad()
            for buffer, before in zip(module.buffers(), buffers, strict=True):
                buffer.copy_(before)


def compiled_or_plain(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A compiled function that becomes the plain one if the compiler fails."""
    current: Callable[..., Tensor] | None = None

    def call(*arguments: Any) -> Tensor:
        nonlocal current
        if current is not function:
            try:
                if current is None:
                    _configure_compiler()
                    current = torch.compile(function, dynamic=False)
                return current(*arguments)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # no compiler, no Triton, an unsupported GPU: many unrelated types
                _say_compiling_failed(error)
                current = function
        return function(*arguments)

    return call


def _configure_compiler() -> None:
    """For a worker, whose jobs share compiled code."""
    from torch._dynamo import config

    # By default hooks are not compared, and VAUE would get ERM's code, which has no alignment.
    config.skip_nnmodule_hook_guards = False
    # By default the ninth batch size of a random search, and all after it, would run uncompiled.
    config.recompile_limit = config.accumulated_recompile_limit


def _say_compiling_failed(error: Exception) -> None:
    say_once(f"Compiling failed ({type(error).__name__}); the run goes on without it.")
