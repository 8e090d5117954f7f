"""Our backbones, in the forms in which DomainBed and its forks ask for a featurizer."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from domainbed_ext import networks
from domainbed_ext.algorithms.rivals.miro import compared_stages
from domainbed_ext.errors import UserError
from domainbed_ext.hparam import Hparams


def plain_featurizer(input_shape: Sequence[int], hparams: Hparams, *others: Any, **options: Any) -> networks.Featurizer:
    """Returns our featurizer, and refuses the further arguments that a fork's may take."""
    if others or options:
        raise UserError(
            "The algorithm gives its featurizer more than the input's shape and the hyperparameters, but the "
            "checkout's own networks are not used here. Run it with the checkout's own train."
        )
    return networks.Featurizer(input_shape, hparams)


class StagedFeaturizer(networks.Featurizer):
    """Stands in for MIRO's `URFeaturizer`, which can also return the outputs of its stages."""

    def __init__(
        self, input_shape: Sequence[int], hparams: Hparams, freeze: str | None = None, feat_layers: str = "block"
    ) -> None:
        super().__init__(input_shape, hparams)
        self.returned_stages = compared_stages(self, with_stem=feat_layers.startswith("stem"))
        if not self.returned_stages:
            raise UserError(f"URFeaturizer needs a backbone with stages that train, and {self.name} has none.")
        if freeze not in (None, "all"):
            raise UserError('URFeaturizer freezes all of the backbone or none of it. Use "train_last_blocks".')
        if freeze:
            self.requires_grad_(False)

    def forward(self, x: Tensor, ret_feats: bool = False) -> Any:
        return self.feature_maps(x, self.returned_stages) if ret_feats else super().forward(x)


# What takes the place of each of a checkout's featurizers.
STAND_INS = {"Featurizer": plain_featurizer, "ResNet": plain_featurizer, "URFeaturizer": StagedFeaturizer}
