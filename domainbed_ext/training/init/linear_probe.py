"""`"head_init": "linear_probe"`: heads start from a fit to the frozen features (LP-FT, Kumar et al. 2022)."""

import hashlib
import json
from contextlib import suppress

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor
from torch.nn import functional as F

from domainbed_ext.algorithms.addons import catalog
from domainbed_ext.errors import Damaged
from domainbed_ext.networks import frozen
from domainbed_ext.runs import versions
from domainbed_ext.training import evaluator, saved_files
from domainbed_ext.training.checkpoint.snapshot import Snapshot
from domainbed_ext.training.setup import RunContext
from domainbed_ext.training.trainer import Hook, Trainer
from domainbed_ext.utils.cache_dir import verdicts_dir
from domainbed_ext.utils.progress import progress

_MOST_IMAGES = 50_000
# On the squared weights, for features of unit variance.
_PENALTY = 1e-2


def fit(features: Tensor, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """The weight and the bias of a penalised logistic regression."""
    mean, scale = features.mean(0), features.var(0).mean().sqrt().clamp_min(1e-12)
    standard = (features - mean) / scale
    weight, bias = (features.new_zeros(classes, *shape).requires_grad_() for shape in ([len(mean)], []))
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=200, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        # The bias is penalised too, or that of a class without images would fall without end.
        value = F.cross_entropy(F.linear(standard, weight, bias), labels)
        value = value + _PENALTY / 2 * (weight.square().sum() + bias.square().sum())
        value.backward()
        return value

    optimizer.step(loss)
    return weight.detach() / scale, (bias - weight @ mean / scale).detach()


class LinearProbe(Hook):
    def on_start(self, trainer: Trainer) -> None:
        if trainer.records:
            return
        weight, bias = _shared_fit(trainer.parts)
        with torch.no_grad():
            for head in catalog.linear_heads(trainer.algorithm):
                head.weight.copy_(weight)
                if head.bias is not None:
                    head.bias.copy_(bias)


def _shared_fit(parts: RunContext) -> tuple[Tensor, Tensor]:
    """The first run of a target and trial fits it, and the others read it from the cache."""
    (featurizer,) = catalog.trained_featurizers(parts.algorithm)
    share = max(1, _MOST_IMAGES // len(parts.sources))
    positions = {env: _spread(parts.data.splits[env].inner, share) for env in parts.sources}
    preprocessing = [
        parts.header.hparams.get(name) for name in ("image_size", "pixel_mean", "pixel_std", "pixel_range")
    ]
    images = parts.header.args.dataset, parts.info.fingerprint, {env: own.tolist() for env, own in positions.items()}
    described = frozen.digest(featurizer.state_dict().values()), preprocessing, images
    file = verdicts_dir() / f"probe_{hashlib.sha256(json.dumps(described).encode()).hexdigest()[:24]}.pt"
    file.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(file.with_suffix(".lock")):
        with suppress(Damaged):
            return saved_files.load(file, versions.MODEL)["head"]
        snapshot, size = Snapshot(parts.algorithm, parts.data.device), evaluator.batch_size(parts)
        batches = (batch for env, own in positions.items() for batch in parts.data.evaluation_batches(env, own, size))
        with progress("Fitting a linear probe", " images", total=sum(map(len, positions.values()))) as bar:
            head = fit(*evaluator.gather(featurizer.eval(), batches, bar), parts.dataset.num_classes)
        snapshot.restore()
        featurizer.train()
        saved_files.save(file, {"head": head}, versions.MODEL)
        return head


def _spread(positions: np.ndarray, most: int) -> np.ndarray:
    return positions[np.linspace(0, len(positions) - 1, min(most, len(positions))).round().astype(int)]
