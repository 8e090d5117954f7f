"""Checks for the libraries that only some users need."""

import importlib.util

from domainbed_ext.errors import UserError

_MODULES = {
    "download": ("gdown", "huggingface_hub", "pyarrow"),
    "sheets": ("openpyxl", "pyarrow"),
    "slurm": ("submitit",),
    "hf": ("transformers",),
    "lora": ("peft",),
    "onnx": ("onnx", "onnxscript", "onnxruntime"),
    "tensorboard": ("tensorboard",),
    "wandb": ("wandb",),
}


def require(extra: str, purpose: str) -> None:
    """Raises UserError if an extra is not installed. It imports nothing, so it is quick enough to come first."""
    missing = [module for module in _MODULES[extra] if importlib.util.find_spec(module) is None]
    if missing:
        raise UserError(f'{purpose} needs {", ".join(missing)}. In the checkout: pip install ".[{extra}]"')
