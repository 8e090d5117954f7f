"""Starts a run from another run's model: with `--init_from`, or with `"weights"` and perhaps `"keep_head"`."""

import functools
import os
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from domainbed_ext.algorithms import Algorithm
from domainbed_ext.algorithms.addons import averages, layers
from domainbed_ext.algorithms.derived import Derived, Soup
from domainbed_ext.datasets import MultipleDomainDataset
from domainbed_ext.datasets.index import Index, Split, name_key
from domainbed_ext.datasets.seen_images import SeenImages
from domainbed_ext.errors import UserError, examples
from domainbed_ext.hparam import Hparams
from domainbed_ext.networks import Featurizer
from domainbed_ext.networks.averaging import float_tensors
from domainbed_ext.runs.arguments import TrainArgs
from domainbed_ext.runs.header import RunHeader, StartingModel
from domainbed_ext.runs.identity import DataFingerprints
from domainbed_ext.runs.storage import model_file
from domainbed_ext.training.checkpoint import torch_files
from domainbed_ext.training.start.config import RunConfig
from domainbed_ext.utils import log


def parent_of(args: TrainArgs, hparams: Hparams) -> "Parent | None":
    """Returns the model of ours that a run starts from, if there is one."""
    if args.init_from:
        return Parent(args.init_from)
    weights = os.path.expanduser(hparams.get("weights") or "")
    if os.path.isfile(weights) and _is_our_model(weights, os.stat(weights).st_ctime_ns):
        return Parent(weights)
    if hparams.get("keep_head"):
        raise UserError('"keep_head" needs "weights" to be the model of a run, such as its model_best.pkl.')
    return None


@functools.lru_cache(maxsize=16)
def _is_our_model(path: str, change_time: int) -> bool:
    """Says whether a file of weights, under whatever name, is a run's model. The backbone reports a damaged one."""
    try:
        return not path.endswith(".safetensors") and bool(torch_files.load_model(Path(path)))
    except UserError:
        return False


class Parent:
    """The saved model that a run starts from.

    Attributes:
        header: The header of its run.
        seen_images: What it and its own parents have trained and validated on. It is empty if the file does not say.
    """

    def __init__(self, run: str) -> None:
        self._run = run
        self._saved = torch_files.load_model(model_file.model_path(Path(run)))
        self.header = RunHeader.of_model(self._saved)
        self.seen_images: SeenImages = {key: rows.numpy() for key, rows in self._saved["seen_images"].items()}

    @property
    def sources(self) -> list[str]:
        """The domains that trained it, or that trained a model which it started from."""
        info = self.header.info
        earlier = info.init_from.sources if info.init_from else []
        return list(dict.fromkeys([*earlier, *(info.domains[env] for env in self.header.sources)]))

    @torch.no_grad()
    def build_child(self, config: RunConfig, dataset: MultipleDomainDataset) -> Algorithm:
        """Builds the new run's algorithm, with the weights that the parent predicts with."""
        takes_head = config.args.init_from or config.hparams.get("keep_head")
        # A derived run takes all its weights from the runs that it is made from.
        if issubclass(config.algorithm_class, Derived) or not takes_head:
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
        # An index knows which names are other spellings of one class.
        both = Index(list(classes), [])
        both.put_first(parent_classes)
        new_classes = both.classes[len(parent_classes) :]
        by_name = {name: label for label, name in enumerate(parent_classes)}
        by_key = {name_key(name): label for name, label in by_name.items()}
        known = {label: name for label, name in enumerate(classes) if name not in new_classes}
        matched = {label: by_name.get(name, by_key[name_key(name)]) for label, name in known.items()}
        if new_classes:
            report = log.info if matched else log.warn
            report(f"Classes that {self._run} lacks, and that are added: {examples(new_classes)}.")
        return matched

    def describe(self, splits: Sequence[Split], names: Sequence[str], targets: Sequence[int]) -> StartingModel:
        """Returns the domains that trained the parent, and the new run's targets that are not new to it."""
        known = self._known_domains(names)
        seen_targets = {names[env]: splits[env].seen_by_parent for env in targets}
        return StartingModel(self.sources, {name: n for name, n in seen_targets.items() if n or name in known})

    def check_by_names(self, args: TrainArgs, names: Sequence[str], data: DataFingerprints) -> None:
        """Raises UserError if the run may score images that trained the parent, going by the domains' names alone."""
        known, before = self._known_domains(names), self.header.args
        is_same_split = (args.trial_seed, args.holdout_fraction) == (before.trial_seed, before.holdout_fraction)
        if is_same_split and data.same(self.header.identity.data):
            known = [names[env] for env in args.test_envs if names[env] in known]
        if known:
            raise UserError(
                f"{self._run} was trained on {examples(known)}, and does not list its images, so this run might be "
                "scored on them. Train on that run's data with its --test_envs, --trial_seed and --holdout_fraction. "
                'If these are other images, set "inherit_split": false.'
            )

    def _known_domains(self, names: Sequence[str]) -> list[str]:
        source_keys = {name_key(name) for name in self.sources}
        return [name for name in names if name_key(name) in source_keys]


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
