"""Starts a run from another run's model: with `--init_from`, or with `"weights"` and perhaps `"keep_head"`."""

import copy
import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor, nn

from domainbed_ext import datasets, hparam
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
from domainbed_ext.runs.header import RunHeader
from domainbed_ext.runs.identity import DataFingerprints
from domainbed_ext.runs.parent import Origin
from domainbed_ext.runs.storage import model_file
from domainbed_ext.training import model_groups
from domainbed_ext.training.checkpoint import torch_files
from domainbed_ext.training.start.config import RunConfig
from domainbed_ext.utils import log

_Module = TypeVar("_Module", bound=nn.Module)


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
        saved: The content of its file.
        header: The header of its run.
        seen_images: What it and its own parents have trained and validated on. It is empty if the file does not say.
    """

    def __init__(self, run: str) -> None:
        self._run = run
        self.saved = model_groups.load_model(model_file.model_path(Path(run)))
        self.header = RunHeader.of_model(self.saved)
        self.seen_images: SeenImages = {key: rows.numpy() for key, rows in self.saved["seen_images"].items()}

    @property
    def sources(self) -> list[str]:
        """The domains that trained it, or that trained a model which it started from."""
        info = self.header.info
        earlier = info.init_from.sources if info.init_from else []
        return list(dict.fromkeys([*earlier, *(info.domains[env] for env in self.header.sources)]))

    @functools.cached_property
    def origins(self) -> list[Origin]:
        """Where its sources were: in the data of its run and, if that was an update, where it found its parent's."""
        args, hparams, start = self.header.args, self.header.hparams, self.header.info.init_from
        dataset_class = datasets.find_dataset_class(args.dataset)
        defaults = hparam.defaults(dataset_class.hparam_space()) if dataset_class else {}
        names = (defaults.keys() | {"split"}) & hparams.keys() - {"class_order"}
        given = {name: hparams[name] for name in sorted(names) if hparams[name] != defaults.get(name)}
        return [Origin(args.dataset, args.data_dir, given), *(start.origins if start else [])]

    @torch.no_grad()
    def build_child(self, config: RunConfig, dataset: MultipleDomainDataset, sources: Sequence[str]) -> Algorithm:
        """Builds the new run's algorithm for sources of these names, with the weights that the parent predicts with."""
        takes_head = config.args.init_from or config.hparams.get("keep_head")
        # A derived run takes all its weights from the runs that it is made from.
        if issubclass(config.algorithm_class, Derived) or not takes_head:
            return config.build_algorithm(dataset)
        parent = torch_files.algorithm_of(self.saved)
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
            if type(parent) is type(child):
                self._arrange_domain_heads(parent, child, sources)
        self._copy_heads(parent, child, skipped=average)
        if average is not None:
            torch._foreach_copy_(float_tensors(average.model), float_tensors(averages.online_model(child)))
        return child

    def _copy_backbone(self, parent: Algorithm, child: Algorithm) -> None:
        featurizer = layers.trained_featurizers(parent)[0]
        try:
            for module in child.modules():
                if isinstance(module, Featurizer):
                    module.network.load_state_dict(featurizer.network.state_dict())
                    module.rescale.load_state_dict(featurizer.rescale.state_dict())
        except RuntimeError as error:
            cause = " ".join(str(error).split())[:200]
            raise UserError(f"The backbone of {self._run} does not fit this run's settings: {cause}") from None

    def _arrange_domain_heads(self, parent: Algorithm, child: Algorithm, sources: Sequence[str]) -> None:
        """Where the parent has a head for each source, gives it one for each of the child's, matched by name."""
        earlier = [name_key(self.header.info.domains[env]) for env in self.header.sources]
        child_lists = _outside_backbone(child, nn.ModuleList, averages.average_of(child))
        for name, heads in _outside_backbone(parent, nn.ModuleList, None).items():
            has_a_head_each = len(heads) == len(earlier) and len(child_lists.get(name, ())) == len(sources)
            if has_a_head_each:
                by_site = dict(zip(earlier, heads, strict=True))
                arranged = [by_site.get(name_key(site)) or _new_head(heads) for site in sources]
                del heads[:]
                heads.extend(arranged)

    def _copy_heads(self, parent: Algorithm, child: Algorithm, skipped: nn.Module | None) -> None:
        """Copies layer by layer if both have the same layers. Otherwise each head gets the mean of the parent's."""
        parent_layers = _outside_backbone(parent, nn.Linear, None)
        child_layers = _outside_backbone(child, nn.Linear, skipped)
        head_names = [name for name, layer in parent_layers.items() if layer.out_features == len(parent.class_names)]
        same_layers = type(parent) is type(child) and parent_layers.keys() == child_layers.keys()
        if not head_names or not (same_layers or (layers.linear_heads(parent) and layers.linear_heads(child))):
            raise UserError(f"The head of {self._run} does not fit {type(child).__name__}. Train with its algorithm.")
        parent_rows = self.labels_of(child.class_names)
        new_classes = [name for label, name in enumerate(child.class_names) if label not in parent_rows]
        if new_classes:
            report = log.info if parent_rows else log.warn
            report(f"Classes that {self._run} lacks, and that are added: {examples(new_classes)}.")
        for name, layer in child_layers.items():
            if same_layers and name in head_names:
                _copy_head(layer, [parent_layers[name]], parent_rows)
            elif same_layers:
                layer.load_state_dict(parent_layers[name].state_dict())
            elif layer in layers.linear_heads(child):
                _copy_head(layer, layers.linear_heads(parent), parent_rows)

    def labels_of(self, classes: Sequence[str]) -> dict[int, int]:
        """Returns the parent's label for the label of each of these classes that it has."""
        parent_classes = self.saved["class_names"]
        # An index knows which names are other spellings of one class.
        both = Index(list(classes), [])
        both.put_first(parent_classes)
        new_classes = both.classes[len(parent_classes) :]
        by_name = {name: label for label, name in enumerate(parent_classes)}
        by_key = {name_key(name): label for name, label in by_name.items()}
        known = {label: name for label, name in enumerate(classes) if name not in new_classes}
        return {label: by_name.get(name, by_key[name_key(name)]) for label, name in known.items()}

    def seen_targets(self, splits: Sequence[Split], names: Sequence[str], targets: Sequence[int]) -> dict[str, int]:
        """Returns the new run's targets that are not new to the parent, with the numbers of images left out."""
        known = self._known_domains(names)
        seen_targets = {names[env]: splits[env].seen_by_parent for env in targets}
        return {name: count for name, count in seen_targets.items() if count or name in known}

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


def _new_head(heads: nn.ModuleList) -> nn.Module:
    """Returns a head for a new site: the mean of linear heads. The mean of others is no classifier, so the first."""
    head = copy.deepcopy(heads[0])
    if isinstance(head, nn.Linear):
        for parameter, *others in zip(head.parameters(), *(each.parameters() for each in heads), strict=True):
            parameter.copy_(torch.stack(others).mean(0))
    return head


def _outside_backbone(algorithm: Algorithm, kind: type[_Module], skipped: nn.Module | None) -> dict[str, _Module]:
    """Returns the modules of one kind outside the backbone and outside `skipped`, by name."""
    excluded: set[nn.Module] = set()
    for module in algorithm.modules():
        if isinstance(module, Featurizer) or module is skipped:
            excluded.update(module.modules())
    modules = {name: module for name, module in algorithm.named_modules() if isinstance(module, kind)}
    return {name: module for name, module in modules.items() if module not in excluded}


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
