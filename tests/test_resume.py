import subprocess
import sys

import pytest

from tests.helpers import assert_same_weights, train, train_flags, untimed, weights, words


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
    line = [sys.executable, "-m", "tests.killer", str(seed), *words(train_flags(data, tmp_path / "killed", **flags))]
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
