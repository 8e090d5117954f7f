"""Constrained Maximum Cross-Domain Likelihood (Lin, Tang, Wang and Zhang). The class follows its Algorithm 1."""

import copy
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from domainbed_ext import networks
from domainbed_ext.algorithms import cmcl_losses
from domainbed_ext.algorithms.base import descend, papers_space, uses_sgd
from domainbed_ext.algorithms.erm import ERM
from domainbed_ext.algorithms.moments import MomentGaps, moment_gaps
from domainbed_ext.hparam import Context, Hparam, Hparams, Space, log_uniform, with_defaults
from domainbed_ext.utils import limits


class CMCL(ERM):
    """Learns features on which the classifiers of all source domains agree.

    The online model is a `featurizer`, one of `domain_heads` for each of the N sources, and the global head,
    `classifier`. Training cycles through `n_a` steps of stage A, `n_b` of stage B and `n_c` of stage C, and each step
    takes one minibatch. What predicts is `average`, the paper's target model: a moving average of the featurizer and
    the global head (Eq. 23).
    """

    MIN_SOURCES = 2
    TAKES_CACHED_FEATURES = True
    SCALES_LOSS = True
    PREDICT_IS_PURE = True
    STEP_IS_REPLAYABLE = True

    def __init__(self, input_shape: Sequence[int], num_classes: int, num_domains: int, hparams: Hparams) -> None:
        # ERM makes the featurizer, the global head, and `optimizer` for these two.
        super().__init__(input_shape, num_classes, num_domains, hparams)
        self.domain_heads = nn.ModuleList(self._make_domain_head(num_classes) for _ in range(num_domains))
        head_lr = self.hparams["lr"] if self.hparams["head_lr_follows_lr"] else self.hparams["head_lr"]
        self.head_optimizer = torch.optim.AdamW(
            self.domain_heads.parameters(), head_lr, weight_decay=self.hparams["head_weight_decay"]
        )
        reduction = self.hparams["ce_reduction"]
        self.averages_terms = uses_sgd(self.hparams) if reduction == "auto" else reduction == "mean"
        self.cycle = _cycle(self.hparams)  # such as "ABBBBBBBBCCCCCC"
        self.place_in_cycle = 0

    # Algorithm 1

    def next_stage(self) -> str:
        stage = self.cycle[self.place_in_cycle]
        self.place_in_cycle = (self.place_in_cycle + 1) % len(self.cycle)
        return stage

    def step(self, stage: str, x: Tensor, y: Tensor, sizes: list[int]) -> dict[str, Tensor]:
        stages = {"A": self.stage_a, "B": self.stage_b, "C": self.stage_c, "E": self.end_to_end_stage}
        loss, gaps = stages[stage](x, y, sizes)
        return {"loss": loss.detach(), "mean_gap": gaps.mean.detach(), "cov_gap": gaps.covariance.detach()}

    def stage_a(self, x: Tensor, y: Tensor, sizes: list[int]) -> tuple[Tensor, MomentGaps]:
        """Trains the featurizer and every head on all images, and matches the domains' feature moments (Eq. 19)."""
        features = self.featurizer(x)
        gaps = moment_gaps(features.split(sizes))  # Eq. 14 and 15
        likelihood = cmcl_losses.all_heads_loss(self._domain_logits(features), self.classifier(features), y)  # Eq. 18
        divisor = self._divisor(terms=len(sizes) + 1)
        loss = self._add_moment_loss(likelihood / divisor, gaps, divisor)  # Eq. 16
        descend(loss, self.optimizer, self.head_optimizer)
        return loss, gaps

    def stage_b(self, x: Tensor, y: Tensor, sizes: list[int]) -> tuple[Tensor, MomentGaps]:
        """Fits each domain head to its own domain on frozen features, and sets the global head to their mean."""
        features = self._frozen_features(x)
        gaps = moment_gaps(features.split(sizes))  # only for the records
        likelihood = cmcl_losses.own_domain_loss(self._domain_logits(features), y, sizes)  # Eq. 20
        loss = likelihood / self._divisor(terms=len(sizes))
        descend(loss, self.head_optimizer)
        if self.hparams["mean_classifier"]:
            self._set_global_head_to_mean()  # Eq. 21
        return loss, gaps

    def stage_c(self, x: Tensor, y: Tensor, sizes: list[int]) -> tuple[Tensor, MomentGaps]:
        """Moves the features and the global head, so that each frozen domain head is right on the other domains."""
        features = self.featurizer(x)
        gaps = moment_gaps(features.split(sizes))  # only for the records
        domain_logits, global_logits = self._domain_logits(features), self.classifier(features)
        if self.hparams["variant"] == "kl":  # the ablation CMCL-KL
            likelihood = cmcl_losses.kl_loss(domain_logits, global_logits, y, sizes)  # Eq. 4
        else:
            likelihood = cmcl_losses.cross_domain_loss(domain_logits, global_logits, y, sizes)  # Eq. 22
        loss = likelihood / self._divisor(terms=len(sizes) ** 2)
        descend(loss, self.optimizer)
        return loss, gaps

    def moves_average(self, stage: str) -> bool:
        """Says that the moving average (Eq. 23) follows the online model after each step of stages A and C."""
        return stage != "B"

    def end_to_end_stage(self, x: Tensor, y: Tensor, sizes: list[int]) -> tuple[Tensor, MomentGaps]:
        """Takes a step of the ablation E2E-KL, which trains everything at once in place of the three stages."""
        features = self.featurizer(x)
        gaps = moment_gaps(features.split(sizes))
        domain_logits, global_logits = self._domain_logits(features), self.classifier(features)
        likelihood = cmcl_losses.end_to_end_loss(domain_logits, global_logits, y, sizes)  # Eq. 6
        divisor = self._divisor(terms=len(sizes) ** 2)
        loss = self._add_moment_loss(likelihood / divisor, gaps, divisor)  # Eq. 16
        descend(loss, self.optimizer, self.head_optimizer)
        return loss, gaps

    # The parts of a stage

    def _domain_logits(self, features: Tensor) -> Tensor:
        """Returns the scores of every domain head on every image, of shape (N, images, classes)."""
        return torch.stack([head(features) for head in self.domain_heads])

    def _divisor(self, terms: int) -> int:
        """Returns what a stage's loss is divided by: the number of its cross-entropy terms, or 1 to keep their sum.

        The paper prints the sum. Under SGD that multiplies the step by the number of terms, and training collapses.
        """
        return terms if self.averages_terms else 1

    def _add_moment_loss(self, loss: Tensor, gaps: MomentGaps, divisor: int) -> Tensor:
        """Adds Eq. 16, divided like the likelihood so that the lambdas keep their weight against it."""
        if not self.hparams["divide_moment_loss"]:
            divisor = 1
        lambda_mean = self.hparams["lambda_mean"] / divisor
        lambda_cov = self.hparams["lambda_cov"] / divisor
        return loss + lambda_mean * gaps.mean + lambda_cov * gaps.covariance

    @torch.no_grad()
    def _frozen_features(self, x: Tensor) -> Tensor:
        """Returns features without dropout or batch-norm updates, the fixed representation that stage B needs."""
        features = self.featurizer.eval()(x)
        self.featurizer.train(self.training)
        return features

    @torch.no_grad()
    def _set_global_head_to_mean(self) -> None:
        heads = [head.parameters() for head in self.domain_heads]
        for global_parameter, *domain_parameters in zip(self.classifier.parameters(), *heads, strict=True):
            global_parameter.copy_(torch.stack(domain_parameters).mean(0))

    def _make_domain_head(self, num_classes: int) -> nn.Module:
        if self.hparams["nonlinear_classifier"]:
            # The mean of hidden layers is a classifier only if they all start alike.
            return copy.deepcopy(self.classifier)
        return networks.Classifier(self.featurizer.n_outputs, num_classes)

    def get_extra_state(self) -> Tensor:
        """Returns the place in the cycle, for the state dict."""
        return torch.tensor(self.place_in_cycle)

    def set_extra_state(self, state: Tensor) -> None:
        self.place_in_cycle = int(state)

    # Hyperparameters

    @classmethod
    def hparam_space(cls, context: Context) -> Space:
        space = super().hparam_space(context) | papers_space(context, lr=1e-4)
        if context.dataset == "DigitsDG" and context.small:
            space |= with_defaults(space, optimizer="sgd")
            space["lr"] = Hparam(0.05, log_uniform(-2.3, -1.1), low=0)
        n_outer, n_b, n_c = _default_lengths(context)
        lambda_exponent = -3 if context.small else 1
        return space | {
            "n_outer": Hparam(n_outer, low=1, high=limits.STEPS),
            "n_a": Hparam(1, low=1, high=limits.STAGE_STEPS),
            "n_b": Hparam(n_b, low=0, high=limits.STAGE_STEPS),
            "n_c": Hparam(n_c, low=0, high=limits.STAGE_STEPS),
            "lambda_mean": _lambda_hparam(lambda_exponent),
            "lambda_cov": _lambda_hparam(lambda_exponent + 1),
            "head_lr": Hparam(1e-5, low=0),
            "head_lr_follows_lr": Hparam(context.trains != "all"),
            "head_weight_decay": Hparam(5e-4, low=0),
            "ce_reduction": Hparam("auto", choices=("auto", "sum", "mean")),
            "divide_moment_loss": Hparam(True),
            "mean_classifier": Hparam(True),
            "variant": Hparam("cmcl", choices=("cmcl", "kl", "e2e_kl")),
        }

    @classmethod
    def implied_by(cls, given: Hparams) -> Hparams:
        return {"head_lr_follows_lr": False} if "head_lr" in given else {}

    @classmethod
    def default_steps(cls, context: Context, hparams: Hparams) -> int:
        return hparams["n_outer"] * len(_cycle(hparams))

    @classmethod
    def gradient_steps(cls, steps: int, hparams: Hparams) -> int:
        cycle = _cycle(hparams)
        whole_cycles, further_steps = divmod(steps, len(cycle))
        return steps - whole_cycles * cycle.count("B") - cycle[:further_steps].count("B")


# The paper's `n_outer`, `n_b` and `n_c` for each dataset.
_PAPER_LENGTHS = {
    "DigitsDG": (4000, 8, 6),
    "PACS": (800, 8, 6),
    "OfficeHome": (1200, 6, 2),
    "miniDomainNet": (2000, 6, 2),
}


def _default_lengths(context: Context) -> tuple[int, int, int]:
    """Returns the paper's `n_outer`, `n_b` and `n_c`, or else PACS's cycle for as many gradient steps as ERM takes."""
    if context.as_in_papers and context.dataset in _PAPER_LENGTHS:
        return _PAPER_LENGTHS[context.dataset]
    _, n_b, n_c = _PAPER_LENGTHS["PACS"]
    return math.ceil(context.n_steps / (1 + n_c)), n_b, n_c


def _lambda_hparam(exponent: int) -> Hparam:
    """Returns a weight of 10 ** `exponent`, which a search varies by a factor of ten either way."""
    return Hparam(10.0**exponent, log_uniform(exponent - 1, exponent + 1), low=0)


def _cycle(hparams: Hparams) -> str:
    """Returns one letter for each step of an outer loop. E2E-KL takes as many steps as move CMCL's features."""
    if hparams["variant"] == "e2e_kl":
        return "E" * (hparams["n_a"] + hparams["n_c"])
    return "A" * hparams["n_a"] + "B" * hparams["n_b"] + "C" * hparams["n_c"]
