"""Weights and the global random state, as data that loads with `weights_only=True`."""

import random
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


def load_weights(algorithm: nn.Module, weights: dict[str, Tensor], optional: Collection[str] = ()) -> None:
    # Some algorithms size a buffer, or add a scratch network, in their first step.
    for name, buffer in algorithm.named_buffers():
        if name in weights and weights[name].shape != buffer.shape:
            buffer.data = weights[name].to(buffer.device)
    if missing := [key for key in algorithm.load_state_dict(weights, strict=False).missing_keys if key not in optional]:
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
