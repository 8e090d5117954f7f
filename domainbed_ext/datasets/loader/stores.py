"""The places from which a domain's inputs are read: the device, the cache on disk, or any torch dataset."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from domainbed_ext.utils.row_file import Rows

# The data may take this share of what training leaves free on a GPU. The rest is for its peaks, and for other jobs.
_GPU_SHARE = 0.5
_CPU_RESIDENT_BYTES = 256 * 2**20
_UPLOAD_BYTES = 64 * 2**20

# The inputs that the last run put on a device, by their identity. A worker's next job may read the same.
_resident: dict[tuple[str, torch.device], Tensor] = {}


class Store(Protocol):
    """One domain's inputs and labels."""

    # Whether reading waits for a disk and uses no shared random state, so that a thread should do it ahead.
    prefetch: bool

    def take(self, positions: np.ndarray) -> tuple[Tensor, Tensor]:
        """Returns the inputs and the labels at these positions, on the device."""

    def labels(self) -> np.ndarray:
        """Returns all labels, on the host."""


class ResidentStore:
    """Inputs that are all in the device's memory."""

    prefetch = False

    def __init__(self, inputs: Tensor, labels: Tensor) -> None:
        self._inputs, self._labels = inputs, labels

    def take(self, positions: np.ndarray) -> tuple[Tensor, Tensor]:
        rows = to_device(positions, self._inputs.device)
        # On a CPU `index_select` copies whole rows, where indexing would copy byte by byte.
        return self._inputs.index_select(0, rows), self._labels.index_select(0, rows)

    def labels(self) -> np.ndarray:
        return self._labels.cpu().numpy()


class StreamedStore:
    """Inputs that are read from the cache for each batch."""

    prefetch = True

    def __init__(self, rows: Rows, labels: np.ndarray, device: torch.device) -> None:
        self.rows, self._labels, self._device = rows, labels, device

    def take(self, positions: np.ndarray) -> tuple[Tensor, Tensor]:
        return to_device(self.rows.read(positions), self._device), to_device(self._labels[positions], self._device)

    def labels(self) -> np.ndarray:
        return self._labels

    def made_resident(self) -> ResidentStore:
        """Returns the same inputs in the device's memory. They are uploaded unless they are there already."""
        key = self.rows.identity, self._device
        if key not in _resident:
            _resident[key] = _upload(self.rows, self._device)
        return ResidentStore(_resident[key], to_device(self._labels, self._device))


class ItemStore:
    """A registered dataset that does its own loading and transforms, one item at a time."""

    prefetch = False

    def __init__(self, dataset: Any, device: torch.device) -> None:
        self._dataset, self._device = dataset, device

    def take(self, positions: np.ndarray) -> tuple[Tensor, Tensor]:
        inputs, labels = zip(*(self._dataset[int(position)] for position in positions), strict=True)
        label_array = np.array([int(label) for label in labels])
        return to_device(torch.stack(inputs), self._device), to_device(label_array, self._device)

    def labels(self) -> np.ndarray:
        return np.array([int(self._dataset[position][1]) for position in range(len(self._dataset))])


def torch_store(dataset: Any, device: torch.device) -> Store:
    """Returns the store for a domain that is a torch dataset."""
    if type(dataset) is TensorDataset:
        return ResidentStore(*(tensor.to(device) for tensor in dataset.tensors))
    return ItemStore(dataset, device)


def to_device(array: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Copies an array to the device. To a GPU it goes through pinned memory, so that the host does not wait."""
    tensor = torch.as_tensor(array)
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def fits_on_device(streams: Sequence[StreamedStore], device: torch.device) -> bool:
    """Says whether the device has room for these inputs. On a GPU, ask once training has reached its peak."""
    room = _CPU_RESIDENT_BYTES
    if device.type == "cuda":
        # Capturing a graph hands back memory that evaluation will want again.
        handed_back = torch.cuda.max_memory_reserved(device) - torch.cuda.memory_reserved(device)
        room = int(_GPU_SHARE * (torch.cuda.mem_get_info(device)[0] - handed_back))
    needed = sum(stream.rows.nbytes for stream in streams if (stream.rows.identity, device) not in _resident)
    return needed <= room


def release_resident(keep: Sequence[StreamedStore] = ()) -> None:
    """Frees the inputs that are kept on a device, except those of these stores."""
    kept_identities = {stream.rows.identity for stream in keep}
    for identity, device in list(_resident):
        if identity not in kept_identities:
            del _resident[identity, device]


def resident_bytes() -> int:
    """Returns the size of the inputs that are kept on a device."""
    return sum(tensor.nbytes for tensor in _resident.values())


def _upload(rows: Rows, device: torch.device) -> Tensor:
    inputs = torch.empty(len(rows), *rows.shape, dtype=torch.uint8, device=device)
    chunk_length = max(1, _UPLOAD_BYTES // rows.file.row_bytes)
    for start in range(0, len(rows), chunk_length):
        end = min(start + chunk_length, len(rows))
        inputs[start:end] = to_device(rows.read(np.arange(start, end)), device)
    return inputs
