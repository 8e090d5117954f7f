"""A pretended GPU: CPU tensors that claim to be on "cuda". Mixing devices raises, and so can waiting for the device.

Graphs record operations and replay them on the same memory, without Python. Nothing is compiled.
"""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
import torch._dynamo  # the optimisers import it, and it must not meet the stand-ins then
from filelock import FileLock, Timeout
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from domainbed_ext.datasets.loader import batches
from domainbed_ext.training.autotuning import autotune
from domainbed_ext.training.speed import cuda_graphs
from domainbed_ext.utils import processes

NAME = "pretended GPU"
CAPABILITY_VARIABLE = "PRETENDED_CAPABILITY"
# Names a lock file, and puts the GPU in exclusive-process mode.
EXCLUSIVE_VARIABLE = "PRETENDED_EXCLUSIVE"
aten = torch.ops.aten
_WAITING = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten._unique2, aten.bincount}
_INDEXING = {aten.index, aten.index_put, aten.index_put_}
_local = threading.local()
# The storages on the GPU, by address. A weak reference keeps the address from being used again.
_tagged = {}


class Stream:
    def wait_stream(self, other):
        pass

    def is_capturing(self):
        return getattr(_local, "capturing", False)


class Event:
    def record(self):
        gpu.events += 1
        self.number = gpu.events

    def synchronize(self):
        """Waiting for earlier work leaves the later work queued, so it does not stall the device."""
        gpu.events_awaited = self.number


class Generator:
    capturing = False

    def clone_state(self):
        return self.capturing

    def graphsafe_set_state(self, state):
        self.capturing = state


gpu = SimpleNamespace()


def _tensors(values):
    """Operations nest their tensors one level deep at most, and this is many times faster than a general walk."""
    flat = (item for value in values for item in (value if isinstance(value, list | tuple) else [value]))
    return [item for item in flat if isinstance(item, torch.Tensor)]


def _has_storage(value):
    return isinstance(value, torch.Tensor) and torch._C._has_storage(value)


def _on_gpu(value):
    return _has_storage(value) and value.untyped_storage()._cdata in _tagged


def _tag(result, on_gpu=True):
    for tensor in filter(_has_storage, _tensors([result])):
        storage = tensor.untyped_storage()
        if not on_gpu:
            _tagged.pop(storage._cdata, None)
        elif storage._cdata not in _tagged:
            _open_device()
            _tagged[storage._cdata] = StorageWeakRef(storage)
    return result


def _wait(cause):
    if gpu.waits_raise or getattr(_local, "capturing", False):
        raise RuntimeError(f"waited for the device: {cause}")


def _is_cuda(device):
    return isinstance(device, str | torch.device) and str(device).startswith("cuda")


class _Operations(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs, kind = kwargs or {}, operation.overloadpacket
        tensors = _tensors([*args, *kwargs.values()])
        on_host = [tensor for tensor in tensors if not _on_gpu(tensor)]
        on_gpu = len(on_host) < len(tensors)
        if on_gpu and on_host:
            if operation.__name__.startswith("_fused_"):
                raise RuntimeError(f"two devices in {operation}")
            if any(tensor.dim() and tensor.numel() and _has_storage(tensor) for tensor in on_host):
                if kind is not aten.copy_ and kind not in _INDEXING:
                    raise RuntimeError(f"two devices in {operation}")
                _wait("a blocking copy")
        if on_gpu and (kind in _WAITING or (kind in _INDEXING and any(t.dtype == torch.bool for t in tensors[1:]))):
            _wait(operation)
        result = operation(*args, **kwargs)
        made_there = getattr(_local, "gpu", False) or torch._C._current_graph_task_id() != -1
        if (on_gpu or ((not tensors or kind is aten.lift_fresh) and made_there)) and kind is not aten.copy_:
            _tag(result)
        return result


class _Functions(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        first = args[0] if args else None
        if name == "__get__":
            claims = {"device": torch.device("cuda", 0), "is_cuda": True, "is_cpu": False}
            attribute = getattr(function.__self__, "__name__", "")
            return claims[attribute] if attribute in claims and _on_gpu(first) else function(*args)
        if name == "pin_memory":
            pinned = first.clone()
            pinned.pinned = True
            return pinned
        if name in ("numpy", "__array__") and _on_gpu(first):
            raise TypeError("can't convert cuda tensor to numpy")
        if name == "tolist" and _on_gpu(first):
            _wait("tolist")
        if name == "__deepcopy__":
            return _tag(function(*args, **kwargs), _on_gpu(first))
        if name in ("to", "cuda", "cpu") and isinstance(first, torch.Tensor):
            return _move(name, *args, **kwargs)
        asked = _is_cuda(kwargs.get("device"))
        elsewhere = kwargs.get("device") is not None and not asked
        if asked:
            kwargs["device"] = "cpu"
            if name in ("tensor", "as_tensor"):
                _wait("a blocking copy")
        before, _local.gpu = getattr(_local, "gpu", False), asked or any(map(_on_gpu, _tensors(args)))
        try:
            result = function(*args, **kwargs)
        finally:
            _local.gpu = before
        return _tag(result, asked) if asked or (elsewhere and name.endswith("_like")) else result


def _move(name, tensor, *args, **kwargs):
    copy = kwargs.pop("copy", False)
    parsed = torch._C._nn._parse_to(*args, **kwargs) if name == "to" else (torch.device(name), None, False, None)
    device, dtype, non_blocking, layout = parsed
    if args and isinstance(args[0], torch.Tensor):
        wanted = _on_gpu(args[0])
    else:
        wanted = _on_gpu(tensor) if device is None else _is_cuda(device)
    moves = wanted != _on_gpu(tensor)
    if moves and not (non_blocking and getattr(tensor, "pinned", False)):
        _wait("a blocking copy")
    moved = tensor.to(dtype or tensor.dtype, copy=copy or moves, memory_format=layout or torch.preserve_format)
    return _tag(moved, wanted)


@contextmanager
def _unwatched():
    with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.no_grad():
        yield


def _storages(values):
    return {leaf.untyped_storage().data_ptr(): leaf for leaf in tree_leaves(values) if _on_gpu(leaf)}


class Graph(TorchDispatchMode):
    """As in CUDA: capturing changes nothing on the device, and what the host computed then is frozen."""

    def __init__(self):
        super().__init__()
        self.operations, self.before = [], {}

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        inputs = _storages((args, kwargs))
        with _unwatched():
            for address, tensor in inputs.items():
                if address not in self.before:
                    self.before[address] = tensor.untyped_storage(), tensor.untyped_storage().clone()
        result = operation(*args, **kwargs)
        if (inputs and operation._schema.is_mutable) or _storages(result).keys() - inputs.keys():  # else a view
            self.operations.append((operation, args, kwargs, result))
        return result

    def replay(self):
        gpu.replays += 1
        with _unwatched():
            for operation, args, kwargs, result in self.operations:
                for kept, new in zip(tree_leaves(result), tree_leaves(operation(*args, **kwargs)), strict=True):
                    if torch.is_tensor(kept) and kept is not new:
                        kept.data.copy_(new)


@contextmanager
def _capture(graph, pool, stream, capture_error_mode):
    """As torch's: a capture that fails leaves the side stream current, and the generator in capture mode."""
    before, gpu.stream, gpu.generator.capturing, _local.capturing = gpu.stream, stream, True, True
    random_state = torch.get_rng_state()
    try:
        with graph:
            yield
    finally:
        _local.capturing = False
        with _unwatched():
            torch.set_rng_state(random_state)
            for storage, content in graph.before.values():
                storage.copy_(content)
    gpu.stream, gpu.generator.capturing = before, False


@contextmanager
def _on_stream(stream):
    before, gpu.stream = gpu.stream, stream
    try:
        yield
    finally:
        gpu.stream = before


class _Pool(ThreadPoolExecutor):
    def submit(self, function, *arguments):
        def call():
            with _Functions(), _Operations():  # modes belong to a thread
                return function(*arguments)

        return super().submit(call)


def _open_device(device=None):
    if EXCLUSIVE_VARIABLE in os.environ and gpu.lock is None:
        try:
            gpu.lock = FileLock(os.environ[EXCLUSIVE_VARIABLE], thread_local=False).acquire(timeout=0).lock
        except Timeout:
            raise RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable\nCompile with") from None


def _pretending(task):
    with pretend_cuda():
        task()


@contextmanager
def pretend_cuda(capability=(8, 0)):
    """Yields the GPU's state. Capability 8 has bf16, 7 has fp16 alone, and 6 neither."""
    for address in [address for address, storage in _tagged.items() if storage.expired()]:
        del _tagged[address]
    vars(gpu).update(waits_raise=False, replays=0, stream=Stream(), generator=Generator(), free_bytes=2**34, lock=None)
    vars(gpu).update(events=0, events_awaited=0)
    stand_ins = {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "get_device_name": lambda device=None: NAME,
        "get_device_capability": lambda device=None: capability,
        "get_arch_list": lambda: ["sm_60", "sm_70", "sm_80"],
        "is_bf16_supported": lambda **_: capability >= (8, 0),
        "mem_get_info": lambda device=None: (gpu.free_bytes, 2**34),
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "set_sync_debug_mode": lambda mode: setattr(gpu, "waits_raise", mode == "error"),
        "synchronize": lambda device=None: _wait("synchronize"),
        "default_generators": (gpu.generator,),
        "current_stream": lambda: gpu.stream,
        "set_stream": lambda stream: setattr(gpu, "stream", stream),
        "is_current_stream_capturing": Stream().is_capturing,
        "Stream": Stream,
        "Event": Event,
        "stream": _on_stream,
        "CUDAGraph": Graph,
        "graph": _capture,
        "graph_pool_handle": tuple,
    }
    stand_ins |= dict.fromkeys(["max_memory_allocated", "max_memory_reserved", "memory_reserved"], lambda *_: 0)
    stand_ins |= dict.fromkeys(["set_device", "set_rng_state", "reset_peak_memory_stats"], lambda *_: _open_device())
    autocast, run_trial, call = torch.autocast, autotune.run, processes.exit_code_in_new_process

    group = torch.optim.Optimizer._group_tensors_by_device_and_dtype

    def grouped_as_claimed(*arguments, **options):
        groups = group(*arguments, **options).items()
        return {(lists[0][0].device, dtype): (lists, places) for (_, dtype), (lists, places) in groups}

    def pretended_trial(request, *arguments):
        args = replace(request.args, plugins=["tests.support.pretend_from_now_on", *request.args.plugins])
        return run_trial(replace(request, args=args), *arguments)

    with ExitStack() as stack:
        for context in (
            mock.patch.multiple(torch.cuda, **stand_ins),
            mock.patch.object(torch.accelerator, "current_stream", lambda: gpu.stream),
            mock.patch.object(
                torch.optim.Optimizer, "_group_tensors_by_device_and_dtype", staticmethod(grouped_as_claimed)
            ),
            mock.patch.object(torch.backends.cudnn, "version", lambda: 0),
            mock.patch.object(torch, "autocast", lambda kind, *a, **k: autocast("cpu", *a, **k)),
            mock.patch.object(torch, "compile", lambda function, **options: function),
            mock.patch.object(batches, "ThreadPoolExecutor", _Pool),
            mock.patch.object(autotune, "run", pretended_trial),
            mock.patch.object(processes, "exit_code_in_new_process", lambda task: call(partial(_pretending, task))),
            mock.patch.object(cuda_graphs, "capture_has_failed", False),
            mock.patch.dict(os.environ, {CAPABILITY_VARIABLE: str(capability[0])}),
            _Functions(),
            _Operations(),
        ):
            stack.enter_context(context)
        yield gpu
