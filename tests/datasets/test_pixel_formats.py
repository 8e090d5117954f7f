"""Decoding files of every pixel format."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from domainbed_ext.datasets.images import decoding
from tests.support.helpers import picture, write_picture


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
