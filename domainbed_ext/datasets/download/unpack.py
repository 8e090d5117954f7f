"""Archives and Parquet files to folders of images."""

import json
import lzma
import re
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

from domainbed_ext.errors import UserError
from domainbed_ext.utils.progress import progress


def unpack(archive: Path, target: Path) -> None:
    """By content, since Google Drive's downloads have no telling name."""
    try:
        if zipfile.is_zipfile(archive):
            _unpack_zip(archive, target)
        elif tarfile.is_tarfile(archive):
            _unpack_tar(archive, target)
        else:
            with archive.open("rb") as file:
                start = file.read(512).lstrip()
            what = "a web page" if start.startswith(b"<") else "cut off" if start.startswith(b"PK") else "no archive"
            raise UserError(f"{archive.name} is {what}, where a whole zip or tar archive was expected.")
    except (tarfile.TarError, zipfile.BadZipFile, EOFError, zlib.error, lzma.LZMAError) as error:
        raise UserError(f"{archive.name} is damaged or cut off ({error}).") from None


def _check_inside(name: str, archive: Path) -> None:
    if name.startswith(("/", "\\")) or re.match(r"[A-Za-z]:", name) or ".." in re.split(r"[/\\]", name):
        raise UserError(f"{archive.name} is refused: its member {name!r} points outside its folder.")


def _unpack_zip(archive: Path, target: Path) -> None:
    with zipfile.ZipFile(archive) as opened:
        members = opened.infolist()
        for member in members:
            _check_inside(member.filename, archive)
        target.mkdir(parents=True, exist_ok=True)
        needed, free = sum(member.file_size for member in members), shutil.disk_usage(target).free
        if needed > free:
            raise OSError(f"unpacking {archive.name} takes {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB is free")
        for member in progress("Unpacking", " files", members):
            opened.extract(member, target)


def _unpack_tar(archive: Path, target: Path) -> None:
    with tarfile.open(archive) as opened:
        for member in progress("Unpacking", " files", iter(opened)):
            _check_inside(member.name, archive)
            _extract(opened, member, target, archive)
        # tarfile takes a file that stops between two members for a whole one.
        if opened.fileobj.tell() < opened.offset + tarfile.BLOCKSIZE:
            raise EOFError("it has no end marker")


def _extract(opened: tarfile.TarFile, member: tarfile.TarInfo, target: Path, archive: Path) -> None:
    """As plain files, with a link as a copy of the member that it names. Python has no safe filter before 3.11.4."""
    path = target / member.name
    if member.isdir():
        path.mkdir(parents=True, exist_ok=True)
        return
    try:
        content = opened.extractfile(member)
    except (KeyError, RecursionError):
        raise UserError(f"{archive.name} is refused: its link {member.name!r} points outside the archive.") from None
    if content is None:
        raise UserError(f"{archive.name} is refused: its member {member.name!r} is neither a file nor a folder.")
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        shutil.copyfileobj(content, file)


def unpack_parquet(parts: Sequence[Path], target: Path) -> None:
    """Rows of (image, domain, label) to <domain>/<class>/<image>, with the files' bytes unchanged."""
    import pyarrow.parquet

    count = 0
    for part in parts:
        table = pyarrow.parquet.ParquetFile(part)
        try:
            features = json.loads(table.schema_arrow.metadata[b"huggingface"])["info"]["features"]
            for batch in progress(
                "Unpacking", " batches", table.iter_batches(256, columns=["image", "domain", "label"])
            ):
                for row in batch.to_pylist():
                    steps = [
                        features[c]["names"][row[c]] if isinstance(row[c], int) else row[c] for c in ("domain", "label")
                    ]
                    name = Path(row["image"]["path"] or f"{count:06d}.jpg").name
                    _check_inside("/".join(steps), part)
                    path = target.joinpath(*steps, name)
                    path.parent.mkdir(parents=True, exist_ok=True)
                    (path.with_name(f"{count:06d}_{name}") if path.exists() else path).write_bytes(
                        row["image"]["bytes"]
                    )
                    count += 1
        except (KeyError, TypeError) as error:
            raise UserError(f"{part.name} does not have the columns image, domain and label ({error}).") from None
