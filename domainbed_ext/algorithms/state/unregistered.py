"""Registers the modules that torch does not know of, where a saved model would otherwise lack what it predicts with.

Those are the modules and parameters that a plugin keeps in a plain list, a dict or a helper object, and the networks
of frozen copies.
"""

from collections.abc import Iterator
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from domainbed_ext.algorithms import walker
from domainbed_ext.algorithms.state.user_code import users_classes
from domainbed_ext.errors import UserError
from domainbed_ext.networks import Featurizer, frozen
from domainbed_ext.utils.log import warn_once


class _Listed(nn.Module):
    """Holds what its owner keeps in plain containers. A module that is in evaluation mode at first stays in it."""

    def __init__(self, members: dict[str, nn.Module | nn.Parameter]) -> None:
        super().__init__()
        for name, member in members.items():
            setattr(self, name, member)
        self._following = [name for name, child in self.named_children() if child.training]

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        for name in self._following:
            self.get_submodule(name).train(mode)
        return self

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *arguments: Any) -> None:
        """Lets a file open that has none of these weights."""
        if frozen.changing_state(self) and not any(key.startswith(prefix) for key in state):
            names = ", ".join([*self._modules, *self._parameters])
            warn_once(f"The saved weights lack {names}, which a plugin keeps in a plain container. They are untrained.")
            state.update(self.state_dict(prefix=prefix))
        super()._load_from_state_dict(state, prefix, *arguments)


def register_modules(algorithm: Any) -> None:
    """Makes each module and parameter in a plain container a part of the module that has the container."""
    # What has been registered may have plain containers of its own.
    while by_owner := find(algorithm):
        for owner, members in by_owner.items():
            # One more child would change what torch's own containers compute.
            is_container = isinstance(owner, nn.Sequential | nn.ModuleList | nn.ModuleDict)
            parent, name = algorithm if is_container else owner, "listed"
            while hasattr(parent, name):
                name += "_"
            parent.add_module(name, _Listed(members))


def find(algorithm: Any) -> dict[nn.Module, dict[str, nn.Module | nn.Parameter]]:
    """Returns the unregistered modules and parameters of each of a plugin's modules, named after their attributes."""
    modules = list(algorithm.modules())
    classes = users_classes(modules)
    if not classes:
        return {}
    known = {id(member) for module in modules for member in (module, *frozen.own_tensors(module))}
    by_owner: dict[nn.Module, dict[str, nn.Module | nn.Parameter]] = {}
    for owner in modules:
        for name, value in walker.lasting_contents(owner).items() if type(owner) in classes else ():
            for number, member in enumerate(_unknown_members(value, known)):
                by_owner.setdefault(owner, {})[f"{name}_{number}"] = member
    return by_owner


def _unknown_members(value: Any, known: set[int]) -> Iterator[nn.Module | nn.Parameter]:
    """Yields the parameters and the modules with weights that a value holds and that are not known, and adds them."""
    # The order of a set differs between processes.
    if id(value) in known or isinstance(value, set | torch.optim.Optimizer):
        return
    known.add(id(value))
    if isinstance(value, nn.Parameter):
        yield value
    elif isinstance(value, nn.Module):
        tensors = {id(tensor) for module in value.modules() for tensor in frozen.own_tensors(module)}
        if not tensors <= known or frozen_copies(value):
            known |= tensors
            yield value
    else:
        for item in walker.lasting_contents(value).values():
            yield from _unknown_members(item, known)


def frozen_copies(model: nn.Module) -> dict[str, Featurizer]:
    """Returns a model's frozen copies by name, without those in the attributes that it lists in TRANSIENT."""
    return {
        name: module
        for name, module in model.named_modules()
        if _is_frozen_copy(module) and name.partition(".")[0] not in getattr(model, "TRANSIENT", ())
    }


def register_frozen_copies(model: nn.Module) -> None:
    """Makes the networks of a model's frozen copies submodules, so that its state dict has their weights."""
    for copy in frozen_copies(model).values():
        # A frozen copy keeps its network as a plain attribute, and assigning it makes torch register it.
        copy.network = copy.network


class _NotSaved(nn.Module):
    """Takes the place of a frozen copy in a model that was loaded without its weights."""

    def forward(self, *_: Tensor) -> NoReturn:
        raise UserError(
            "A saved model has a frozen copy only if its own `predict` may use it, and it is not TRANSIENT."
        )

    feature_maps = forward


def drop_unsaved_copies(algorithm: nn.Module) -> None:
    """Removes the frozen copies whose weights a saved model lacks, from the algorithm that is built to load it."""
    for parent in list(algorithm.modules()):
        for name, child in parent._modules.items():
            if child is not None and _is_frozen_copy(child) and "network" not in child._modules:
                parent._modules[name] = _NotSaved()


def _is_frozen_copy(module: nn.Module) -> bool:
    return isinstance(module, Featurizer) and module.is_frozen_copy
