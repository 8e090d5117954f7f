"""FACT (Xu, Zhang, Zhang, Wang and Tian 2021): Fourier amplitude mixing, and consistency with a mean teacher."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from domainbed_ext import networks
from domainbed_ext.algorithms.base import descend
from domainbed_ext.algorithms.erm import ERM
from domainbed_ext.hparam import Context, Hparam, Hparams, Space, log_uniform, one_of, with_defaults
from domainbed_ext.networks.averaging import WeightAverage
from domainbed_ext.networks.styles.fourier import FourierMix


class Teacher(WeightAverage):
    """Holds the mean of all the student's states, until an exponential average with `momentum` forgets faster."""

    def __init__(self, student: nn.Module, momentum: float) -> None:
        super().__init__(student, 1 - momentum, warmup=True)

    def rate_after(self, updates: Tensor) -> Tensor:
        return (1 / (updates + 2)).clamp_min(self.rate)


def consistency_loss(student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """Returns the divergence of the student's scores from the teacher's scores for the other view of each image.

    Both hold the scores of B original images, followed by those of their B mixed copies.
    """
    targets = (teacher / temperature).log_softmax(1).roll(len(teacher) // 2, 0)
    return 2 * F.kl_div((student / temperature).log_softmax(1), targets, reduction="batchmean", log_target=True)


def ramp(steps_taken: Tensor, length: float) -> Tensor:
    """Returns a weight that rises from exp(-5) to 1 over `length` steps."""
    if length == 0:
        return torch.ones_like(steps_taken)
    return torch.exp(-5 * (1 - (steps_taken / length).clamp_max(1)) ** 2)


class FACT(ERM):
    """Trains on each image and on a copy with mixed amplitudes, and keeps the two consistent through a teacher.

    The student predicts. The defaults are the authors' for PACS, and their optimiser is used on a pretrained ResNet.
    """

    SCALES_LOSS = True
    PREDICT_IS_PURE = True
    STEP_IS_REPLAYABLE = True

    def __init__(self, input_shape: Sequence[int], num_classes: int, num_domains: int, hparams: Hparams) -> None:
        super().__init__(input_shape, num_classes, num_domains, hparams)
        self.mix = FourierMix(self.hparams["fact_mix"], self.hparams.get("pixel_mean"), self.hparams.get("pixel_std"))
        self.teacher = Teacher(self.network, self.hparams["fact_momentum"])

    def step(self, stage: str, x: Tensor, y: Tensor, sizes: list[int]) -> dict[str, Tensor]:
        both_views = torch.cat([x, self.mix(x)])
        scores = self.network(both_views)
        consistency = consistency_loss(scores, self.teacher(both_views), self.hparams["fact_temperature"])
        weight = ramp(self.teacher.updates.to(scores.dtype), self.hparams["fact_ramp"] * self.run_length)
        loss = F.cross_entropy(scores, y.repeat(2)) + self.hparams["fact_weight"] * weight * consistency
        descend(loss, self.optimizer)
        self.teacher.follow(self.network)
        return {"loss": loss.detach(), "consistency": consistency.detach()}

    @classmethod
    def hparam_space(cls, context: Context) -> Space:
        space = super().hparam_space(context)
        if context.pretrained_resnet:
            authors = {"optimizer": "nesterov", "weight_decay": 5e-4, "lr_schedule": "step", "freeze_bn": False}
            space |= with_defaults(networks.SPACE | space, **authors)
            space["lr"] = Hparam(1e-3, log_uniform(-3.5, -2.5), low=0)
        return space | {
            "fact_mix": Hparam(1.0, one_of(0.2, 0.5, 1.0), low=0, high=1),
            "fact_weight": Hparam(2.0, log_uniform(0, 2), low=0),
            "fact_ramp": Hparam(0.1, low=0, high=1),
            "fact_temperature": Hparam(10.0, low=0.01),
            "fact_momentum": Hparam(0.9995, low=0, high=1),
        }
