"""Constrained Maximum Cross-Domain Likelihood (Lin, Tang, Wang and Zhang), Algorithm 1."""

import copy
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from domainbed_ext import networks
from domainbed_ext.algorithms import cmcl_losses as losses
from domainbed_ext.algorithms.base import descend, papers_space, uses_sgd
from domainbed_ext.algorithms.erm import ERM
from domainbed_ext.algorithms.moments import moment_gaps
from domainbed_ext.hparam import Context, Hparam, Hparams, Space, log_uniform
from domainbed_ext.utils import limits

# Outer loops, and steps of stages B and C, in the paper.
_SCHEDULES = {
    "DigitsDG": (4000, 8, 6),
    "PACS": (800, 8, 6),
    "OfficeHome": (1200, 6, 2),
    "miniDomainNet": (2000, 6, 2),
}


class CMCL(ERM):
    """Cycles through three stages, one minibatch per step. `classifier` is the global head."""

    MIN_SOURCES = 2
    TAKES_CACHED_FEATURES = SCALES_LOSS = PREDICT_IS_PURE = STEP_IS_REPLAYABLE = True

    @classmethod
    def hparam_space(cls, context: Context) -> Space:
        # Elsewhere: PACS's cycle, for as many feature steps as ERM takes.
        elsewhere = math.ceil(context.n_steps / 7), 8, 6
        n_outer, n_b, n_c = _SCHEDULES.get(context.dataset if context.as_in_papers else "", elsewhere)
        mean_exponent = -3 if context.small else 1
        space = super().hparam_space(context) | papers_space(context, lr=1e-4)
        if context.dataset == "DigitsDG" and context.small:
            space["optimizer"] = Hparam("sgd", choices=space["optimizer"].choices)
            space["lr"] = Hparam(0.05, log_uniform(-2.3, -1.1), low=0)
        return space | {
            "n_outer": Hparam(n_outer, low=1, high=limits.STEPS),
            "n_a": Hparam(1, low=1, high=limits.STAGE_STEPS),
            "n_b": Hparam(n_b, low=0, high=limits.STAGE_STEPS),
            "n_c": Hparam(n_c, low=0, high=limits.STAGE_STEPS),
            "lambda_mean": _lambda(mean_exponent),
            "lambda_cov": _lambda(mean_exponent + 1),
            "head_lr": Hparam(1e-5, low=0),
            "head_lr_follows_lr": Hparam(context.trains != "all"),
            "head_weight_decay": Hparam(5e-4, low=0),
            "ce_reduction": Hparam("auto", choices=("auto", "sum", "mean")),
            "divide_moment_loss": Hparam(True),
            "mean_classifier": Hparam(True),
            "variant": Hparam("cmcl", choices=("cmcl", "kl", "e2e_kl")),
        }

    @classmethod
    def default_steps(cls, context: Context, hparams: Hparams) -> int:
        return hparams["n_outer"] * len(_cycle(hparams))

    @classmethod
    def gradient_steps(cls, steps: int, hparams: Hparams) -> int:
        cycle = _cycle(hparams)
        whole, rest = divmod(steps, len(cycle))
        return steps - whole * cycle.count("B") - cycle[:rest].count("B")

    @classmethod
    def implied_by(cls, given: Hparams) -> Hparams:
        return {"head_lr_follows_lr": False} if "head_lr" in given else {}

    def __init__(self, input_shape: Sequence[int], num_classes: int, num_domains: int, hparams: Hparams) -> None:
        super().__init__(input_shape, num_classes, num_domains, hparams)
        # The mean of hidden layers is a classifier only if they start alike.
        self.domain_heads = nn.ModuleList(
            copy.deepcopy(self.classifier)
            if self.hparams["nonlinear_classifier"]
            else networks.Classifier(self.featurizer.n_outputs, num_classes)
            for _ in range(num_domains)
        )
        self.head_optimizer = torch.optim.AdamW(
            self.domain_heads.parameters(),
            self.hparams["lr" if self.hparams["head_lr_follows_lr"] else "head_lr"],
            weight_decay=self.hparams["head_weight_decay"],
        )
        reduction = self.hparams["ce_reduction"]
        self.averages_terms = reduction == "mean" or (reduction == "auto" and uses_sgd(self.hparams))
        self.cycle = _cycle(self.hparams)
        self.place_in_cycle = 0

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.place_in_cycle)

    def set_extra_state(self, state: Tensor) -> None:
        self.place_in_cycle = int(state)

    def next_stage(self) -> str:
        stage = self.cycle[self.place_in_cycle]
        self.place_in_cycle = (self.place_in_cycle + 1) % len(self.cycle)
        return stage

    def step(self, stage: str, x: Tensor, y: Tensor, sizes: list[int]) -> dict[str, Tensor]:
        features = self._frozen_features(x) if stage == "B" else self.featurizer(x)
        mean_gap, covariance_gap = moment_gaps(features.split(sizes))
        loss = self._likelihood_loss(stage, features, y, sizes) / self._divisor(stage)
        if stage == "B":
            descend(loss, self.head_optimizer)
            if self.hparams["mean_classifier"]:
                self._set_global_head_to_mean()
        elif stage == "C":
            descend(loss, self.optimizer)
        else:  # Eq. 16 and 19
            divisor = self._divisor(stage) if self.hparams["divide_moment_loss"] else 1
            lambda_mean, lambda_cov = self.hparams["lambda_mean"] / divisor, self.hparams["lambda_cov"] / divisor
            loss = loss + lambda_mean * mean_gap + lambda_cov * covariance_gap
            descend(loss, self.optimizer, self.head_optimizer)
        return {"loss": loss.detach(), "mean_gap": mean_gap.detach(), "cov_gap": covariance_gap.detach()}

    def _likelihood_loss(self, stage: str, features: Tensor, y: Tensor, sizes: list[int]) -> Tensor:
        domain_logits = torch.stack([head(features) for head in self.domain_heads])
        if stage == "A":
            return losses.all_heads_loss(domain_logits, self.classifier(features), y)
        if stage == "B":
            return losses.own_domain_loss(domain_logits, y, sizes)
        by_variant = {"cmcl": losses.cross_domain_loss, "kl": losses.kl_loss, "e2e_kl": losses.end_to_end_loss}
        return by_variant[self.hparams["variant"]](domain_logits, self.classifier(features), y, sizes)

    def _divisor(self, stage: str) -> int:
        """Returns what the stage's loss is divided by: the number of its cross-entropy terms, or 1 for their sum."""
        n = len(self.domain_heads)
        return {"A": n + 1, "B": n}.get(stage, n * n) if self.averages_terms else 1

    @torch.no_grad()
    def _frozen_features(self, x: Tensor) -> Tensor:
        """Without dropout or batch-norm updates: stage B works in a fixed representation space."""
        features = self.featurizer.eval()(x)
        self.featurizer.train(self.training)
        return features

    @torch.no_grad()
    def _set_global_head_to_mean(self) -> None:
        """Eq. 21."""
        heads = [head.parameters() for head in self.domain_heads]
        for target, *sources in zip(self.classifier.parameters(), *heads, strict=True):
            target.copy_(torch.stack(sources).mean(0))


def _lambda(exponent: int) -> Hparam:
    return Hparam(10.0**exponent, log_uniform(exponent - 1, exponent + 1), low=0)


def _cycle(hparams: Hparams) -> str:
    """One letter per step of an outer loop. E2E-KL has one kind of step, as many as move the features."""
    if hparams["variant"] == "e2e_kl":
        return "E" * (hparams["n_a"] + hparams["n_c"])
    return "A" * hparams["n_a"] + "B" * hparams["n_b"] + "C" * hparams["n_c"]
