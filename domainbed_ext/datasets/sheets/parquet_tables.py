"""Reads a Parquet file or a folder of shards. Images that are inside are unpacked into the cache, batch by batch."""

from __future__ import annotations

import hashlib
import json
import os
import re
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock

from domainbed_ext.datasets import folders
from domainbed_ext.datasets.index import name_key
from domainbed_ext.datasets.sheets import parquet_pages
from domainbed_ext.datasets.sheets.settings import NeedsSetting
from domainbed_ext.datasets.sheets.table import IMAGE_HEADINGS, ImagesInside, SheetTable, refusing_damage
from domainbed_ext.errors import examples
from domainbed_ext.utils import cache_dir, extras, files, limits
from domainbed_ext.utils.progress import progress

if TYPE_CHECKING:
    import pandas as pd
    from pyarrow.parquet import ParquetFile

_BATCH_BYTES = 16 * 2**20
_BATCH_ROWS = 64
_FILES_PER_FOLDER = 1000
# For each file that an image is unpacked to, what the user knows that image as.
_shown_paths: dict[str, str] = {}


def is_parquet(name: str) -> bool:
    return name.lower().endswith(".parquet")


def shards_of(place: Path) -> list[Path]:
    """Returns the Parquet files at any depth of a folder. A file stands for itself."""
    if not place.is_dir():
        return [place]
    return [Path(file) for _, file in folders.files_below(place) if is_parquet(file.name)]


def read(place: Path, path_column: str) -> SheetTable:
    """Returns the rows of all shards. In the column of the images, each has its stored name."""
    import pandas as pd

    extras.require("sheets", "Reading Parquet")
    shards, row_count = shards_of(place), 0
    for shard in shards:
        with refusing_damage(shard, "Parquet"), _open(shard) as file:
            # A few megabytes of Parquet can hold a billion equal rows.
            row_count += file.metadata.num_rows
            limits.check(f"The number of rows of {place}", row_count, limits.MANIFEST_LINES)
    heading = _image_heading(shards[0], path_column)
    if heading is None:
        size = sum(shard.stat().st_size for shard in shards)
        limits.check(f"The size of {place} in bytes", size, limits.MANIFEST_BYTES)
    frames = [_read_rows(shard, heading) for shard in shards]
    if place.is_dir():
        _add_what_names_say([shard.relative_to(place) for shard in shards], frames)
    rows = pd.concat(frames, ignore_index=True)
    table = SheetTable(str(place), rows, range(len(rows)), "row", "Its columns are", place if place.is_dir() else None)
    if heading is not None:
        folder = cache_dir.unpacked_dir() / hashlib.sha256(os.fsencode(f"{place}\0{heading}")).hexdigest()[:16]
        names = rows[heading].tolist()
        paths = _paths_in(folder / "images", names)
        _note_shown_paths(place, names, paths)
        table.images = ImagesInside(heading, paths, partial(_unpack, shards, heading, names, folder, paths))
    return table


def shown_path(file: str | Path) -> str:
    """Returns the path by which a report names an image. One inside Parquet is its sheet's path and its stored name."""
    return _shown_paths.get(str(file), str(file))


def _note_shown_paths(place: Path, names: Sequence[str], paths: Sequence[str]) -> None:
    counts = Counter(names)
    sheet = "DataFrame" if place.is_relative_to(cache_dir.unpacked_dir().resolve()) else place
    for row, (name, path) in enumerate(zip(names, paths, strict=True)):
        _shown_paths[path] = f"{sheet}/{name.lstrip('./')}" + (f" (row {row})" if counts[name] > 1 else "")


def _open(shard: Path) -> ParquetFile:
    import pyarrow.parquet

    # Without these two settings, Arrow reads a whole row group before it gives the first batch.
    return pyarrow.parquet.ParquetFile(shard, buffer_size=2**20, pre_buffer=False)


def _holds_bytes(kind: Any) -> bool:
    """Says whether an Arrow type is bytes, or Hugging Face's image of `bytes` and `path`."""
    return "binary" in str(kind["bytes"].type if _has_field(kind, "bytes") else kind)


def _has_field(kind: Any, name: str) -> bool:
    return str(kind).startswith("struct") and kind.get_field_index(name) >= 0


def _image_heading(shard: Path, path_column: str) -> str | None:
    """Returns the heading of the column that holds the images themselves, if there is one."""
    with _open(shard) as file:
        kinds = {field.name: field.type for field in file.schema_arrow if _holds_bytes(field.type)}
        # Hugging Face also writes images whose `bytes` are all missing, and whose `path` is that of a file.
        kinds = {name: kind for name, kind in kinds.items() if not _is_empty(file, f"{name}.bytes")}
    for wanted in (path_column, *IMAGE_HEADINGS):
        for name in kinds:
            if name_key(name) == name_key(wanted):
                return name
    # Plain bytes under another heading may be a checksum.
    images = [name for name, kind in kinds.items() if _has_field(kind, "bytes")]
    if len(images) > 1:
        raise NeedsSetting(f"{shard} has images in {examples(images)}. Choose one.", "path_column", images[0])
    return images[0] if images else None


def _chunks(file: ParquetFile, leaf: str) -> list[Any]:
    """Returns a column's metadata in each row group."""
    groups = map(file.metadata.row_group, range(file.num_row_groups))
    chunks = [group.column(number) for group in groups for number in range(group.num_columns)]
    return [chunk for chunk in chunks if chunk.path_in_schema == leaf]


def _is_empty(file: ParquetFile, leaf: str) -> bool:
    """Says whether the file's statistics show that a column has no values."""
    chunks = _chunks(file, leaf)
    return bool(chunks) and all(
        chunk.statistics and chunk.statistics.null_count == chunk.num_values for chunk in chunks
    )


def _read_rows(shard: Path, image_heading: str | None) -> pd.DataFrame:
    """Returns a shard's columns without their bytes, and with the classes' names in place of their numbers."""
    import pandas as pd

    with refusing_damage(shard, "Parquet"), _open(shard) as file:
        schema = file.schema_arrow
        plain = [field.name for field in schema if not _holds_bytes(field.type)]
        plain = [name for name in plain if not name.startswith("__index_level_")]
        named = [field.name for field in schema if _holds_bytes(field.type) and _has_field(field.type, "path")]
        stored = file.read([*plain, *(f"{name}.path" for name in named)])
        rows = stored.to_pandas(ignore_metadata=True, integer_object_nulls=True)
        rows = rows.reindex(pd.RangeIndex(file.metadata.num_rows))
        for name in named:
            rows[name] = [image and image["path"] for image in rows[name]]
        if image_heading is not None:
            if image_heading not in schema.names:
                raise ValueError(f"it lacks the column {image_heading!r}, which the first shard has")
            paths = rows[image_heading].fillna("") if image_heading in named else [""] * len(rows)
            rows[image_heading] = [path or f"{shard.stem}_{row:08d}" for row, path in enumerate(paths)]
        features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
        for name, feature in features.items():
            if name in plain and isinstance(feature, dict) and "names" in feature:
                rows[name] = [_class_name(number, feature["names"]) for number in rows[name].tolist()]
    return rows[[name for name in schema.names if name in rows]]


def _class_name(number: Any, names: Sequence[str]) -> Any:
    """Returns the name of a class's number. Hugging Face gives an image with no label the number -1."""
    if not isinstance(number, int):
        return number
    if number >= len(names):
        raise ValueError(f"it has the class number {number}, and names only {len(names)} classes")
    return names[number] if number >= 0 else ""


def _add_what_names_say(shards: Sequence[Path], frames: Sequence[pd.DataFrame]) -> None:
    """Adds a column for folders such as `site=north`, and one for the split if the shards are named after several."""
    splits = []
    for shard, frame in zip(shards, frames, strict=True):
        for heading, _, value in (step.partition("=") for step in shard.parts[:-1] if "=" in step):
            if heading not in frame:
                frame[heading] = value
        parts = [folders.split_named(step) for step in reversed(shard.parts) if "=" not in step]
        splits.append(next((part.name.lower() for part in parts if part), None))
    if any(splits) and len(set(splits)) > 1:
        for shard, frame, split in zip(shards, frames, splits, strict=True):
            if "split" not in [name_key(heading) for heading in frame]:
                frame["split"] = split or shard.stem.partition("-")[0]


def _paths_in(folder: Path, names: Sequence[str]) -> list[str]:
    """Returns a file for each row. They sort as the stored names do, so the splits are those of the same files."""
    paths = [""] * len(names)
    for rank, row in enumerate(sorted(range(len(names)), key=names.__getitem__)):
        name = re.sub(r"[^\w.-]", "_", names[row], flags=re.ASCII)[-100:]
        paths[row] = os.path.join(folder, f"{rank // _FILES_PER_FOLDER:05d}", f"{rank:08d}_{name}")
    return paths


def _unpack(shards: Sequence[Path], heading: str, names: Sequence[str], folder: Path, paths: Sequence[str]) -> None:
    """Writes each row's image to its path, unless all are there from the same shards."""
    import pyarrow

    stamp_file = folder / "stamp"
    source = repr([(str(shard), folders.marks(shard.stat())) for shard in shards])

    def stamp() -> str:
        return f"{source} {sum(os.lstat(path).st_size for path in paths)}"

    with cache_dir.cache_failures_explained():
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / "lock"):
            with suppress(FileNotFoundError):
                if stamp_file.read_text("utf-8", "replace") == stamp():
                    return
            stamp_file.unlink(missing_ok=True)
            shutil.rmtree(folder / "images", ignore_errors=True)
            cache_dir.check_space(sum(shard.stat().st_size for shard in shards), "Unpacking the images")
            for subfolder in set(map(os.path.dirname, paths)):
                os.makedirs(subfolder)
            images = ((shard, content) for shard in shards for content in read_images(shard, heading))
            bar = progress("Unpacking", " images", images, total=len(paths))
            for (shard, content), name, path in zip(bar, names, paths, strict=True):
                if content is None:
                    # Such a row names a file, or else it is reported as a missing one.
                    os.symlink(shard.parent / name, path)
                else:
                    Path(path).write_bytes(content)
            files.write_text(stamp_file, stamp())
    pyarrow.default_memory_pool().release_unused()


def read_images(shard: Path, heading: str) -> Iterator[bytes | None]:
    """Yields the bytes of each row's image, and holds only a batch of them at a time."""
    with refusing_damage(shard, "Parquet"), _open(shard) as file:
        for column in file.schema:
            chunks = _chunks(file, column.path) if column.path in (heading, f"{heading}.bytes") else []
            if parquet_pages.has_large_pages(shard, chunks):
                yield from parquet_pages.read_values(shard, chunks, column.max_definition_level)
                return
        rows_in_budget = _BATCH_BYTES * file.metadata.num_rows // shard.stat().st_size
        for batch in file.iter_batches(max(1, min(_BATCH_ROWS, rows_in_budget)), columns=[heading], use_threads=False):
            for image in batch.column(0).to_pylist():
                yield image["bytes"] if isinstance(image, dict) else image
