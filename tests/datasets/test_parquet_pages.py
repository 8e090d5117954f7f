"""Large pages of Parquet are read value by value, and give what Arrow gives."""

import tracemalloc

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from domainbed_ext.datasets.sheets import parquet_pages, parquet_tables
from domainbed_ext.errors import UserError
from domainbed_ext.utils import cache_dir


@pytest.fixture(autouse=True)
def _every_page_is_large(monkeypatch):
    monkeypatch.setattr(parquet_pages, "_LARGE_PAGE_BYTES", 0)
    monkeypatch.setattr(parquet_pages, "_SNAPPY_WINDOW", 2**16)
    cache_dir.unpacked_dir().mkdir(parents=True, exist_ok=True)


def contents():
    """Returns noise, compressible bytes, empty ones and repeats of all these."""
    random = np.random.default_rng(0)
    distinct = [b"", random.bytes(70_000), b"abc" * 30_000, random.bytes(3000) * 3]
    distinct += [random.integers(2 ** random.integers(9), size=size, dtype=np.uint8).tobytes() for size in range(300)]
    return [*distinct, *(distinct[row] for row in random.integers(len(distinct), size=100)), *[distinct[9]] * 20]


def read(path, table, **settings):
    pyarrow.parquet.write_table(table, path, **settings)
    return list(parquet_tables.read_images(path, "image"))


@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize("compression", ["none", "snappy", "gzip", "zstd", "brotli"])
def test_every_layout_gives_the_values_that_were_written(compression, version, tmp_path, monkeypatch):
    monkeypatch.delattr(pyarrow.parquet.ParquetFile, "iter_batches")
    whole = contents()
    gaps = [*[None] * 60, *(None if row % 7 == 5 else content for row, content in enumerate(whole))]
    images = [
        {"path": "a", "bytes": content} if content is not None or row % 2 else None for row, content in enumerate(gaps)
    ]
    required = pyarrow.schema([pyarrow.field("image", pyarrow.binary(), nullable=False)])
    tables = [
        (whole, pyarrow.table({"image": whole}, required)),
        (gaps, pyarrow.table({"label": range(len(gaps)), "image": gaps})),
        (gaps, pyarrow.table({"image": images})),
    ]
    layouts = [
        {},
        {"use_dictionary": False, "row_group_size": 50},
        # The dictionary overflows, and the later pages hold their own values.
        {"dictionary_pagesize_limit": 1000, "write_batch_size": 40, "data_page_size": 1000, "row_group_size": 300},
    ]
    settings = {"compression": compression, "data_page_version": version}
    if compression == "brotli":
        settings["compression_level"] = 1
    for expected, table in tables:
        for layout in layouts:
            assert read(tmp_path / "a.parquet", table, **settings, **layout) == expected


@pytest.mark.parametrize(
    "settings", [{"compression": "lz4"}, {"use_dictionary": False, "column_encoding": "DELTA_LENGTH_BYTE_ARRAY"}]
)
def test_other_codecs_and_encodings_are_left_to_arrow(settings, tmp_path):
    assert read(tmp_path / "a.parquet", pyarrow.table({"image": contents()}), **settings) == contents()


def test_a_page_is_never_held_whole(tmp_path):
    random, path = np.random.default_rng(0), tmp_path / "a.parquet"
    pyarrow.parquet.write_table(pyarrow.table({"image": [random.bytes(10_000) for _ in range(1500)]}), path)
    before = pyarrow.total_allocated_bytes()
    tracemalloc.start()
    peak = max(pyarrow.total_allocated_bytes() for _ in parquet_tables.read_images(path, "image"))
    in_python = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak - before + in_python < path.stat().st_size / 10


@pytest.mark.parametrize("start", [4, 40])
def test_a_damaged_page_names_its_file(start, tmp_path):
    path = tmp_path / "a.parquet"
    pyarrow.parquet.write_table(pyarrow.table({"image": contents()[2:]}), path)
    stored = path.read_bytes()
    path.write_bytes(stored[:start] + b"\xff" * 100 + stored[start + 100 :])
    with pytest.raises(UserError, match=r"a\.parquet"):
        list(parquet_tables.read_images(path, "image"))
