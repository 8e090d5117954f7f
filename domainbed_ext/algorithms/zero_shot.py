"""Zero-shot classification with an image-text model (Radford et al. 2021)."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor, nn

from domainbed_ext import networks
from domainbed_ext.algorithms.addons import catalog
from domainbed_ext.algorithms.base import BatchedAlgorithm
from domainbed_ext.hparam import Context, Hparam, Hparams, Space
from domainbed_ext.utils import limits

# A sweep gives its rows shared settings of training. Whatever they are, this model is the same.
_FIXED = {
    "head_init": "text",
    "train_last_blocks": 0,
    "lora_rank": 0,
    "nonlinear_classifier": False,
    "resnet_dropout": 0.0,
    "data_augmentation": False,
    "cached_views": 0,
}


class ZeroShot(BatchedAlgorithm):
    """Trains nothing. Its head is the text tower's embedding of the class names, each put into the `prompt`."""

    TAKES_CACHED_FEATURES = True
    SCALES_LOSS = True
    PREDICT_IS_PURE = True

    def __init__(self, input_shape: Sequence[int], num_classes: int, num_domains: int, hparams: Hparams) -> None:
        super().__init__(input_shape, num_classes, num_domains, hparams)
        self.featurizer = networks.Featurizer(input_shape, self.hparams)
        # As for any algorithm, `head_init` fills this once the constructor has returned.
        self.classifier = networks.Classifier(self.featurizer.n_outputs, num_classes).requires_grad_(False)
        self.network = nn.Sequential(self.featurizer, self.classifier)

    def step(self, stage: str, x: Tensor, y: Tensor, sizes: list[int]) -> dict[str, Tensor]:
        return {}

    @classmethod
    def whole_space(cls, context: Context) -> Space:
        return cls.hparam_space(context)

    @classmethod
    def hparam_space(cls, context: Context) -> Space:
        return {
            "head_init": replace(catalog.space(context)["head_init"], default="text", brings=None),
            "prompt": catalog.PROMPT,
            "batch_size": Hparam(32, low=1, high=limits.BATCH_SIZE),
            "resnet_dropout": replace(networks.SPACE["resnet_dropout"], draw=None),
        }

    @classmethod
    def settled(cls, hparams: Hparams, space: Space) -> Hparams:
        return _FIXED

    @classmethod
    def default_steps(cls, context: Context, hparams: Hparams) -> int:
        return 1

    @classmethod
    def gradient_steps(cls, steps: int, hparams: Hparams) -> int:
        return 0
