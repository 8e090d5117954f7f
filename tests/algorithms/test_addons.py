"""Styles, Fourier mixing, averaging and schedules follow their papers' equations, and work on every method."""

import math
import shutil

import numpy as np
import pytest
import torch

from domainbed_ext import algorithms, hparams_registry
from domainbed_ext.hparam import Hparam
from domainbed_ext.networks.averaging import sma, swad
from domainbed_ext.networks.styles import draws, dsu, efdmix, fourier, mixstyle
from domainbed_ext.training.speed.settings import SpeedSettings
from domainbed_ext.training.stepper import Stepper
from tests.support.helpers import (
    BASELINES,
    METHODS,
    assert_same_weights,
    interrupted_after,
    make_algorithm,
    minibatches,
    open_run,
    records,
    short_cycle,
    train,
    untimed,
    weights,
)

ADDONS = {
    "vaue": {"style": "vaue", "tau": 1, "align_min_side": 4},
    "mixstyle": {"style": "mixstyle", "tau": 1, "mix_partners": "cross_domain", "mix_alpha": 1},
    "dsu": {"style": "dsu", "tau": 1},
    "efdmix": {"style": "efdmix", "tau": 1, "mix_alpha": 1},
    "fourier": {"fourier_mix": 1},
    "sma": {"averaging": "sma", "sma_start": 1},
    "swad": {"averaging": "swad", "swad_evaluations": 6, "swad_n_start": 1, "swad_n_end": 2},
    "cosine": {"lr_schedule": "cosine", "lr_warmup": 2},
    "step": {"lr_schedule": "step", "lr_step_at": [0.0, 0.5], "optimizer": "sgd"},
}
PARTNERS, SHARES = torch.tensor([2, 0, 3, 1]), torch.tensor([0.1, 0.9, 0.5, 0.0], dtype=torch.float64)


@pytest.fixture
def maps():
    torch.manual_seed(0)
    return torch.randn(4, 3, 5, 6, dtype=torch.float64, requires_grad=True)


def statistics_of(channel):
    mean = channel.sum() / channel.numel()
    return mean, (((channel - mean) ** 2).sum() / channel.numel() + 1e-6).sqrt()


def assert_same_with_gradients(ours, by_channel, maps):
    plain = torch.stack([torch.stack([by_channel(b, k) for k in range(3)]) for b in range(4)])
    weight = torch.randn_like(plain)
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(*(torch.autograd.grad((out * weight).sum(), maps)[0] for out in (ours, plain)))


def test_mixstyle(maps):
    def by_channel(b, k):
        (mean, deviation), (other_mean, other_deviation) = (
            statistics_of(maps[n, k].detach()) for n in (b, PARTNERS[b])
        )
        gamma = SHARES[b] * deviation + (1 - SHARES[b]) * other_deviation
        return gamma * (maps[b, k] - mean) / deviation + SHARES[b] * mean + (1 - SHARES[b]) * other_mean

    assert_same_with_gradients(mixstyle.mix_styles(maps, PARTNERS, SHARES), by_channel, maps)
    assert torch.equal(mixstyle.mix_styles(maps, PARTNERS, SHARES, torch.tensor(False)), maps)


def test_dsu(maps):
    noise = torch.randn(2, 4, 3, dtype=torch.float64)

    def by_channel(b, k):
        means, deviations = (torch.stack(values) for values in zip(*map(statistics_of, maps[:, k]), strict=True))
        beta = means[b] + noise[0, b, k] * statistics_of(means)[1]
        gamma = deviations[b] + noise[1, b, k] * statistics_of(deviations)[1]
        return gamma * (maps[b, k] - means[b]) / deviations[b] + beta

    assert_same_with_gradients(dsu.perturb_styles(maps, noise), by_channel, maps)
    assert torch.equal(dsu.perturb_styles(maps, noise, torch.tensor(False)), maps)


def test_efdmix(maps):
    def by_channel(b, k):
        values, other = list(maps[b, k].flatten()), sorted(maps[PARTNERS[b], k].flatten())
        ranks = [sum(bool(value < x) for value in values) for x in values]
        mixed = [
            x + (1 - SHARES[b]) * other[rank] - (1 - SHARES[b]) * x.detach()
            for x, rank in zip(values, ranks, strict=True)
        ]
        return torch.stack(mixed).view(5, 6)

    assert_same_with_gradients(efdmix.mix_distributions(maps, PARTNERS, SHARES), by_channel, maps)
    assert torch.equal(efdmix.mix_distributions(maps, PARTNERS, SHARES, torch.tensor(False)), maps)


def test_amplitude_mixing(maps):
    rows, columns = (np.exp(-2j * np.pi * np.outer(np.arange(n), np.arange(n)) / n) for n in (5, 6))
    spectra, shares = rows @ maps.detach().numpy() @ columns, SHARES.numpy()[:, None, None, None]
    amplitudes = (1 - shares) * np.abs(spectra) + shares * np.abs(spectra[PARTNERS.numpy()])
    plain = rows.conj() @ (amplitudes * np.exp(1j * np.angle(spectra))) @ columns.conj() / 30
    np.testing.assert_allclose(fourier.mix_amplitudes(maps.detach(), PARTNERS, SHARES), plain.real, atol=1e-12)


def test_amplitudes_are_those_of_the_pixels_whatever_their_normalisation():
    pixels, mixed = torch.rand(4, 3, 8, 8), []
    for mean, std in (([0, 0, 0], [1, 1, 1]), ([0.4, 0.5, 0.6], [0.2, 0.3, 0.4])):
        mixing = fourier.FourierMix(1, mean, std)
        torch.manual_seed(0)
        mixed.append(mixing((pixels - mixing.mean) / mixing.std) * mixing.std + mixing.mean)
    torch.testing.assert_close(*mixed)
    assert mixed[0].min() >= 0 and mixed[0].max() <= 1 and not torch.allclose(mixed[0], pixels, atol=0.01)


@pytest.mark.parametrize("domains", [2, 3, 5])
def test_partners_are_a_permutation_across_domains_and_shares_are_beta(domains):
    torch.manual_seed(0)
    images = torch.arange(4 * domains)
    partners = torch.stack([draws.partners(len(images), torch.device("cpu"), domains) for _ in range(200)])
    assert (partners.sort().values == images).all()
    assert (partners // 4 != images // 4).all()
    assert len(set(partners[:, 0].tolist())) == 4 * (domains - 1)
    shares = mixstyle.StyleMixing(1, alpha=0.1).draw(torch.zeros(20_000, 1, 1, 1))[1]
    assert (shares.mean(), shares.var()) == pytest.approx((0.5, 1 / (4 * 1.2)), rel=0.03)


def follow(average, online, value):
    online.weight.data.fill_(value)
    average.follow(online)


def test_sma_is_the_model_up_to_its_start_and_then_the_mean():
    online = torch.nn.Linear(1, 1, bias=False).double()
    average, expected = sma.UniformAverage(online, start=3), None
    for t in range(1, 9):
        follow(average, online, t**2)
        expected = t**2 if t <= 3 else (t - 3) / (t - 3 + 1) * expected + t**2 / (t - 3 + 1)
        assert average.model.weight.item() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("losses", "window"),
    [
        ([9, 8, 7, 6, 5, 4], (None, None)),
        ([9, 5, 1, 2, 3, 2, 1, 2], (2, None)),
        ([9, 5, 1, 2, 3, 2, 3, 3, 3, 3, 0.1, 0.1], (2, 5)),
        ([9, 5, 1, 2, 3, 2, 3, 3, 3, 2, 9, 9, 9, 9], (2, 9)),
        ([1, 2, 3, 4, 5, 6, 7], (0, 1)),
        ([2, 2, 2, 2, 2, 2], (0, None)),
    ],
)
def test_swad_averages_every_step_of_the_valley(losses, window):
    """The threshold is 1.3 times the mean of the valley's first three losses, and four above it end the valley."""
    assert swad.valley(losses, 3, 4, 1.3) == window
    online = torch.nn.Linear(1, 1, bias=False).double()
    average, segments = swad.DenseAverage(online, 50, 3, 4, 1.3), []
    for number, loss in enumerate(losses):
        segments.append([float(np.sin(7 * number + step)) for step in range(1 + number % 3)])
        for value in segments[-1]:
            follow(average, online, value)
        if not average.ended:
            average.observe(loss)
        assert len(average.pending) <= 4
    start, end = window
    if start is None:
        chosen = segments[-1:]
    elif end is None:
        chosen = segments[start:]
    else:
        chosen = segments[start : end + 1]
    assert average.model.weight.item() == pytest.approx(np.concatenate(chosen).mean(), abs=1e-6)


def test_swad_never_reads_the_target(data, tmp_path):
    permuted = shutil.copytree(data, tmp_path / "permuted")
    for old, new in (("cat", "x"), ("dog", "cat"), ("x", "dog")):
        (permuted / "art" / old).rename(permuted / "art" / new)
    for root in (data, permuted):
        assert train(root, tmp_path / f"run_{root.name}", algorithm="SWAD", steps=40, hparams={"lr": 0.02}) == 0
    assert_same_weights(weights(tmp_path / "run_animals"), weights(tmp_path / "run_permuted"))
    assert weights(tmp_path / "run_animals")["average.searching"] == 0


@pytest.mark.parametrize(
    ("hparams", "factor"),
    [
        ({"lr_warmup": 4}, lambda t: min(1, (t + 1) / 4)),
        (ADDONS["cosine"], lambda t: (t + 1) / 2 if t < 2 else (1 + math.cos(math.pi * (t - 2) / 8)) / 2),
        ({"lr_schedule": "step", "lr_step_at": [0.5, 0.8]}, lambda t: 0.1 ** ((t >= 5) + (t >= 8))),
    ],
)
def test_a_schedule_counts_gradient_steps(hparams, factor):
    model, rates = make_algorithm("CMCL", n_b=2, n_c=1, lr=0.01, **hparams), []
    model.set_length(10)
    model.optimizer.register_step_post_hook(lambda optimizer, *_: rates.append(float(optimizer.param_groups[0]["lr"])))
    for step in range(20):
        model.update(minibatches(step))
    assert rates == pytest.approx([0.01 * factor(t) for t in range(10)], rel=1e-5)
    assert float(model.head_optimizer.param_groups[0]["lr"]) == pytest.approx(1e-5 * factor(9), rel=1e-5)


@pytest.mark.parametrize("addon", ADDONS)
@pytest.mark.parametrize("name", METHODS)
def test_each_addon_changes_each_methods_training_and_nothing_in_evaluation(name, addon):
    base = {key: 1 for key in short_cycle(name) if key != "tau"}
    base |= {"style": "none", "optimizer": ADDONS[addon].get("optimizer", "adam")}
    plain, model = make_algorithm(name, **base), make_algorithm(name, **base | ADDONS[addon])
    x = minibatches(9)[0][0]
    assert torch.equal(plain.eval().predict(x), model.eval().predict(x))
    assert torch.equal(plain.network(x), model.network(x))
    for algorithm in (plain, model):
        algorithm.train()
        for step in range(3):
            algorithm.update(minibatches(step))
    assert not torch.allclose(plain.eval().predict(x), model.eval().predict(x))


@pytest.mark.parametrize("addon", ADDONS)
def test_each_addon_resumes_bit_for_bit(addon, data, tmp_path):
    flags = {"algorithm": "CMCL", "steps": 13, "checkpoint_freq": 6, "hparams": short_cycle("CMCL") | ADDONS[addon]}
    assert train(data, tmp_path / "whole", **flags) == 0
    with interrupted_after(9):
        assert train(data, tmp_path / "run", **flags) == 1
    assert records(tmp_path / "run")[-1]["step"] == 6
    with interrupted_after(6):  # too few steps to start again from the first
        assert train(data, tmp_path / "run", **flags) == 0
    assert untimed(tmp_path / "run") == untimed(tmp_path / "whole")
    assert_same_weights(weights(tmp_path / "run"), weights(tmp_path / "whole"))


GRAPH_CASES = [pytest.param("ERM", hparams, 6, id=name) for name, hparams in ADDONS.items()]
SEVERAL_ADDONS = ADDONS["mixstyle"] | ADDONS["sma"] | {"lr_schedule": "cosine"}
GRAPH_CASES += [pytest.param(name, SEVERAL_ADDONS, 30, id=name) for name in ("FACT", "SAGM")]


@pytest.mark.parametrize(("name", "hparams", "length"), GRAPH_CASES)
def test_each_addon_is_the_same_under_graph_replay_and_never_waits(name, hparams, length, gpu, data):
    states = []
    for settings in (SpeedSettings(), SpeedSettings(cuda_graphs=True)):
        run = open_run(data, name, "cuda", batch_size=2, **hparams)
        run.algorithm.set_length(length)
        run.apply_speed(settings, "")
        stepper = Stepper(run.algorithm, run.data, 2, settings)
        for step, batch in enumerate(run.data.training_batches(run.sources, 0, range(6))):
            gpu.waits_raise = step > 0
            stepper(batch)
            gpu.waits_raise = False
            if run.algorithm.wants_validation(step, length):
                run.algorithm.observe_validation(1.0)
        states.append({key: tensor.cpu() for key, tensor in run.algorithm.state_dict().items()})
    assert gpu.replays == 3
    assert_same_weights(*states)


@pytest.mark.parametrize("name", BASELINES)
@pytest.mark.parametrize(("steps", "draw"), [(1, 0), (3, 1)])
def test_a_rival_is_erm_with_its_addon_at_any_length(name, steps, draw, data, tmp_path):
    addon = algorithms.get_algorithm_class(name).ADDON
    assert train(data, tmp_path / "rival", algorithm=name, steps=steps, hparams_seed=draw) == 0
    assert train(data, tmp_path / "erm", hparams=addon, steps=steps, hparams_seed=draw) == 0
    assert records(tmp_path / "rival")[0]["hparams"] == records(tmp_path / "erm")[0]["hparams"]
    assert_same_weights(weights(tmp_path / "rival"), weights(tmp_path / "erm"))
    assert hparams_registry.searched_names(name, "PACS", {}) > hparams_registry.searched_names("ERM", "PACS", {})


def test_a_plugin_takes_the_addons_and_keeps_names_that_it_had_first(data, tmp_path, monkeypatch):
    plugin = {"algorithm": "Faulty", "plugins": "tests.support.faulty_plugin"}
    assert train(data, tmp_path / "plain", **plugin) == 0
    assert train(data, tmp_path / "styled", **plugin, hparams=ADDONS["dsu"]) == 0
    assert records(tmp_path / "plain")[0]["loss"] != records(tmp_path / "styled")[0]["loss"]

    class MixStyle(algorithms.ERM):
        @classmethod
        def hparam_space(cls, context):
            return super().hparam_space(context) | {"style": Hparam("dsu"), "averaging": Hparam(3)}

    monkeypatch.setattr(algorithms, "_CLASSES", dict(algorithms._CLASSES))
    monkeypatch.setattr(algorithms.plugins, "_registered", {})
    algorithms.register_algorithm(MixStyle)
    assert train(data, tmp_path / "plugin", algorithm="MixStyle") == 0
    assert records(tmp_path / "plugin")[-1]["loss"] == records(tmp_path / "plain")[-1]["loss"]
