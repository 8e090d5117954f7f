"""The papers' equations, transcribed with loops and no care for speed or range. Pass float64."""

import itertools
import math

import torch


def log_p(head, z, y):
    logits = head(z)
    return (logits.exp() / logits.exp().sum(1, keepdim=True))[range(len(y)), y].log()


def covariance(z):
    mean = z.sum(0) / len(z)
    return sum(torch.outer(row - mean, row - mean) for row in z) / (len(z) - 1)


def cmcl_14(zs):
    n, d = len(zs), zs[0].shape[1]
    return 2 / (n * (n - 1) * d) * sum(((a.mean(0) - b.mean(0)) ** 2).sum() for a, b in itertools.combinations(zs, 2))


def cmcl_15(zs):
    n, d = len(zs), zs[0].shape[1]
    gaps = [((covariance(a) - covariance(b)) ** 2).sum() for a, b in itertools.combinations(zs, 2)]
    return 2 / (n * (n - 1) * d**2) * sum(gaps)


def cmcl_18(heads, global_head, zs, ys):
    z, y = torch.cat(zs), torch.cat(ys)
    return -(sum(log_p(head, z, y) for head in heads) + log_p(global_head, z, y)).sum() / len(y)


def cmcl_20(heads, global_head, zs, ys):
    return -sum(log_p(head, z, y).mean() for head, z, y in zip(heads, zs, ys, strict=True))


def cmcl_22(heads, global_head, zs, ys):
    total = 0
    for i, (z, y) in enumerate(zip(zs, ys, strict=True)):
        others = sum(log_p(head, z, y) for j, head in enumerate(heads) if j != i)
        total = total - (others + log_p(global_head, z, y)).mean()
    return total


def _kl(first, second, z):
    p, q = first(z).softmax(1), second(z).softmax(1)
    return (p * (p / q).log()).sum(1).mean()


def cmcl_4(heads, global_head, zs, ys):
    divergence = sum(_kl(a, b, torch.cat(zs)) for a, b in itertools.permutations(heads, 2))
    return divergence - sum(log_p(global_head, z, y).mean() for z, y in zip(zs, ys, strict=True))


def cmcl_6(heads, global_head, zs, ys):
    total = -sum(log_p(global_head, z, y).mean() for z, y in zip(zs, ys, strict=True))
    for i, j in itertools.permutations(range(len(heads)), 2):
        total = total + _kl(heads[i], heads[j], torch.cat(zs)) - log_p(heads[i], zs[i], ys[i]).mean()
    return total


def vaue_6(evidence):
    strength = (evidence + 1).sum()
    return evidence / strength, len(evidence) / strength


def vaue_8(first, second):
    (b1, u1), (b2, u2) = first, second
    conflict = sum(b1[i] * b2[j] for i, j in itertools.permutations(range(len(b1)), 2))
    return (b1 * b2 + b1 * u2 + b2 * u1) / (1 - conflict), u1 * u2 / (1 - conflict)


def combined(logits, rule="dempster"):
    """Returns the combined alpha and uncertainty mass for the (heads, C) logits of one image."""
    opinions = [vaue_6(row.exp()) for row in logits]
    belief, mass = opinions[0]
    if rule == "average":
        belief, mass = (sum(parts) / len(opinions) for parts in zip(*opinions, strict=True))
    else:
        for opinion in opinions[1:]:
            belief, mass = vaue_8((belief, mass), opinion)
    return belief * len(belief) / mass + 1, mass


def vaue_9(alpha, label, weight):
    y = torch.eye(len(alpha), dtype=alpha.dtype)[label]
    risk = (y * (alpha.sum().digamma() - alpha.digamma())).sum()
    tilde = y + (1 - y) * alpha
    kl = tilde.sum().lgamma() - math.lgamma(len(alpha)) - tilde.lgamma().sum()
    return risk + weight * (kl + ((tilde - 1) * (tilde.digamma() - tilde.sum().digamma())).sum())


def vaue_10(heads, zs, ys, weight, rule="dempster", cross_domain=True):
    total = 0
    for i, (z, y) in enumerate(zip(zs, ys, strict=True)):
        for row, label in zip(z, y, strict=True):
            loss = vaue_9(heads[i](row).exp() + 1, label, weight)
            if cross_domain:
                others = torch.stack([head(row) for j, head in enumerate(heads) if j != i])
                loss = loss + vaue_9(combined(others, rule)[0], label, weight)
            total = total + loss / len(y)
    return total / len(zs)


def vaue_11(z):
    return (covariance(z) * (1 - torch.eye(z.shape[1], dtype=z.dtype))).abs().sum()
