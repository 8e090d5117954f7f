"""Images that are deep, dim, damaged or oddly named."""

import io
import os

import numpy as np
import pandas as pd
import pytest
from PIL import Image, features

import domainbed_ext
from domainbed_ext.datasets.images import decoding
from tests.support.helpers import TINY, command, launch, make_folder, picture, records, train


def write_deep(root, top, dtype, suffix):
    """The left half of a cat is bright, and the right half of a dog."""
    random = np.random.default_rng(0)
    for path in (root / d / c / f"{n}.{suffix}" for d in "abc" for c in ("cat", "dog") for n in range(5)):
        values = random.uniform(0, 0.4, (16, 16))
        values[:, :8] += 0.6 * (path.parent.name == "cat")
        values[:, 8:] += 0.6 * (path.parent.name == "dog")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((values * top).astype(dtype)).save(path)
    return root


@pytest.mark.parametrize(
    ("top", "dtype", "suffix", "advice"),
    [(4095, np.uint16, "png", "[0, 4095]"), (1023, np.uint16, "tif", "[0, 1023]"), (1, np.float32, "tif", "[0, 1]")],
)
def test_deep_images_are_refused_until_their_range_is_set(top, dtype, suffix, advice, tmp_path, said):
    root = write_deep(tmp_path / "data", top, dtype, suffix)
    assert train(root, tmp_path / "run") == 2
    output = said()
    assert "pixel_range" in output and advice in output
    assert command("inspect_data", dataset="ImageFolder", data_dir=root, output_dir=tmp_path, hparams=TINY) == 1
    assert "No problem files" not in said()
    assert train(root, tmp_path / "run", steps=30, hparams={"pixel_range": [0, top]}) == 0
    assert records(tmp_path / "run")[-1]["env0_in_acc"] == 1
    images = domainbed_ext.load_model(tmp_path / "run").read_images(sorted((root / "a" / "cat").iterdir()))
    assert images.max() > 0.97 and images.min() < 0.03
    assert command("predict", model=tmp_path / "run", images=root / "a", output=tmp_path / "out.csv") == 0
    assert list(pd.read_csv(tmp_path / "out.csv")["class"]) == ["cat"] * 5 + ["dog"] * 5


def test_dim_and_constant_images_are_named_whatever_their_depth(tmp_path, said):
    assert train(write_deep(tmp_path / "dim", 2**13, np.uint16, "png"), tmp_path / "first") == 2
    assert "[0, 8191]" in said()
    root = write_deep(tmp_path / "masks", 2, np.uint8, "png")
    assert train(root, tmp_path / "second") == 2 and "allow_constant_images" in said()
    assert train(root, tmp_path / "second", hparams={"allow_constant_images": True}) == 0
    for number, path in enumerate(sorted(root.rglob("*.png"))):
        Image.new("L", (16, 16), number % 10 * 25).save(path)
    said()
    assert train(root, tmp_path / "shades") == 0 and "nearly constant" in said()


@pytest.mark.parametrize("kind", ["AVIF", "WEBP", "PNG", "JPEG", "TIFF", "GIF", "BMP"])
def test_no_damage_to_a_file_gives_a_traceback(kind, tmp_path):
    if kind == "AVIF" and not features.check("avif"):
        pytest.skip("this Pillow reads no AVIF")
    content, random = io.BytesIO(), np.random.default_rng(0)
    picture("a", size=(64, 64)).save(content, kind)
    whole = content.getvalue()
    versions = [
        whole[:-60] + bytes(60),
        *(whole[:n] + bytes(8) + whole[n + 8 :] for n in random.integers(200, size=12)),
    ]
    for number, version in enumerate(versions):
        (tmp_path / str(number)).write_bytes(version)
    decoded = list(decoding.decode_all(tmp_path, list(map(str, range(len(versions)))), 16))
    assert all(image.problem if image.pixels is None else image.pixels.shape == (16, 16, 3) for image in decoded)


def test_a_file_that_could_not_be_opened_once_is_read_again(tmp_path, monkeypatch, said):
    root, real = make_folder(tmp_path / "data"), Image.open

    def refusing(path):
        if path == root / "art/cat/0.png":
            raise PermissionError("Permission denied")
        return real(path)

    with monkeypatch.context() as patch:
        patch.setattr(Image, "open", refusing)
        assert train(root, tmp_path / "run") == 2 and "Permission denied" in said()
    assert train(root, tmp_path / "run") == 0


def test_names_that_are_not_utf8_are_written_escaped(tmp_path):
    odd = os.fsdecode(b"caf\xe9")
    root, sweep = make_folder(tmp_path / "data", [odd, "b", "c"], ["cat", odd]), tmp_path / "sweep"
    assert launch(root, sweep, algorithms="VAUE", test_envs=2) == 0
    assert command("collect_results", input_dir=sweep, markdown=True, csv=True, html=True, latex=True) == 0
    assert all("udce9" in (sweep / f"results.{kind}").read_text() for kind in ("md", "csv", "html", "tex"))
    (run,) = sweep.glob("*/done")
    assert command("predict", model=run.parent, images=root / odd, output=tmp_path / "out.csv") == 0
    assert all("caf\\udce9" in path for path in pd.read_csv(tmp_path / "out.csv").path)
    assert command("evaluate", model=run.parent, output=tmp_path / "scores.json") == 0
    assert command("plot", "uncertainty", runs=run.parent, output=tmp_path / "figure", plugins="json") == 0
    assert command("inspect_data", dataset="ImageFolder", data_dir=root, output_dir=tmp_path, hparams=TINY) == 0
