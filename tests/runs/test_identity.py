"""A run is known by what ran, and on what."""

import json
import os
import shutil
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from domainbed_ext import algorithms, datasets, hparams_registry
from domainbed_ext.datasets import folders
from domainbed_ext.datasets.loader import image_cache
from domainbed_ext.hparam import Hparam
from domainbed_ext.reporting.collect import build_report
from tests.support import layouts
from tests.support.helpers import (
    METHODS,
    ROOT,
    TINY,
    command,
    fill_the_disk_at_write,
    launch,
    main_tables,
    make_folder,
    records,
    run_folders,
    train,
    write_picture,
)


@pytest.mark.parametrize("name", METHODS)
def test_the_stored_loss_curves(name, data, tmp_path):
    stored = json.loads((ROOT / "tests/fixtures/loss_curves.json").read_text())[name]
    hparams = stored["hparams"] | {"aug_preset": "domainbed"}
    assert train(data, tmp_path, algorithm=name, steps=12, checkpoint_freq=1, hparams=hparams) == 0
    assert [record["loss"] for record in records(tmp_path)] == pytest.approx(stored["losses"], rel=1e-3)


def test_a_new_domain_makes_other_runs_and_is_held_out_too(tmp_path, said):
    root, sweep = make_folder(tmp_path / "d"), tmp_path / "sweep"
    assert launch(root, sweep) == 0
    make_folder(root, domains=["video"])
    said()
    assert launch(root, sweep) == 0
    output = said()
    assert "4 not started" in output and "60 images in 4 domains" in output and "45 images in 3 domains" in output
    new, old = main_tables(sweep)
    assert new.columns == ["art", "photo", "sketch", "video", "Avg"]
    assert all(new.rows[0].cells) and all(old.rows[0].cells)
    assert "the latest" in new.title and "the latest" not in old.title and not new.commands and not old.commands


def test_added_images_make_other_runs_and_taking_them_away_finds_the_old_ones(tmp_path, said):
    root, sweep = make_folder(tmp_path / "d"), tmp_path / "sweep"
    assert launch(root, sweep) == 0
    added = write_picture(root / "art" / "cat" / "new.png")
    assert launch(root, sweep) == 0
    assert "the data has changed" in said() and len(run_folders(sweep)) == 6
    added.unlink()
    assert launch(root, sweep) == 0 and "About to launch 0 jobs" in said() and len(run_folders(sweep)) == 6


def test_two_folders_of_one_name_get_two_tables_that_say_which_data_each_saw(tmp_path):
    for place, count in (("old", 5), ("new", 6)):
        assert launch(make_folder(tmp_path / place / "images", per_class=count), tmp_path / "sweep", test_envs=0) == 0
    new, old = main_tables(tmp_path / "sweep")
    assert "54 images" in new.notes_text and "45 images" in old.notes_text and new.title != old.title
    assert all(str(tmp_path / place) in new.notes_text for place in ("old", "new"))
    report = build_report(tmp_path / "sweep")
    assert not report.left_out and not any(table.title.startswith("Averages") for table in report.tables)


def test_other_pixels_of_the_same_size_and_time_are_other_data(tmp_path, monkeypatch, said):
    def write(seed):
        random = np.random.default_rng(seed)
        for path in (tmp_path / "d" / d / c / f"{n}.tif" for d in "abc" for c in ("cat", "dog") for n in range(5)):
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(random.integers(256, size=(16, 16, 3), dtype=np.uint8)).save(path)
            os.utime(path, ns=(1, 1))

    write(0)
    assert train(tmp_path / "d", tmp_path / "first") == 0
    with monkeypatch.context() as patch:
        fill_the_disk_at_write(patch, 5)
        assert train(tmp_path / "d", tmp_path / "run") == 1
    write(1)
    assert train(tmp_path / "d", tmp_path / "run") == 2 and "the data has changed" in said()
    assert train(tmp_path / "d", tmp_path / "second") == 0
    first, second = (records(tmp_path / name)[0] for name in ("first", "second"))
    assert first["run"]["fingerprint"] != second["run"]["fingerprint"] and first["loss"] != second["loss"]


def test_an_image_that_moves_to_another_split_is_other_data(tmp_path, said):
    root, flags = layouts.build(tmp_path / "data", "DigitsDG", "dassl"), {"datasets": "DigitsDG", "test_envs": 0}
    for split in ("official", "domainbed"):
        assert launch(root, tmp_path / "sweep", split=split, **flags) == 0
    (root / "digits_dg/svhn/train/0/d2_c0_0.png").rename(root / "digits_dg/svhn/val/0/d2_c0_0.png")
    for split, jobs in (("official", "1 job"), ("domainbed", "0 jobs")):
        said()
        assert launch(root, tmp_path / "sweep", split=split, **flags) == 0 and f"About to launch {jobs}" in said()


def test_no_path_and_no_setting_for_speed_makes_another_run(data, tmp_path, monkeypatch, said):
    network = algorithms.ERM((3, 16, 16), 3, 2, {"backbone": "convnet"}).featurizer.network
    torch.save(network.state_dict(), tmp_path / "a.pth")
    shutil.copy(tmp_path / "a.pth", tmp_path / "b.pth")
    assert launch(data, tmp_path / "sweep", hparams=TINY | {"weights": str(tmp_path / "a.pth")}) == 0
    monkeypatch.chdir(shutil.copytree(data, tmp_path / "moved") / "art")
    said()
    respelled = TINY | {"weights": "../../b.pth", "precision": "bf16", "data_placement": "stream", "lr": 0.001}
    assert launch("..", tmp_path / "sweep", hparams=respelled, checkpoint_freq=300, keep_models="best") == 0
    assert "About to launch 0 jobs" in said() and len(main_tables(tmp_path / "sweep")) == 1


PLUGIN = """
from domainbed_ext import algorithms
from domainbed_ext.hparam import Hparam

@algorithms.register_algorithm
class Edited(algorithms.ERM):
    @classmethod
    def hparam_space(cls, context):
        return super().hparam_space(context) | {SPACE}
"""


@pytest.fixture
def edit(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(space):
        (tmp_path / "edited.py").write_text(PLUGIN.replace("SPACE", space))
        sys.modules.pop("edited", None)

    return write


def test_a_plugins_default_is_part_of_the_run_and_its_source_gives_a_warning(edit, data, tmp_path, said):
    def launched(**hparams):
        said()
        assert launch(data, tmp_path / "sweep", algorithms="Edited", plugins="edited", hparams=TINY | hparams) == 0
        return said()

    edit('"gain": Hparam(1.0)')
    assert "About to launch 3 jobs" in launched()
    output = launched(gain=1)
    assert "About to launch 0 jobs" in output and "Warning" not in output
    edit('"gain": Hparam(1.0), "later": Hparam(0)')
    output = launched()
    assert "About to launch 0 jobs" in output and "Warning" in output and "--retrain_edited" in output
    edit('"gain": Hparam(2.0)')
    assert "gain is 2.0, not 1.0" in launched()
    assert "About to launch 0 jobs" in launched(gain=1)
    edit('"gain": Hparam(2.0), "later": Hparam(0)')
    assert "About to launch 3 jobs" in launched(later=1)
    rows = main_tables(tmp_path / "sweep")[0].rows
    assert [row.label for row in rows] == ["Edited (gain=1.0)", "Edited (gain=2.0)", "Edited (gain=2.0, later=1)"]


def test_an_edited_recipes_tables_say_how_they_differ_and_which_is_current(data, tmp_path):
    def launched(lr, more=""):
        hparams = "".join(f"{name} = {json.dumps(value)}\n" for name, value in (TINY | {"lr": lr}).items())
        text = f'steps = 1\nn_trials = 1\n[hparams]\n{hparams}[[tables]]\ndataset = "ImageFolder"\n'
        (tmp_path / "mine.toml").write_text(f'{text}[[rows]]\nalgorithm = "ERM"\n{more}')
        flags = {"skip_confirmation": True, "command_launcher": "in_process", "test_envs": 0, "data_dir": data}
        assert command("sweep", "launch", recipe=tmp_path / "mine.toml", output_dir=tmp_path / "sweep", **flags) == 0
        return build_report(tmp_path / "sweep").tables

    launched(0.01)
    assert [len(table.rows) for table in launched(0.01, '[[rows]]\nalgorithm = "CORAL"')] == [2]
    current, earlier = launched(0.02, '[[rows]]\nalgorithm = "CORAL"')
    assert current.title.endswith("(current)") and earlier.title.endswith("(an earlier launch)")
    assert "lr is 0.01, not 0.02" in earlier.notes_text
    assert current.rows[0].runs[0].header.hparams["lr"] == 0.02
    assert launched(0.01, '[[rows]]\nalgorithm = "CORAL"')[0].rows[0].runs[0].header.hparams["lr"] == 0.01


class OneRoot(datasets.ImageDataset):
    ENVIRONMENTS = ["even", "odd"]

    @classmethod
    def build_index(cls, root, hparams):
        files = list(folders.files_below(datasets.base.data_folder(root, "OneRoot") / "art"))
        entries = [datasets.index.Entry(p[:-1], "", f.name, p + f.name, 0, *folders.marks(f.stat())) for p, f in files]
        home = datasets.base.data_folder(root, "OneRoot") / "art"
        return datasets.index.make_index([(name, home, entries[n::2]) for n, name in enumerate(cls.ENVIRONMENTS)], [])


class FromOneFile(datasets.MultipleDomainDataset):
    ENVIRONMENTS = ["a", "b"]
    INPUT_SHAPE = (3, 16, 16)

    def __init__(self, root, test_envs, hparams):
        self.input_shape, self.num_classes = self.INPUT_SHAPE, 2
        level = len(os.listdir(f"{root}/art/cat"))
        self.datasets = [[(torch.full(self.INPUT_SHAPE, n / level), n % 2) for n in range(10)]] * 2


def test_domains_that_share_a_root_have_a_cache_slot_each(data, tmp_path, monkeypatch):
    datasets.register_dataset(OneRoot)
    assert train(data, tmp_path / "first", dataset="OneRoot") == 0
    monkeypatch.setattr(image_cache, "_build", None)
    assert train(data, tmp_path / "second", dataset="OneRoot") == 0


@pytest.mark.parametrize("dataset", [OneRoot, FromOneFile])
def test_a_registered_dataset_on_two_folders_is_two_jobs(dataset, data, tmp_path):
    datasets.register_dataset(dataset)
    flags = {"datasets": dataset.__name__, "test_envs": 0, "hparams": {"backbone": "convnet", "batch_size": 2}}
    for root in (data, make_folder(tmp_path / "more", per_class=7), shutil.copytree(data, tmp_path / "copy")):
        assert launch(root, tmp_path / "sweep", **flags) == 0
    assert len(run_folders(tmp_path / "sweep")) == 2


def test_a_method_built_by_hand_gets_the_registrys_defaults_and_a_warning_of_a_typo(caplog):
    model = algorithms.CMCL((3, 32, 32), 3, 2, {"lamda_cov": 1, "vit": False, "class_balanced": False})
    (warning,) = caplog.messages
    assert "'lamda_cov'" in warning and "'lambda_cov'" in warning
    usual = hparams_registry.default_hparams("CMCL", "Debug28") | {"averaging": "ema"}
    assert model.hparams["lambda_cov"] == 0.01 and all(usual.get(k, v) == v for k, v in model.hparams.items())


def test_a_control_is_matched_on_every_shared_setting_a_new_one_too(data, tmp_path, monkeypatch):
    real = algorithms.BatchedAlgorithm.hparam_space.__func__
    with_new = classmethod(lambda cls, context: real(cls, context) | {"novelty": Hparam(0)})
    monkeypatch.setattr(algorithms.BatchedAlgorithm, "hparam_space", with_new)

    def control_of_coral():
        return main_tables(tmp_path)[0].rows[-1].against_control

    assert launch(data, tmp_path) == launch(data, tmp_path, algorithms="CORAL", hparams=TINY | {"novelty": 1}) == 0
    assert control_of_coral() is None
    assert launch(data, tmp_path, hparams=TINY | {"novelty": 1, "precision": "bf16"}) == 0
    assert control_of_coral().control == "ERM (novelty=1)"
