"""Which images count as copies, and the search for them."""

import io

import numpy as np
import pytest
from PIL import Image, ImageOps
from sklearn.datasets import load_digits, load_sample_image

from domainbed_ext.datasets.checks import copies, signatures


def encoded(image, file_format="PNG", **options):
    content = io.BytesIO()
    image.save(content, file_format, **options)
    return Image.open(content)


def described(images):
    rows = b"".join(signatures.signature(image.convert("RGB"), image.format) for image in images)
    return np.frombuffer(rows, np.uint8).reshape(len(images), -1)


def set_count(images):
    return len(set(copies.number_copies(described(images))))


@pytest.fixture(scope="module")
def photo():
    return Image.fromarray(load_sample_image("china.jpg")).crop((100, 50, 324, 274))


def test_re_encoded_and_resized_copies_are_found(photo):
    lossy = [encoded(photo, name, quality=quality) for name in ("JPEG", "WEBP") for quality in (95, 40)]
    resized = [encoded(photo.resize(size)) for size in ((96, 96), (400, 300))]
    for copy in [encoded(photo, "BMP"), *lossy, *resized]:
        assert set_count([encoded(photo), copy]) == 1


def test_another_colour_direction_or_detail_makes_another_image(photo):
    marked = photo.copy()
    marked.paste("black", (180, 10, 196, 26))
    others = [ImageOps.mirror(photo), photo.convert("L"), Image.merge("RGB", photo.split()[::-1]), marked]
    assert set_count([encoded(image, "JPEG") for image in [photo, *others]]) == 5


@pytest.mark.parametrize(("scene", "noise", "file_format"), [(0, 1, "PNG"), (0, 6, "JPEG"), (200, 6, "PNG")])
def test_frames_that_differ_only_in_their_noise_are_distinct(scene, noise, file_format):
    frames = np.random.default_rng(0).normal(20, noise, (200, 48, 48, 3))
    frames[:, :, :24] += scene
    assert (
        set_count([encoded(Image.fromarray(frame.clip(0, 255).astype("u1")), file_format) for frame in frames]) == 200
    )


def test_small_digits_are_distinct():
    digits = [Image.fromarray((15 * digit).astype("u1")).resize((32, 32)) for digit in load_digits().images]
    assert set_count([encoded(digit, "JPEG", quality=95) for digit in digits]) == len(digits)


def test_blank_images_are_copies_only_byte_for_byte_and_unreadable_ones_never():
    blank = described([encoded(Image.new("RGB", (20, 20)))] * 3)
    rows, digests = np.concatenate([blank, np.zeros_like(blank)]), np.array([1, 2, 1, 3, 3, 3], np.uint64)
    assert copies.number_copies(rows, digests).tolist() == [0, 1, 0, 3, 4, 5]


def test_the_search_finds_what_comparing_all_pairs_does_and_is_made_once(monkeypatch):
    random = np.random.default_rng(0)
    records = np.zeros(5000, signatures.SIGNATURE)
    records["contrast"], records["size"], records["is_lossy"] = 400, 32, True
    records["sums"] = random.normal(0, 400, (5000, signatures.SUMS))
    originals = np.concatenate([np.arange(3000), np.arange(1000), np.zeros(1000, int)])
    records["sums"] = records["sums"][originals] + random.normal(0, 20, (5000, signatures.SUMS))
    rows = records.view(np.uint8).reshape(5000, -1)
    assert np.array_equal(copies.number_copies(rows), originals)
    monkeypatch.setattr(copies, "are_copies", None)
    assert np.array_equal(copies.number_copies(rows), originals)


def test_a_signature_stays_what_stored_models_hold():
    image = Image.fromarray(np.arange(768, dtype=np.uint16).reshape(16, 16, 3).astype("u1"))
    record = copies.as_records(described([encoded(image)]))[0]
    assert (record["sums"][:3].tolist(), record["contrast"]) == ([960, 4278, 1263], 1174)
