"""Sharpness-aware gradient matching (Wang, Zhang, Lei and Zhang 2023)."""

import torch
from torch import Tensor
from torch.nn import functional as F

from domainbed_ext import networks
from domainbed_ext.algorithms.erm import ERM
from domainbed_ext.hparam import Context, Hparam, Space, one_of, with_defaults
from domainbed_ext.networks.frozen import preserving_statistics

# The authors' learning rate, weight decay and alpha for a pretrained ResNet on each dataset.
_AUTHORS_SETTINGS = {
    "PACS": (3e-5, 1e-4, 0.001),
    "VLCS": (1e-5, 1e-4, 0.001),
    "OfficeHome": (1e-5, 1e-4, 0.0005),
    "TerraIncognita": (1e-5, 1e-4, 0.001),
    "DomainNet": (3e-5, 1e-6, 0.0005),
}


class SAGM(ERM):
    """Steps along the mean of the gradient g, and of the gradient at the weights moved by (rho / |g| - alpha) g.

    It takes its gradients without `descend`, so it does not run in fp16.
    """

    TAKES_CACHED_FEATURES = True
    STEP_IS_REPLAYABLE = True

    def step(self, stage: str, x: Tensor, y: Tensor, sizes: list[int]) -> dict[str, Tensor]:
        weights = []
        for group in self.optimizer.param_groups:
            weights += [weight for weight in group["params"] if weight.requires_grad]
        loss, gradients = self._loss_and_gradients(x, y, weights)
        with torch.no_grad():
            norm = torch.stack(torch._foreach_norm(gradients)).norm()
            scale = self.hparams["sagm_rho"] / (norm + 1e-12) - self.hparams["sagm_alpha"]
            unperturbed = [weight.clone() for weight in weights]
            torch._foreach_add_(weights, torch._foreach_mul(gradients, scale))
        with preserving_statistics(self.network):
            perturbed_loss, perturbed_gradients = self._loss_and_gradients(x, y, weights)
        with torch.no_grad():
            torch._foreach_copy_(weights, unperturbed)
            # These are the weights' own `grad` tensors, so the optimiser steps along the mean.
            torch._foreach_lerp_(perturbed_gradients, gradients, 0.5)
        self.optimizer.step()
        return {"loss": loss, "perturbed_loss": perturbed_loss}

    def _loss_and_gradients(self, x: Tensor, y: Tensor, weights: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Returns the loss and its gradients, which are also left in the weights for the optimiser."""
        self.optimizer.zero_grad()
        loss = F.cross_entropy(self.network(x), y)
        loss.backward()
        gradients = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in weights]
        return loss.detach(), gradients

    @classmethod
    def hparam_space(cls, context: Context) -> Space:
        space = super().hparam_space(context) | {
            "sagm_rho": Hparam(0.05, one_of(0.01, 0.02, 0.05, 0.1), low=0),
            "sagm_alpha": Hparam(0.001, one_of(0.0005, 0.001), low=0),
        }
        if context.pretrained_resnet:
            lr, decay, alpha = _AUTHORS_SETTINGS.get(context.dataset, _AUTHORS_SETTINGS["PACS"])
            authors = {"lr": lr, "weight_decay": decay, "sagm_alpha": alpha, "resnet_dropout": 0.5}
            space |= with_defaults(networks.SPACE | space, **authors)
        return space
