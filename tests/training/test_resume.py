import json
import shutil
import subprocess
import sys

import pytest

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
    ("seed", "name", "own"),
    [
        (0, "ERM", {"optimizer": "sgd", "lr": 0.01, "ema_rate": 0.1}),
        (1, "CORAL", {"data_placement": "stream"}),
        (2, "CMCL", {"n_b": 2, "n_c": 2}),
        (3, "VAUE", {"tau": 0.5}),
    ],
)
def test_a_run_killed_again_and_again_ends_as_the_unbroken_one(seed, name, own, data, tmp_path):
    flags = {"algorithm": name, "steps": 32, "checkpoint_freq": 3, "hparams": {"data_augmentation": True} | own}
    assert train(data, tmp_path / "whole", **flags) == 0
    line = [
        sys.executable,
        "-m",
        "tests.support.killer",
        str(seed),
        *words(train_flags(data, tmp_path / "killed", **flags)),
    ]
    done = subprocess.run(line, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(f"killed in a {place}" in done.stdout for place in ("write", "step", "evaluation", "rename"))
    assert done.stdout.count("Resuming") >= 3

    assert untimed(tmp_path / "killed") == untimed(tmp_path / "whole")
    for file in ("model.pkl", "model_best.pkl"):
        assert_same_weights(weights(tmp_path / "killed", file), weights(tmp_path / "whole", file))
    assert {path.name for path in (tmp_path / "killed").iterdir()} == {
        path.name for path in (tmp_path / "whole").iterdir()
    }


def as_release_3_stored_it(folder):
    """For a run that was told not to divide Eq. 16, which is what that release did unasked."""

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
