"""VAUE follows its paper's equations, also for extreme evidence, and aligns the right feature maps."""

import copy

import mpmath
import pytest
import torch

from domainbed_ext.algorithms import evidence
from domainbed_ext.errors import UserError
from domainbed_ext.networks.styles import alignment, restyling
from tests.support import equations
from tests.support.helpers import make_algorithm, minibatches


@pytest.mark.parametrize("heads", [1, 2, 3, 5])
@pytest.mark.parametrize(
    ("rule", "combine"), [("dempster", evidence.combine_dempster), ("average", evidence.combine_average)]
)
def test_the_closed_form_is_eq_8(heads, rule, combine):
    torch.manual_seed(heads)
    logits = 2 * torch.randn(heads, 6, 7, dtype=torch.float64)
    log_alphas = evidence.log_alpha(combine(logits))
    for image in range(6):
        alpha, mass = equations.combined(logits[:, image], rule)
        torch.testing.assert_close(log_alphas[image].exp(), alpha, rtol=1e-11, atol=0)
        torch.testing.assert_close(evidence.uncertainty_mass(log_alphas)[image], mass, rtol=1e-11, atol=0)


@pytest.mark.parametrize("sizes", [(3, 4), (2, 4, 3), (2, 2, 3, 2)])
@pytest.mark.parametrize("variant", [{}, {"combination": "average"}, {"cross_domain": False}, {"decorrelation": "sum"}])
def test_the_loss_and_gradients_are_eq_9_to_12(sizes, variant):
    model = make_algorithm("VAUE", domains=len(sizes), visual_alignment=False, **variant).double()
    plain, batch = copy.deepcopy(model), minibatches(1, sizes, dtype=torch.float64)
    zs, ys = [plain.featurizer(x) for x, _ in batch], [y for _, y in batch]
    rule, cross_domain = variant.get("combination", "dempster"), variant.get("cross_domain", True)
    decorrelation = equations.vaue_11(torch.cat(zs)) / (1 if "decorrelation" in variant else 64 * 63)
    expected = equations.vaue_10(plain.classifier.heads, zs, ys, 0.01, rule, cross_domain) + decorrelation
    expected.backward()
    assert model.update(batch)["loss"] == pytest.approx(expected.item(), rel=1e-10)
    torch.testing.assert_close(
        [p.grad for p in model.network.parameters()], [p.grad for p in plain.network.parameters()]
    )


def test_without_the_ensemble_it_is_erm():
    model = make_algorithm("VAUE", ensemble=False, visual_alignment=False)
    erm = make_algorithm("ERM", optimizer="adamw", weight_decay=5e-4, ema_rate=0.001)
    for step in range(3):
        assert model.update(minibatches(step))["loss"] == erm.update(minibatches(step))["loss"]
    assert model.uncertainty(minibatches(0)[0][0]) is None


def exact_loss(logits, label):
    """Returns Eq. 8 and 9 for (heads, C) logits, in arithmetic that is long enough for any cancellation."""
    classes = len(logits[0])
    evidences = [mpmath.exp(value) for value in logits[0]]
    for row in logits[1:]:
        evidences = [e + mpmath.exp(v) + e * mpmath.exp(v) / classes for e, v in zip(evidences, row, strict=True)]
    alpha = [e + 1 for e in evidences]
    tilde = [mpmath.mpf(1) if c == label else a for c, a in enumerate(alpha)]
    kl = mpmath.loggamma(sum(tilde)) - mpmath.loggamma(classes) - sum(map(mpmath.loggamma, tilde))
    kl += sum((a - 1) * (mpmath.digamma(a) - mpmath.digamma(sum(tilde))) for a in tilde)
    return mpmath.digamma(sum(alpha)) - mpmath.digamma(alpha[label]) + kl / 100


@pytest.mark.parametrize(
    "logits",
    [
        [[100, -100, 0]],
        [[-100, 100, 100]],
        [[-100, -100, -100], [-100, -100, -100]],
        [[-100, 100, 3], [-100, 100, -100]],
        [[6.9, 6.91, 20], [0, 0, 0]],
        [[30, 45, -2], [100, 7, 60]],
    ],
)
def test_loss_and_gradient_are_right_for_logits_up_to_100(logits):
    tensor = torch.tensor(logits, dtype=torch.float64, requires_grad=True)
    loss = evidence.evidential_loss(evidence.combine_dempster(tensor[:, None]), torch.tensor([0]), 0.01)[0]
    loss.backward()
    with mpmath.workdps(150):
        exact = [[mpmath.mpf(value) for value in row] for row in logits]
        base, nudge = exact_loss(exact, 0), mpmath.mpf("1e-20")
        assert loss.item() == pytest.approx(float(base), abs=1e-10)
        for column in range(3):
            nudged = [[v + nudge * (c == column) for c, v in enumerate(exact[0])], *exact[1:]]
            assert tensor.grad[0, column].item() == pytest.approx(
                float((exact_loss(nudged, 0) - base) / nudge), abs=1e-9
            )


def test_a_confidently_wrong_head_gets_a_gradient_and_ten_heads_do_not_overflow():
    logits = torch.tensor([-100.0, 100.0, -100.0]).repeat(10, 1, 1).requires_grad_()
    loss = evidence.evidential_loss(evidence.combine_dempster(logits.double()), torch.tensor([0]), 0.01)
    loss.backward()
    assert loss.isfinite() and logits.grad.isfinite().all()
    assert (logits.grad[:, 0, 1] > 0.99).all()


def test_predict_combines_all_heads_of_the_averaged_model():
    model = make_algorithm("VAUE").double()
    model.update(minibatches(0, dtype=torch.float64))
    x = minibatches(1, dtype=torch.float64)[0][0]
    featurizer, ensemble = model.eval().average.model
    for image, z in enumerate(featurizer(x)):
        alpha, mass = equations.combined(torch.stack([head(z) for head in ensemble.heads]))
        torch.testing.assert_close(model.predict(x)[image].softmax(0), alpha / alpha.sum())
        torch.testing.assert_close(model.uncertainty(x)[image], mass)


def test_sampled_styles_have_the_batchs_mean_and_singular_covariance():
    torch.manual_seed(0)
    statistics = torch.randn(5, 8, dtype=torch.float64) + torch.arange(8)
    samples = alignment.sample_styles(statistics, torch.randn(200_000, 5, dtype=torch.float64))
    torch.testing.assert_close(samples.mean(0), statistics.mean(0), atol=0.02, rtol=0)
    torch.testing.assert_close(torch.cov(samples.T), equations.covariance(statistics), atol=0.03, rtol=0)


def test_alignment_and_its_gradient_are_eq_1_to_4():
    torch.manual_seed(0)
    maps = torch.randn(4, 3, 5, 6, dtype=torch.float64, requires_grad=True)
    noise, probe = torch.randn(2, 4, 4, dtype=torch.float64), torch.randn(4, 3, 5, 6, dtype=torch.float64)
    mean = maps.sum((2, 3)) / 30
    deviation = (((maps - mean[..., None, None]) ** 2).sum((2, 3)) / 30 + restyling.VARIANCE_FLOOR).sqrt()
    new_mean, new_deviation = (
        s.mean(0) + n @ (s - s.mean(0)) / 3**0.5 for s, n in zip((mean, deviation), noise, strict=True)
    )
    normalised = (maps - mean[..., None, None]) / deviation[..., None, None]
    plain = normalised * new_deviation[..., None, None] + new_mean[..., None, None]
    ours = alignment.align_styles(maps, noise, torch.tensor(True))
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(*(torch.autograd.grad((out * probe).sum(), maps) for out in (ours, plain)))
    assert torch.equal(alignment.align_styles(maps, noise, torch.tensor(False)), maps)


def test_a_constant_channel_has_a_finite_gradient():
    maps = torch.zeros(4, 2, 8, 8, requires_grad=True)
    alignment.align_styles(maps, torch.ones(2, 4, 4), torch.tensor(True)).sum().backward()
    assert maps.grad.isfinite().all()


def test_alignment_fires_with_probability_tau_and_in_training_alone():
    model, x = make_algorithm("VAUE", tau=0.3), minibatches(0)[0][0]
    with torch.no_grad():
        plain = model.eval().featurizer(x)
        assert all(torch.equal(model.featurizer(x), plain) for _ in range(20))
        model.train()
        fired = sum(not torch.equal(model.featurizer(x), plain) for _ in range(300))
    assert 65 < fired < 115


@pytest.mark.parametrize(
    ("side", "settings", "stages"),
    [
        (32, {}, ["blocks.0", "blocks.1"]),
        (32, {"align_min_side": 1}, ["blocks.0", "blocks.1", "blocks.2"]),
        (128, {"backbone": "resnet18"}, ["layer1", "layer2", "layer3"]),
        (64, {"backbone": "resnet18"}, ["layer1", "layer2"]),
        (64, {"backbone": "convnext_atto"}, ["stages.0", "stages.1"]),
        (64, {"backbone": "swin_tiny_patch4_window7_224"}, ["layers.0", "layers.1"]),
    ],
)
def test_where_alignment_goes(side, settings, stages):
    model = make_algorithm("VAUE", side, weights="random", tau=1, ema_rate=0, **settings)
    assert model.aligned_stages == stages
    x = minibatches(0, side=side)[0][0]
    with torch.no_grad():
        assert not torch.allclose(model.featurizer(x), model.featurizer(x))


def test_a_backbone_without_feature_maps_is_refused():
    with pytest.raises(UserError, match="mixer_s32_224"):
        make_algorithm("VAUE", 32, backbone="mixer_s32_224", weights="random")
    with pytest.raises(UserError, match=r"align_after.*\[5\].*4"):
        make_algorithm("VAUE", align_after=[5])
