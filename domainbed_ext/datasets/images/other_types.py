"""Names the types of image file that cannot be read here, and says what to do with them."""

import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from domainbed_ext.errors import UserError, counted, examples


class _FileType(NamedTuple):
    name: str
    suffixes: str
    remedy: str
    # An offset, and the bytes that files of this type have there.
    signature: tuple[int, bytes] | None = None


_TYPES = (
    _FileType(
        "DICOM",
        ".dcm .dicom .ima",
        "Convert each to a PNG of 8 or 16 bits, for example with pydicom or DCMTK",
        (128, b"DICM"),
    ),
    _FileType(
        "NIfTI or another type of volume",
        ".nii .nrrd .mha .mhd .mgz",
        "Save the slices to classify as PNG files, for example with SimpleITK",
    ),
    _FileType("HEIC", ".heic .heif .hif", "Convert each to JPEG or PNG, for example with pillow-heif", (4, b"ftyphei")),
    _FileType(
        "camera RAW",
        ".dng .cr2 .cr3 .nef .arw .raf .orf .rw2 .pef .srw",
        "Develop each to JPEG or PNG, for example with rawpy",
    ),
    _FileType(
        "whole-slide image",
        ".svs .ndpi .mrxs .scn .vms .vmu .bif",
        "Cut each into tiles, and save those as PNG files, for example with OpenSlide",
    ),
    _FileType(
        "microscope's own format",
        ".czi .nd2 .lif .lsm .oib .oir .vsi",
        "Export each image as PNG or TIFF, for example with Bio-Formats",
    ),
    _FileType(
        "array",
        ".npy .npz .h5 .hdf5 .mat .fits",
        "Save each image as PNG, or as TIFF if it holds floats, with PIL.Image.fromarray(array).save(path)",
        (0, b"\x93NUMPY"),
    ),
    _FileType(
        "JPEG 2000, JPEG XL or OpenEXR", ".jp2 .j2k .jxl .exr", "Convert each to PNG, for example with ImageMagick"
    ),
    _FileType(
        "video", ".mp4 .avi .mov .mkv .webm", "Save the frames to classify as JPEG or PNG, for example with ffmpeg"
    ),
)
_TYPE_OF_SUFFIX = {suffix: file_type for file_type in _TYPES for suffix in file_type.suffixes.split()}
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
TIFF_BANDS = (
    "it is a TIFF that is damaged, or whose bands are not gray or RGB. Save up to three bands as an RGB image, or as "
    "one page each"
)


def refuse_if_most(skipped: Sequence[str], image_count: int) -> None:
    """Raises UserError if a folder has more files of these types, among those that were skipped, than images."""
    if len(skipped) > image_count and sum(map(len, _by_type(skipped).values())) > image_count:
        raise UserError(f"{advice(skipped)} The new files may stand beside the originals.")


def advice(skipped: Sequence[str]) -> str:
    """Returns sentences that name the types among these files and their remedies, or "" if none is known."""
    return " ".join(
        f"The type of {counted(len(paths), 'file')} is {file_type.name}, which cannot be read: {examples(paths, 2)}. "
        f"{file_type.remedy}."
        for file_type, paths in _by_type(skipped).items()
    )


def why_undecodable(path: str) -> str | None:
    """Returns the type and the remedy for a file that Pillow does not know, whatever the file is called."""
    file_type = _type_by_content(path) or _type_by_name(path)
    if file_type:
        return f"its type is {file_type.name}. {file_type.remedy}"
    return TIFF_BANDS if _start_of(path).startswith(_TIFF_STARTS) else None


def _by_type(paths: Sequence[str]) -> dict[_FileType, list[str]]:
    paths_by_type = defaultdict(list)
    for path in paths:
        # Scanners name their files IM0001 or 1.2.840.113619. Other files are not opened, since they may be many.
        has_suffix = os.path.splitext(path)[1].strip(".0123456789")
        file_type = _type_by_name(path) if has_suffix else _type_by_content(path)
        if file_type:
            paths_by_type[file_type].append(path)
    return paths_by_type


def _type_by_name(path: str) -> _FileType | None:
    return _TYPE_OF_SUFFIX.get(os.path.splitext(path.lower().removesuffix(".gz"))[1])


def _type_by_content(path: str) -> _FileType | None:
    start = _start_of(path)
    for file_type in _TYPES:
        if file_type.signature and start.startswith(file_type.signature[1], file_type.signature[0]):
            return file_type
    return None


def _start_of(path: str) -> bytes:
    if os.path.isfile(path):  # a named pipe would block for ever
        with suppress(OSError), open(path, "rb") as file:
            return file.read(256)
    return b""
