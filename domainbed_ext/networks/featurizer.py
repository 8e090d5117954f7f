"""Images to features, and features to class scores."""

from collections.abc import Callable, Sequence
from typing import Self

import torch
from torch import Tensor, nn

from domainbed_ext import hparam
from domainbed_ext.errors import UserError, raise_if_out_of_memory
from domainbed_ext.hparam import Hparam, Hparams, Needs, Space
from domainbed_ext.networks import backbones

_FROM_TIMM = Needs("a timm backbone", lambda hparams: hparams["backbone"] not in backbones.SMALL_NETWORKS)
SPACE: Space = {
    "backbone": Hparam("auto"),
    "weights": Hparam(None, kind=str),
    "resnet18": Hparam(False),
    "resnet50_augmix": Hparam(False),
    "freeze_bn": Hparam(True, needs=_FROM_TIMM),
    "resnet_dropout": Hparam(0.0, hparam.one_of(0.0, 0.1, 0.5), low=0, high=0.99, needs=_FROM_TIMM),
    "nonlinear_classifier": Hparam(False),
}


class Featurizer(nn.Module):
    """A backbone without its classifier. Features leave it in full precision."""

    TRANSIENT = ("runner",)

    def __init__(self, input_shape: Sequence[int], hparams: Hparams) -> None:
        super().__init__()
        hparams = hparam.defaults(SPACE) | hparams
        self.input_shape = tuple(input_shape)
        self.name = backbones.full_name(hparams, input_shape[-1])
        self.network = backbones.build(input_shape, hparams)
        self.freeze_bn = hparams["freeze_bn"]
        # As in DomainBed, the small networks have no dropout.
        self.dropout = nn.Dropout(0.0 if self.name in backbones.SMALL_NETWORKS else hparams["resnet_dropout"])
        self.activation: nn.Module = nn.Identity()  # DomainBed's URM replaces it
        # training/tuning.py sets this to run the network in a faster way.
        self.runner: Callable[[nn.Module, Tensor], Tensor] | None = None
        self.n_outputs = self.probe().shape[1]

    def forward(self, x: Tensor) -> Tensor:
        features = self.network(x) if self.runner is None else self.runner(self.network, x)
        return self.activation(self.dropout(features))

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if mode and self.freeze_bn:
            for module in self.network.modules():
                if isinstance(module, nn.BatchNorm2d):
                    module.eval()
        return self

    def stage_names(self) -> list[str]:
        """The network's submodules that each end a stage, in order."""
        if hasattr(self.network, "STAGES"):
            return list(self.network.STAGES)  # type: ignore[arg-type]
        # timm lists a ResNet's stem before layer1.
        listed = [stage["module"] for stage in getattr(self.network, "feature_info", [])]
        return [name for name in listed if name and name != "act1" and not name.startswith("stem")]

    def probe(self) -> Tensor:
        """One blank image through the network, which changes nothing in it."""
        training = self.training
        try:
            with torch.no_grad():
                return self.eval().network(torch.zeros(1, *self.input_shape))
        except (RuntimeError, AssertionError) as error:
            raise_if_out_of_memory(error)
            raise UserError(f"{self.name} cannot take images of shape {self.input_shape}: {error}") from None
        finally:
            self.train(training)


def Classifier(in_features: int, out_features: int, is_nonlinear: bool = False) -> nn.Module:
    if not is_nonlinear:
        return nn.Linear(in_features, out_features)
    half, quarter = in_features // 2, in_features // 4
    return nn.Sequential(
        nn.Linear(in_features, half),
        nn.ReLU(),
        nn.Linear(half, quarter),
        nn.ReLU(),
        nn.Linear(quarter, out_features),
    )
