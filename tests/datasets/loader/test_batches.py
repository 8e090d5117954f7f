"""Decoding, the cache, batches, and inspect_data."""

import os
import shutil
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image

from domainbed_ext import hparam
from domainbed_ext.datasets.images import decoding
from domainbed_ext.datasets.loader import image_cache
from domainbed_ext.datasets.loader.batches import RunData
from domainbed_ext.errors import UserError
from domainbed_ext.runs.arguments import TrainArgs
from domainbed_ext.training import setup
from domainbed_ext.training.config import RunConfig
from tests.support import layouts
from tests.support.helpers import TINY, command, index_of, make_folder, picture, records, train, write_picture


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DOMAINBED_EXT_CACHE", str(tmp_path / "cache"))
    built, real = [], image_cache._build
    monkeypatch.setattr(
        image_cache, "_build", lambda slot, domain, *rest: built.append(domain.name) or real(slot, domain, *rest)
    )
    return built


def open_cache(root):
    return image_cache.open_domains("ImageFolder", index_of("ImageFolder", root).domains, 16)


def run_data(root, **overrides):
    args = TrainArgs(str(root), "ImageFolder", hparams=hparam.format_overrides(TINY | overrides))
    hparams = RunConfig.checked(args).hparams
    dataset, splits = setup.load_dataset(args, hparams)
    return dataset, RunData(dataset, splits, hparams, torch.device("cpu"))


def cut_in_half(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [
        ("L", "png"),
        ("P", "gif"),
        ("P", "png"),
        ("CMYK", "tiff"),
        ("RGBA", "png"),
        ("LA", "png"),
        ("I;16", "png"),
        ("I;16", "tiff"),
    ],
)
def test_every_pixel_format_gives_the_same_picture(tmp_path, mode, suffix):
    gray = picture("any").convert("L")
    image = Image.fromarray(np.asarray(gray).astype(np.uint16) * 257) if mode == "I;16" else gray.convert(mode)
    image.save(tmp_path / f"image.{suffix}")
    assert np.array_equal(decoding.open_rgb(tmp_path / f"image.{suffix}"), gray.convert("RGB"))


def test_images_are_read_as_a_viewer_shows_them(tmp_path):
    Image.new("RGBA", (4, 4), (0, 0, 0, 0)).save(tmp_path / "clear.png")
    assert np.asarray(decoding.open_rgb(tmp_path / "clear.png")).min() == 255
    exif, upright = Image.Exif(), picture("any", size=(20, 30))
    exif[0x0112] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "phone.png", exif=exif)
    assert np.array_equal(decoding.open_rgb(tmp_path / "phone.png"), upright)


@pytest.mark.parametrize("side", [13_000, 60_000])
def test_too_many_pixels_are_refused_from_the_header(tmp_path, side):
    content = bytearray(write_picture(tmp_path / "bomb.png").read_bytes())
    content[16:24] = struct.pack(">2I", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (tmp_path / "bomb.png").write_bytes(content)
    (decoded,) = decoding.decode_all(tmp_path, ["bomb.png"], 16)
    assert decoded.pixels is None and "limit" in decoded.problem


def test_a_bad_file_stops_the_run_unless_skipped_and_a_truncated_one_is_named(tmp_path, said):
    root = make_folder(tmp_path / "data")
    cut_in_half(write_picture(root / "art" / "cat" / "cut.jpg", size=(200, 200)))
    intact = run_data(root)[1].splits[1]
    (root / "photo" / "dog" / "3.png").write_text("not a picture")
    assert train(root, tmp_path / "run") == 2
    output = said()
    assert "photo/dog/3.png (not an image)" in output and "truncated" in output and "cut.jpg" in output
    assert not (tmp_path / "run" / "results.jsonl").exists()

    assert train(root, tmp_path / "run", hparams={"skip_bad_files": True}) == 0
    assert records(tmp_path / "run")[0]["run"]["counts"] == [16, 14, 15]
    skipping = run_data(root, skip_bad_files=True)[1].splits[1]
    assert skipping.inner.tolist() == [position for position in intact.inner if position != 8]


def test_the_cache_is_shared_notices_changes_and_keeps_out_of_the_data(tmp_path, own_cache):
    root = make_folder(tmp_path / "data")
    listing, first = sorted(root.rglob("*")), open_cache(root)
    open_cache(root)
    assert own_cache == ["art", "photo", "sketch"] and sorted(root.rglob("*")) == listing
    size = image_cache.size_on_disk()
    changed = write_picture(root / "photo" / "cat" / "0.png", "other")
    os.utime(changed, ns=(1, 1))
    second = open_cache(root)
    assert own_cache[3:] == ["photo"] and image_cache.size_on_disk() == size
    assert np.array_equal(
        second[1].read(np.array([0]))[0], picture("other").resize((16, 16), Image.Resampling.BILINEAR)
    )
    assert not np.array_equal(first[1].read(np.array([0])), second[1].read(np.array([0])))


def test_the_cache_can_be_moved_and_cleared_under_a_run(tmp_path, data, own_cache, monkeypatch):
    before = open_cache(data)[0].read(np.arange(15))
    (tmp_path / "cache").rename(tmp_path / "moved")
    monkeypatch.setenv("DOMAINBED_EXT_CACHE", str(tmp_path / "moved"))
    opened = open_cache(data)
    assert len(own_cache) == 3
    assert command("cache", "clear") == 0
    assert image_cache.size_on_disk() == 0 and np.array_equal(opened[0].read(np.arange(15)), before)


def test_jobs_that_start_at_once_decode_once(data, own_cache):
    with ThreadPoolExecutor(6) as pool:
        opened = list(pool.map(open_cache, [data] * 6))
    assert sorted(own_cache) == ["art", "photo", "sketch"]
    assert all(np.array_equal(each[2].read(np.arange(15)), opened[0][2].read(np.arange(15))) for each in opened)


def test_what_a_killed_builder_leaves_is_rebuilt(data, own_cache):
    expected = [cached.read(np.arange(15)) for cached in open_cache(data)]
    first, second, third = sorted(image_cache.images_dir().glob("*/*.u8"))
    first.rename(first.with_name(".half.partial"))
    second.with_suffix(".json").unlink()
    cut_in_half(third)
    assert np.array_equal([cached.read(np.arange(15)) for cached in open_cache(data)], expected)
    assert len(own_cache) == 6 and not list(image_cache.images_dir().glob("*/.*"))


def test_free_space_is_checked_before_decoding(data, own_cache, monkeypatch):
    usage = shutil.disk_usage(data)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(UserError, match=r"needs .* GB.*DOMAINBED_EXT_CACHE"):
        open_cache(data)
    assert own_cache == []


@pytest.mark.parametrize("extra", [{}, {"cache_size": 20, "class_balanced": True}])
def test_streamed_resident_and_resumed_batches_are_the_same(data, extra):
    resident, streamed = (
        run_data(data, data_placement=place, data_augmentation=True, **extra)[1] for place in ("device", "stream")
    )
    expected = list(resident.training_batches([1, 2], 7, range(8)))
    torch.testing.assert_close(list(streamed.training_batches([1, 2], 7, range(8))), expected, rtol=0, atol=0)
    torch.testing.assert_close(list(streamed.training_batches([1, 2], 7, range(5, 8))), expected[5:], rtol=0, atol=0)
    assert expected[0].inputs.shape[1] == extra.get("cache_size", 16)
    assert len({tuple(row.tolist()) for batch in expected for row in batch.draws}) == 8 * 8


def test_training_draws_all_of_the_training_split_and_nothing_else(data):
    run = run_data(data)[1]
    drawn = {row.numpy().tobytes() for batch in run.training_batches([1], 0, range(60)) for row in batch.inputs}
    assert drawn == {row.tobytes() for row in open_cache(data)[1].read(run.splits[1].inner)}


def test_evaluation_batches_are_domainbeds_evaluation_transform(data):
    dataset, run = run_data(data, data_augmentation=True)
    ((x, y),) = run.evaluation_batches(0, np.arange(15), 64)
    torch.testing.assert_close(x, torch.stack([dataset[0][position][0] for position in range(15)]))
    assert y.tolist() == [dataset[0][position][1] for position in range(15)]
    assert not torch.allclose(next(run.evaluation_batches(0, np.arange(15), 64, augment_seed=(0, 0)))[0], x)


def test_class_balanced_evens_out_the_classes(tmp_path):
    make_folder(make_folder(tmp_path, classes=["cat", "dog"]), classes=["cat"], per_class=45)
    for balanced, share in ((True, 0.5), (False, 0.1)):
        (batch,) = run_data(tmp_path, class_balanced=balanced, batch_size=2000)[1].training_batches([1], 0, range(1))
        assert batch.labels.float().mean() == pytest.approx(share, abs=0.05)


def test_inspect_data_lists_every_problem_at_once_and_draws_sheets(tmp_path, said):
    root = layouts.build(tmp_path / "data", "PACS", "dassl")
    flags = {
        "dataset": "PACS",
        "data_dir": root,
        "split": "official",
        "output_dir": tmp_path,
        "hparams": {"image_size": 48},
    }
    assert command("inspect_data", **flags) == 0
    output = said()
    assert "No problem files" in output and "2,048" in output and "alarm clock" in output
    assert ["0", "art_painting", "15", "2,048", "12", "3", "15"] in [line.split() for line in output.splitlines()]
    sheet = np.asarray(Image.open(tmp_path / "PACS_3_sketch.png"))
    assert sheet.shape == (600, 1000, 3) and not np.array_equal(sheet[:100], sheet[100:200])

    bad = sorted(root.rglob("*_0.png"))[:8]
    for path in bad:
        path.write_bytes(b"")
    (root / "pacs/images/sketch/dog/d3_c1_1.png").unlink()
    assert command("inspect_data", **flags) == 1
    output = said()
    assert all(str(path) in output for path in bad) and "  sketch/dog/d3_c1_1.png" in output
