"""MIRO (Cha, Lee, Park and Chun 2022): mutual-information regularisation, with the pretrained backbone as oracle."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from domainbed_ext import networks
from domainbed_ext.algorithms.base import descend
from domainbed_ext.algorithms.erm import ERM
from domainbed_ext.hparam import Context, Hparam, Hparams, Space, one_of, with_defaults
from domainbed_ext.networks.backbones import build

# The authors' learning rate, dropout, weight decay and lambda for a pretrained ResNet on each dataset.
_AUTHORS_SETTINGS = {
    "PACS": (3e-5, 0.0, 0.0, 0.01),
    "VLCS": (1e-5, 0.5, 1e-6, 0.01),
    "OfficeHome": (3e-5, 0.1, 1e-6, 0.1),
    "TerraIncognita": (3e-5, 0.0, 1e-4, 0.1),
    "DomainNet": (3e-5, 0.1, 0.0, 0.1),
}
_FIRST_VARIANCE, _LEAST_VARIANCE = 0.1, 1e-5


class Gaussian(nn.Module):
    """Models a stage of the oracle as the featurizer's own output plus noise, with a learnt variance per channel."""

    def __init__(self, example: Tensor) -> None:
        super().__init__()
        shape = (example.shape[1], 1, 1) if example.ndim == 4 else (example.shape[-1],)
        self.raw_variance = nn.Parameter(torch.full(shape, math.log(math.expm1(_FIRST_VARIANCE - _LEAST_VARIANCE))))

    def forward(self, maps: Tensor, oracle_maps: Tensor) -> Tensor:
        """Returns the mean negative log-likelihood of the oracle's values, without its constant."""
        variance = F.softplus(self.raw_variance) + _LEAST_VARIANCE
        return (((maps - oracle_maps).square() / variance).mean() + variance.log().mean()) / 2


def compared_stages(featurizer: networks.Featurizer, with_stem: bool = True) -> list[str]:
    """Returns the stem, and the stage that ends each quarter of the backbone. Frozen ones are left out."""
    stages, trained = featurizer.stage_names(), featurizer.trained_stage_names()
    quarter_ends = {math.ceil(len(stages) * quarter / 4) for quarter in (1, 2, 3, 4)}
    compared = [stage for number, stage in enumerate(stages, 1) if number in quarter_ends and stage in trained]
    stem = featurizer.stem_name()
    return [stem, *compared] if with_stem and stem and featurizer.cut is None else compared


class MIRO(ERM):
    """Adds to ERM a penalty that keeps the backbone's feature maps informative about those that it had at the start."""

    TAKES_CACHED_FEATURES = True
    SCALES_LOSS = True
    PREDICT_IS_PURE = True
    STEP_IS_REPLAYABLE = True

    def __init__(self, input_shape: Sequence[int], num_classes: int, num_domains: int, hparams: Hparams) -> None:
        super().__init__(input_shape, num_classes, num_domains, hparams)
        self.oracle = self.featurizer.frozen_copy()
        self.stages = compared_stages(self.featurizer)
        _, examples = self.oracle.feature_maps(torch.zeros(1, *input_shape), self.stages)
        self.gaussians = nn.ModuleList(map(Gaussian, examples))
        variance_lr = self.hparams["lr"] * self.hparams["miro_lr_factor"]
        self.optimizer = self.make_optimizer(
            [{"params": self.network.parameters()}, {"params": self.gaussians.parameters(), "lr": variance_lr}]
        )

    def step(self, stage: str, x: Tensor, y: Tensor, sizes: list[int]) -> dict[str, Tensor]:
        features, maps = self.featurizer.feature_maps(x, self.stages)
        _, oracle_maps = self.oracle.feature_maps(x, self.stages)
        stages = zip(self.gaussians, maps, oracle_maps, strict=True)
        penalty = torch.stack([gaussian(ours, oracles) for gaussian, ours, oracles in stages]).sum()
        loss = F.cross_entropy(self.classifier(features), y)
        descend(loss + self.hparams["miro_lambda"] * penalty, self.optimizer)
        return {"loss": loss.detach(), "penalty": penalty.detach()}

    @classmethod
    def why_unsuited(cls, hparams: Hparams, has_parent: bool = False) -> str | None:
        if not (has_parent or build.is_pretrained(hparams)):
            return (
                f"{cls.__name__} needs a pretrained backbone, and {hparams['backbone']} starts from random weights "
                'here. Name a pretrained "backbone", or a file of "weights".'
            )
        if hparams["train_last_blocks"] == 0:
            return f'{cls.__name__} acts on the blocks that train, and none does. Set "train_last_blocks" to 1 or more.'
        return None

    @classmethod
    def hparam_space(cls, context: Context) -> Space:
        space = super().hparam_space(context) | {
            "miro_lambda": Hparam(0.1, one_of(0.001, 0.01, 0.1, 1.0), low=0),
            "miro_lr_factor": Hparam(10.0, low=0),
        }
        if context.pretrained_resnet and context.dataset in _AUTHORS_SETTINGS:
            lr, dropout, decay, weight = _AUTHORS_SETTINGS[context.dataset]
            authors = {"lr": lr, "resnet_dropout": dropout, "weight_decay": decay, "miro_lambda": weight}
            space |= with_defaults(networks.SPACE | space, **authors)
        return space
