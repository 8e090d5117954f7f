"""A run starts from another run's model, head included: `--init_from`, or `"weights"` with `"keep_head"`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from domainbed_ext import datasets
from domainbed_ext.algorithms import Algorithm
from domainbed_ext.algorithms.addons import bookkeeping, catalog
from domainbed_ext.algorithms.derived import Derived, Soup
from domainbed_ext.datasets import ImageDataset, MultipleDomainDataset
from domainbed_ext.datasets.images.digests import file_digests
from domainbed_ext.datasets.index import name_key
from domainbed_ext.datasets.splits import Split
from domainbed_ext.errors import UserError, examples
from domainbed_ext.hparam import Hparams
from domainbed_ext.networks import Featurizer
from domainbed_ext.networks.averaging import float_tensors
from domainbed_ext.runs import model_file, versions
from domainbed_ext.runs.header import RunInfo, StartingModel
from domainbed_ext.training.checkpoint import torch_files
from domainbed_ext.training.config import RunConfig
from domainbed_ext.utils.log import info, warn

# These shape the weights, and must stay.
_FIXED = ("backbone", "lora_rank", "nonlinear_classifier")
_INHERITED = (*_FIXED, "train_last_blocks", "freeze_bn", "image_size", "pixel_mean", "pixel_std", "pixel_range")


def inherited(run: str, dataset: str, typed: Hparams) -> Hparams:
    """The typed hyperparameters, on top of the model's network, preprocessing and classes."""
    saved = _load(run)
    theirs = {name: value for name, value in saved["model_hparams"].items() if name in _INHERITED}
    for name in typed.keys() & theirs.keys() & {*_FIXED}:
        if typed[name] not in (theirs[name], str(theirs[name]).split(".")[0]):
            raise UserError(f'{run} has "{name}": {theirs[name]}, so a run that starts from it must have that too.')
    if clash := [name for name in ("weights", "keep_head") if typed.get(name)]:
        raise UserError(f'--init_from gives all weights, so "{clash[0]}" has no meaning beside it.')
    if typed.get("head_init", "random") != "random":
        raise UserError('--init_from gives the head, so "head_init" has no meaning beside it.')
    if issubclass(datasets.get_dataset_class(dataset), ImageDataset):
        return theirs | {"class_order": saved["class_names"]} | typed
    return {name: value for name, value in theirs.items() if not name.startswith(("pixel", "image"))} | typed


def _load(run: str) -> dict[str, Any]:
    return torch_files.load(model_file.model_path(Path(run)), versions.MODEL)


def parent_of(config: RunConfig) -> "Parent | None":
    if config.args.init_from:
        return Parent(config.args.init_from)
    if not config.hparams.get("keep_head"):
        return None
    if not (weights := config.hparams["weights"] or "").endswith(".pkl"):
        raise UserError('"keep_head" needs "weights" to be the model of a run, such as its model_best.pkl.')
    return Parent(os.path.expanduser(weights))


class Parent:
    def __init__(self, run: str) -> None:
        self._run, self._saved = run, _load(run)
        self._seen = {use: digests.numpy() for use, digests in self._saved.get("seen_images", {}).items()}

    @torch.no_grad()
    def continued(self, config: RunConfig, dataset: MultipleDomainDataset) -> Algorithm:
        """The run's algorithm, with the weights that the parent predicts with."""
        parent = torch_files.algorithm_of(self._saved)
        parent = parent.members[0] if isinstance(parent, Soup) else parent
        if isinstance(parent, Derived) or len(catalog.trained_featurizers(parent)) != 1:
            raise UserError(f"{self._run} is not one network with a featurizer, so no run can start from it.")
        bookkeeping.adopt_average(parent)
        child = config.build_algorithm(dataset, pretrained=not config.args.init_from)
        average = bookkeeping.average_of(child)
        if config.args.init_from:
            self._copy_backbone(parent, child)
        self._copy_heads(parent, child, skipped=average)
        if average is not None:
            torch._foreach_copy_(float_tensors(average.model), float_tensors(bookkeeping.online_model(child)))
        return child

    def _copy_backbone(self, parent: Algorithm, child: Algorithm) -> None:
        weights = catalog.trained_featurizers(parent)[0].network.state_dict()
        try:
            for featurizer in (module for module in child.modules() if isinstance(module, Featurizer)):
                featurizer.network.load_state_dict(weights)
        except RuntimeError as error:
            cause = " ".join(str(error).split())[:200]
            raise UserError(f"The backbone of {self._run} does not fit this run's settings: {cause}") from None

    def _copy_heads(self, parent: Algorithm, child: Algorithm, skipped: nn.Module | None) -> None:
        """Head by head where the two have the same ones, and otherwise each gets the mean of the parent's."""
        theirs, ours = _linear_layers(parent, None), _linear_layers(child, skipped)
        heads = [name for name, layer in theirs.items() if layer.out_features == len(parent.class_names)]
        same = type(parent) is type(child) and theirs.keys() == ours.keys()
        if not heads or not (same or (catalog.linear_heads(parent) and catalog.linear_heads(child))):
            raise UserError(f"The head of {self._run} does not fit {type(child).__name__}. Train with its algorithm.")
        rows = {
            label: parent.class_names.index(n) for label, n in enumerate(child.class_names) if n in parent.class_names
        }
        if new := [name for label, name in enumerate(child.class_names) if label not in rows]:
            (info if rows else warn)(f"Classes that {self._run} lacks, and that are added: {examples(new)}.")
        for name, layer in ours.items():
            if same and name not in heads:
                layer.load_state_dict(theirs[name].state_dict())
            elif same or layer in catalog.linear_heads(child):
                sources = [theirs[name]] if same else catalog.linear_heads(parent)
                _take_rows(layer.weight, [source.weight for source in sources], rows)
                if layer.bias is not None:
                    zeros = torch.zeros(len(parent.class_names))
                    _take_rows(layer.bias, [zeros if one.bias is None else one.bias for one in sources], rows)

    def described(
        self, dataset: MultipleDomainDataset, splits: Sequence[Split], own: RunInfo, targets: Sequence[int]
    ) -> StartingModel:
        run = self._saved["run"]
        sources = [name for env, name in enumerate(run["domains"]) if env not in self._saved["args"]["test_envs"]]
        sources = list(dict.fromkeys([*(run.get("init_from") or {}).get("sources", ()), *sources]))
        met = np.concatenate([np.zeros(0, np.int64), *self._seen.values()]).view(np.uint64)
        seen = {}
        for env in targets:
            name, count = own.domains[env], 0
            if isinstance(dataset, ImageDataset):
                count = int(np.isin(file_digests(dataset.index.domains[env])[splits[env].inner], met).sum())
            if count or name_key(name) in map(name_key, sources):
                seen[name] = count
                warn(f"{self._run} was trained on {name}, so this run's score there is not that of an unseen domain.")
        return StartingModel(sources, seen)

    def with_own(self, seen: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {use: np.union1d(digests, self._seen.get(use, digests)) for use, digests in seen.items()}


def _linear_layers(algorithm: Algorithm, skipped: nn.Module | None) -> dict[str, nn.Linear]:
    """Outside the backbone."""
    outer = [module for module in algorithm.modules() if isinstance(module, Featurizer) or module is skipped]
    inside = {part for module in outer for part in module.modules()}
    return {name: m for name, m in algorithm.named_modules() if isinstance(m, nn.Linear) and m not in inside}


def _take_rows(own: Tensor, theirs: Sequence[Tensor], rows: dict[int, int]) -> None:
    """A new class starts from the mean of the old ones, so that it wins no image before it has been learnt."""
    mean = torch.stack(list(theirs)).mean(0)
    own.copy_(mean.mean(0).expand_as(own))
    own[list(rows)] = mean[list(rows.values())]
