"""CMCL's likelihood losses, with their terms summed as the paper prints them.

There are N domains, B images in all, and C classes. `domain_logits` is (N, B, C): the scores of every domain head on
every image. `global_logits` is (B, C). The images come one domain after another, and `sizes` counts each domain's.
"""

import torch
from torch import Tensor
from torch.nn import functional as F


def all_heads_loss(domain_logits: Tensor, global_logits: Tensor, y: Tensor) -> Tensor:
    """Returns Eq. 18, the cross-entropy of every head on all images. It has N + 1 terms."""
    return _image_losses(domain_logits, y).mean(1).sum() + F.cross_entropy(global_logits, y)


def own_domain_loss(domain_logits: Tensor, y: Tensor, sizes: list[int]) -> Tensor:
    """Returns Eq. 20, the cross-entropy of each domain head on its own domain's images. It has N terms."""
    return _domain_losses(domain_logits, y, sizes).diagonal().sum()


def cross_domain_loss(domain_logits: Tensor, global_logits: Tensor, y: Tensor, sizes: list[int]) -> Tensor:
    """Returns Eq. 22, each domain's cross-entropy on the other domains' heads and the global head: N * N terms."""
    losses = _domain_losses(domain_logits, y, sizes)
    off_diagonal = losses.triu(1).sum() + losses.tril(-1).sum()
    return off_diagonal + _global_loss(global_logits, y, sizes)


def kl_loss(domain_logits: Tensor, global_logits: Tensor, y: Tensor, sizes: list[int]) -> Tensor:
    """Returns Eq. 4: the KL divergence of each ordered pair of heads on all images, plus the global head's loss."""
    log_p = domain_logits.log_softmax(-1)
    divergences = (log_p.exp()[:, None] * (log_p[:, None] - log_p[None])).sum(-1).mean(-1)  # (N, N)
    return divergences.sum() + _global_loss(global_logits, y, sizes)


def end_to_end_loss(domain_logits: Tensor, global_logits: Tensor, y: Tensor, sizes: list[int]) -> Tensor:
    """Returns Eq. 6, whose sum over ordered pairs counts each head's loss on its own domain N - 1 times."""
    in_domain = (len(sizes) - 1) * own_domain_loss(domain_logits, y, sizes)
    return kl_loss(domain_logits, global_logits, y, sizes) + in_domain


def _image_losses(logits: Tensor, y: Tensor) -> Tensor:
    """Returns the cross-entropy of each head on each image, of shape (heads, B)."""
    return F.cross_entropy(logits.transpose(1, 2), y.expand(len(logits), -1), reduction="none")


def _domain_losses(logits: Tensor, y: Tensor, sizes: list[int]) -> Tensor:
    """Returns the mean cross-entropy of each head on each domain, of shape (heads, N)."""
    by_domain = _image_losses(logits, y).split(sizes, dim=1)
    return torch.stack([losses.mean(1) for losses in by_domain], dim=1)


def _global_loss(global_logits: Tensor, y: Tensor, sizes: list[int]) -> Tensor:
    """Returns the sum over the domains of the global head's mean cross-entropy."""
    return _domain_losses(global_logits[None], y, sizes).sum()
