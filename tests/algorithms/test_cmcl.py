"""CMCL follows its paper's equations, and each stage moves only what Algorithm 1 says."""

import copy

import pytest
import torch

from domainbed_ext import hparams_registry
from domainbed_ext.algorithms import CMCL
from domainbed_ext.algorithms.moments import moment_gaps
from tests.support import equations
from tests.support.helpers import (
    TINY,
    assert_same_weights,
    make_algorithm,
    minibatches,
)

RESNET = {"backbone": "resnet18", "weights": "random", "freeze_bn": False, "resnet_dropout": 0.5}


@pytest.mark.parametrize(("sizes", "width"), [((5, 7), 3), ((4, 6, 5), 20), ((3, 3, 3, 3, 3), 8)])
def test_moment_gaps_and_their_gradients_are_eq_14_and_15(sizes, width):
    torch.manual_seed(0)
    zs = [(torch.randn(size, width, dtype=torch.float64) + n).requires_grad_() for n, size in enumerate(sizes)]
    for ours, plain in zip(moment_gaps(zs), (equations.cmcl_14(zs), equations.cmcl_15(zs)), strict=True):
        torch.testing.assert_close(ours, plain, rtol=1e-12, atol=0)
        torch.testing.assert_close(torch.autograd.grad(ours, zs, retain_graph=True), torch.autograd.grad(plain, zs))


def test_the_gram_form_is_accurate_in_float32_at_resnet50s_width():
    torch.manual_seed(0)
    zs = [torch.randn(64, 2048).relu() + 3 for _ in range(2)]
    plain = (torch.cov(zs[0].double().T) - torch.cov(zs[1].double().T)).square().mean()
    assert moment_gaps(zs)[1].item() == pytest.approx(plain.item(), rel=1e-5)


@pytest.mark.parametrize("sizes", [(3, 5), (4, 3, 5), (2, 3, 2, 3)])
@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
@pytest.mark.parametrize(
    ("variant", "stage", "equation"),
    [
        ("cmcl", "A", equations.cmcl_18),
        ("cmcl", "B", equations.cmcl_20),
        ("cmcl", "C", equations.cmcl_22),
        ("kl", "C", equations.cmcl_4),
        ("e2e_kl", "E", equations.cmcl_6),
    ],
)
def test_each_stages_loss_and_gradients_are_the_papers(variant, stage, equation, optimizer, sizes):
    n = len(sizes)
    model = make_algorithm(
        "CMCL", domains=n, variant=variant, optimizer=optimizer, lambda_mean=3, lambda_cov=7
    ).double()
    plain, batch = copy.deepcopy(model), minibatches(1, sizes, dtype=torch.float64)
    zs, ys = [plain.featurizer(x) for x, _ in batch], [y for _, y in batch]
    expected = equation(plain.domain_heads, plain.classifier, zs, ys)
    if stage in "AE":
        expected = expected + 3 * equations.cmcl_14(zs) + 7 * equations.cmcl_15(zs)
    if optimizer == "sgd":
        expected = expected / {"A": n + 1, "B": n}.get(stage, n * n)
    expected.backward()

    model.cycle = stage
    assert model.update(batch)["loss"] == pytest.approx(expected.item(), rel=1e-12)
    moved = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    owners = {"B": {"domain_heads"}, "C": {"featurizer", "classifier"}}.get(
        stage, {"featurizer", "classifier", "domain_heads"}
    )
    assert {name.split(".")[0] for name in moved} == owners
    torch.testing.assert_close(moved, {name: p.grad for name, p in plain.named_parameters() if name in moved})


@pytest.mark.parametrize(("variant", "terms"), [("cmcl", 4), ("e2e_kl", 9)])
@pytest.mark.parametrize("divides", [True, False])
def test_under_sgd_the_moment_loss_is_divided_with_the_likelihood_unless_switched_off(variant, terms, divides):
    def first_step(**hparams):
        switch = {} if divides else {"divide_moment_loss": False}
        model = make_algorithm("CMCL", variant=variant, optimizer="sgd", **switch, **hparams).double()
        return model.update(minibatches(0, dtype=torch.float64))

    without, values = first_step(lambda_mean=0, lambda_cov=0), first_step(lambda_mean=3, lambda_cov=7)
    eq_16 = 3 * values["mean_gap"] + 7 * values["cov_gap"]
    assert values["loss"] - without["loss"] == pytest.approx(eq_16 / terms if divides else eq_16, rel=1e-9)


def changed_parts(model, batch):
    before = copy.deepcopy(model.state_dict())
    model.update(batch)
    changed = {name.split(".")[0] for name, value in model.state_dict().items() if not torch.equal(value, before[name])}
    return changed - {"network", "_extra_state"}


@pytest.mark.parametrize("settings", [{"optimizer": "sgd"}, {"nonlinear_classifier": True}, RESNET])
def test_what_a_stage_freezes_stays_bit_for_bit(settings):
    """It goes twice round the cycle, so that there is momentum that could leak."""
    model = make_algorithm("CMCL", n_b=1, n_c=1, weight_decay=0.1, head_weight_decay=0.1, **settings)
    moved_by_stage = {
        "A": {"featurizer", "domain_heads", "classifier", "average"},
        "B": {"domain_heads", "classifier"},
        "C": {"featurizer", "classifier", "average"},
    }
    for step, stage in enumerate("ABCABC"):
        assert changed_parts(model, minibatches(step)) == moved_by_stage[stage]


def test_stage_b_sets_the_global_head_to_the_mean_unless_switched_off():
    model, ablated = make_algorithm("CMCL"), make_algorithm("CMCL", mean_classifier=False)
    for each in (model, ablated):
        each.update(minibatches(0))
    assert changed_parts(ablated, minibatches(1)) == {"domain_heads"}
    model.update(minibatches(1))
    for name in ("weight", "bias"):
        torch.testing.assert_close(
            getattr(model.classifier, name), sum(getattr(h, name) for h in model.domain_heads) / 3
        )


def test_the_cycle_repeats_and_its_place_is_in_the_state_dict():
    model = make_algorithm("CMCL", n_a=2, n_b=3, n_c=1)
    assert "".join(model.next_stage() for _ in range(10)) == "AABBBCAABB"
    other = make_algorithm("CMCL", n_a=2, n_b=3, n_c=1, seed=1)
    other.load_state_dict(model.state_dict())
    assert_same_weights(other.state_dict(), model.state_dict())
    assert other.next_stage() + other.next_stage() == "BC"


def test_gradient_steps_count_stages_a_and_c():
    hparams = hparams_registry.default_hparams("CMCL", "PACS")
    assert [CMCL.gradient_steps(steps, hparams) for steps in (1, 9, 10, 15, 16, 12000)] == [1, 1, 2, 7, 8, 5600]
    assert hparams_registry.default_steps("CMCL", "PACS", hparams | {"variant": "e2e_kl"}) == 5600


@pytest.mark.parametrize(
    ("given", "rate"),
    [
        ({}, 0.02),
        ({"head_lr": 1e-5}, 1e-5),
        ({"head_lr": 0.3}, 0.3),
        ({"head_lr": 1e-5, "head_lr_follows_lr": True}, 1e-5),
    ],
)
def test_a_head_lr_that_is_given_is_used_on_a_partly_frozen_backbone(given, rate):
    given = TINY | {"train_last_blocks": 1, "lr": 0.02} | given
    resolved = hparams_registry.resolve("CMCL", "ImageFolder", 0, 0, given)
    # A constructor cannot tell two given values from a run's full set, in which both names always stand.
    cases = [resolved] if "head_lr_follows_lr" in given else [resolved, given]
    for hparams in cases:
        assert CMCL((3, 16, 16), 3, 2, hparams).head_optimizer.param_groups[0]["lr"] == rate
