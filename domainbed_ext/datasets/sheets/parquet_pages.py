"""Reads a Parquet column of bytes value by value, where its pages are too large to hold.

Arrow reads a page whole, and needs three times its size for that. By default it writes 1,024 images to a page, however
large they are. The layout is that of https://github.com/apache/parquet-format.
"""

import io
import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from domainbed_ext.utils import cache_dir

_LARGE_PAGE_BYTES = 32 * 2**20
_CODECS = ("UNCOMPRESSED", "SNAPPY", "GZIP", "ZSTD", "BROTLI")
_ENCODINGS = {"PLAIN", "RLE", "PLAIN_DICTIONARY", "RLE_DICTIONARY"}
# These are the format's numbers for the types of page, and for values that stand in the page itself.
_DATA, _DICTIONARY, _DATA_V2 = 0, 2, 3
_PLAIN = 0
# Snappy's own compressor refers at most 64 KB back, and others up to 4 MB.
_SNAPPY_WINDOW = 4 * 2**20


class _Page(NamedTuple):
    """A page's header. `details` has the fields that depend on its kind, under the format's numbers."""

    kind: int
    size: int
    start: int
    stored_size: int
    details: dict[int, Any]


def has_large_pages(shard: Path, chunks: list[Any]) -> bool:
    """Says whether a column needs `read_values`, and is stored in a way that it reads.

    `chunks` are Arrow's metadata of the column in each row group.
    """
    if not all(chunk.compression in _CODECS and _ENCODINGS.issuperset(chunk.encodings) for chunk in chunks):
        return False
    large_chunks = [chunk for chunk in chunks if chunk.total_uncompressed_size > _LARGE_PAGE_BYTES]
    with shard.open("rb") as file:
        return any(page.size > _LARGE_PAGE_BYTES for chunk in large_chunks for page in _pages(file, chunk))


def read_values(shard: Path, chunks: list[Any], max_level: int) -> Iterator[bytes | None]:
    """Yields each row's value. A row has one if its definition level is the column's `max_level`."""
    with shard.open("rb") as file:
        for chunk in chunks:
            # A row may repeat any value of the dictionary, which is as large as a page, and so waits on the disk.
            with tempfile.TemporaryFile(dir=cache_dir.unpacked_dir()) as dictionary:
                ends = [0]
                for page in _pages(file, chunk):
                    if page.kind == _DICTIONARY:
                        body = _decompressed(shard, page.start, page.stored_size, chunk.compression)
                        sizes = (dictionary.write(_sized(body)) for _ in range(page.details[1]))
                        ends = [0, *itertools.accumulate(sizes)]
                    elif page.kind in (_DATA, _DATA_V2):
                        for entry in _entries(shard, page, chunk.compression, max_level):
                            if isinstance(entry, int):
                                dictionary.seek(ends[entry])
                                yield dictionary.read(ends[entry + 1] - ends[entry])
                            else:
                                yield entry


def _pages(file: IO[bytes], chunk: Any) -> list[_Page]:
    position = chunk.dictionary_page_offset or chunk.data_page_offset
    end, pages = position + chunk.total_compressed_size, []
    while position < end:
        file.seek(position)
        fields = _thrift_struct(file)
        page = _Page(fields[1], fields[2], file.tell(), fields[3], fields.get(5) or fields.get(7) or fields.get(8, {}))
        if page.stored_size < 0:
            raise ValueError("a page's header is damaged")
        pages.append(page)
        position = page.start + page.stored_size
    rows = sum(page.details[1] for page in pages if page.kind in (_DATA, _DATA_V2))
    if rows != chunk.num_values:
        raise ValueError(f"a row group has {chunk.num_values:,} rows, and its pages have {rows:,}")
    return pages


def _entries(shard: Path, page: _Page, codec: str, max_level: int) -> Iterator[bytes | int | None]:
    """Yields for each row of a data page its value, its position in the dictionary, or None."""
    if page.kind == _DATA:
        encoding, body = page.details[2], _decompressed(shard, page.start, page.stored_size, codec)
        levels = _sized(body) if max_level else b""
    else:
        encoding, length = page.details[4], page.details[5]
        levels = _exactly(_decompressed(shard, page.start, length, "UNCOMPRESSED"), length)
        is_compressed = page.details.get(7, True) and page.stored_size > length
        codec = codec if is_compressed else "UNCOMPRESSED"
        body = _decompressed(shard, page.start + length, page.stored_size - length, codec)
    row_levels = _runs(io.BytesIO(levels), max_level.bit_length()) if max_level else itertools.repeat(0)
    positions = None if encoding == _PLAIN else _runs(body, int.from_bytes(body.read(1)))
    for level in itertools.islice(row_levels, page.details[1]):
        if level < max_level:
            yield None
        else:
            yield next(positions) if positions else _sized(body)


def _decompressed(shard: Path, start: int, size: int, codec: str) -> IO[bytes]:
    import pyarrow

    stream = pyarrow.OSFile(str(shard)).get_stream(start, size)
    if codec == "SNAPPY":
        return io.BufferedReader(_SnappyStream(io.BufferedReader(stream)))
    return io.BufferedReader(stream if codec == "UNCOMPRESSED" else pyarrow.CompressedInputStream(stream, codec))


class _SnappyStream(io.RawIOBase):
    """Decompresses Snappy's raw format as it is read, which its own library cannot do."""

    def __init__(self, stored: IO[bytes]) -> None:
        self._stored, self._remaining = stored, _varint(stored)
        self._window, self._given = bytearray(), 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        window, stored = self._window, self._stored
        count = min(len(buffer), self._remaining)
        while len(window) < self._given + count:
            tag = _exactly(stored, 1)[0]
            kind, length = tag & 3, (tag >> 2) + 1
            if kind == 0:
                window += _exactly(stored, length if length <= 60 else _number(stored, length - 60) + 1)
                continue
            if kind == 1:
                length, distance = (tag >> 2 & 7) + 4, tag >> 5 << 8 | _number(stored, 1)
            else:
                distance = _number(stored, 2 if kind == 2 else 4)
            if not 0 < distance <= len(window):
                raise ValueError("a page refers to bytes that it does not have")
            start = len(window) - distance
            window += (window[start : start + length] * (length // distance + 1))[:length]
        buffer[:count] = window[self._given : self._given + count]
        forgotten = max(0, self._given + count - _SNAPPY_WINDOW)
        del window[:forgotten]
        self._given += count - forgotten
        self._remaining -= count
        return count


def _runs(stream: IO[bytes], bits: int) -> Iterator[int]:
    """Yields numbers of so many bits, which are stored as runs of one number and as packs of eight."""
    while True:
        count, is_packed = divmod(_varint(stream), 2)
        if not is_packed:
            yield from itertools.repeat(_number(stream, (bits + 7) // 8), count)
            continue
        for _ in range(count):
            # Some writers cut the last pack short.
            pack = int.from_bytes(stream.read(bits), "little")
            yield from ((pack >> bits * place) % 2**bits for place in range(8))


def _thrift_struct(stream: IO[bytes]) -> dict[int, Any]:
    """Reads a struct of Thrift's compact protocol, with those types of field that a page's header has."""
    fields: dict[int, Any] = {}
    number = 0
    while header := _number(stream, 1):
        step, kind = divmod(header, 16)
        number = number + step if step else _signed(stream)
        if kind in (1, 2):
            fields[number] = kind == 1
        elif kind in (4, 5, 6):
            fields[number] = _signed(stream)
        elif kind == 8:  # statistics, which may be whole images
            stream.seek(_varint(stream), io.SEEK_CUR)
        elif kind == 12:
            fields[number] = _thrift_struct(stream)
        else:
            raise ValueError("a page's header is damaged")
    return fields


def _signed(stream: IO[bytes]) -> int:
    half, is_negative = divmod(_varint(stream), 2)
    return -half - 1 if is_negative else half


def _varint(stream: IO[bytes]) -> int:
    value = 0
    for shift in range(0, 70, 7):
        byte = _number(stream, 1)
        value |= (byte & 127) << shift
        if byte < 128:
            break
    return value


def _sized(stream: IO[bytes]) -> bytes:
    """Reads bytes that follow their length."""
    return _exactly(stream, _number(stream, 4))


def _number(stream: IO[bytes], size: int) -> int:
    return int.from_bytes(_exactly(stream, size), "little")


def _exactly(stream: IO[bytes], size: int) -> bytes:
    content = stream.read(size)
    if len(content) < size:
        raise ValueError("a page is cut off")
    return content
