"""Names the types of image file that cannot be read here, and says what to do with them."""

import bisect
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from domainbed_ext.errors import UserError, counted, examples


class _FileType(NamedTuple):
    name: str
    suffixes: str
    remedy: str
    # An offset, and the bytes that files of this type have there.
    signature: tuple[int, bytes] | None = None
    # Whether one file may hold many images, or may annotate one. Their names then differ by an ending.
    is_one_image: bool = False


_TYPES = (
    _FileType(
        "DICOM",
        ".dcm .dicom .ima",
        "Convert each to a PNG of 8 or 16 bits, for example with pydicom or DCMTK",
        (128, b"DICM"),
        is_one_image=True,
    ),
    _FileType(
        "NIfTI or another type of volume",
        ".nii .nrrd .mha .mhd .mgz",
        "Save the slices to classify as PNG files, for example with SimpleITK",
    ),
    _FileType(
        "HEIC",
        ".heic .heif .hif",
        "Convert each to JPEG or PNG, for example with pillow-heif",
        (4, b"ftyphei"),
        is_one_image=True,
    ),
    _FileType(
        "camera RAW",
        ".dng .cr2 .cr3 .nef .arw .raf .orf .rw2 .pef .srw",
        "Develop each to JPEG or PNG, for example with rawpy",
        is_one_image=True,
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
        "JPEG 2000, JPEG XL or another rare format",
        ".jp2 .j2k .jxl .jxr .jpe .mpo .exr .tga .psd .pbm .pnm .pfm .pcx .dds .svg",
        "Convert each to PNG, for example with ImageMagick",
        is_one_image=True,
    ),
    _FileType(
        "video", ".mp4 .avi .mov .mkv .webm", "Save the frames to classify as JPEG or PNG, for example with ffmpeg"
    ),
)
_TYPE_OF_SUFFIX = {suffix: file_type for file_type in _TYPES for suffix in file_type.suffixes.split()}
_SEPARATORS = ("_", "-", ".", " ", os.sep)
_LAST_WORD = re.compile(r"[-_. ][a-z]+$")
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
TIFF_BANDS = (
    "it is a TIFF that is damaged, or whose bands are not gray or RGB. Save up to three bands as an RGB image, or as "
    "one page each"
)


def unread(skipped: Sequence[str], images: Iterable[str]) -> list[str]:
    """Returns the skipped files of these types, except the companions of the images that are read.

    A companion has an image's name and folder, as the original of a converted file has. So have `clip.mp4` beside
    `clip_001.jpg` or `clip/001.jpg`, and `a_mask.npy` beside `a.png`.
    """
    paths_by_type = _by_type(skipped)
    if not paths_by_type:
        return []
    stems = {_stem(image) for image in images}
    ordered = sorted(stems)

    def is_companion(path: str, file_type: _FileType) -> bool:
        stem = _stem(path)
        if stem in stems or os.path.abspath(path).lower() in stems:
            return True
        if file_type.is_one_image:
            return False
        for start in (stem + separator for separator in _SEPARATORS):
            place = bisect.bisect_left(ordered, start)
            if place < len(ordered) and ordered[place].startswith(start):
                return True
        return _LAST_WORD.sub("", stem) in stems

    return [path for file_type, paths in paths_by_type.items() for path in paths if not is_companion(path, file_type)]


def _stem(path: str) -> str:
    return os.path.splitext(os.path.abspath(path).lower().removesuffix(".gz"))[0]


def refuse(paths: Sequence[str], setting_to_skip: str = "") -> None:
    """Raises UserError if some of these files are of such types, and names each type with its remedy."""
    sentences = [
        f"The type of {counted(len(files), 'file')} is {file_type.name}, which cannot be read: {examples(files, 2)}. "
        f"{file_type.remedy}."
        for file_type, files in _by_type(paths).items()
    ]
    if sentences:
        sentences.append("An original may stay if the new file stands beside it, under its name.")
        if setting_to_skip:
            sentences.append(f"To go on without these files, move them away or give {setting_to_skip}.")
        raise UserError(" ".join(sentences))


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
        # DICOMDIR lists a disc's scans, and holds none.
        if file_type and os.path.basename(path).upper() != "DICOMDIR":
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
