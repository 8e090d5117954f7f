"""Fingerprints of what a run is trained from: its data, and the user's code."""

import functools
import hashlib
from collections.abc import Sequence

import numpy as np
import torch
from torch.utils.data import TensorDataset

from domainbed_ext import algorithms, datasets, hparams_registry
from domainbed_ext.datasets import ImageDataset, MultipleDomainDataset
from domainbed_ext.datasets.images import digests
from domainbed_ext.datasets.loader import batches
from domainbed_ext.runs.arguments import TrainArgs
from domainbed_ext.runs.identity import Data
from domainbed_ext.training.checkpoint import random_state
from domainbed_ext.training.config import RunConfig
from domainbed_ext.utils import plugin_code
from domainbed_ext.utils.plugin_code import PluginCode

_ITEMS_PER_DOMAIN = 256


def plugin_source(args: TrainArgs) -> str | None:
    return plugin_code.read(
        algorithms.get_algorithm_class(args.algorithm), datasets.get_dataset_class(args.dataset)
    ).digest


def imported_source(config: RunConfig) -> PluginCode:
    """The user's code that this process runs. A worker goes on with that after the files have been edited."""
    return _first_reading(config.algorithm_class, config.dataset_class)  # type: ignore[arg-type]


_first_reading = functools.cache(plugin_code.read)


def data_of(args: TrainArgs, dataset: MultipleDomainDataset) -> Data:
    if not isinstance(dataset, ImageDataset):
        return Data(dataset.fingerprint(args.data_dir) or _sampled_fingerprint(args))
    hparams = dataset.hparams
    left_out: Sequence[Sequence[int]] = [[]] * len(dataset)
    if hparams["skip_bad_files"]:  # format 1 fingerprinted what was left
        left_out = [list(cached.unreadable) for cached in batches.open_cache(dataset, hparams["image_size"])]
    content = digests.content_fingerprint(dataset.index, with_parts=hparams.get("split") == "official")
    return Data(content, dataset.index.fingerprint(left_out))


def _sampled_fingerprint(args: TrainArgs) -> str:
    """For a dataset that does its own loading: built apart from any run's seed, targets and algorithm."""
    dataset_class, cpu = datasets.get_dataset_class(args.dataset), torch.device("cpu")
    own = {name: value for name, value in args.overrides.items() if name in dataset_class.hparam_space()}
    hparams = hparams_registry.resolve(args.algorithm, args.dataset, 0, 0, own) | {"data_augmentation": False}
    digest, before = hashlib.sha256(), random_state.capture_random_state(cpu)
    random_state.seed_everything(0)
    for domain in dataset_class(args.data_dir, [0], hparams).datasets:
        places = np.linspace(0, len(domain) - 1, min(len(domain), _ITEMS_PER_DOMAIN))
        items = [domain.tensors] if type(domain) is TensorDataset else (domain[int(place)] for place in places)
        digest.update(str(len(domain)).encode())
        for item in items:
            for part in item:
                digest.update(torch.as_tensor(part).float().numpy().tobytes())
    random_state.restore_random_state(before, cpu)
    return digest.hexdigest()[:12]
