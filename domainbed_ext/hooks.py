"""For plugins: hooks into the training loop."""

from domainbed_ext.training.trainer import Hook, Trainer, register_hook

__all__ = ["Hook", "Trainer", "register_hook"]
