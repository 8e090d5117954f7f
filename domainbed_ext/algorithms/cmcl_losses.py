"""CMCL's likelihood terms, summed as the paper prints them.

N domains, B images in all, C classes. `domain_logits` is (N, B, C): every domain head on every image.
`global_logits` is (B, C). The images come in runs of `sizes`, one run per domain.
"""

import torch
from torch import Tensor
from torch.nn import functional as F


def all_heads_loss(domain_logits: Tensor, global_logits: Tensor, y: Tensor) -> Tensor:
    """Eq. 18: every head on all images. N + 1 terms."""
    return _image_losses(domain_logits, y).mean(1).sum() + F.cross_entropy(global_logits, y)


def own_domain_loss(domain_logits: Tensor, y: Tensor, sizes: list[int]) -> Tensor:
    """Eq. 20: each domain head on its own images. N terms."""
    return _domain_losses(domain_logits, y, sizes).diagonal().sum()


def cross_domain_loss(domain_logits: Tensor, global_logits: Tensor, y: Tensor, sizes: list[int]) -> Tensor:
    """Eq. 22: each domain's images on the other domains' heads and the global head. N * N terms."""
    losses = _domain_losses(domain_logits, y, sizes)
    return losses.triu(1).sum() + losses.tril(-1).sum() + _global_loss(global_logits, y, sizes)


def kl_loss(domain_logits: Tensor, global_logits: Tensor, y: Tensor, sizes: list[int]) -> Tensor:
    """Eq. 4, stage C of CMCL-KL: the KL of each ordered pair of heads on all images, and the global head."""
    log_p = domain_logits.log_softmax(-1)
    divergences = (log_p.exp()[:, None] * (log_p[:, None] - log_p[None])).sum(-1).mean(-1)
    return divergences.sum() + _global_loss(global_logits, y, sizes)


def end_to_end_loss(domain_logits: Tensor, global_logits: Tensor, y: Tensor, sizes: list[int]) -> Tensor:
    """Eq. 6. Its sum over ordered pairs counts each in-domain term N - 1 times."""
    in_domain = (len(sizes) - 1) * own_domain_loss(domain_logits, y, sizes)
    return kl_loss(domain_logits, global_logits, y, sizes) + in_domain


def _image_losses(logits: Tensor, y: Tensor) -> Tensor:
    """(heads, B) cross-entropies."""
    return F.cross_entropy(logits.transpose(1, 2), y.expand(len(logits), -1), reduction="none")


def _domain_losses(logits: Tensor, y: Tensor, sizes: list[int]) -> Tensor:
    """(heads, N) mean cross-entropies."""
    return torch.stack([part.mean(1) for part in _image_losses(logits, y).split(sizes, dim=1)], dim=1)


def _global_loss(global_logits: Tensor, y: Tensor, sizes: list[int]) -> Tensor:
    return _domain_losses(global_logits[None], y, sizes).sum()
