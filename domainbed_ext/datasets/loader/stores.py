"""Where a domain's inputs are read from: the device, the cache on disk, or any torch dataset."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from domainbed_ext.datasets.loader.image_cache import CachedDomain
from domainbed_ext.datasets.loader.row_file import Rows

Cached = CachedDomain | Rows

# Of what training leaves free on a GPU. The rest is for its peaks, and for other jobs.
_GPU_SHARE = 0.5
_CPU_RESIDENT_BYTES = 256 * 2**20
_UPLOAD_BYTES = 64 * 2**20

# What the last run put on the device, for a worker's next job.
_resident: dict[tuple[str, torch.device], Tensor] = {}


class Store(Protocol):
    # Whether reading waits for a disk and uses no shared random state, so that a thread should do it ahead.
    prefetch: bool

    def take(self, positions: np.ndarray) -> tuple[Tensor, Tensor]:
        """Inputs and labels on the device."""

    def labels(self) -> np.ndarray: ...


def to_device(array: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """From pinned memory, a copy does not wait for the GPU's queue."""
    tensor = torch.as_tensor(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


class ResidentStore:
    prefetch = False

    def __init__(self, inputs: Tensor, labels: Tensor) -> None:
        self._inputs, self._labels = inputs, labels

    def take(self, positions: np.ndarray) -> tuple[Tensor, Tensor]:
        rows = to_device(positions, self._inputs.device)
        return self._inputs[rows], self._labels[rows]

    def labels(self) -> np.ndarray:
        return self._labels.cpu().numpy()


class StreamedStore:
    prefetch = True

    def __init__(self, cached: Cached, labels: np.ndarray, device: torch.device) -> None:
        self._cached, self._labels, self._device = cached, labels, device

    def take(self, positions: np.ndarray) -> tuple[Tensor, Tensor]:
        return to_device(self._cached.read(positions), self._device), to_device(self._labels[positions], self._device)

    def labels(self) -> np.ndarray:
        return self._labels


class ItemStore:
    """A registered dataset that does its own loading and transforms, one item at a time."""

    prefetch = False

    def __init__(self, dataset: Any, device: torch.device) -> None:
        self._dataset, self._device = dataset, device

    def take(self, positions: np.ndarray) -> tuple[Tensor, Tensor]:
        inputs, labels = zip(*(self._dataset[int(position)] for position in positions), strict=True)
        return to_device(torch.stack(inputs), self._device), to_device(np.array([int(y) for y in labels]), self._device)

    def labels(self) -> np.ndarray:
        return np.array([int(self._dataset[position][1]) for position in range(len(self._dataset))])


def torch_store(dataset: Any, device: torch.device) -> Store:
    if type(dataset) is TensorDataset:
        return ResidentStore(*(tensor.to(device) for tensor in dataset.tensors))
    return ItemStore(dataset, device)


def fits_on_device(domains: Sequence[Cached], device: torch.device) -> bool:
    """On a GPU, ask once training has reached its peak."""
    room = _CPU_RESIDENT_BYTES
    if device.type == "cuda":
        # Capturing a graph hands back memory that evaluation will want again.
        handed_back = torch.cuda.max_memory_reserved(device) - torch.cuda.memory_reserved(device)
        room = int(_GPU_SHARE * (torch.cuda.mem_get_info(device)[0] - handed_back))
    return sum(cached.nbytes for cached in domains if (cached.key, device) not in _resident) <= room


def release_resident(but: Sequence[Cached] = ()) -> None:
    wanted = {cached.key for cached in but}
    for key in [key for key in _resident if key[0] not in wanted]:
        del _resident[key]


def holds_resident() -> bool:
    return bool(_resident)


def resident_bytes() -> int:
    return sum(tensor.nbytes for tensor in _resident.values())


def resident_stores(domains: Sequence[tuple[Cached, np.ndarray]], device: torch.device) -> list[Store]:
    """A store on the device for each cached domain and its labels."""
    wanted = {(cached.key, device): cached for cached, _ in domains}
    for key, cached in wanted.items():
        if key not in _resident:
            _resident[key] = _upload(cached, device)
    return [ResidentStore(_resident[cached.key, device], to_device(labels, device)) for cached, labels in domains]


def _upload(cached: Cached, device: torch.device) -> Tensor:
    count = len(cached)
    pixels = torch.empty(count, *cached.read(np.arange(1)).shape[1:], dtype=torch.uint8, device=device)
    for positions in np.array_split(np.arange(count), min(count, cached.nbytes // _UPLOAD_BYTES + 1)):
        pixels[positions[0] : positions[-1] + 1] = to_device(cached.read(positions), device)
    return pixels
