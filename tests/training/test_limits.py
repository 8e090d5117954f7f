"""Sizes past their limits, and work that memory cannot hold."""

import subprocess
import sys

import pytest
import torch

from domainbed_ext.utils import limits
from tests.support.helpers import (
    ROOT,
    command,
    launch,
    train,
    train_flags,
    words,
)


@pytest.mark.parametrize(
    ("flags", "limit"),
    [
        ({"n_hparams": 10**8}, limits.DRAWS),
        ({"n_trials": 10**9}, limits.TRIALS),
        ({"n_trials": 1000, "n_hparams": 1000}, limits.JOBS),
        ({"steps": 10**20}, limits.STEPS),
        ({"steps": 10**7, "checkpoint_freq": 1}, limits.CHECKPOINTS),
        ({"algorithms": "CMCL", "hparams": {"n_b": 10**9}}, limits.STAGE_STEPS),
        ({"algorithms": "CMCL", "hparams": {"n_outer": 10**9}, "steps": None}, limits.STEPS),
        ({"hparams": {"batch_size": 100_000}}, limits.BATCH_SIZE),
        ({"hparams": {"batch_size": 10**400}}, limits.BATCH_SIZE),
        ({"hparams": {"image_size": 10**5}}, limits.IMAGE_SIDE),
        ({"command_launcher": "local", "parallel_jobs": 10**9}, limits.PARALLEL_JOBS),
    ],
)
def test_a_size_past_its_limit_is_refused_with_the_limit(flags, limit, data, tmp_path, said):
    assert launch(data, tmp_path / "sweep", **flags) == 2
    assert f"{limit:,}" in said() and not (tmp_path / "sweep").exists()
    assert f"{limit:,}" in (ROOT / "docs/limits.md").read_text()


CAPPED = """
import resource, sys, psutil
from domainbed_ext.scripts import train
from domainbed_ext.training import session
import torch._dynamo
cap = psutil.Process().memory_info().vms + 2**29
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
sys.exit(train.main())
"""


def test_a_batch_that_memory_cannot_hold_gets_advice(data, tmp_path, said):
    assert train(data, tmp_path / "huge", hparams={"batch_size": 60_000, "image_size": 2048}) == 2
    assert 'lower "batch_size" or "image_size"' in said()
    flags = train_flags(data, tmp_path / "capped", hparams={"image_size": 512, "batch_size": 8})
    done = subprocess.run([sys.executable, "-c", CAPPED, *words(flags)], capture_output=True, text=True)
    assert done.returncode == 2 and "too little memory" in done.stderr and "Traceback" not in done.stderr


def no_memory(*_, **__):
    raise RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 67108864 bytes")


def test_memory_that_ends_while_the_network_is_built_is_not_blamed_on_the_images(data, tmp_path, monkeypatch, said):
    monkeypatch.setattr(torch.nn.functional, "conv2d", no_memory)
    assert train(data, tmp_path) == 2
    assert 'lower "batch_size" or "image_size"' in said()


def test_memory_that_ends_while_a_file_is_read_is_not_blamed_on_the_file(data, tmp_path, monkeypatch, said):
    assert train(data, tmp_path / "run") == 0
    monkeypatch.setattr(torch.serialization, "_load", no_memory)
    assert command("evaluate", model=tmp_path / "run") == 1
    assert train(data, tmp_path / "next", hparams={"weights": str(tmp_path / "run/model.pkl")}) == 1
    output = said()
    assert output.count("too little memory") == 2 and "cut off" not in output
