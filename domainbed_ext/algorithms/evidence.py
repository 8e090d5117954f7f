"""VAUE's subjective logic (Eq. 6 to 11). N heads, B images, C classes.

Evidence is exp(logit), and is carried as its logarithm, so logits are log-evidence and nothing overflows.
Pass float64: these tensors are tiny, and Eq. 9 cancels badly in less.
"""

import math

import torch
from torch import Tensor

# Above this log(alpha) the series below are exact to float64, and the direct forms start to cancel.
_SERIES_FROM = math.log(1e3)


def precise(values: Tensor) -> Tensor:
    """In float64, which on Apple's MPS means on the CPU."""
    return (values.cpu() if values.is_mps else values).double()


def log_alpha(log_evidence: Tensor) -> Tensor:
    """The Dirichlet's parameters, log(evidence + 1)."""
    return torch.logaddexp(log_evidence, torch.zeros_like(log_evidence))


def uncertainty_mass(log_alphas: Tensor) -> Tensor:
    """Eq. 6: u = C / S."""
    return (math.log(log_alphas.shape[-1]) - log_alphas.logsumexp(-1)).exp()


def combine_dempster(log_evidence: Tensor) -> Tensor:
    """Eq. 8 over (N, B, C) opinions, in closed form: 1 + e/C multiplies across them."""
    log_classes = math.log(log_evidence.shape[-1])
    total = log_alpha(log_evidence - log_classes).sum(0).clamp_min(torch.finfo(log_evidence.dtype).tiny)
    return log_classes + total + (-torch.expm1(-total)).log()


def combine_average(log_evidence: Tensor) -> Tensor:
    """The ablation of Eq. 8: the mean of the belief masses and of the uncertainty masses, as e = C b / u."""
    log_strength = log_alpha(log_evidence).logsumexp(-1, keepdim=True)
    return (log_evidence - log_strength).logsumexp(0) - (-log_strength).logsumexp(0)


def evidential_loss(log_evidence: Tensor, y: Tensor, kl_weight: float) -> Tensor:
    """Eq. 9 for each of B images."""
    classes = log_evidence.shape[-1]
    alphas = log_alpha(log_evidence)
    bayes_risk = _digamma(alphas.logsumexp(-1)) - _digamma(alphas.gather(1, y[:, None])[:, 0])

    misleading = alphas.scatter(1, y[:, None], 0.0)
    strength = misleading.logsumexp(-1)
    kl = _kl_part(misleading).sum(-1) - _kl_part(strength) + (classes - 1) * _digamma(strength)
    return bayes_risk + kl_weight * (kl - math.lgamma(classes))


def decorrelation_loss(features: Tensor, reduction: str) -> Tensor:
    """Eq. 11: the sum or mean of the absolute off-diagonal covariances of (B, d) features."""
    images, width = features.shape
    centred = features - features.mean(0)
    total = 2 * (centred.T @ centred).triu(1).abs().sum() / (images - 1)
    return total if reduction == "sum" else total / (width * (width - 1))


def _digamma(log_a: Tensor) -> Tensor:
    """digamma(a) from log(a)."""
    inverse = (-log_a).exp()
    series = log_a - inverse / 2 - inverse**2 / 12
    return torch.where(log_a > _SERIES_FROM, series, log_a.clamp_max(_SERIES_FROM).exp().digamma())


def _kl_part(log_a: Tensor) -> Tensor:
    """g(a) = (a - 1) digamma(a) - lgamma(a) - a from log(a).

    KL(Dir(alpha) || Dir(1)) = sum g(alpha) - g(S) + (C - 1) digamma(S) - lgamma(C). In g the terms that grow
    like a log(a) cancel on paper, and Stirling's series gives what is left.
    """
    inverse = (-log_a).exp()
    series = -(log_a + math.log(2 * math.pi) + 1) / 2 + inverse / 3 + inverse**2 / 12 + inverse**3 / 90
    a = log_a.clamp_max(_SERIES_FROM).exp()
    return torch.where(log_a > _SERIES_FROM, series, (a - 1) * a.digamma() - a.lgamma() - a)
