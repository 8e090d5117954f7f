"""Unpacks archives and Parquet files into folders of images.

`shutil.unpack_archive` does not serve here. It silently drops every zip member with ".." in its name, takes a tar file
that is cut off between two members for a whole one, and lets a tar file's members escape before Python 3.11.4.
"""

import json
import lzma
import re
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from domainbed_ext.errors import UserError
from domainbed_ext.utils.progress import progress

_PARQUET_BATCH_ROWS = 256


def unpack_archive(archive: Path, target: Path) -> None:
    """Unpacks a zip or tar archive. Its type is told by its content, since Google Drive's files have no useful name."""
    target.mkdir(parents=True, exist_ok=True)
    try:
        if zipfile.is_zipfile(archive):
            _unpack_zip(archive, target)
        elif tarfile.is_tarfile(archive):
            _unpack_tar(archive, target)
        else:
            raise UserError(f"{archive.name} is {_describe(archive)}, where a whole zip or tar archive was expected.")
    except (tarfile.TarError, zipfile.BadZipFile, EOFError, zlib.error, lzma.LZMAError) as error:
        raise UserError(f"{archive.name} is damaged or cut off ({error}).") from None


def _describe(path: Path) -> str:
    """Says what a file is that is no whole archive."""
    with path.open("rb") as file:
        start = file.read(512).lstrip()
    if start.startswith(b"<"):
        return "a web page"
    return "cut off" if start.startswith(b"PK") else "no archive"


def _check_inside(name: str, archive: Path) -> None:
    """Raises if a member's path would lead out of the folder that it is unpacked into."""
    if re.match(r"[/\\]|[A-Za-z]:", name) or ".." in re.split(r"[/\\]", name):
        raise UserError(f"{archive.name} is refused: its member {name!r} points outside its folder.")


def _unpack_zip(archive: Path, target: Path) -> None:
    with zipfile.ZipFile(archive) as opened:
        members = opened.infolist()
        for member in members:
            _check_inside(member.filename, archive)
        needed, free = sum(member.file_size for member in members), shutil.disk_usage(target).free
        if needed > free:
            raise OSError(f"Unpacking {archive.name} takes {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB is free.")
        opened.extractall(target, progress("Unpacking", " files", members))


def _unpack_tar(archive: Path, target: Path) -> None:
    """Writes plain files only, so that no member can be written through a link. A link becomes a copy."""
    with tarfile.open(archive) as opened:
        for member in progress("Unpacking", " files", iter(opened)):
            _check_inside(member.name, archive)
            if member.isdir():
                continue
            try:
                content = opened.extractfile(member)
            except (KeyError, RecursionError):  # a link to something outside the archive
                content = None
            if content is None:
                raise UserError(f"{archive.name} is refused: its member {member.name!r} is no file of the archive.")
            path = target / member.name
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as file:
                shutil.copyfileobj(content, file)
        if not _has_end_marker(opened):
            raise EOFError("it has no end marker")


def _has_end_marker(opened: tarfile.TarFile) -> bool:
    """Says whether a block follows the last member. It avoids a backward seek, which decompresses it all again."""
    if opened.fileobj.tell() >= opened.offset + tarfile.BLOCKSIZE:
        return True
    opened.fileobj.seek(opened.offset)
    return len(opened.fileobj.read(tarfile.BLOCKSIZE)) == tarfile.BLOCKSIZE


def unpack_parquet(parts: Sequence[Path], target: Path) -> None:
    """Writes rows of image, domain and label as <domain>/<class>/<image>, with the files' bytes unchanged."""
    import pyarrow.parquet

    count = 0
    for part in parts:
        table = pyarrow.parquet.ParquetFile(part)
        try:
            features = json.loads(table.schema_arrow.metadata[b"huggingface"])["info"]["features"]
            batches = table.iter_batches(_PARQUET_BATCH_ROWS, columns=["image", "domain", "label"])
            for batch in progress("Unpacking", " batches", batches):
                for row in batch.to_pylist():
                    folder = f"{_name_in(row, 'domain', features)}/{_name_in(row, 'label', features)}"
                    _check_inside(folder, part)
                    _write_image(row["image"], target / folder, count)
                    count += 1
        except (KeyError, TypeError) as error:
            raise UserError(f"{part.name} does not have the columns image, domain and label ({error}).") from None


def _name_in(row: dict[str, Any], column: str, features: dict[str, Any]) -> str:
    """Returns a row's domain or class. The Hub stores either the name itself, or its number in a list of names."""
    value = row[column]
    return features[column]["names"][value] if isinstance(value, int) else value


def _write_image(image: dict[str, Any], folder: Path, number: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    name = Path(image["path"] or f"{number:06d}.jpg").name
    if (folder / name).exists():
        name = f"{number:06d}_{name}"
    (folder / name).write_bytes(image["bytes"])
