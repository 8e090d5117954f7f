"""Starts a run from another run's model, head included: with `--init_from`, or with `"weights"` and `"keep_head"`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from domainbed_ext import datasets
from domainbed_ext.algorithms import Algorithm
from domainbed_ext.algorithms.addons import averages, layers
from domainbed_ext.algorithms.derived import Derived, Soup
from domainbed_ext.datasets import ImageDataset, MultipleDomainDataset
from domainbed_ext.datasets.images.digests import file_digests
from domainbed_ext.datasets.index import name_key
from domainbed_ext.datasets.splits import Split
from domainbed_ext.errors import UserError, examples
from domainbed_ext.hparam import Hparams
from domainbed_ext.networks import Featurizer
from domainbed_ext.networks.averaging import float_tensors
from domainbed_ext.runs.header import RunHeader, StartingModel
from domainbed_ext.runs.storage import model_file
from domainbed_ext.training.checkpoint import torch_files
from domainbed_ext.training.config import RunConfig
from domainbed_ext.utils import log

# These shape the weights, so the new run cannot change them.
_FIXED = ("backbone", "lora_rank", "nonlinear_classifier")
_NETWORK = (*_FIXED, "train_last_blocks", "freeze_bn")
_PREPROCESSING = ("image_size", "pixel_mean", "pixel_std", "pixel_range")


def inherited(run: str, dataset: str, overrides: Hparams) -> Hparams:
    """Returns the given hyperparameters on top of the parent's network, preprocessing and classes.

    Raises UserError if one of them contradicts the parent.
    """
    saved = _load(run)
    parent_hparams = saved["model_hparams"]
    for name in overrides.keys() & parent_hparams.keys() & set(_FIXED):
        value = parent_hparams[name]
        # A backbone may be given without the tag of its pretrained weights.
        if overrides[name] not in (value, str(value).split(".")[0]):
            raise UserError(f'{run} has "{name}": {value}, so a run that starts from it must have that too.')
    for name in ("weights", "keep_head"):
        if overrides.get(name):
            raise UserError(f'--init_from gives all weights, so "{name}" has no meaning beside it.')
    if overrides.get("head_init", "random") != "random":
        raise UserError('--init_from gives the head, so "head_init" has no meaning beside it.')

    hparams = {name: parent_hparams[name] for name in _NETWORK if name in parent_hparams}
    if issubclass(datasets.get_dataset_class(dataset), ImageDataset):
        hparams |= {name: parent_hparams[name] for name in _PREPROCESSING if name in parent_hparams}
        hparams["class_order"] = saved["class_names"]
    return hparams | overrides


def _load(run: str) -> dict[str, Any]:
    return torch_files.load_model(model_file.model_path(Path(run)))


def parent_of(config: RunConfig) -> "Parent | None":
    """Returns the model that a run starts from, if it takes a head from one."""
    if config.args.init_from:
        return Parent(config.args.init_from)
    if not config.hparams.get("keep_head"):
        return None
    weights = config.hparams["weights"] or ""
    if not weights.endswith(".pkl"):
        raise UserError('"keep_head" needs "weights" to be the model of a run, such as its model_best.pkl.')
    return Parent(os.path.expanduser(weights))


class Parent:
    """The saved model that a run starts from."""

    def __init__(self, run: str) -> None:
        self._run = run
        self._saved = _load(run)
        self._seen_images = {use: digests.numpy() for use, digests in self._saved["seen_images"].items()}

    @torch.no_grad()
    def build_child(self, config: RunConfig, dataset: MultipleDomainDataset) -> Algorithm:
        """Builds the new run's algorithm, with the weights that the parent predicts with."""
        # A derived run takes all its weights from the runs that it is made from.
        if issubclass(config.algorithm_class, Derived):
            return config.build_algorithm(dataset)
        parent = torch_files.algorithm_of(self._saved)
        if isinstance(parent, Soup):
            parent = parent.members[0]
        if isinstance(parent, Derived) or len(layers.trained_featurizers(parent)) != 1:
            raise UserError(f"{self._run} is not one network with a featurizer, so no run can start from it.")
        averages.adopt_average(parent)
        child = config.build_algorithm(dataset, pretrained=not config.args.init_from)
        average = averages.average_of(child)
        # With "keep_head", the backbone has already been loaded from "weights".
        if config.args.init_from:
            self._copy_backbone(parent, child)
        self._copy_heads(parent, child, skipped=average)
        if average is not None:
            torch._foreach_copy_(float_tensors(average.model), float_tensors(averages.online_model(child)))
        return child

    def _copy_backbone(self, parent: Algorithm, child: Algorithm) -> None:
        weights = layers.trained_featurizers(parent)[0].network.state_dict()
        try:
            for module in child.modules():
                if isinstance(module, Featurizer):
                    module.network.load_state_dict(weights)
        except RuntimeError as error:
            cause = " ".join(str(error).split())[:200]
            raise UserError(f"The backbone of {self._run} does not fit this run's settings: {cause}") from None

    def _copy_heads(self, parent: Algorithm, child: Algorithm, skipped: nn.Module | None) -> None:
        """Copies layer by layer if both have the same layers. Otherwise each head gets the mean of the parent's."""
        parent_layers, child_layers = _linear_layers(parent, None), _linear_layers(child, skipped)
        head_names = [name for name, layer in parent_layers.items() if layer.out_features == len(parent.class_names)]
        same_layers = type(parent) is type(child) and parent_layers.keys() == child_layers.keys()
        if not head_names or not (same_layers or (layers.linear_heads(parent) and layers.linear_heads(child))):
            raise UserError(f"The head of {self._run} does not fit {type(child).__name__}. Train with its algorithm.")
        parent_rows = self._match_classes(parent.class_names, child.class_names)
        for name, layer in child_layers.items():
            if same_layers and name in head_names:
                _copy_head(layer, [parent_layers[name]], parent_rows)
            elif same_layers:
                layer.load_state_dict(parent_layers[name].state_dict())
            elif layer in layers.linear_heads(child):
                _copy_head(layer, layers.linear_heads(parent), parent_rows)

    def _match_classes(self, parent_classes: Sequence[str], classes: Sequence[str]) -> dict[int, int]:
        """Returns the parent's label for each label whose class it has, and reports the other classes."""
        parent_labels = {name: label for label, name in enumerate(parent_classes)}
        matched = {label: parent_labels[name] for label, name in enumerate(classes) if name in parent_labels}
        new_classes = [name for name in classes if name not in parent_labels]
        if new_classes:
            report = log.info if matched else log.warn
            report(f"Classes that {self._run} lacks, and that are added: {examples(new_classes)}.")
        return matched

    def describe(
        self, dataset: MultipleDomainDataset, splits: Sequence[Split], names: Sequence[str], targets: Sequence[int]
    ) -> StartingModel:
        """Returns the domains that trained the parent, and the new run's targets that it has seen."""
        header = RunHeader.of_model(self._saved)
        earlier_sources = header.info.init_from.sources if header.info.init_from else []
        sources = list(dict.fromkeys([*earlier_sources, *(header.info.domains[env] for env in header.sources)]))
        source_keys = {name_key(name) for name in sources}
        seen_digests = np.concatenate([np.zeros(0, np.int64), *self._seen_images.values()]).view(np.uint64)
        seen_targets = {}
        for env in targets:
            shared_images = 0
            if isinstance(dataset, ImageDataset):
                test_digests = file_digests(dataset.index.domains[env])[splits[env].inner]
                shared_images = int(np.isin(test_digests, seen_digests).sum())
            if shared_images or name_key(names[env]) in source_keys:
                seen_targets[names[env]] = shared_images
        return StartingModel(sources, seen_targets)

    def add_seen_images(self, seen_images: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Returns the digests of the new run's images together with those that the parent has seen."""
        return {use: np.union1d(digests, self._seen_images.get(use, digests)) for use, digests in seen_images.items()}


def _linear_layers(algorithm: Algorithm, skipped: nn.Module | None) -> dict[str, nn.Linear]:
    """Returns the linear layers outside the backbone and outside `skipped`, by name."""
    excluded: set[nn.Module] = set()
    for module in algorithm.modules():
        if isinstance(module, Featurizer) or module is skipped:
            excluded.update(module.modules())
    linear = {name: module for name, module in algorithm.named_modules() if isinstance(module, nn.Linear)}
    return {name: layer for name, layer in linear.items() if layer not in excluded}


def _copy_head(head: nn.Linear, parent_heads: Sequence[nn.Linear], parent_rows: dict[int, int]) -> None:
    _copy_rows(head.weight, [parent.weight for parent in parent_heads], parent_rows)
    if head.bias is not None:
        biases = [torch.zeros(parent.out_features) if parent.bias is None else parent.bias for parent in parent_heads]
        _copy_rows(head.bias, biases, parent_rows)


def _copy_rows(tensor: Tensor, parent_tensors: Sequence[Tensor], parent_rows: dict[int, int]) -> None:
    """Gives each class its row in the mean of the parent's tensors.

    A new class starts from the mean of the old ones, so that it wins no image before it has been learnt.
    """
    mean = torch.stack(list(parent_tensors)).mean(0)
    tensor.copy_(mean.mean(0).expand_as(tensor))
    tensor[list(parent_rows)] = mean[list(parent_rows.values())]
