"""Trained runs that several files of tests use."""

import shutil

import pytest

from tests.inference.helpers import MARKUP_NAME, write_sheet
from tests.support.helpers import METHODS, command, make_folder, train


@pytest.fixture(scope="session")
def runs(data, tmp_path_factory):
    """A folder with a run of each method on `data`."""
    home = tmp_path_factory.mktemp("runs")
    for name in METHODS:
        assert train(data, home / name, algorithm=name, steps=16, checkpoint_freq=1) == 0
    return home


@pytest.fixture(scope="session")
def _original_project(tmp_path_factory):
    home = tmp_path_factory.mktemp("project")
    make_folder(home / "data", per_class=10)
    write_sheet(home)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        for name, flags in {"run": {}, "sample": {"seed": 1, "hparams_seed": 1}, "trial": {"trial_seed": 1}}.items():
            assert train("labels.csv", name, dataset="Manifest", steps=2, keep_models="best", **flags) == 0
        assert command("calibrate", model="run") == 0
        assert command("calibrate", model="run", images="data/art", output="art.json") == 0
    return home


@pytest.fixture
def project(_original_project, tmp_path, monkeypatch):
    """A working directory with images, their sheet, three runs and two calibrations. The test may change it."""
    copy = shutil.copytree(_original_project, tmp_path / "copy")
    monkeypatch.chdir(copy)
    return copy


@pytest.fixture(scope="session")
def deployed(tmp_path_factory):
    """A calibrated run whose training images have moved to `moved`, beside it."""
    root = tmp_path_factory.mktemp("site")
    data = make_folder(root / "data", classes=(MARKUP_NAME, "dog", "fox"), per_class=40)
    assert train(data, root / "run", steps=30, checkpoint_freq=30, hparams={"averaging": "ema"}) == 0
    assert command("calibrate", model=root / "run") == 0
    shutil.move(data, root / "moved")
    return root / "run"
