"""FACT and SAGM agree with plain float64 transcriptions of their papers' equations."""

import copy
import math

import pytest
import torch

from tests.support.helpers import (
    SMALL_RESNET,
    assert_resumes_exactly,
    assert_same_weights,
    make_algorithm,
    minibatches,
)

ADDONS = {"style": "mixstyle", "tau": 1, "mix_partners": "cross_domain", "averaging": "sma", "sma_start": 1}
ADDONS |= {"lr_schedule": "cosine"}


def cross_entropy(scores, y):
    return -sum(row[label] - row.exp().sum().log() for row, label in zip(scores, y, strict=True)) / len(y)


def joined(step):
    return [torch.cat(parts) for parts in zip(*minibatches(step, dtype=torch.float64), strict=True)]


def test_fact_follows_its_equations():
    def kl(teacher, student):
        p, q = ((scores / 10).exp() / (scores / 10).exp().sum(1, keepdim=True) for scores in (teacher, student))
        return (p * (p / q).log()).sum() / len(p)

    model = make_algorithm("FACT", optimizer="sgd", momentum=0, lr=0.01, fact_momentum=0.7, fact_ramp=0.3).double()
    model.set_length(10)
    student, teacher, mixed = copy.deepcopy(model.network), copy.deepcopy(model.network), []
    model.mix.register_forward_hook(lambda module, inputs, output: mixed.append(output))
    for step in range(5):
        x, y = joined(step)
        values = model.update(minibatches(step, dtype=torch.float64))
        assert not torch.allclose(mixed[-1], x)
        consistency = kl(teacher(x).detach(), student(mixed[-1])) + kl(teacher(mixed[-1]).detach(), student(x))
        weight = 2 * math.exp(-5 * (1 - min(step, 3) / 3) ** 2)
        loss = (cross_entropy(student(x), y) + cross_entropy(student(mixed[-1]), y)) / 2 + weight * consistency
        assert values == pytest.approx({"loss": loss.item(), "consistency": consistency.item()}, rel=1e-9)
        momentum = min(1 - 1 / (step + 2), 0.7)
        gradients = torch.autograd.grad(loss, list(student.parameters()))
        for parameter, mean, gradient in zip(student.parameters(), teacher.parameters(), gradients, strict=True):
            parameter.data -= 0.01 * gradient
            mean.data = momentum * mean.data + (1 - momentum) * parameter.data
    torch.testing.assert_close(model.teacher.model.state_dict(), teacher.state_dict())
    torch.testing.assert_close(model.eval().predict(x), student(x))


def test_sagm_follows_its_equations():
    model = make_algorithm("SAGM", optimizer="sgd", momentum=0, lr=0.01, sagm_rho=0.5, sagm_alpha=0.01).double()
    plain = copy.deepcopy(model.network)
    for step in range(3):
        x, y = joined(step)
        moved = copy.deepcopy(plain)
        loss = cross_entropy(plain(x), y)
        first = torch.autograd.grad(loss, list(plain.parameters()))
        norm = math.sqrt(sum((gradient**2).sum() for gradient in first))
        for weight, gradient in zip(moved.parameters(), first, strict=True):
            weight.data += 0.5 * gradient / norm - 0.01 * gradient
        perturbed = cross_entropy(moved(x), y)
        second = torch.autograd.grad(perturbed, list(moved.parameters()))
        for weight, one, other in zip(plain.parameters(), first, second, strict=True):
            weight.data -= 0.01 * (one + other) / 2
        values = model.update(minibatches(step, dtype=torch.float64))
        assert values == pytest.approx({"loss": loss.item(), "perturbed_loss": perturbed.item()}, rel=1e-9)
    torch.testing.assert_close(model.network.state_dict(), plain.state_dict())


def test_sagms_second_pass_leaves_batch_norm_statistics_alone():
    models = [make_algorithm(name, 32, **SMALL_RESNET, freeze_bn=False) for name in ("ERM", "SAGM")]
    for model in models:
        model.update(minibatches(0, side=32))
    assert_same_weights(*(dict(model.named_buffers()) for model in models))


@pytest.mark.parametrize("name", ["FACT", "SAGM"])
def test_they_take_the_addons_and_resume_exactly(name, data, tmp_path):
    assert_resumes_exactly(data, tmp_path, algorithm=name, hparams=ADDONS)
