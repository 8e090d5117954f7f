"""A damaged cache is noticed and mended."""

import random

import pandas as pd
import pytest

from domainbed_ext.utils.cache_dir import cache_dir
from tests.support.helpers import make_folder, train, untimed


def largest_file(pattern):
    files = sorted(path for path in cache_dir().glob(pattern) if path.is_file())
    return max(files, key=lambda path: path.stat().st_size)


def cuts(path, seed, count=4):
    """Returns a file's content cut off at its start, at the end of a line, and at random bytes."""
    whole = path.read_bytes()
    places = [0, whole.find(b"\n") + 1, *random.Random(f"{seed}{path.name}").sample(range(len(whole)), count)]
    return [whole[:place] for place in dict.fromkeys(places) if place < len(whole)]


@pytest.mark.parametrize(
    "pattern", ["images*/*/notes/rows", "images*/*/pixels/rows", "images*/*/pixels/keys", "digests*/**/*"]
)
def test_a_cut_in_the_cache_is_mended(pattern, tmp_path, monkeypatch):
    monkeypatch.setenv("DOMAINBED_EXT_CACHE", str(tmp_path / "cache"))
    root = make_folder(tmp_path / "data")
    assert train(root, tmp_path / "whole", steps=2) == 0
    file = largest_file(pattern)
    for number, content in enumerate(cuts(file, 3, 2)):
        file.write_bytes(content)
        assert train(root, tmp_path / str(number), steps=2) == 0
        assert untimed(tmp_path / str(number)) == untimed(tmp_path / "whole")


def overwrite(path, byte, length):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(bytes([byte]) * min(length, path.stat().st_size // 2))


def test_damage_inside_the_cache_is_mended(data, hub_model, tmp_path, monkeypatch, said):
    monkeypatch.setenv("DOMAINBED_EXT_CACHE", str(tmp_path / "cache"))
    cases = [("images*/*/pixels/rows", 0), ("digests*/**/*", 255), ("prefixes*/*/rows", 0), ("prefixes*/*/keys", 255)]
    for number, (pattern, byte) in enumerate(cases):
        hparams = {"backbone": hub_model("dinov2"), "train_last_blocks": 1} if number > 1 else {}
        whole, flags = tmp_path / f"whole{number > 1}", {"steps": 1, "hparams": hparams | {"data_placement": "stream"}}
        assert whole.exists() or train(data, whole, **flags) == 0
        overwrite(largest_file(pattern), byte, 10_000)
        for turn in ("mends", "mended"):
            said()
            assert train(data, tmp_path / f"{turn}{number}", **flags) == 0
            ours, right = (pd.DataFrame(untimed(run)) for run in (tmp_path / f"{turn}{number}", whole))
            pd.testing.assert_frame_equal(ours, right, rtol=1e-5)
            assert byte or ("are damaged" in said()) == (turn == "mends")
