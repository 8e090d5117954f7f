"""Tracks the tensors of a model that never change. Averages share them, and checkpoints leave them out."""

import copy
import hashlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor, nn

# The marks are attributes of modules and not of tensors, since a buffer is replaced when it moves to a device.
_FROZEN, _IN_BACKBONE, _WHOLLY_FROZEN = "is_frozen", "is_in_backbone", "is_wholly_frozen"
_Module = TypeVar("_Module", bound=nn.Module)
# By the tensors' places in memory: their digest, and clones that keep that memory from being changed or used again.
_digests: dict[object, tuple[str, list[Tensor]]] = {}
# A run takes two digests: of its frozen parameters, and of the blocks whose output is cached.
_DIGESTS_KEPT = 2


def mark(backbone: nn.Module, keep: Collection[nn.Module]) -> None:
    """Marks as frozen each module of a backbone whose own tensors get no gradient, except those in `keep`."""
    for module in backbone.modules():
        if module in keep:
            continue
        setattr(module, _IN_BACKBONE, True)
        held = own_tensors(module)
        if held and not any(tensor.requires_grad for tensor in held):
            setattr(module, _FROZEN, True)


def mark_wholly_frozen(model: nn.Module) -> set[nn.Module]:
    """Marks and returns the parts of a model's backbones in which nothing can change, so that walks can skip them.

    Call it on a finished model, since a constructor may put modules of its own into a frozen backbone.
    """
    marked: set[nn.Module] = set()
    for child in model.children():
        marked |= mark_wholly_frozen(child)
    has_changing_tensors = bool(own_tensors(model)) and not is_frozen(model)
    if _IN_BACKBONE in vars(model) and not has_changing_tensors and marked.issuperset(model.children()):
        vars(model)[_WHOLLY_FROZEN] = True
        marked.add(model)
    else:
        vars(model).pop(_WHOLLY_FROZEN, None)
    return marked


def is_frozen(module: nn.Module) -> bool:
    """Says whether a module's own tensors are frozen. Those of its submodules may not be."""
    return _FROZEN in vars(module)


def is_wholly_frozen(module: nn.Module) -> bool:
    """Says whether `mark_wholly_frozen` has found that nothing inside a module can change."""
    return _WHOLLY_FROZEN in vars(module)


def changing_modules(model: nn.Module) -> list[nn.Module]:
    """Lists the modules that are not frozen. Every step calls this, so it skips the wholly frozen parts."""
    if is_wholly_frozen(model):
        return []
    below = [module for child in model.children() for module in changing_modules(child)]
    return below if is_frozen(model) else [model, *below]


def own_tensors(module: nn.Module) -> list[Tensor]:
    """Lists a module's parameters and buffers, without those of its submodules."""
    return [tensor for tensor in (*module._parameters.values(), *module._buffers.values()) if tensor is not None]


def tensors(model: nn.Module) -> list[Tensor]:
    """Lists a model's frozen parameters and buffers."""
    return [tensor for module in model.modules() if is_frozen(module) for tensor in own_tensors(module)]


def copy_sharing(model: _Module) -> _Module:
    """Returns a copy of a model that holds the very same frozen tensors."""
    return copy.deepcopy(model, {id(tensor): tensor for tensor in tensors(model)})


def copy_on_write(model: _Module) -> _Module:
    """Copies a model cheaply: a frozen tensor shares its memory with the original until either is written to."""
    clones = {}
    for tensor in tensors(model):
        clone = torch._lazy_clone(tensor.detach())
        clones[id(tensor)] = nn.Parameter(clone, requires_grad=False) if isinstance(tensor, nn.Parameter) else clone
    return copy.deepcopy(model, clones)


def state_names(model: nn.Module) -> set[str]:
    """Returns the keys of the frozen tensors in a model's state dict."""
    owners = {name for name, module in model.named_modules(remove_duplicate=False) if is_frozen(module)}
    if not owners:
        return set()
    return {key for key in model.state_dict() if key.rpartition(".")[0] in owners}


def changing_state(model: nn.Module) -> dict[str, Tensor]:
    """Returns a model's state dict without the frozen tensors."""
    state = model.state_dict()
    for key in state_names(model):
        del state[key]
    return state


def load_weights(algorithm: nn.Module, weights: dict[str, Tensor], optional: Collection[str] = ()) -> None:
    """Loads a state dict. Raises RuntimeError if it lacks a key that is not `optional`."""
    # Some algorithms size a buffer, or add a scratch network, in their first step.
    for name, buffer in algorithm.named_buffers():
        if name in weights and weights[name].shape != buffer.shape:
            buffer.data = weights[name].to(buffer.device)
    result = algorithm.load_state_dict(weights, strict=False)
    missing = [key for key in result.missing_keys if key not in optional]
    if missing:
        raise RuntimeError(f"The saved weights lack {', '.join(missing[:3])}")


def share_equal(model: nn.Module, other: nn.Module) -> None:
    """Replaces the frozen tensors of `model` by those of `other`, if they are all equal."""
    ours, theirs = tensors(model), tensors(other)
    if len(ours) != len(theirs) or not all(map(torch.equal, ours, theirs)):
        return
    replacements = dict(zip(map(id, ours), theirs, strict=True))
    for module in model.modules():
        for held in (module._parameters, module._buffers):
            for name, tensor in held.items():
                held[name] = replacements.get(id(tensor), tensor)  # type: ignore[assignment]


def digest_of(model: nn.Module) -> str | None:
    """Returns the digest of a model's frozen parameters, or None if nothing is frozen."""
    frozen_ids = set(map(id, tensors(model)))
    if not frozen_ids:
        return None
    return digest(parameter for parameter in model.parameters() if id(parameter) in frozen_ids)


def digest(content: Iterable[Tensor]) -> str:
    """Hashes tensors, with the same result on any device and in any memory layout.

    Tensors that `copy_on_write` made, and that nothing has written to, are hashed once for all their copies.
    """
    content = list(content)
    if not all(map(torch._C._is_cow_tensor, content)):  # type: ignore[attr-defined]
        return _hash(content)
    memory = tuple(map(_place_in_memory, content))
    if memory not in _digests:
        if len(_digests) == _DIGESTS_KEPT:
            del _digests[next(iter(_digests))]
        # Handing a shared tensor to NumPy would count as writing to it.
        hashed = _hash(tensor.clone() for tensor in content)
        _digests[memory] = hashed, [torch._lazy_clone(tensor) for tensor in content]
    return _digests[memory][0]


def _place_in_memory(tensor: Tensor) -> tuple[object, ...]:
    address = torch._C._data_address(tensor)  # type: ignore[attr-defined]
    return address, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _hash(content: Iterable[Tensor]) -> str:
    hasher = hashlib.sha256()
    for tensor in content:
        hasher.update(str(tuple(tensor.shape)).encode())
        hasher.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return hasher.hexdigest()[:24]


@contextmanager
def preserving_statistics(model: nn.Module) -> Iterator[None]:
    """Restores the buffers of training modules after the block, so that batch norm does not count a batch twice."""
    live = [buffer for module in model.modules() if module.training for buffer in module.buffers(recurse=False)]
    before = [buffer.clone() for buffer in live]
    try:
        yield
    finally:
        for buffer, value in zip(live, before, strict=True):
            buffer.data.copy_(value)
