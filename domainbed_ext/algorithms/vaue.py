"""Visual Alignment and Uncertainty-guided belief Ensemble (Lin, Tang, Wang and Zhang)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from domainbed_ext import networks
from domainbed_ext.algorithms import evidence
from domainbed_ext.algorithms.addons import catalog
from domainbed_ext.algorithms.base import BatchedAlgorithm, descend, papers_space
from domainbed_ext.hparam import Context, Hparam, Hparams, Needs, Space, one_of

# Learning rate, steps and tau in the paper.
_RECIPES = {
    "PACS": (1e-4, 4000, 1.0),
    "OfficeHome": (1e-5, 5000, 0.1),
    "TerraIncognita": (1e-5, 5000, 0.1),
    "VLCS": (1e-5, 2000, 0.1),
}
_COMBINATIONS = {"dempster": evidence.combine_dempster, "average": evidence.combine_average}
_ALIGNS = Needs('"visual_alignment"', lambda hparams: hparams["visual_alignment"] or hparams["style"] != "vaue")
_ENSEMBLE = Needs('"ensemble"', lambda hparams: hparams["ensemble"])


class BeliefEnsemble(nn.Module):
    """One evidential head per source domain. Scores are log(alpha), so their softmax is the expected p."""

    def __init__(self, heads: Sequence[nn.Module], combination: str) -> None:
        super().__init__()
        self.heads = nn.ModuleList(heads)
        self.combine = _COMBINATIONS[combination]

    def log_evidence(self, features: Tensor) -> Tensor:
        return evidence.precise(torch.stack([head(features) for head in self.heads]))

    def forward(self, features: Tensor) -> Tensor:
        return evidence.log_alpha(self.combine(self.log_evidence(features))).to(features)

    def loss(self, features: Tensor, y: Tensor, sizes: list[int], kl_weight: float, cross_domain: bool) -> Tensor:
        """Eq. 10: each domain's images on their own head, and on the combination of the others."""
        by_domain = self.log_evidence(features).split(sizes, dim=1)
        opinions = [torch.cat([heads[i] for i, heads in enumerate(by_domain)])]
        if cross_domain:
            others = [torch.cat([heads[:i], heads[i + 1 :]]) for i, heads in enumerate(by_domain)]
            opinions.append(self.combine(torch.cat(others, dim=1)))
        losses = evidence.evidential_loss(torch.cat(opinions), y.repeat(len(opinions)), kl_weight)
        image_losses = losses.view(len(opinions), -1).sum(0)
        return torch.stack([part.mean() for part in image_losses.split(sizes)]).mean().to(features.dtype)


class VAUE(BatchedAlgorithm):
    """Resamples the styles of feature maps in training, and combines the domains' heads by Dempster's rule."""

    MIN_SOURCES = 2
    TAKES_CACHED_FEATURES = SCALES_LOSS = PREDICT_IS_PURE = STEP_IS_REPLAYABLE = True

    @classmethod
    def hparam_space(cls, context: Context) -> Space:
        lr, _, tau = _recipe(context)
        return (
            super().hparam_space(context)
            | papers_space(context, lr)
            | catalog.space(context, style="vaue")
            | {
                "visual_alignment": Hparam(not context.transformer and context.trains != "heads"),
                "tau": Hparam(tau, one_of(0.1, 0.3, 0.5, 1.0), low=0, high=1, needs=_ALIGNS),
                "align_after": Hparam([1, 2, 3], low=1, needs=_ALIGNS),
                "align_min_side": Hparam(8, low=1, needs=_ALIGNS),
                "ensemble": Hparam(True),
                "combination": Hparam("dempster", choices=tuple(_COMBINATIONS), needs=_ENSEMBLE),
                "cross_domain": Hparam(True, needs=_ENSEMBLE),
                "kl_weight": Hparam(0.01, low=0, needs=_ENSEMBLE),
                "decorrelation": Hparam("mean", choices=("mean", "sum"), needs=_ENSEMBLE),
            }
        )

    @classmethod
    def default_steps(cls, context: Context, hparams: Hparams) -> int:
        return _recipe(context)[1]

    def __init__(self, input_shape: Sequence[int], num_classes: int, num_domains: int, hparams: Hparams) -> None:
        super().__init__(input_shape, num_classes, num_domains, hparams)
        hparams = self.hparams
        self.featurizer = networks.Featurizer(input_shape, hparams)
        heads = [
            networks.Classifier(self.featurizer.n_outputs, num_classes, hparams["nonlinear_classifier"])
            for _ in range(num_domains if hparams["ensemble"] else 1)
        ]
        self.classifier = BeliefEnsemble(heads, hparams["combination"]) if hparams["ensemble"] else heads[0]
        self.network = nn.Sequential(self.featurizer, self.classifier)
        self.optimizer = self.make_optimizer(self.network.parameters())

    def step(self, stage: str, x: Tensor, y: Tensor, sizes: list[int]) -> dict[str, Tensor]:
        features = self.featurizer(x)
        if isinstance(self.classifier, BeliefEnsemble):
            fit = self.classifier.loss(features, y, sizes, self.hparams["kl_weight"], self.hparams["cross_domain"])
            decorrelation = evidence.decorrelation_loss(features, self.hparams["decorrelation"])
        else:
            fit, decorrelation = F.cross_entropy(self.classifier(features), y), features.new_zeros(())
        loss = fit + decorrelation  # Eq. 12
        descend(loss, self.optimizer)
        return {"loss": loss.detach(), "decorrelation": decorrelation.detach()}

    def uncertainty_mass(self, scores: Tensor) -> Tensor | None:
        return evidence.uncertainty_mass(evidence.precise(scores)) if self.hparams["ensemble"] else None

    def uncertainty(self, x: Tensor) -> Tensor | None:
        """The combined uncertainty mass of each image, or None for the variant without an ensemble."""
        return self.uncertainty_mass(self.predict(x))


def _recipe(context: Context) -> tuple[float, int, float]:
    return _RECIPES.get(context.dataset if context.as_in_papers else "", (1e-4, context.n_steps, 0.1))
