"""Empirical risk minimization."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional as F

from domainbed_ext import networks
from domainbed_ext.algorithms.base import BatchedAlgorithm, descend
from domainbed_ext.hparam import Hparams


class ERM(BatchedAlgorithm):
    """Cross-entropy on the pooled source domains."""

    def __init__(self, input_shape: Sequence[int], num_classes: int, num_domains: int, hparams: Hparams) -> None:
        super().__init__(input_shape, num_classes, num_domains, hparams)
        self.featurizer = networks.Featurizer(input_shape, self.hparams)
        self.classifier = networks.Classifier(
            self.featurizer.n_outputs, num_classes, self.hparams["nonlinear_classifier"]
        )
        self.network = nn.Sequential(self.featurizer, self.classifier)
        self.optimizer = self.make_optimizer(self.network.parameters())
        self.start_averaging()

    def step(self, stage: str, x: Tensor, y: Tensor, sizes: list[int]) -> dict[str, Tensor]:
        loss = F.cross_entropy(self.network(x), y)
        descend(loss, self.optimizer)
        self.update_average()
        return {"loss": loss.detach()}
