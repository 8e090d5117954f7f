"""All that a run needs to go on exactly, as data that loads with `weights_only=True`.

Algorithms keep state outside their state dicts (optimisers, counters, running averages in helper objects),
so their attributes are walked: a new algorithm resumes with no code of its own.
"""

import random
import types
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from domainbed_ext import hparam

_MODULE_INTERNALS = {*vars(nn.Module()), "hparams"}
_SKIPPED = object()


def capture_algorithm(algorithm: nn.Module) -> dict[str, Any]:
    return {"model": algorithm.state_dict(), "attributes": _capture_attributes(algorithm, {id(algorithm)})}


def restore_algorithm(algorithm: nn.Module, state: dict[str, Any], device: torch.device) -> None:
    load_weights(algorithm, state["model"])
    _restore(algorithm, state["attributes"], device)


def load_weights(algorithm: nn.Module, weights: dict[str, Tensor]) -> None:
    # Some algorithms size a buffer, or add a scratch network, in their first step.
    for name, buffer in algorithm.named_buffers():
        if name in weights and weights[name].shape != buffer.shape:
            buffer.data = weights[name].to(buffer.device)
    if missing := algorithm.load_state_dict(weights, strict=False).missing_keys:
        raise RuntimeError(f"The saved weights lack {', '.join(missing[:3])}")


def capture_random_state(device: torch.device) -> dict[str, Any]:
    _, keys, *rest = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": ("MT19937", np.asarray(keys).tolist(), *rest),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
    }


def restore_random_state(state: dict[str, Any], device: torch.device) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if device.type == "cuda" and state["cuda"] is not None:
        torch.cuda.set_rng_state(state["cuda"], device)


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def _capture_attributes(owner: Any, seen: set[int]) -> tuple[str, Any]:
    captured = {name: _capture(value, seen) for name, value in vars(owner).items() if name not in _MODULE_INTERNALS}
    return "attributes", {name: value for name, value in captured.items() if value is not _SKIPPED}


def _capture(value: Any, seen: set[int]) -> Any:
    """A (kind, content) pair, or _SKIPPED for what the constructor and the state dict already give."""
    value = hparam.plain(value)
    if value is None or isinstance(value, bool | int | float | str):
        return "value", value
    if isinstance(value, nn.Module | nn.Parameter | type | types.ModuleType) or callable(value) or id(value) in seen:
        return _SKIPPED
    if isinstance(value, Tensor):
        return "tensor", value.detach()
    if isinstance(value, np.ndarray):
        return "array", torch.tensor(value)
    if isinstance(value, torch.optim.Optimizer):
        return "optimizer", value.state_dict()
    if isinstance(value, list | tuple | dict):
        keys = value.keys() if isinstance(value, dict) else range(len(value))
        items = {key: _capture(value[key], seen) for key in keys}
        if any(item is _SKIPPED or not isinstance(key, int | str) for key, item in items.items()):
            return _SKIPPED
        return ("dict" if isinstance(value, dict) else "list" if isinstance(value, list) else "tuple"), items
    return _capture_attributes(value, seen | {id(value)}) if hasattr(value, "__dict__") else _SKIPPED


def _restore(current: Any, saved: tuple[str, Any], device: torch.device) -> Any:
    kind, content = saved
    if kind == "value":
        return content
    if kind == "tensor":
        return content.to(current.device if isinstance(current, Tensor) else device)
    if kind == "array":
        return content.numpy()
    if kind in ("dict", "list", "tuple"):
        existing = dict(enumerate(current)) if isinstance(current, list | tuple) else current or {}
        items = {key: _restore(existing.get(key), item, device) for key, item in content.items()}
        if kind == "dict" and isinstance(current, dict):  # keeps a defaultdict's factory
            current.update(items)
            return current
        return items if kind == "dict" else list(items.values()) if kind == "list" else tuple(items.values())
    if current is None:  # made anew in each step
        return None
    if kind == "optimizer":
        # How an optimiser runs is this process's choice, and may differ from the killed one's.
        for saved_group, group in zip(content["param_groups"], current.param_groups, strict=True):
            saved_group.update({name: group[name] for name in ("fused", "capturable") if name in group})
        current.load_state_dict(content)
    else:
        for name, item in content.items():
            setattr(current, name, _restore(getattr(current, name, None), item, device))
    return current
