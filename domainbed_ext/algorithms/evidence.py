"""VAUE's subjective logic (Eq. 6 to 11), for N heads, B images and C classes.

Evidence is exp(logit). It is carried as its logarithm, which is the logit itself, so that nothing overflows.
Pass float64: these tensors are tiny, and the terms of Eq. 9 cancel badly in lower precision.
"""

import math

import torch
from torch import Tensor

# Above this log(alpha) the series below are exact to float64, and the direct forms start to cancel.
_SERIES_FROM = math.log(1e3)


def precise(values: Tensor) -> Tensor:
    """Returns the values in float64. Apple's MPS lacks that type, so there they move to the CPU."""
    if values.is_mps:
        values = values.cpu()
    return values.double()


def log_alpha(log_evidence: Tensor) -> Tensor:
    """Returns the logarithm of the Dirichlet's parameters, alpha = evidence + 1."""
    return torch.logaddexp(log_evidence, torch.zeros_like(log_evidence))


def uncertainty_mass(log_alphas: Tensor) -> Tensor:
    """Returns u = C / S of Eq. 6, where S is the sum of alpha."""
    return (math.log(log_alphas.shape[-1]) - log_alphas.logsumexp(-1)).exp()


def combine_dempster(log_evidence: Tensor) -> Tensor:
    """Combines (N, B, C) opinions by Dempster's rule (Eq. 8), and returns their log-evidence.

    The rule has a closed form: 1 + evidence / C multiplies across the opinions.
    """
    log_classes = math.log(log_evidence.shape[-1])
    log_product = log_alpha(log_evidence - log_classes).sum(0).clamp_min(torch.finfo(log_evidence.dtype).tiny)
    return log_classes + log_product + (-torch.expm1(-log_product)).log()


def combine_average(log_evidence: Tensor) -> Tensor:
    """Combines opinions by the means of their belief masses b and uncertainty masses u, in place of Eq. 8.

    It returns the logarithm of the evidence C * b / u.
    """
    log_strength = log_alpha(log_evidence).logsumexp(-1, keepdim=True)
    return (log_evidence - log_strength).logsumexp(0) - (-log_strength).logsumexp(0)


COMBINATIONS = {"dempster": combine_dempster, "average": combine_average}


def evidential_loss(log_evidence: Tensor, y: Tensor, kl_weight: float) -> Tensor:
    """Returns Eq. 9 for each of B images: the expected cross-entropy, plus a penalty on evidence for wrong classes."""
    classes = log_evidence.shape[-1]
    log_alphas = log_alpha(log_evidence)
    bayes_risk = _digamma(log_alphas.logsumexp(-1)) - _digamma(log_alphas.gather(1, y[:, None])[:, 0])

    log_misleading = log_alphas.scatter(1, y[:, None], 0.0)
    log_strength = log_misleading.logsumexp(-1)
    kl = _kl_part(log_misleading).sum(-1) - _kl_part(log_strength) + (classes - 1) * _digamma(log_strength)
    return bayes_risk + kl_weight * (kl - math.lgamma(classes))


def decorrelation_loss(features: Tensor, reduction: str) -> Tensor:
    """Returns Eq. 11, the sum or mean of the absolute off-diagonal covariances of (B, d) features."""
    images, width = features.shape
    centred = features - features.mean(0)
    total = 2 * (centred.T @ centred).triu(1).abs().sum() / (images - 1)
    return total if reduction == "sum" else total / (width * (width - 1))


def _digamma(log_a: Tensor) -> Tensor:
    """Returns digamma(a), given log(a)."""
    inverse = (-log_a).exp()
    series = log_a - inverse / 2 - inverse**2 / 12
    return torch.where(log_a > _SERIES_FROM, series, log_a.clamp_max(_SERIES_FROM).exp().digamma())


def _kl_part(log_a: Tensor) -> Tensor:
    """Returns g(a) = (a - 1) digamma(a) - lgamma(a) - a, given log(a).

    KL(Dir(alpha) || Dir(1)) = sum g(alpha) - g(S) + (C - 1) digamma(S) - lgamma(C). In g the terms that grow
    like a log(a) cancel on paper, and Stirling's series gives what is left.
    """
    inverse = (-log_a).exp()
    series = -(log_a + math.log(2 * math.pi) + 1) / 2 + inverse / 3 + inverse**2 / 12 + inverse**3 / 90
    a = log_a.clamp_max(_SERIES_FROM).exp()
    return torch.where(log_a > _SERIES_FROM, series, (a - 1) * a.digamma() - a.lgamma() - a)
