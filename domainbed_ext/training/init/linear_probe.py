"""Starts the heads from a fit to the frozen features: `"head_init": "linear_probe"` (LP-FT, Kumar et al. 2022)."""

import hashlib
import itertools
import json
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor, nn
from torch.nn import functional as F

from domainbed_ext.algorithms.addons import layers
from domainbed_ext.datasets import ImageDataset, balance
from domainbed_ext.datasets.images import reading
from domainbed_ext.errors import Damaged
from domainbed_ext.networks import frozen
from domainbed_ext.runs.formats import versions
from domainbed_ext.training import evaluator
from domainbed_ext.training.checkpoint import torch_files
from domainbed_ext.training.scorer import Output, Scored, Scorer
from domainbed_ext.training.setup import RunContext
from domainbed_ext.training.trainer import Hook, Trainer
from domainbed_ext.utils.cache_dir import autotuning_dir
from domainbed_ext.utils.progress import progress

_MAX_IMAGES = 50_000
# The weight of the L2 penalty, for features of unit variance.
_PENALTY = 1e-2
_PREPROCESSING = ("image_size", "cache_size", "pixel_mean", "pixel_std", *reading.NAMES)


def fit(features: Tensor, labels: Tensor, classes: int, is_balanced: bool = False) -> tuple[Tensor, Tensor]:
    """Returns the weight and the bias of a penalised logistic regression. If balanced, its classes weigh equally.

    Stored runs depend on its exact output, so no library replaces it.
    """
    mean = features.mean(0)
    scale = features.var(0).mean().sqrt().clamp_min(1e-12)
    standardized = (features - mean) / scale
    weight = features.new_zeros(classes, len(mean)).requires_grad_()
    bias = features.new_zeros(classes).requires_grad_()
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=200, line_search_fn="strong_wolfe")
    class_weights = 1 / labels.bincount(minlength=classes).clamp_min(1).to(features) if is_balanced else None

    def loss() -> Tensor:
        optimizer.zero_grad()
        value = F.cross_entropy(F.linear(standardized, weight, bias), labels, class_weights)
        # The bias is penalised too. Otherwise that of a class without images would fall without end.
        value = value + _PENALTY / 2 * (weight.square().sum() + bias.square().sum())
        value.backward()
        return value

    optimizer.step(loss)
    return weight.detach() / scale, (bias - weight @ mean / scale).detach()


class LinearProbe(Hook):
    """Copies the probe into every linear head before a run's first step."""

    def on_start(self, trainer: Trainer) -> None:
        is_resumed = bool(trainer.records)
        if is_resumed:
            return
        weight, bias = _cached_fit(trainer.context)
        with torch.no_grad():
            for head in layers.linear_heads(trainer.algorithm):
                head.weight.copy_(weight)
                if head.bias is not None:
                    head.bias.copy_(bias)


def _cached_fit(run: RunContext) -> tuple[Tensor, Tensor]:
    """Returns the probe's weight and bias. The first run of a target and trial fits them, and the others read them."""
    (featurizer,) = layers.trained_featurizers(run.algorithm)
    images_per_source = max(1, _MAX_IMAGES // len(run.sources))
    positions = {env: _evenly_spaced(run.data.splits[env].inner, images_per_source) for env in run.sources}
    # On the user's own imbalanced data, a plain fit would never predict the rare classes.
    is_automatic = run.header.hparams["class_balanced"] == "auto"
    is_balanced = is_automatic and balance.is_imbalanced(run.dataset, run.header.args.test_envs)
    file = _cache_file(run, featurizer, positions, is_balanced)
    file.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(file.with_suffix(".lock")):
        with suppress(Damaged):  # a missing file counts as damaged
            return torch_files.load(file, versions.MODEL)["head"]
        scored = _extract_features(run, featurizer, positions)
        head = fit(scored.features, scored.labels, run.dataset.num_classes, is_balanced)
        torch_files.save(file, {"head": head}, versions.MODEL)
        return head


def _cache_file(run: RunContext, featurizer: nn.Module, positions: dict[int, np.ndarray], is_balanced: bool) -> Path:
    """Returns a path that depends on all that the fit does: the network, the images, and how features are computed."""
    args, hparams = run.header.args, run.header.hparams
    network = frozen.digest(featurizer.state_dict().values()), hparams.get("backbone")
    listed_positions = {env: env_positions.tolist() for env, env_positions in positions.items()}
    # Data without files may be drawn from the seed.
    seed = None if isinstance(run.dataset, ImageDataset) else args.seed
    images = args.dataset, run.info.fingerprint, listed_positions, seed, is_balanced
    preprocessing = [hparams.get(name) for name in _PREPROCESSING]
    machine = run.info.device, torch.__version__, torch.get_num_threads()
    arithmetic = run.speed.precision, run.speed.fold_bn, run.info.cached_prefix, evaluator.batch_size(run), machine
    key = hashlib.sha256(json.dumps([network, images, preprocessing, arithmetic]).encode()).hexdigest()
    return autotuning_dir() / f"probe_{key[:24]}.pt"


def _extract_features(run: RunContext, featurizer: nn.Module, positions: dict[int, np.ndarray]) -> Scored:
    size = evaluator.batch_size(run)
    batches = itertools.chain.from_iterable(run.data.evaluation_batches(env, positions[env], size) for env in positions)
    scorer = Scorer([run.algorithm], run.data.device)
    featurizer.eval()
    with progress("Fitting a linear probe", " images", total=sum(map(len, positions.values()))) as bar:
        scored = scorer.score(lambda x: Output(features=featurizer(x)), batches, bar)
    featurizer.train()
    return scored


def _evenly_spaced(positions: np.ndarray, limit: int) -> np.ndarray:
    """Returns up to `limit` of the positions, spread over all of them."""
    count = min(limit, len(positions))
    return positions[np.linspace(0, len(positions) - 1, count).round().astype(int)]
