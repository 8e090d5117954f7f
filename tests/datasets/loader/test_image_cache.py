"""The image cache, and the command that shows and clears the cache."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from filelock import FileLock
from PIL import Image

from domainbed_ext.api.cache import cache
from domainbed_ext.datasets.loader import image_cache
from domainbed_ext.errors import UserError
from domainbed_ext.utils.cache_dir import cache_dir, images_dir
from tests.support.helpers import command, index_of, make_folder, picture, write_picture


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    """Starts with an empty cache, and lists the domains that are decoded as a whole."""
    monkeypatch.setenv("DOMAINBED_EXT_CACHE", str(tmp_path / "cache"))
    built, real_build = [], image_cache._build

    def build(entry):
        built.append(entry.domain.name)
        return real_build(entry)

    monkeypatch.setattr(image_cache, "_build", build)
    return built


def open_cache(root):
    return image_cache.open_domains("ImageFolder", index_of("ImageFolder", root).domains, 16)


def cut_in_half(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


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
    first, second, third = sorted(images_dir().iterdir())
    shutil.rmtree(first / "notes")
    cut_in_half(first / "pixels/rows")
    (second / "notes/keys").unlink()
    cut_in_half(third / "pixels/rows")
    assert np.array_equal([cached.read(np.arange(15)) for cached in open_cache(data)], expected)
    assert len(own_cache) == 5


def damage_the_first_image():
    for rows in images_dir().glob("*/pixels/rows"):
        with rows.open("r+b") as file:
            file.write(bytes(10))


def test_only_a_damaged_image_is_decoded_again_and_only_by_one_run(data, own_cache):
    first, second = open_cache(data)[0], open_cache(data)[0]
    expected = first.read(np.arange(15))
    damage_the_first_image()
    assert np.array_equal(first.read(np.arange(15)), expected) and np.array_equal(second.read(np.arange(15)), expected)
    assert len(first.file) == 16 and len(own_cache) == 3


def test_a_damaged_image_whose_file_is_gone_is_not_served_as_a_black_one(tmp_path, own_cache):
    root = make_folder(tmp_path / "data")
    cached = open_cache(root)[0]
    damage_the_first_image()
    (root / "art/cat/0.png").unlink()
    with pytest.raises(UserError, match=r"art/cat/0\.png"):
        cached.read(np.arange(15))


def test_clearing_leaves_only_what_a_job_is_writing_and_the_users_files(data, own_cache):
    open_cache(data)
    for name in ("images_v1/old/pixels", "images_val/cat.png", "notes.txt"):
        (cache_dir() / name).parent.mkdir(parents=True, exist_ok=True)
        (cache_dir() / name).write_text("content")
    in_use = min(images_dir().iterdir())
    size = cache("show").image_bytes
    with FileLock(in_use / "build.lock"):
        assert 0 < cache("clear").image_bytes < size and list(images_dir().iterdir()) == [in_use]
    assert cache("clear").image_bytes == 0
    assert sorted(path.name for path in cache_dir().iterdir()) == ["images_val", "notes.txt"]


def test_free_space_is_checked_before_decoding(data, own_cache, monkeypatch):
    usage = shutil.disk_usage(data)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(UserError, match=r"needs .* GB.*DOMAINBED_EXT_CACHE"):
        open_cache(data)
    assert own_cache == []
