"""Every built-in algorithm keeps DomainBed's contract, and gets the backbone and weights that were asked for."""

import copy
import pkgutil
import re

import pytest
import safetensors.torch
import timm
import torch
from torch.nn import functional as F

from domainbed_ext import algorithms, hparams_registry
from domainbed_ext.errors import UserError
from domainbed_ext.networks import Featurizer
from domainbed_ext.networks.averaging import WeightAverage
from domainbed_ext.networks.backbones import build
from tests.support import equations
from tests.support.helpers import METHODS, ROOT, make_algorithm, minibatches


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize("domains", [2, 4])
def test_domainbeds_contract_and_learning(name, domains):
    hparams = hparams_registry.default_hparams(name, "DemoDigits") | ({"n_b": 1} if name == "CMCL" else {})
    torch.manual_seed(0)
    model = algorithms.get_algorithm_class(name)((3, 32, 32), 3, domains, hparams)
    batch = [(x + 2 * F.one_hot(y, 3)[..., None, None], y) for x, y in minibatches(0, [3] * domains, 32, 3)]
    results = [model.update(batch) for _ in range(20)]
    assert len({tuple(result) for result in results}) == 1
    assert all(type(value) is float for result in results for value in result.values())
    x, y = (torch.cat(parts) for parts in zip(*batch, strict=True))
    assert torch.equal(model.eval().predict(x).argmax(1), y)


@pytest.mark.parametrize("name", ["ERM", "CORAL"])
def test_erm_and_coral_follow_their_equations(name):
    model = make_algorithm(name, **({"mmd_gamma": 5} if name == "CORAL" else {})).double()
    plain, batch = copy.deepcopy(model), minibatches(0, dtype=torch.float64)
    zs = [plain.featurizer(x) for x, _ in batch]
    loss = -sum(equations.log_p(plain.classifier, z, y).mean() for z, (_, y) in zip(zs, batch, strict=True)) / 3
    penalty = equations.cmcl_14(zs) + equations.cmcl_15(zs)
    (loss + (5 * penalty if name == "CORAL" else 0)).backward()
    expected = {"loss": loss.item()} | ({"penalty": penalty.item()} if name == "CORAL" else {})
    assert model.update(batch) == pytest.approx(expected, rel=1e-12)
    torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in plain.parameters()])


@pytest.mark.parametrize("name", ["CMCL", "VAUE"])
def test_one_source_is_refused(name):
    with pytest.raises(UserError, match=f"{name}.*2"):
        make_algorithm(name, domains=1)


def test_the_code_that_the_manual_gives_for_each_equation_exists():
    rows = re.findall(r"^\| \d[^|]* \| `([\w.]+)`(:.*)?", (ROOT / "docs/methods.md").read_text(), re.M)
    names = []
    for path, members in rows:
        names += [f"{path}.{member}" for member in re.findall(r"`(\w+)`", members)] or [path]
    assert len(names) > 12
    assert all(callable(pkgutil.resolve_name(f"domainbed_ext.{name}")) for name in names)


@pytest.mark.parametrize("warmup", [False, True])
def test_averaging_is_eq_23_for_weights_and_batch_norm_statistics(warmup):
    online = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3)).double()
    average = WeightAverage(online, 0.3, warmup).train()
    expected = {name: value.clone() for name, value in online.state_dict().items() if value.is_floating_point()}
    for update in range(30):
        rate = max(0.3, 9 / (10 + update)) if warmup else 0.3
        for name in expected:
            expected[name] += rate * (online.state_dict()[name].uniform_() - expected[name])
        average.follow(online)
    torch.testing.assert_close({name: average.model.state_dict()[name] for name in expected}, expected)
    assert not any(module.training for module in average.modules())


@pytest.mark.parametrize(
    ("dataset", "overrides", "expected"),
    [
        ("PACS", {}, "resnet50.tv_in1k"),
        ("PACS", {"resnet18": True}, "resnet18.tv_in1k"),
        ("PACS", {"resnet50_augmix": True}, "resnet50.ram_in1k"),
        ("PACS", {"backbone": "resnet18"}, "resnet18.a1_in1k"),
        ("DigitsDG", {}, "convnet"),
        ("Debug28", {}, "mnist_cnn"),
    ],
)
def test_the_backbone_is_recorded_by_its_full_name(dataset, overrides, expected):
    assert hparams_registry.resolve("ERM", dataset, 0, 0, overrides)["backbone"] == expected


@pytest.mark.parametrize("frozen", [True, False])
def test_freeze_bn(frozen):
    model = make_algorithm(
        "ERM", 32, backbone="resnet18", weights="random", freeze_bn=frozen, resnet_dropout=0.5
    ).train()
    norm = model.featurizer.network.bn1
    model.update(minibatches(0, side=32))
    assert bool((norm.running_mean == 0).all()) == frozen
    assert norm.weight.grad is not None and model.featurizer.dropout.p == 0.5


@pytest.fixture(scope="module")
def resnet_state():
    return timm.create_model("resnet10t").state_dict()


@pytest.mark.parametrize("form", ["safetensors", "pth", "data-parallel", "headless"])
def test_weights_from_a_file(tmp_path, resnet_state, form):
    path = tmp_path / ("w.safetensors" if form == "safetensors" else "w.pth")
    if form == "safetensors":
        safetensors.torch.save_file(resnet_state, path)
    elif form == "data-parallel":
        torch.save({"state_dict": {f"module.{name}": value for name, value in resnet_state.items()}}, path)
    else:
        torch.save({name: value for name, value in resnet_state.items() if form == "pth" or "fc" not in name}, path)
    hparams = {"backbone": "resnet10t", "weights": str(path)}
    loaded = Featurizer((3, 32, 32), hparams).network.state_dict()
    assert all(torch.equal(value, resnet_state[name]) for name, value in loaded.items())
    assert f"resnet10t from {path.name} (SHA-256" in build.describe(hparams)


def test_wrong_weights_are_refused_and_never_replaced_by_random_ones(tmp_path, resnet_state, monkeypatch):
    torch.save(resnet_state, tmp_path / "other.pth")
    (tmp_path / "page.pth").write_text("<html>")
    for name in ("other", "page", "gone"):
        with pytest.raises(UserError, match=f"{name}.pth"):
            Featurizer((3, 32, 32), {"backbone": "resnet18", "weights": str(tmp_path / f"{name}.pth")})

    def offline(*arguments, **options):
        raise OSError("no route to host")

    monkeypatch.setattr(timm, "create_model", offline)
    with pytest.raises(UserError, match=r'no route to host.*huggingface.co/timm/resnet34.tv_in1k.*"weights"'):
        Featurizer((3, 32, 32), {"backbone": "resnet34.tv_in1k"})
