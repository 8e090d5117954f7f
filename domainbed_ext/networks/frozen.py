"""The tensors of a model that never change. Averages share them, and checkpoints leave them out."""

import copy
import hashlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor, nn

# On the module and not the tensor, since a buffer is replaced when it moves to a device.
_MARK, _WHOLLY_FROZEN = "is_frozen", "is_wholly_frozen"
_Module = TypeVar("_Module", bound=nn.Module)
# By the tensors' places in memory: their digest, and clones that keep that memory from being changed or used again.
_digests: dict[object, tuple[str, list[Tensor]]] = {}
# A run takes two: of its frozen parameters, and of the blocks whose output is cached.
_DIGESTS_KEPT = 2


def mark(network: nn.Module, keep: Collection[nn.Module]) -> None:
    """Every module, but for those kept, whose own tensors get no gradient."""
    for module in network.modules():
        if module not in keep and (own := own_tensors(module)) and not any(tensor.requires_grad for tensor in own):
            setattr(module, _MARK, True)


def mark_wholly_frozen(model: nn.Module) -> bool:
    """Marks the parts of a finished model that hold frozen tensors and no others. Returns whether all of it is one."""
    parts = [mark_wholly_frozen(child) or not any(map(own_tensors, child.modules())) for child in model.children()]
    holds_frozen = is_frozen(model) or any(_WHOLLY_FROZEN in vars(child) for child in model.children())
    if holds_frozen and all(parts) and (is_frozen(model) or not own_tensors(model)):
        setattr(model, _WHOLLY_FROZEN, True)
    return _WHOLLY_FROZEN in vars(model)


def changing_modules(model: nn.Module) -> list[nn.Module]:
    """Lists the modules that are not frozen. Every step calls it, so it skips what is marked as wholly frozen."""
    if _WHOLLY_FROZEN in vars(model):
        return []
    below = [module for child in model.children() for module in changing_modules(child)]
    return below if is_frozen(model) else [model, *below]


def is_frozen(module: nn.Module) -> bool:
    return _MARK in vars(module)


def own_tensors(module: nn.Module) -> list[Tensor]:
    return [tensor for tensor in (*module._parameters.values(), *module._buffers.values()) if tensor is not None]


def tensors(model: nn.Module) -> list[Tensor]:
    return [tensor for module in model.modules() if is_frozen(module) for tensor in own_tensors(module)]


def copy_sharing(model: _Module) -> _Module:
    return copy.deepcopy(model, {id(tensor): tensor for tensor in tensors(model)})


def copy_on_write(model: _Module) -> _Module:
    """Copies a model cheaply: a frozen tensor shares its memory with the original until either is written to."""
    clones = {}
    for tensor in tensors(model):
        clone = torch._lazy_clone(tensor.detach())
        clones[id(tensor)] = nn.Parameter(clone, requires_grad=False) if isinstance(tensor, nn.Parameter) else clone
    return copy.deepcopy(model, clones)


def state_names(model: nn.Module) -> set[str]:
    """Their keys in the state dict."""
    owners = {name for name, module in model.named_modules(remove_duplicate=False) if is_frozen(module)}
    return {key for key in model.state_dict() if key.rpartition(".")[0] in owners} if owners else set()


def changing_state(model: nn.Module) -> dict[str, Tensor]:
    state = model.state_dict()
    for key in state_names(model):
        del state[key]
    return state


def load_weights(algorithm: nn.Module, weights: dict[str, Tensor], optional: Collection[str] = ()) -> None:
    # Some algorithms size a buffer, or add a scratch network, in their first step.
    for name, buffer in algorithm.named_buffers():
        if name in weights and weights[name].shape != buffer.shape:
            buffer.data = weights[name].to(buffer.device)
    if missing := [key for key in algorithm.load_state_dict(weights, strict=False).missing_keys if key not in optional]:
        raise RuntimeError(f"The saved weights lack {', '.join(missing[:3])}")


def share_equal(model: nn.Module, other: nn.Module) -> None:
    """The frozen tensors of `model` become those of `other`, if they are all equal."""
    ours, theirs = tensors(model), tensors(other)
    if len(ours) == len(theirs) and all(map(torch.equal, ours, theirs)):
        shared = dict(zip(map(id, ours), theirs, strict=True))
        for module in model.modules():
            for own in (module._parameters, module._buffers):
                own.update({name: shared[id(tensor)] for name, tensor in own.items() if id(tensor) in shared})  # type: ignore[misc]


def digest_of(model: nn.Module) -> str | None:
    """Of the frozen parameters, each once."""
    fixed = set(map(id, tensors(model)))
    return digest(parameter for parameter in model.parameters() if id(parameter) in fixed) if fixed else None


def digest(content: Iterable[Tensor]) -> str:
    """Hashes tensors, with the same result on any device and in any memory layout.

    Tensors that `copy_on_write` made, and that nothing has written to, are hashed once for all their copies.
    """
    content = list(content)
    if not all(map(torch._C._is_cow_tensor, content)):  # type: ignore[attr-defined]
        return _hash(content)
    memory = tuple((torch._C._data_address(t), t.storage_offset(), t.shape, t.stride(), t.dtype) for t in content)  # type: ignore[attr-defined]
    if memory not in _digests:
        if len(_digests) == _DIGESTS_KEPT:
            del _digests[next(iter(_digests))]
        # Handing a shared tensor to NumPy would count as writing to it.
        _digests[memory] = _hash(tensor.clone() for tensor in content), [torch._lazy_clone(t) for t in content]
    return _digests[memory][0]


def _hash(content: Iterable[Tensor]) -> str:
    found = hashlib.sha256()
    for tensor in content:
        found.update(str(tuple(tensor.shape)).encode())
        found.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return found.hexdigest()[:24]


@contextmanager
def statistics_kept(model: nn.Module) -> Iterator[None]:
    """For a second pass over a batch, which live batch norm would count again."""
    live = [buffer for part in model.modules() if part.training for buffer in part.buffers(recurse=False)]
    before = [buffer.clone() for buffer in live]
    try:
        yield
    finally:
        for buffer, value in zip(live, before, strict=True):
            buffer.data.copy_(value)
