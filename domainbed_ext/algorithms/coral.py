"""Deep CORAL (Sun and Saenko 2016), with DomainBed's penalty."""

import torch
from torch import Tensor
from torch.nn import functional as F

from domainbed_ext.algorithms.base import descend
from domainbed_ext.algorithms.erm import ERM
from domainbed_ext.algorithms.moments import moment_gaps
from domainbed_ext.hparam import Context, Hparam, Space, log_uniform


class CORAL(ERM):
    """Adds to ERM a penalty on the gaps between the domains' feature means and covariances."""

    MIN_BATCH_SIZE = 2
    TAKES_CACHED_FEATURES = True
    SCALES_LOSS = True
    STEP_IS_REPLAYABLE = True

    def step(self, stage: str, x: Tensor, y: Tensor, sizes: list[int]) -> dict[str, Tensor]:
        if self.hparams["freeze_bn"]:
            features = self.featurizer(x).split(sizes)
        else:  # live batch norm sees one domain at a time, as in DomainBed
            features = [self.featurizer(images) for images in x.split(sizes)]
        domains = zip(features, y.split(sizes), strict=True)
        loss = torch.stack([F.cross_entropy(self.classifier(z), labels) for z, labels in domains]).mean()
        gaps = moment_gaps(features)
        penalty = gaps.mean + gaps.covariance
        descend(loss + self.hparams["mmd_gamma"] * penalty, self.optimizer)
        return {"loss": loss.detach(), "penalty": penalty.detach()}

    @classmethod
    def hparam_space(cls, context: Context) -> Space:
        return super().hparam_space(context) | {"mmd_gamma": Hparam(1.0, log_uniform(-1, 1), low=0)}
