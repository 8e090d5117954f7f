"""The datasets of DomainBed and of its forks run here by name. Most tests need a checkout on PYTHONPATH."""

import shutil
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import ImageFile

import domainbed_ext
from domainbed_ext import datasets, hparams_registry
from domainbed_ext.datasets.checkout import modules
from domainbed_ext.datasets.domain_split import split_domain
from domainbed_ext.datasets.images.transform import DOMAINBED, Augmentation
from domainbed_ext.errors import UserError
from domainbed_ext.utils.seeding import seed_hash
from tests.support import layouts
from tests.support.helpers import assert_resumes_exactly, launch, main_tables, make_folder, picture, records, train

needs_checkout = pytest.mark.skipif(not modules.is_available("datasets"), reason="DomainBed is not on PYTHONPATH")
SPAWRIOUS = [f"Spawrious{kind}_{level}" for kind in ("O2O", "M2M") for level in ("easy", "medium", "hard")]
FORK = """
import os
import torch
from torchvision import datasets, transforms as T

class MultipleEnvironmentImageFolder:
    ENVIRONMENTS = None
    def __init__(self, root, test_envs, hparams):
        transform = T.Compose([*self.STEPS, T.ToTensor()])
        self.datasets = [datasets.ImageFolder(f"{root}/{name}", transform) for name in sorted(os.listdir(root))]
        self.input_shape, self.num_classes = self.datasets[0][0][0].shape, 3

class Small(MultipleEnvironmentImageFolder):
    ENVIRONMENTS, N_STEPS = ["site", "site", "S"], 7
    STEPS = [T.Resize((16, 16)), T.ColorJitter(0.2)]

class Blurred(Small):
    STEPS = [T.Resize((16, 16)), T.GaussianBlur(3)]

class AsAdvised(Blurred):
    USES_CACHE = False

class Noise:
    ENVIRONMENTS = ["a", "b"]
    def __init__(self, root):
        self.input_shape, self.num_classes = (1, 28, 28), 2
        self.datasets = [torch.utils.data.TensorDataset(torch.rand(10, 1, 28, 28), torch.arange(10) % 2)] * 2
"""


class Camelyon:
    """Has what DomainBed reads of a dataset of the package wilds."""

    TIMES = []
    metadata_fields, n_classes = ["hospital"], 2
    y_array, metadata_array = torch.arange(50) % 2, torch.arange(50)[:, None] % 5

    def __init__(self, root_dir):
        self.times = pd.to_datetime(self.TIMES)

    def get_input(self, position):
        return picture(str(int(position)), int(self.y_array[position])).convert("RGB")


@pytest.fixture(autouse=True)
def _pillows_switch_is_restored(monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", ImageFile.LOAD_TRUNCATED_IMAGES)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return layouts.build_domainbeds_own(tmp_path_factory.mktemp("theirs"))


@pytest.fixture
def imported_anew():
    """Hides the checkout's modules that are already imported."""

    def forget():
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.startswith(("domainbed.", "wilds"))}

    package, before = sys.modules.pop("domainbed", None), forget()
    yield
    forget()
    sys.modules.pop("domainbed", None)
    sys.modules.update(before | ({"domainbed": package} if package else {}))


def ours(name, root, test_envs=(0,), **given):
    hparams = hparams_registry.resolve("ERM", name, 0, 0, datasets.with_implied_hparams(name, str(root), given))
    return datasets.get_dataset_class(name)(str(root), test_envs, hparams)


@needs_checkout
@pytest.mark.parametrize("name", ["SVIRO", *SPAWRIOUS])
def test_the_domains_images_splits_and_steps_are_domainbeds(name, root):
    their_root = root if name == "SVIRO" else root / "spawrious224"
    theirs = getattr(modules.datasets_module(), name)(str(their_root), [0], {"data_augmentation": False})
    dataset, misc = ours(name, root, data_augmentation=False), modules.checkout_module("lib.misc")
    assert isinstance(dataset, datasets.ImageDataset)
    for key in ("ENVIRONMENTS", "N_STEPS", "CHECKPOINT_FREQ", "num_classes", "input_shape"):
        assert getattr(dataset, key) == getattr(theirs, key)
    for env, (our_domain, their_domain) in enumerate(zip(dataset.datasets, theirs.datasets, strict=True)):
        assert len(our_domain) == len(their_domain)
        for position in range(len(our_domain)):
            (x, y), (their_x, their_y) = our_domain[position], their_domain[position]
            assert y == their_y and torch.equal(x, their_x)
        out, inner = misc.split_dataset(their_domain, int(len(their_domain) * 0.2), seed_hash(1, env))
        split = split_domain(dataset, env, False, "domainbed", 1, 0.2)
        assert (split.out.tolist(), split.inner.tolist()) == (out.keys, inner.keys)
    # The defaults are the checkout's transform, so a sweep that is planned without the data has them too.
    assert dataset.implied_hparams(str(root)) == {}
    expected = DOMAINBED if name == "SVIRO" else DOMAINBED._replace(crop_area=1, stretch=False)
    assert Augmentation.of(dataset.hparams) == expected


@needs_checkout
def test_spawrious_is_swept_tabled_and_used(root, tmp_path):
    assert launch(root, tmp_path, datasets=SPAWRIOUS[2:4], test_envs="Test", steps=2) == 0
    assert len(main_tables(tmp_path)) >= 2
    runs = [folder.parent for folder in tmp_path.glob("*/done")]
    assert len({records(run)[0]["run"]["fingerprint"] for run in runs}) == len(runs) == 2
    assert domainbed_ext.evaluate(runs[0])
    assert set(domainbed_ext.predict(runs[0], root / "spawrious224/0/snow")["class"]) <= set(layouts.DOGS)


@needs_checkout
def test_absent_or_added_folders_are_named(root, tmp_path):
    for name, absent in (("SVIRO", "sviro"), (SPAWRIOUS[0], "desert")):
        with pytest.raises(UserError, match=absent):
            ours(name, tmp_path)
    shutil.copytree(root / "sviro", tmp_path / "sviro")
    make_folder(tmp_path / "sviro", ["backup"], ["0", "1"], per_class=1)
    with pytest.raises(UserError, match="11 domains"):
        ours("SVIRO", tmp_path)


@needs_checkout
def test_wilds_has_domainbeds_items_and_is_scored_without_augmentation(tmp_path, monkeypatch):
    monkeypatch.setattr(modules.datasets_module(), "Camelyon17Dataset", Camelyon)
    theirs = modules.datasets_module().WILDSCamelyon(str(tmp_path), [0], {"data_augmentation": True})
    monkeypatch.setattr(Camelyon, "TIMES", ["2013-10-05T02:27:17Z", "2013-10-05T02:27:17.5Z"])  # as in FMoW
    dataset = ours("WILDSCamelyon", tmp_path)
    for env in (0, 3):
        items = []
        for domain in (dataset[env], theirs[env]):
            torch.manual_seed(0)
            items.append(domain[4])
        torch.testing.assert_close(*items, rtol=0, atol=0)
    assert torch.equal(dataset.plain_datasets[3][4][0], dataset.plain_datasets[3][4][0])
    assert dataset.fingerprint(None) == ours("WILDSCamelyon", tmp_path, backbone="convnet").fingerprint(None)

    assert_resumes_exactly(tmp_path, tmp_path, dataset="WILDSCamelyon", hparams={"data_augmentation": True})
    model = domainbed_ext.load_model(tmp_path / "run")
    dataset[0].dataset.get_input(0).save(tmp_path / "patch.png")
    tested = ours("WILDSCamelyon", tmp_path, image_size=16)[0][0][0]
    torch.testing.assert_close(model.preprocessor.normalize(model.read_images([tmp_path / "patch.png"]))[0], tested)


@needs_checkout
def test_only_wilds_needs_its_package(root, imported_anew, monkeypatch):
    monkeypatch.setitem(sys.modules, "wilds", None)
    with pytest.raises(UserError, match="pip install wilds"):
        ours("WILDSFMoW", root)
    assert len(ours("SVIRO", root)) == 10 and not any(name.startswith("wilds.") for name in sys.modules)


def test_without_a_checkout_the_message_says_how_to_get_one(data, tmp_path, imported_anew, monkeypatch, said):
    monkeypatch.setitem(sys.modules, "domainbed", None)
    assert train(data, tmp_path, dataset="SVIRO") == 2 and "git clone" in said()


def test_a_forks_datasets_have_its_transform_or_are_refused_by_name(data, tmp_path, imported_anew, monkeypatch, said):
    (tmp_path / "domainbed").mkdir()
    (tmp_path / "domainbed/__init__.py").touch()
    (tmp_path / "domainbed/datasets.py").write_text(FORK)
    monkeypatch.syspath_prepend(tmp_path)
    small = ours("Small", data)
    assert (small.ENVIRONMENTS, small.N_STEPS) == (["site_0", "site_1", "S"], 7)
    assert Augmentation.of(small.hparams) == Augmentation(1, False, False, 0.2, 0, 0, 0, 0)
    assert small[0][0][0].shape == (3, 16, 16) and np.all(small[0][0][0].numpy() >= 0)

    def trains(name):
        flags = {"steps": 2, "hparams": {"backbone": "convnet"} if name == "AsAdvised" else {}}
        return domainbed_ext.train(dataset=name, data_dir=data, output_dir=tmp_path / name, **flags).folder

    with pytest.raises(UserError, match=r"GaussianBlur.*USES_CACHE"):
        trains("Blurred")
    assert records(trains("AsAdvised"))
    assert records(trains("Noise"))[0]["hparams"]["backbone"] == "mnist_cnn"
    with pytest.raises(UserError, match="Did you mean 'Noise'"):
        trains("noize")
