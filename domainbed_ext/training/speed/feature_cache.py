"""Decides whether a run reads the output of its backbone's frozen blocks from the cache, and computes that output."""

import functools
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from domainbed_ext.algorithms import Algorithm
from domainbed_ext.datasets import ImageDataset, MultipleDomainDataset
from domainbed_ext.datasets.loader import augment
from domainbed_ext.datasets.loader.batches import RunData
from domainbed_ext.datasets.loader.feature_store import FeatureStore, FrozenBlocks
from domainbed_ext.errors import UserError
from domainbed_ext.hparam import Hparams
from domainbed_ext.networks import Featurizer, class_token, frozen
from domainbed_ext.networks.backbones import build
from domainbed_ext.training.speed import devices, optimize
from domainbed_ext.training.speed.settings import without_autotuning
from domainbed_ext.utils import log
from domainbed_ext.utils.cache_dir import cache_failures_explained

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_LARGEST_BATCH = 64


class MissingFeatures(NamedTuple):
    """The features that a run still has to compute, and their cost.

    Attributes:
        description: Names the frozen blocks to the user.
        keys: One key for each missing image or view.
        bytes_each: The space that one takes in the cache.
        seconds_each: The time that one takes to compute.
        seconds_spent: How long it took to measure that.
    """

    description: str
    keys: np.ndarray
    bytes_each: int
    seconds_each: float
    seconds_spent: float


def is_cached(algorithm: Algorithm, dataset: MultipleDomainDataset, hparams: Hparams) -> bool:
    """Says whether a run reads cached features. Raises UserError if it asks for cached views and cannot have them."""
    obstacle = _obstacle(algorithm, dataset, hparams)
    if obstacle is None:
        return True
    # Cached views change the result, whereas the cache alone changes only the speed.
    if hparams["cached_views"] and hparams["data_augmentation"]:
        raise UserError(f'"cached_views" needs the feature cache, but {obstacle}.')
    if hparams["train_last_blocks"] is not None and hparams["cache_prefix"]:
        log.warn_once(f"The frozen blocks run in every step, since {obstacle}.")
    return False


def _obstacle(algorithm: Algorithm, dataset: MultipleDomainDataset, hparams: Hparams) -> str | None:
    """Returns the reason why a run cannot read cached features, or None if it can."""
    featurizers = optimize.featurizers(algorithm)
    cut = featurizers[0].cut if featurizers else None
    if cut is None or not cut.frozen_stages:
        return '"train_last_blocks" leaves no block frozen'
    if not hparams["cache_prefix"]:
        return '"cache_prefix" is false'
    if not isinstance(dataset, ImageDataset):
        return "the dataset is not one of image files"
    if hparams.get("fourier_mix"):
        return "Fourier mixing may need the pixels"
    if not algorithm.takes_cached_features():
        return f"{type(algorithm).__name__} may need the pixels"
    if cut.shape is None:
        return f"the last blocks of {featurizers[0].name} need more than the output of those before"
    if not build.is_pretrained(hparams):
        return "their weights are random, and differ from run to run"
    if hparams["data_augmentation"] and not hparams["cached_views"]:
        return 'every batch is augmented anew. "cached_views" would keep some views of each image'
    return None


def serve(algorithm: Algorithm, data: RunData, sources: Sequence[int], for_timing: bool) -> MissingFeatures | None:
    """Makes the data's batches hold cached features, and first computes those that are missing.

    With `for_timing` only one batch is computed, and the result says what is left.
    """
    precision = without_autotuning(algorithm, data.hparams, data.device).precision
    blocks = _frozen_blocks(algorithm, data, build.describe(data.hparams), precision)
    domains = data.needed_views(sources)
    missing = None
    with cache_failures_explained():
        store = FeatureStore(blocks)
        store.drop_damaged(domains)
        if not for_timing:
            store.fill(domains)
        elif len(store.missing_keys(domains)):
            started = time.perf_counter()
            seconds_each = store.time_one_batch(domains[sources[0]])
            seconds_spent = time.perf_counter() - started
            keys = store.missing_keys(domains)
            missing = MissingFeatures(blocks.description, keys, store.file.row_bytes, seconds_each, seconds_spent)
        data.read_features(blocks, store.rows(domains, stand_ins=missing is not None))
    return missing


def serve_to_model(algorithm: Algorithm, data: RunData, backbone: str, precision: str) -> None:
    """Makes the data's batches hold the features that a finished run read, and first computes those that are missing.

    Scoring the pixels instead would round in another way, so that a score would depend on what the cache holds.
    """
    blocks, domains = _frozen_blocks(algorithm, data, backbone, precision), data.needed_views(sources=[])
    with cache_failures_explained():
        store = FeatureStore(blocks)
        store.drop_damaged(domains)
        store.fill(domains)
        data.read_features(blocks, store.rows(domains))


def _frozen_blocks(algorithm: Algorithm, data: RunData, backbone: str, precision: str) -> FrozenBlocks:
    featurizer, hparams = optimize.featurizers(algorithm)[0], data.hparams
    cut = featurizer.cut
    assert cut is not None and cut.shape is not None
    modules = [featurizer.network.get_submodule(name) for name in cut.frozen_modules]
    weights = frozen.digest(tensor for module in modules for tensor in frozen.own_tensors(module))
    architecture = getattr(featurizer.network, "saved_config", featurizer.name)
    # How a file is read is in the key of its row. The None keeps the folders of earlier releases in use.
    preprocessing = [hparams["image_size"], hparams["pixel_mean"], hparams["pixel_std"], None]
    # Each model of GPU rounds in its own way.
    arithmetic = precision if data.device.type == "cpu" else f"{precision} on {devices.describe(data.device)}"
    return FrozenBlocks(
        description=f"{backbone}, {cut.frozen_stages} frozen blocks, {hparams['image_size']} px, {arithmetic}",
        identity=[architecture, weights, cut.rest[:1], cut.shape, preprocessing, arithmetic],
        shape=cut.shape,
        dtype=_DTYPES[precision],
        batch_size=_batch_size(featurizer, data.device),
        compute=_FrozenBlocksRunner(featurizer, hparams, precision, data.device),
    )


def _batch_size(featurizer: Featurizer, device: torch.device) -> int:
    """Returns how many images go through the frozen blocks at once, whichever algorithm asks for them."""
    # A CPU repacks the weights for every batch, and a transformer's are large beside its activations.
    images_of_224_px = 64 if device.type == "cuda" else 32 if featurizer.is_transformer else 4
    fitting = images_of_224_px * 224**2 // featurizer.input_shape[-1] ** 2
    return max(4, min(_LARGEST_BATCH, fitting))


class _FrozenBlocksRunner:
    """Runs the frozen blocks on cached pixels. Its first call puts a copy of the network on the device."""

    def __init__(self, featurizer: Featurizer, hparams: Hparams, precision: str, device: torch.device) -> None:
        self._featurizer, self._device = featurizer, device
        self._runner = optimize.BackboneRunner(precision)
        self._preprocessor = augment.Preprocessor(hparams["image_size"], hparams["pixel_mean"], hparams["pixel_std"])

    @functools.cached_property
    def _network(self) -> nn.Module:
        network = frozen.copy_on_write(self._featurizer.network).eval()
        # The cached features must not depend on whether this run's algorithm reads the last block's tokens.
        class_token.shorten_last_block(network)
        # Autocast would cast these weights for every batch, to the same values.
        for module in network.modules():
            if self._runner.half and type(module) in (nn.Linear, nn.Conv2d):
                module.to(self._runner.half)
        return network.to(self._device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    @torch.no_grad()
    def __call__(self, pixels: np.ndarray, draws: np.ndarray | None) -> Tensor:
        assert self._featurizer.cut is not None
        run_blocks = functools.partial(self._featurizer.cut.frozen_output, self._network)
        # Rounding depends on a batch's size, so a short one is filled up. Otherwise an image's features would depend
        # on how many others the cache lacked.
        rows = np.resize(np.arange(len(pixels)), max(len(pixels), _batch_size(self._featurizer, self._device)))
        device_pixels = torch.from_numpy(pixels[rows]).to(self._device)
        device_draws = None if draws is None else torch.from_numpy(draws[rows]).to(self._device)
        with devices.without_tf32():
            images = self._preprocessor.to(self._device)(device_pixels, device_draws)
            return self._runner(run_blocks, images)[: len(pixels)]
