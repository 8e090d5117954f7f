"""Chooses a run's device, and finds out what its hardware can do."""

import ctypes
import gc
import math
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from domainbed_ext.errors import CUDNN_ADVICE, UserError
from domainbed_ext.utils.log import warn_once

_WHEEL_ADVICE = "Install the torch wheel that suits the GPU and its driver (docs/performance.md), or pass --device cpu."
# A first layer's maps and their gradient alone are this many times the size of the input.
_COPIES_OF_A_BATCH = 12
_open_gpus: set[int] = set()


def choose(name: str | None = None) -> torch.device:
    """Checks a device, opens it and returns it."""
    device = check(name)
    open_device(device)
    return device


def open_device(device: torch.device) -> None:
    """Makes a GPU the current one, to which streams, graphs and generators belong. This process then holds it."""
    if device.type == "cuda":
        torch.cuda.set_device(device.index or 0)
        _open_gpus.add(device.index or 0)


def release_cached_memory() -> None:
    """Frees the memory that torch keeps for later, so that another process or a larger candidate can have it."""
    gc.collect()
    if _open_gpus:
        torch.cuda.empty_cache()


def is_taken(message: str) -> bool:
    """Says whether an error means that another process holds a GPU that is in exclusive-process mode."""
    return "busy or unavailable" in message


@contextmanager
def without_tf32() -> Iterator[None]:
    """Computes in true fp32 for the duration of the block. With TF32, a GPU keeps only 10 bits of each input."""
    allowed_tf32, matmul_precision = torch.backends.cudnn.allow_tf32, torch.get_float32_matmul_precision()
    torch.backends.cudnn.allow_tf32 = False
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = allowed_tf32
        torch.set_float32_matmul_precision(matmul_precision)


def check(name: str | None) -> torch.device:
    """Returns the device `cpu`, `cuda` or `cuda:N`, and raises UserError if it is absent or does not work.

    The default is a GPU if there is one. A GPU that does not work is an error, and never a reason to take the CPU.
    """
    if name == "cpu" or (name is None and not torch.cuda.device_count()):
        return torch.device("cpu")
    if not re.fullmatch(r"cuda(:\d+)?", name or "cuda"):
        raise UserError(f"The device {name!r} is not supported. Choose cpu, cuda or cuda:N.")
    device, count = torch.device(name or "cuda"), torch.cuda.device_count()
    if (device.index or 0) >= count:
        listed = os.environ.get("CUDA_VISIBLE_DEVICES")
        setting = "" if listed is None else f" with CUDA_VISIBLE_DEVICES={listed!r}"
        available = f"only {count}" if count else "no GPU"
        raise UserError(f"--device {name} was asked for, and torch {torch.__version__} finds {available}{setting}.")
    if not torch.cuda.is_available():
        raise UserError(
            f"There is a GPU, but torch {torch.__version__} (CUDA {torch.version.cuda}) cannot use it, most likely "
            f"because the driver is older than that. {_WHEEL_ADVICE}"
        )
    _check_kernels(device)
    try:
        torch.backends.cudnn.version()
    except RuntimeError as error:
        raise UserError(f"torch cannot use the cuDNN that it has found. {CUDNN_ADVICE} torch says: {error}") from None
    return device


def _check_kernels(device: torch.device) -> None:
    """Raises UserError if this build of torch has no kernels that run on the GPU."""
    capability = torch.cuda.get_device_capability(device)
    listed = torch.cuda.get_arch_list()
    architectures = list(filter(None, (re.match(r"(sm|compute)_(\d+)(\d)", name) for name in listed)))

    def runs_here(kind: str, major: str, minor: str) -> bool:
        # A binary (`sm`) runs on later GPUs of its own generation, and PTX (`compute`) on all later GPUs.
        return (int(major), int(minor)) <= capability and (kind == "compute" or int(major) == capability[0])

    if architectures and not any(runs_here(*architecture.groups()) for architecture in architectures):
        raise UserError(
            f"torch {torch.__version__} has no kernels for the {describe(device)} (sm_{capability[0]}{capability[1]}): "
            f"it was built for {', '.join(listed)}. {_WHEEL_ADVICE}"
        )


def describe(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def native_precisions(device: torch.device) -> list[str]:
    """Returns the precisions that the hardware computes without emulation, the best for training first."""
    if device.type != "cuda":
        # The second call also heeds ONEDNN_MAX_CPU_ISA, but alone it counts AVX-512's emulation.
        native = torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
        return ["bf16", "fp32"] if native else ["fp32"]
    if torch.version.hip or torch.cuda.get_device_capability(device) >= (8, 0):
        return ["bf16", "fp16", "fp32"]
    # Before Volta's tensor cores, fp16 gains little or is far slower.
    return ["fp16", "fp32"] if torch.cuda.get_device_capability(device) >= (7, 0) else ["fp32"]


def precision(wanted: str, device: torch.device, scales_loss: bool) -> str:
    """Returns the precision of the backbone. Heads and losses are always in fp32, and fp16 needs a scaled loss."""
    native = native_precisions(device)
    if wanted == "auto":
        return next(name for name in native if name != "fp16" or scales_loss)
    if wanted == "bf16" and device.type == "cuda" and "bf16" not in native:
        warn_once("This GPU has no bf16; the run goes on in full precision.")
        return "fp32"
    if wanted == "fp16" and not scales_loss:
        raise UserError('"precision": "fp16" needs loss scaling, which this algorithm lacks: see docs/extending.md.')
    return wanted


def wait_for(device: torch.device) -> None:
    """Waits until the device has finished the work that was sent to it."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def reset_peak_memory(device: torch.device) -> None:
    """Starts measuring the peak memory anew, so that a worker's earlier jobs do not count."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    with suppress(OSError, AttributeError):  # Linux and glibc alone
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")


def peak_host_memory() -> float | None:
    """Returns the process's peak memory since the last reset, in GiB. Outside Linux it returns None."""
    with suppress(OSError):
        peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
        if peak:
            return int(peak[1]) / 2**20
    return None


def check_batch_fits(sources: int, batch_size: int, input_shape: Sequence[int], device: torch.device) -> None:
    """Raises UserError if a batch cannot fit into the host's memory. Linux would kill the process instead."""
    if device.type == "cpu" and hasattr(os, "sysconf"):
        needed = _COPIES_OF_A_BATCH * 4 * sources * batch_size * math.prod(input_shape)
        if needed > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
            raise too_little_memory(sources, batch_size, input_shape, device, "the smallest network")


def too_little_memory(
    sources: int, batch_size: int, input_shape: Sequence[int], device: torch.device, even_with: str
) -> UserError:
    """Returns the error for a batch that does not fit, with the ways to make it smaller."""
    return UserError(
        f"The {describe(device)} has too little memory for {sources} x {batch_size:,} images of {input_shape[-1]} px, "
        f'even with {even_with}. Run fewer jobs at a time, or lower "batch_size" or "image_size", or with many sources '
        'set "domains_per_batch"; those change the result.'
    )
