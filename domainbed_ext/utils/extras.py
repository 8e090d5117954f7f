"""Libraries that only some users need."""

import importlib.util

from domainbed_ext.errors import UserError

_MODULES = {
    "download": ("gdown", "huggingface_hub", "pyarrow"),
    "slurm": ("submitit",),
    "hf": ("transformers",),
    "lora": ("peft",),
    "onnx": ("onnx", "onnxscript", "onnxruntime"),
    "tensorboard": ("tensorboard",),
    "wandb": ("wandb",),
}


def require(extra: str, purpose: str) -> None:
    """Imports nothing, so that it can come before any work."""
    if missing := [module for module in _MODULES[extra] if importlib.util.find_spec(module) is None]:
        raise UserError(f'{purpose} needs {", ".join(missing)}. In the checkout: pip install ".[{extra}]"')
