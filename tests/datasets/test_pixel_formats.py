"""Decoding files of every pixel format."""

import itertools
import struct
import zlib
from functools import partial

import numpy as np
import pytest
from PIL import Image, TiffImagePlugin

from domainbed_ext.datasets.images import decoding
from domainbed_ext.datasets.images.reading import Reading
from tests.support.helpers import picture, write_picture


def noise(top, bands, dtype=np.uint8):
    return np.random.default_rng(0).integers(top + 1, size=(16, 16, bands)).astype(dtype)


def decoded(path, **settings):
    return decoding.decode_image(path, 16, Reading.of(settings))


def write_tiff(path, values, order="<", alpha=None, deflated=False, planar=False, gray=False):
    """Writes the kinds of colour TIFF that Pillow cannot. `alpha` is the value of the tag ExtraSamples."""
    bands = values.shape[2]
    strips = [part.astype(values.dtype.newbyteorder(order)).tobytes() for part in (values.T if planar else [values])]
    strips = [zlib.compress(strip) if deflated else strip for strip in strips]
    tags = TiffImagePlugin.ImageFileDirectory_v2(prefix=b"II" if order == "<" else b"MM")
    tags.update({256: 16, 257: 16, 258: (8 * values.itemsize,) * bands, 259: 8 if deflated else 1, 277: bands})
    tags[262] = 1 if gray else 2
    lengths = tuple(map(len, strips))
    tags.update({273: (0, *itertools.accumulate(lengths[:-1])), 279: lengths, 284: 2 if planar else 1})
    if alpha is not None:
        tags[338] = alpha
    path.write_bytes(tags.prefix + struct.pack(f"{order}HI", 42, 8) + tags.tobytes(8) + b"".join(strips))


def write_deep_png(path, values):
    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    header = chunk(b"IHDR", struct.pack(">2I5B", 16, 16, 16, 2, 0, 0, 0))
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b""))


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


@pytest.mark.parametrize(
    ("bands", "write"),
    [
        (3, write_deep_png),
        (3, write_tiff),
        (3, partial(write_tiff, order=">")),
        (3, partial(write_tiff, order=">", deflated=True)),
        (4, partial(write_tiff, alpha=0, deflated=True)),
        (4, partial(write_tiff, alpha=1)),
        (4, partial(write_tiff, alpha=2, deflated=True)),
    ],
)
def test_colour_of_twelve_bits_is_read_in_its_range(bands, write, tmp_path):
    values, path = noise(4095, bands, np.uint16), tmp_path / "image"
    write(path, values)
    with Image.open(path) as opened:
        for source in (path, opened):
            image = decoded(source, pixel_range=[0, 4095], alpha_band="ignore")
            assert np.array_equal(image.pixels, values[..., :3] // 16), image.problem
    assert image.traits.extremes == (values[..., :3].min(), values[..., :3].max())
    assert np.array_equal(decoded(path, alpha_band="ignore").pixels, values[..., :3] // 256)


def test_deep_bands_that_are_stored_apart_are_refused_and_not_misread(tmp_path):
    write_tiff(tmp_path / "image", noise(65535, 3, np.uint16), planar=True)
    assert "interleaved" in decoded(tmp_path / "image").problem


@pytest.mark.parametrize("planar", [False, True])
def test_a_tiff_of_several_gray_bands_is_refused_and_not_read_in_part(planar, tmp_path):
    write_tiff(tmp_path / "image", noise(255, 3), alpha=(0, 0), planar=planar, gray=True)
    assert "bands" in decoded(tmp_path / "image").problem


@pytest.mark.parametrize("deflated", [False, True])
@pytest.mark.parametrize("tag", [None, 1, 2])
def test_a_fourth_band_is_noticed_and_can_be_left_out(tag, deflated, tmp_path):
    values, path = noise(255, 4), tmp_path / "image"
    write_tiff(path, values, alpha=tag, deflated=deflated)
    assert decoded(path).traits.alpha_is_data
    assert np.array_equal(decoded(path, alpha_band="ignore").pixels, values[..., :3])
    values[..., 3] = 255 * (values[..., 3] > 100)
    write_tiff(path, values, alpha=tag, deflated=deflated)
    assert not decoded(path).traits.alpha_is_data


@pytest.mark.parametrize("suffix", ["tif", "gif", "png", "webp"])
def test_pages_are_counted_and_chosen(suffix, tmp_path):
    values, path = noise(255, 4), tmp_path / f"image.{suffix}"
    first, *others = (Image.fromarray(page) for page in values.transpose(2, 0, 1))
    first.save(path, save_all=True, append_images=others, lossless=True)
    assert decoded(path).traits.pages == 4
    assert np.array_equal(decoded(path, pages=[2]).pixels, values[..., [2, 2, 2]])
    assert np.array_equal(decoded(path, pages=[1, 0]).pixels, values[..., [1, 0, 0]] * [1, 1, 0])
    assert "page 4" in decoded(path, pages=[4]).problem


def test_the_pages_of_an_opened_file_are_chosen_without_changing_it(tmp_path):
    values = noise(255, 3)
    first, *others = Image.fromarray(values).split()
    first.save(tmp_path / "image.tif", save_all=True, append_images=others)
    with Image.open(tmp_path / "image.tif") as opened:
        assert np.array_equal(decoded(opened, pages=[0, 1, 2]).pixels, values)
        assert np.array_equal(opened, first)


def test_previews_and_masks_are_no_pages(tmp_path):
    image = picture("any", size=(16, 16))
    image.save(tmp_path / "phone.jpg", "MPO", save_all=True, append_images=[image.resize((8, 8))])
    assert decoded(tmp_path / "phone.jpg").traits.pages == 1
    with TiffImagePlugin.AppendingTiffWriter(tmp_path / "map.tif", new=True) as file:
        for frame, tags in ((image, {}), (image.resize((8, 8)), {254: 1}), (image.convert("1"), {254: 4})):
            frame.save(file, "TIFF", tiffinfo=tags)
            file.newFrame()
    tiff = decoded(tmp_path / "map.tif", pages=[0, 1, 2])
    assert tiff.traits.pages == 1 and np.array_equal(tiff.pixels, image)
