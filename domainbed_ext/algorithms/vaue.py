"""Visual Alignment and Uncertainty-guided belief Ensemble (Lin, Tang, Wang and Zhang), in the paper's order."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from domainbed_ext import networks
from domainbed_ext.algorithms import evidence
from domainbed_ext.algorithms.addons import catalog
from domainbed_ext.algorithms.base import BatchedAlgorithm, descend, papers_space
from domainbed_ext.hparam import Context, Hparam, Hparams, Needs, Space, one_of
from domainbed_ext.networks.styles.alignment import VisualAlignment
from domainbed_ext.networks.styles.restyling import Restyling


class VAUE(BatchedAlgorithm):
    """Resamples the style of feature maps in training, and combines one head per source domain by Dempster's rule.

    The `featurizer` has visual alignment after its early stages, and the `classifier` is a `BeliefEnsemble`. What
    predicts is `average`, a moving average of the two, which has no alignment.
    """

    MIN_SOURCES = 2
    TAKES_CACHED_FEATURES = True
    SCALES_LOSS = True
    PREDICT_IS_PURE = True
    STEP_IS_REPLAYABLE = True

    def __init__(self, input_shape: Sequence[int], num_classes: int, num_domains: int, hparams: Hparams) -> None:
        super().__init__(input_shape, num_classes, num_domains, hparams)
        self.featurizer = networks.Featurizer(input_shape, self.hparams)
        self.classifier: nn.Module
        if self.hparams["ensemble"]:
            heads = [self._make_head(num_classes) for _ in range(num_domains)]
            self.classifier = BeliefEnsemble(heads, self.hparams["combination"])
        else:  # the ablation "w/o UE"
            self.classifier = self._make_head(num_classes)
        self.network = nn.Sequential(self.featurizer, self.classifier)
        self.optimizer = self.make_optimizer(self.network.parameters())

    def _make_head(self, num_classes: int) -> nn.Module:
        return networks.Classifier(self.featurizer.n_outputs, num_classes, self.hparams["nonlinear_classifier"])

    # Visual alignment (Eq. 1 to 4)

    def make_style(self, hparams: Hparams) -> Restyling | None:
        """Returns the visual alignment, which acts inside the featurizer after each of the stages in `align_after`."""
        if hparams["style"] != "vaue":  # another style takes its place
            return super().make_style(hparams)
        if not hparams["visual_alignment"]:  # the ablation "w/o VA"
            return None
        return VisualAlignment(hparams["tau"])

    # The uncertainty-guided belief ensemble (Eq. 6 to 12)

    def step(self, stage: str, x: Tensor, y: Tensor, sizes: list[int]) -> dict[str, Tensor]:
        features = self.featurizer(x)  # each visual alignment in it fires with probability `tau`
        if isinstance(self.classifier, BeliefEnsemble):
            kl_weight, cross_domain = self.hparams["kl_weight"], self.hparams["cross_domain"]
            classification = self.classifier.loss(features, y, sizes, kl_weight, cross_domain)  # Eq. 10
            decorrelation = evidence.decorrelation_loss(features, self.hparams["decorrelation"])  # Eq. 11
        else:
            classification = F.cross_entropy(self.classifier(features), y)
            decorrelation = features.new_zeros(())
        loss = classification + decorrelation  # Eq. 12
        descend(loss, self.optimizer)
        return {"loss": loss.detach(), "decorrelation": decorrelation.detach()}

    def moves_average(self, stage: str) -> bool:
        """Says that the moving average follows the featurizer and the heads after every step."""
        return True

    def uncertainty(self, x: Tensor) -> Tensor | None:
        """Returns the combined uncertainty mass of each image, or None for the ablation without an ensemble."""
        return self.uncertainty_mass(self.predict(x))

    def uncertainty_mass(self, scores: Tensor) -> Tensor | None:
        if not self.hparams["ensemble"]:
            return None
        return evidence.uncertainty_mass(evidence.precise(scores))  # Eq. 6

    # Hyperparameters

    @classmethod
    def hparam_space(cls, context: Context) -> Space:
        lr, _, tau = _default_settings(context)
        needs_style = Needs(
            '"visual_alignment"', lambda hparams: hparams["visual_alignment"] or hparams["style"] != "vaue"
        )
        needs_ensemble = Needs('"ensemble"', lambda hparams: hparams["ensemble"])
        space = super().hparam_space(context) | papers_space(context, lr) | catalog.space(context, style="vaue")
        return space | {
            "visual_alignment": Hparam(not context.transformer and context.trains != "heads"),
            "tau": Hparam(tau, one_of(0.1, 0.3, 0.5, 1.0), low=0, high=1, needs=needs_style),
            "align_after": Hparam([1, 2, 3], low=1, needs=needs_style),
            "align_min_side": Hparam(8, low=1, needs=needs_style),
            "ensemble": Hparam(True),
            "combination": Hparam("dempster", choices=tuple(evidence.COMBINATIONS), needs=needs_ensemble),
            "cross_domain": Hparam(True, needs=needs_ensemble),
            "kl_weight": Hparam(0.01, low=0, needs=needs_ensemble),
            "decorrelation": Hparam("mean", choices=("mean", "sum"), needs=needs_ensemble),
        }

    @classmethod
    def default_steps(cls, context: Context, hparams: Hparams) -> int:
        _, steps, _ = _default_settings(context)
        return steps


class BeliefEnsemble(nn.Module):
    """Holds one evidential head for each of the N source domains, and combines their opinions."""

    def __init__(self, heads: Sequence[nn.Module], combination: str) -> None:
        super().__init__()
        self.heads = nn.ModuleList(heads)
        self.combine = evidence.COMBINATIONS[combination]  # Eq. 8

    def log_evidence(self, features: Tensor) -> Tensor:
        """Returns the logarithm of every head's evidence, of shape (N, images, classes)."""
        return evidence.precise(torch.stack([head(features) for head in self.heads]))

    def forward(self, features: Tensor) -> Tensor:
        """Returns log(alpha) of all heads combined. Its softmax is the expected probability of each class."""
        return evidence.log_alpha(self.combine(self.log_evidence(features))).to(features)

    def loss(self, features: Tensor, y: Tensor, sizes: list[int], kl_weight: float, cross_domain: bool) -> Tensor:
        """Returns Eq. 10: the loss of each domain's images on their own head, and on the other heads combined."""
        by_domain = self.log_evidence(features).split(sizes, dim=1)
        own_head = [heads[domain] for domain, heads in enumerate(by_domain)]
        opinions = [torch.cat(own_head)]
        if cross_domain:
            other_heads = [torch.cat([heads[:domain], heads[domain + 1 :]]) for domain, heads in enumerate(by_domain)]
            opinions.append(self.combine(torch.cat(other_heads, dim=1)))
        losses = evidence.evidential_loss(torch.cat(opinions), y.repeat(len(opinions)), kl_weight)  # Eq. 9
        image_losses = losses.view(len(opinions), -1).sum(0)
        domain_losses = torch.stack([part.mean() for part in image_losses.split(sizes)])
        return domain_losses.mean().to(features.dtype)


# The paper's learning rate, steps and tau for each dataset.
_PAPER_SETTINGS = {
    "PACS": (1e-4, 4000, 1.0),
    "OfficeHome": (1e-5, 5000, 0.1),
    "TerraIncognita": (1e-5, 5000, 0.1),
    "VLCS": (1e-5, 2000, 0.1),
}


def _default_settings(context: Context) -> tuple[float, int, float]:
    """Returns the learning rate, the steps and tau, which are the paper's on the datasets that it has."""
    if context.as_in_papers and context.dataset in _PAPER_SETTINGS:
        return _PAPER_SETTINGS[context.dataset]
    return 1e-4, context.n_steps, 0.1
