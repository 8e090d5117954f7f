"""Loading a run as a module."""

import sys

import numpy as np
import pytest
import torch

import domainbed_ext
from domainbed_ext.errors import UserError
from tests.support.helpers import command, train


def test_a_model_scales_uint8_images_and_refuses_other_ranges(runs):
    model = domainbed_ext.load_model(runs / "ERM")
    pixels = torch.randint(256, (3, 3, 16, 16), dtype=torch.uint8)
    torch.testing.assert_close(model.predict(pixels), model.predict(pixels / 255))
    for wrong in (pixels.float(), (pixels / 255 - 0.45) / 0.22):
        with pytest.raises(UserError, match=r"floats in \[0, 1\]"):
            model.predict(wrong)


def test_tiny_uncertainties_keep_their_digits(runs):
    model = domainbed_ext.load_model(runs / "ERM")
    model.forward = lambda images: torch.tensor([[80.0, 0.0, 0.0]])
    _, uncertainty = model.predict(torch.zeros(1, 3, 16, 16))
    assert uncertainty.item() == pytest.approx(2 * np.exp(-80), rel=1e-9, abs=0)


def test_what_is_no_model_is_explained(runs, data, tmp_path, said):
    assert train(data, tmp_path / "bare", skip_model_save=True) == 0
    (tmp_path / "cut.pkl").write_bytes((runs / "ERM" / "model.pkl").read_bytes()[:1000])
    cases = {tmp_path / "bare": "--skip_model_save", runs: "not a run's folder", tmp_path / "cut.pkl": "damaged"}
    for path, message in cases.items():
        assert command("evaluate", model=path) == 2 and message in said()


def test_a_model_of_a_plugin_names_it_and_does_not_import_it(runs, tmp_path, said):
    saved = torch.load(runs / "ERM" / "model_best.pkl", weights_only=True)
    saved["args"] |= {"algorithm": "Ours", "plugins": ["this"]}
    torch.save(saved, tmp_path / "model.pkl")
    assert command("evaluate", model=tmp_path / "model.pkl") == 2
    assert "trained with --plugins this" in said() and "this" not in sys.modules
