"""Saves with a model the attributes that a plugin's `predict` reads and that its state dict lacks, such as prototypes.

The plugin's other attributes stay out of the file, since they may be large and hold features of training images.
"""

import torch
from torch import Tensor, nn

from domainbed_ext.algorithms import walker
from domainbed_ext.algorithms.state import user_code
from domainbed_ext.training.checkpoint import object_state
from domainbed_ext.training.checkpoint.object_state import Node

# The nodes of each module's attributes, by the module's name.
Attributes = dict[str, dict[str, Node]]

_PREDICTING_METHODS = {"predict", "extract_features", "forward"}


def capture(algorithm: nn.Module) -> Attributes:
    """Returns the values of the attributes that the predicting methods name. A built-in method has none."""
    classes = user_code.users_classes(algorithm.modules())
    modules = {name: module for name, module in algorithm.named_modules() if type(module) in classes}
    read = user_code.names_used_by(_PREDICTING_METHODS, classes) - object_state.MODULE_INTERNALS
    by_module = {}
    for module_name, module in modules.items():
        unsaved_buffers = {name: module._buffers[name] for name in module._non_persistent_buffers_set}
        values = walker.lasting_contents(module) | unsaved_buffers
        nodes = object_state.encode(
            {name: value for name, value in values.items() if name in read and _is_model(value)}
        )
        if nodes:
            by_module[module_name] = nodes
    return by_module


def _is_model(value: object) -> bool:
    """Says whether a value can be part of a model. An optimiser is not, and nor is the name of the run's device."""
    is_device_name = isinstance(value, str) and value.partition(":")[0] in ("cpu", "cuda")
    return not (is_device_name or isinstance(value, torch.optim.Optimizer))


def restore(algorithm: nn.Module, attributes: Attributes) -> None:
    """Gives a newly built algorithm the attributes that `capture` returned."""
    for module_name, module in algorithm.named_modules():
        for name, node in attributes.get(module_name, {}).items():
            value = object_state.decode(node, getattr(module, name, None))
            if isinstance(value, Tensor) and not hasattr(type(module), name):
                # As a buffer, it follows the model to its device.
                vars(module).pop(name, None)
                module.register_buffer(name, value, persistent=False)
            else:
                setattr(module, name, value)
