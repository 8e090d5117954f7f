import functools
import os
from unittest import mock

import pytest
import torch

from domainbed_ext import algorithms, datasets, metrics, plugins
from domainbed_ext.sweeping import launchers
from domainbed_ext.training import trainer
from domainbed_ext.utils import log
from tests.support import helpers, hub_models
from tests.support.pretend_cuda import pretend_cuda


@pytest.fixture(scope="session", autouse=True)
def _own_cache_and_one_thread(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DOMAINBED_EXT_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("OMP_NUM_THREADS", "1")
        patch.setenv("PYTHONPATH", os.pathsep.join(filter(None, [str(helpers.ROOT), os.environ.get("PYTHONPATH")])))
        torch.set_num_threads(1)
        yield


@pytest.fixture(autouse=True)
def _cpu_outside_the_gpu_tests(request, monkeypatch):
    """Bit-for-bit comparisons hold on a CPU alone."""
    if torch.cuda.device_count() and request.node.path.name != "test_gpu.py":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)


@pytest.fixture(autouse=True)
def _each_test_gets_its_warnings():
    log.warn_once.cache_clear()


@pytest.fixture
def own_registries(monkeypatch):
    """What the test registers is gone afterwards, or later tests would sweep it."""
    monkeypatch.setattr(algorithms, "ALGORITHMS", algorithms.ALGORITHMS.copy())
    monkeypatch.setattr(datasets, "DATASETS", datasets.DATASETS.copy())
    with (
        mock.patch.dict(datasets._CLASSES),
        mock.patch.dict(algorithms._CLASSES),
        mock.patch.dict(plugins._registered),
        mock.patch.dict(trainer.HOOKS),
        mock.patch.dict(metrics.METRICS),
        mock.patch.dict(launchers.LAUNCHERS),
    ):
        yield


@pytest.fixture
def gpu(_cpu_outside_the_gpu_tests):
    with pretend_cuda() as state:
        yield state


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """Three domains of three classes. Tests that change it make their own."""
    return helpers.make_folder(tmp_path_factory.mktemp("data") / "animals")


@pytest.fixture(scope="session")
def hub_model(tmp_path_factory):
    """The backbone's name for a small model of a family, saved as transformers saves it."""
    root = tmp_path_factory.mktemp("hub")
    return functools.cache(lambda family: f"hf:{hub_models.save(family, root / family)}")


@pytest.fixture
def said(capsys):
    """All that was printed since the last call."""
    return lambda: "".join(capsys.readouterr())
