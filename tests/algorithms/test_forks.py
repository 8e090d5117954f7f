"""The algorithms of DomainBed's forks train here, or are refused by name. The fork is a small one of our own."""

import sys

import pytest
import torch

from domainbed_ext import algorithms, hparams_registry
from domainbed_ext.algorithms import from_domainbed
from domainbed_ext.algorithms.forks.featurizers import StagedFeaturizer
from domainbed_ext.errors import UserError
from tests.support.helpers import assert_resumes_exactly, command, records, train

FORK = {
    "config.yaml": "swad: valley\nmodel: resnet50\npull: 1e-2\n",
    "domainbed/trainer.py": "def train(hparams): return hparams['swad'], hparams['cutout']",
    "domainbed/script.py": "hparams = {'self_supervised': True}",
    "domainbed/networks.py": """
def pick(hparams):
    return hparams.model, hparams["pretrained"], hparams["self_supervised"], hparams.get("arch")
def Featurizer(input_shape, hparams):
    raise AssertionError(pick(hparams))
def URFeaturizer(input_shape, hparams, **options):
    raise AssertionError(pick(hparams))
def scale(hparams):
    return hparams["gain"]
""",
    "domainbed/hparams_registry.py": """
def default_hparams(algorithm, dataset):
    switches = {"pretrained": True, "self_supervised": False, "cutout": False}
    return {"lr": 0.01, "batch_size": 4, "gain": 1.0, **switches} | ({"arch": "vit"} if algorithm == "Pairs" else {})
def random_hparams(algorithm, dataset, seed):
    return default_hparams(algorithm, dataset) | {"self_supervised": True}
""",
    "domainbed/algorithms/__init__.py": "from .methods import *",
    "domainbed/algorithms/methods.py": """
import torch
from domainbed import networks
from domainbed.networks import Featurizer, URFeaturizer

class Algorithm(torch.nn.Module):
    def finish(self, num_classes, hparams):
        self.model = torch.nn.Sequential(self.featurizer, torch.nn.Linear(self.featurizer.n_outputs, num_classes))
        self.optimizer = torch.optim.SGD(self.model.train().parameters(), hparams.lr)
    def descend(self, x, y, penalty=0):
        loss = torch.nn.functional.cross_entropy(self.predict(torch.cat(x)), torch.cat(y)) + penalty
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return {"loss": loss.item()}
    def predict(self, x):
        return self.model(x)

class Lists(Algorithm):
    def __init__(self, input_shape, num_classes, num_domains, hparams):
        super().__init__()
        self.featurizer, self.gain = Featurizer(input_shape, hparams), networks.scale(hparams)
        self.finish(num_classes, hparams)
    def update(self, x, y, **kwargs):
        return self.descend(x, y) | {"domains": len(x), "given_step": kwargs["step"], "gain": self.gain}

class Anchored(Algorithm):
    def __init__(self, input_shape, num_classes, num_domains, hparams):
        super().__init__()
        self.anchor = URFeaturizer(input_shape, hparams, freeze="all", feat_layers="stem_block")
        self.featurizer = URFeaturizer(input_shape, hparams, feat_layers="stem_block")
        self.finish(num_classes, hparams)
    def update(self, x, y, **kwargs):
        (_, ours), (_, anchors) = (network(x[0], ret_feats=True) for network in (self.featurizer, self.anchor))
        gap = sum(torch.dist(one, other) for one, other in zip(ours, anchors))
        return self.descend(x, y, self.hparams.pull * gap) | {"gap": gap.item()}

class Pairs(Lists):
    def update(self, minibatches):
        return self.descend(*zip(*minibatches))

class NeedsDomains(Lists):
    def update(self, x, y, domain_labels, **kwargs): ...

class NeedsViews(Lists):
    transforms = {"x_strong": None}

class NeedsCuda(Lists):
    def update(self, x, y, **kwargs):
        torch.zeros(1).cuda()

class NeedsAnArgument(Lists):
    def update(self, x, y, **kwargs):
        return self.hparams["from_argparse"]

class OwnNetwork(Algorithm):
    def update(self, x, y, **kwargs): ...

class GivesANetwork(Lists):
    def __init__(self, input_shape, num_classes, num_domains, hparams):
        assert input_shape[1:3] == (224, 224)
        self.featurizer = networks.ResNet(input_shape, hparams, download_a_network())

class NeedsLargeImages(Lists):
    def __init__(self, input_shape, *arguments):
        assert input_shape[1:3] == (224, 224)

class MIRO(Anchored): ...

class SAGM(torch.optim.SGD): ...
""",
}


@pytest.fixture(autouse=True)
def fork(tmp_path, monkeypatch):
    """Puts the fork in the place of any other checkout."""

    def forget_the_checkout():
        from_domainbed.share_backbones.cache_clear()
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "domainbed"}

    root = tmp_path / "fork"
    for name, text in (FORK | {"domainbed/__init__.py": ""}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    monkeypatch.syspath_prepend(root)
    other_checkout = forget_the_checkout()
    yield
    forget_the_checkout()
    sys.modules.update(other_checkout)


def test_an_update_over_lists_trains_resumes_and_loads(data, tmp_path):
    assert_resumes_exactly(data, tmp_path, algorithm="Lists", hparams={"gain": 3, "averaging": "sma"})
    *_, before, last = records(tmp_path / "run")
    assert (last["domains"], last["gain"]) == (2, 3)
    assert last["given_step"] == (before["step"] + 1 + last["step"]) / 2
    assert command("evaluate", model=tmp_path / "run") == 0


def test_a_method_that_compares_stages_gets_those_of_our_backbone(data, tmp_path):
    assert train(data, tmp_path / "run", algorithm="Anchored") == 0
    last = records(tmp_path / "run")[-1]
    assert last["gap"] > 0 and last["hparams"]["pull"] == 0.01


def test_a_resnet_gives_its_stem_and_its_four_stages():
    hparams = {"backbone": "resnet18", "weights": "random"}
    featurizer = StagedFeaturizer((3, 32, 32), hparams, freeze="all", feat_layers="stem_block")
    features, stages = featurizer(torch.rand(2, 3, 32, 32), ret_feats=True)
    assert [stage.shape[1] for stage in stages] == [64, 64, 128, 256, 512] and not features.requires_grad


@pytest.mark.parametrize(
    "given", [{"self_supervised": True}, {"pretrained": False}, {"model": "clip"}, {"swad": "valley"}, {"cutout": True}]
)
def test_a_setting_that_only_the_forks_networks_or_loop_read_is_refused(given, data, tmp_path, said):
    assert train(data, tmp_path / "run", algorithm="Lists", hparams=given) == 2
    assert f'"{next(iter(given))}"' in said() and not (tmp_path / "run" / "results.jsonl").exists()


@pytest.mark.parametrize("advised", [{"weights": "random"}, {"averaging": "swad"}, {"augment_validation": True}])
def test_our_settings_that_the_refusals_name_are_taken(advised):
    assert advised.items() <= hparams_registry.resolve("Lists", "PACS", 0, 0, advised).items()


@pytest.mark.parametrize("sample", [0, 1])
def test_such_a_setting_is_never_recorded_as_on(sample):
    hparams = hparams_registry.resolve("Lists", "PACS", sample, 0, {"cutout": False})
    assert hparams["self_supervised"] is False and hparams.keys().isdisjoint({"pretrained", "model", "swad"})


def test_a_default_that_chooses_the_forks_network_is_refused_until_a_backbone_is_named(data, tmp_path):
    with pytest.raises(UserError, match=r"arch.*backbone"):
        hparams_registry.resolve("Pairs", "PACS", 0, 0, {})
    assert train(data, tmp_path / "run", algorithm="Pairs") == 0
    assert "arch" not in records(tmp_path / "run")[0]["hparams"]


@pytest.mark.parametrize(
    ("algorithm", "cause"),
    [
        ("NeedsDomains", "domain_labels"),
        ("NeedsViews", "x_strong"),
        ("OwnNetwork", "Featurizer"),
        ("GivesANetwork", "Featurizer"),
        ("NeedsLargeImages", "224"),
        ("NeedsAnArgument", "from_argparse"),
    ],
)
def test_what_our_loop_cannot_give_is_refused_by_name(algorithm, cause, data, tmp_path, said):
    assert train(data, tmp_path / "run", algorithm=algorithm) == 2
    output = said()
    assert algorithm in output and cause in output


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_a_call_of_cuda_without_a_gpu_is_refused_by_name(data, tmp_path, said):
    assert train(data, tmp_path / "run", algorithm="NeedsCuda") == 2 and "needs a GPU" in said()


def test_a_forks_optimiser_does_not_hide_our_method_of_its_name():
    assert algorithms.get_algorithm_class("SAGM") is algorithms.SAGM


def test_a_forks_method_takes_the_place_of_ours_of_its_name():
    assert "pull" in hparams_registry.resolve("MIRO", "PACS", 0, 0, {})


def test_a_fork_that_does_not_import_still_takes_the_place_of_our_method_of_its_name(tmp_path):
    (tmp_path / "fork/domainbed/algorithms/__init__.py").write_text("import a_missing_package")
    with pytest.raises(UserError, match="a_missing_package"):
        algorithms.get_algorithm_class("MIRO")
    assert algorithms.get_algorithm_class("FACT") is algorithms.FACT
