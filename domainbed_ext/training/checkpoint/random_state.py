"""Seeds, captures and restores the global random state of Python, NumPy and torch."""

import random
from typing import Any

import numpy as np
import torch


def capture_random_state(device: torch.device) -> dict[str, Any]:
    """Returns the state as data that loads with `weights_only=True`."""
    _, keys, *rest = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": ("MT19937", np.asarray(keys).tolist(), *rest),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
    }


def restore_random_state(state: dict[str, Any], device: torch.device) -> None:
    """Puts back a state that `capture_random_state` returned, also if that was on another device."""
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if device.type == "cuda" and state["cuda"] is not None:
        torch.cuda.set_rng_state(state["cuda"], device)


def seed_everything(seed: int) -> None:
    """Seeds all three libraries."""
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
