"""Empirical risk minimization."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional as F

from domainbed_ext import networks
from domainbed_ext.algorithms.base import BatchedAlgorithm, descend
from domainbed_ext.hparam import Hparams


class ERM(BatchedAlgorithm):
    """Minimises the cross-entropy on the pooled source domains. It is the usual base class of a new method.

    It takes `Algorithm`'s arguments, and has `featurizer`, `classifier`, `network` (the two in turn) and `optimizer`.

    Examples:
        >>> import torch
        >>> algorithm = ERM((3, 32, 32), 10, 3, {"backbone": "convnet"})
        >>> algorithm.predict(torch.rand(5, 3, 32, 32)).shape
        torch.Size([5, 10])
    """

    TAKES_CACHED_FEATURES = True
    SCALES_LOSS = True
    PREDICT_IS_PURE = True
    STEP_IS_REPLAYABLE = True

    def __init__(self, input_shape: Sequence[int], num_classes: int, num_domains: int, hparams: Hparams) -> None:
        super().__init__(input_shape, num_classes, num_domains, hparams)
        self.featurizer = networks.Featurizer(input_shape, self.hparams)
        self.classifier = networks.Classifier(
            self.featurizer.n_outputs, num_classes, self.hparams["nonlinear_classifier"]
        )
        self.network = nn.Sequential(self.featurizer, self.classifier)
        self.optimizer = self.make_optimizer(self.network.parameters())

    def step(self, stage: str, x: Tensor, y: Tensor, sizes: list[int]) -> dict[str, Tensor]:
        loss = F.cross_entropy(self.network(x), y)
        descend(loss, self.optimizer)
        return {"loss": loss.detach()}
