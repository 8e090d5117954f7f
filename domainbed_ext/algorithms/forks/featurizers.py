"""Our backbones, in the forms in which DomainBed and its forks ask for a featurizer."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from domainbed_ext import networks
from domainbed_ext.errors import UserError
from domainbed_ext.hparam import Hparams

# MIRO compares the outputs of this many stages, however many blocks the backbone has.
_COMPARED_STAGES = 4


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
        stages = self.stage_names()
        if not stages:
            raise UserError(f"URFeaturizer needs a backbone with stages, and {self.name} has none.")
        if freeze not in (None, "all"):
            raise UserError('URFeaturizer freezes all of the backbone or none of it. Use "train_last_blocks".')
        if freeze:
            self.requires_grad_(False)
        stride = max(len(stages) // _COMPARED_STAGES, 1)
        self.returned_stages = stages[stride - 1 :: stride]
        if feat_layers.startswith("stem") and hasattr(self.network, "maxpool"):
            self.returned_stages.insert(0, "maxpool")

    def forward(self, x: Tensor, ret_feats: bool = False) -> Any:
        if not ret_feats:
            return super().forward(x)
        outputs: list[Tensor] = []
        with ExitStack() as hooks:
            for name in self.returned_stages:
                stage = self.network.get_submodule(name)
                hooks.enter_context(stage.register_forward_hook(lambda _, __, output: outputs.append(output)))
            features = super().forward(x)
        return features, [output.to(features.dtype) for output in outputs]


# What takes the place of each of a checkout's featurizers.
STAND_INS = {"Featurizer": plain_featurizer, "ResNet": plain_featurizer, "URFeaturizer": StagedFeaturizer}
