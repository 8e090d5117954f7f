"""Whether a run reads the output of its backbone's frozen blocks from the cache, and how that output is computed."""

import copy
import functools
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from domainbed_ext.algorithms import Algorithm
from domainbed_ext.datasets import ImageDataset, MultipleDomainDataset
from domainbed_ext.datasets.loader import augment
from domainbed_ext.datasets.loader.batches import RunData
from domainbed_ext.datasets.loader.feature_store import Prefix, PrefixCache
from domainbed_ext.errors import UserError
from domainbed_ext.hparam import Hparams
from domainbed_ext.networks import Featurizer, frozen
from domainbed_ext.networks.backbones import build
from domainbed_ext.training.speed import configs, devices, optimize
from domainbed_ext.utils import log
from domainbed_ext.utils.cache_dir import VARIABLE, cache_dir

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_TRANSFORMER_BATCH_SIZE = 32


class Missing(NamedTuple):
    description: str
    keys: np.ndarray
    bytes_each: int
    seconds_each: float
    seconds_spent: float


def is_cached(algorithm: Algorithm, dataset: MultipleDomainDataset, hparams: Hparams) -> bool:
    """Cached views change the result, so a run that cannot have them is refused."""
    obstacle = _obstacle(algorithm, dataset, hparams)
    if obstacle and hparams["cached_views"] and hparams["data_augmentation"]:
        raise UserError(f'"cached_views" needs the feature cache, but {obstacle}.')
    if obstacle and hparams["train_last_blocks"] is not None and hparams["cache_prefix"]:
        log.warn_once(f"The frozen blocks run in every step, since {obstacle}.")
    return obstacle is None


def _obstacle(algorithm: Algorithm, dataset: MultipleDomainDataset, hparams: Hparams) -> str | None:
    featurizers = optimize.featurizers(algorithm)
    cut = featurizers[0].cut if featurizers else None
    if cut is None or not cut.frozen_stages:
        return '"train_last_blocks" leaves no block frozen'
    if not hparams["cache_prefix"]:
        return '"cache_prefix" is false'
    if not isinstance(dataset, ImageDataset):
        return "the dataset is not one of image files"
    if not algorithm.takes_cached_prefix() or hparams.get("fourier_mix"):
        return f"{'Fourier mixing' if hparams.get('fourier_mix') else type(algorithm).__name__} may need the pixels"
    if cut.shape is None:
        return f"the last blocks of {featurizers[0].name} need more than the output of those before"
    if hparams["weights"] == build.RANDOM_WEIGHTS or (
        hparams["weights"] is None and hparams["backbone"] in build.SMALL_NETWORKS
    ):
        return "its weights are random, and differ from run to run"
    if hparams["data_augmentation"] and not hparams["cached_views"]:
        return 'every batch is augmented anew. "cached_views" would keep some views of each image'
    return None


def serve(algorithm: Algorithm, data: RunData, sources: Sequence[int], for_timing: bool) -> Missing | None:
    """Makes the data give the frozen blocks' output. Returns what is left to compute: nothing, unless `for_timing`."""
    precision = configs.untried(algorithm, data.hparams, data.device).precision
    prefix = _describe(algorithm, data, build.describe(data.hparams), precision)
    wanted, missing = data.wanted_prefixes(sources), None
    try:
        kept = PrefixCache(prefix)
        if not for_timing:
            kept.fill(wanted)
        elif len(kept.missing(wanted)):
            started = time.perf_counter()
            seconds = kept.sample(wanted[sources[0]]), time.perf_counter() - started
            missing = Missing(prefix.description, kept.missing(wanted), kept.file.row_bytes, *seconds)
        data.read_prefixes(prefix, [kept.rows(own, stand_ins=missing is not None) for own in wanted])
    except OSError as error:
        raise UserError(f"The cache in {cache_dir()} failed: {error}. Set {VARIABLE} to another folder.") from None
    return missing


def serve_if_kept(algorithm: Algorithm, data: RunData, backbone: str, precision: str) -> bool:
    """For scoring alone, which computes nothing for the cache."""
    prefix, wanted = _describe(algorithm, data, backbone, precision), data.wanted_prefixes(sources=[])
    if not prefix.folder.is_dir() or len((kept := PrefixCache(prefix)).missing(wanted)):
        return False
    data.read_prefixes(prefix, [kept.rows(own, stand_ins=False) for own in wanted])
    return True


def _describe(algorithm: Algorithm, data: RunData, backbone: str, precision: str) -> Prefix:
    featurizer, hparams, device = optimize.featurizers(algorithm)[0], data.hparams, data.device
    cut = featurizer.cut
    assert cut is not None and cut.shape is not None
    modules = [featurizer.network.get_submodule(name) for name in cut.prefix_modules]
    weights = frozen.digest(tensor for module in modules for tensor in frozen.own_tensors(module))
    architecture = getattr(featurizer.network, "saved_config", featurizer.name)
    preprocessing = [hparams[name] for name in ("image_size", "pixel_mean", "pixel_std", "pixel_range")]
    return Prefix(
        f"{backbone}, {cut.frozen_stages} frozen blocks, {hparams['image_size']} px, {precision}",
        [architecture, weights, cut.rest[:1], cut.shape, preprocessing, precision],
        cut.shape,
        _DTYPES[precision],
        _batch_size(algorithm, featurizer, device),
        _Computer(featurizer, hparams, precision, device),
    )


def _batch_size(algorithm: Algorithm, featurizer: Featurizer, device: torch.device) -> int:
    """Returns how many images go through the frozen blocks at once."""
    usual = optimize.evaluation_batch_size(algorithm, featurizer.input_shape, device)
    if device.type == "cuda":
        return usual // 4
    # A CPU repacks the weights for every batch, and a transformer's are large beside its activations.
    return max(usual, _TRANSFORMER_BATCH_SIZE) if build.is_transformer(featurizer.name) else usual


class _Computer:
    """Runs the frozen blocks. It puts a copy of the network on the device when the first image is missing."""

    def __init__(self, featurizer: Featurizer, hparams: Hparams, precision: str, device: torch.device) -> None:
        self._featurizer, self._device, self._runner = featurizer, device, optimize.BackboneRunner(precision)
        self._prepare = augment.Preprocessor(hparams["image_size"], hparams["pixel_mean"], hparams["pixel_std"])

    @functools.cached_property
    def _network(self) -> torch.nn.Module:
        self._prepare.to(self._device)
        network = copy.deepcopy(self._featurizer.network).eval()
        # Autocast would cast these weights for every batch, to the same values.
        for module in network.modules():
            if self._runner.half and type(module) in (torch.nn.Linear, torch.nn.Conv2d):
                module.to(self._runner.half)
        return network.to(self._device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    @torch.no_grad()
    def __call__(self, pixels: np.ndarray, draws: np.ndarray | None) -> Tensor:
        assert self._featurizer.cut is not None
        prefix = functools.partial(self._featurizer.cut.prefix, self._network)
        moved = [None if array is None else torch.from_numpy(array).to(self._device) for array in (pixels, draws)]
        with devices.without_tf32():
            return self._runner(prefix, self._prepare(*moved))
