"""Takes fingerprints of what a run is trained from: its data, and the user's code."""

import functools
import hashlib
from collections.abc import Sequence

import numpy as np
import torch
from torch.utils.data import TensorDataset

from domainbed_ext import datasets, hparams_registry
from domainbed_ext.datasets import ImageDataset, MultipleDomainDataset
from domainbed_ext.datasets.images import digests
from domainbed_ext.datasets.loader.cached_dataset import open_cache
from domainbed_ext.runs.arguments import TrainArgs
from domainbed_ext.runs.identity import DataFingerprints
from domainbed_ext.training.checkpoint import random_state
from domainbed_ext.training.start.config import RunConfig
from domainbed_ext.utils import plugin_code
from domainbed_ext.utils.plugin_code import PluginCode

_ITEMS_PER_DOMAIN = 256


def imported_code(config: RunConfig) -> PluginCode:
    """Returns the digests of the user's code as first read. A worker keeps running that code if the files change."""
    return _first_reading(config.algorithm_class, config.dataset_class)  # type: ignore[arg-type]


_first_reading = functools.cache(plugin_code.read)


def data_of(args: TrainArgs, dataset: MultipleDomainDataset) -> DataFingerprints:
    """Returns the fingerprints of a run's data."""
    if not isinstance(dataset, ImageDataset):
        return DataFingerprints(dataset.fingerprint(args.data_dir) or _sampled_fingerprint(args))
    hparams = dataset.hparams
    left_out: Sequence[Sequence[int]] = [[]] * len(dataset)
    # The fingerprint of the sizes covers only the files that can be read.
    if hparams["skip_bad_files"]:
        left_out = [list(cached.unreadable) for cached in open_cache(dataset, hparams["image_size"])]
    content = digests.content_fingerprint(dataset.index, with_parts=hparams.get("split") == "official")
    return DataFingerprints(content, dataset.index.fingerprint(left_out))


def _sampled_fingerprint(args: TrainArgs) -> str:
    """Returns a digest of some items of a dataset that does its own loading.

    The dataset is built anew for this, so that the digest does not depend on a run's seed, targets or algorithm.
    """
    dataset_class, cpu = datasets.get_dataset_class(args.dataset), torch.device("cpu")
    overrides = {name: value for name, value in args.overrides.items() if name in dataset_class.hparam_space()}
    hparams = hparams_registry.resolve(args.algorithm, args.dataset, 0, 0, overrides) | {"data_augmentation": False}
    digest = hashlib.sha256()
    before = random_state.capture_random_state(cpu)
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
