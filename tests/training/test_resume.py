"""A run that is killed or interrupted ends exactly as an unbroken one."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from domainbed_ext.training.hooks.builtin import Checkpoints
from tests.support.helpers import (
    assert_same_weights,
    interrupted_after,
    records,
    train,
    train_flags,
    untimed,
    weights,
    words,
)


@pytest.mark.parametrize(
    ("seed", "name", "hparams"),
    [
        (0, "ERM", {"optimizer": "sgd", "lr": 0.01, "ema_rate": 0.1}),
        (1, "CORAL", {"data_placement": "stream"}),
        (2, "CMCL", {"n_b": 2, "n_c": 2}),
        (3, "VAUE", {"tau": 0.5}),
    ],
)
def test_a_run_killed_again_and_again_ends_as_the_unbroken_one(seed, name, hparams, data, tmp_path):
    flags = {"algorithm": name, "steps": 32, "checkpoint_freq": 3, "hparams": {"data_augmentation": True} | hparams}
    assert train(data, tmp_path / "whole", **flags) == 0
    killer = [sys.executable, "-m", "tests.support.killer", str(seed)]
    done = subprocess.run(
        killer + words(train_flags(data, tmp_path / "killed", **flags)), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(f"killed in a {place}" in done.stdout for place in ("write", "step", "evaluation", "rename"))
    assert done.stdout.count("Resuming") >= 3

    assert untimed(tmp_path / "killed") == untimed(tmp_path / "whole")
    for file in ("model.pkl", "model_best.pkl"):
        assert_same_weights(weights(tmp_path / "killed", file), weights(tmp_path / "whole", file))
    assert set(os.listdir(tmp_path / "killed")) == set(os.listdir(tmp_path / "whole"))


def test_a_paused_run_goes_on_to_the_same_end(data, tmp_path, said):
    assert train(data, tmp_path / "whole", steps=7) == 0
    assert train(data, tmp_path / "run", steps=7, stop_after=3) == 0
    assert "Paused after step 4." in said() and (tmp_path / "run/paused").exists()
    assert train(data, tmp_path / "run", steps=7) == 0
    assert untimed(tmp_path / "run") == untimed(tmp_path / "whole") and not (tmp_path / "run/paused").exists()


def test_a_derived_run_that_resumes_keeps_what_its_sources_chose(data, tmp_path, monkeypatch):
    assert train(data, tmp_path / "parent") == 0
    flags = {"algorithm": "DerivedT3A", "parents": "parent", "steps": 1}
    assert train(data, tmp_path / "whole", **flags) == 0

    def interrupt(hook, trainer):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Checkpoints, "on_end", interrupt)
        assert train(data, tmp_path / "run", **flags) == 130
    assert train(data, tmp_path / "run", **flags) == 0
    resumed, whole = (records(tmp_path / name)[0]["run"]["lineage"] for name in ("run", "whole"))
    assert resumed == whole and whole["choice"]


def as_release_3_stored_it(folder):
    """Rewrites the records of a run that was told not to divide Eq. 16, as release 0.3 did without being told."""

    def strip(fields):
        typed = json.loads(fields["args"]["hparams"])
        del typed["divide_moment_loss"], fields["hparams"]["divide_moment_loss"]
        fields["args"]["hparams"], fields["run"]["package_version"] = json.dumps(typed), "0.3.0"
        fields["run"]["chosen"].remove("divide_moment_loss")
        return fields

    stripped = "".join(json.dumps(strip(record), sort_keys=True) + "\n" for record in records(folder))
    (folder / "results.jsonl").write_text(stripped)


def test_a_run_that_began_before_eq_16_was_divided_resumes_as_it_began(data, tmp_path):
    hparams = {"optimizer": "sgd", "lr": 0.05, "lambda_mean": 5.0, "n_b": 1, "n_c": 1}
    flags = {"algorithm": "CMCL", "steps": 8, "checkpoint_freq": 3}
    assert train(data, tmp_path / "whole", **flags, hparams=hparams | {"divide_moment_loss": False}) == 0
    assert train(data, tmp_path / "today", **flags, hparams=hparams) == 0
    with interrupted_after(5):
        assert train(data, tmp_path / "run", **flags, hparams=hparams | {"divide_moment_loss": False}) == 1
    as_release_3_stored_it(tmp_path / "run")
    shutil.copytree(tmp_path / "run", tmp_path / "other")
    assert train(data, tmp_path / "run", **flags, hparams=hparams) == 0
    whole, resumed, today = ([r["loss"] for r in untimed(tmp_path / name)] for name in ("whole", "run", "today"))
    assert resumed == whole != today
    assert train(data, tmp_path / "other", **flags, hparams=hparams | {"divide_moment_loss": True}) == 2
