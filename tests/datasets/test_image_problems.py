"""Images that are deep, dim, damaged or oddly named."""

import io
import json
import os
import re
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image, features

import domainbed_ext
from domainbed_ext.datasets.images import decoding, other_types
from domainbed_ext.datasets.images.findings import Findings, check_images
from domainbed_ext.datasets.images.reading import PixelOptions, Reading
from domainbed_ext.datasets.listing import ImageOptions, list_images
from domainbed_ext.errors import UserError
from tests.support import layouts
from tests.support.helpers import TINY, command, launch, make_folder, picture, records, train, write_picture


def write_deep(root, top, dtype, suffix, heights=(16, 16, 16)):
    """The left half of a cat is bright, and the right half of a dog."""
    random = np.random.default_rng(0)
    for path in (root / d / c / f"{n}.{suffix}" for d in "abc" for c in ("cat", "dog") for n in range(5)):
        values = random.uniform(0, 0.4, (heights["abc".index(path.parts[-3])], 16))
        values[:, :8] += 0.6 * (path.parent.name == "cat")
        values[:, 8:] += 0.6 * (path.parent.name == "dog")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((values * top).astype(dtype)).save(path)
    return root


@pytest.mark.parametrize(
    ("top", "dtype", "suffix", "advice"),
    [(4095, np.uint16, "png", "[0, 4095]"), (1, np.float32, "tif", "[0, 1]")],
)
def test_deep_images_are_refused_until_their_range_is_set(top, dtype, suffix, advice, tmp_path, said):
    root = write_deep(tmp_path / "data", top, dtype, suffix)
    assert train(root, tmp_path / "run") == 2
    output = said()
    assert "pixel_range" in output and advice in output
    assert train(root, tmp_path / "run", steps=30, hparams={"pixel_range": [0, top]}) == 0
    assert records(tmp_path / "run")[-1]["env0_in_acc"] == 1
    images = domainbed_ext.load_model(tmp_path / "run").read_images(sorted((root / "a" / "cat").iterdir()))
    assert images.max() > 0.97 and images.min() < 0.03
    assert command("predict", model=tmp_path / "run", images=root / "a", output=tmp_path / "out.csv") == 0
    assert list(pd.read_csv(tmp_path / "out.csv")["class"]) == ["cat"] * 5 + ["dog"] * 5


def test_dim_and_constant_images_are_named_whatever_their_depth(tmp_path, said):
    assert train(write_deep(tmp_path / "dim", 2**13, np.uint16, "png"), tmp_path / "first") == 2
    assert "[0, 8191]" in said()
    root = write_deep(tmp_path / "masks", 8, np.uint8, "png")
    assert train(root, tmp_path / "second") == 2 and "allow_constant_images" in said()
    assert train(root, tmp_path / "second", hparams={"allow_constant_images": True}) == 0
    for number, path in enumerate(sorted(root.rglob("*.png"))):
        Image.new("L", (16, 16), number * 8).save(path)
    said()
    assert train(root, tmp_path / "shades") == 0 and "nearly constant" in said()


def advised_hparams(message):
    return json.loads(re.search(r"--hparams '(.*?)'", message)[1])


def advised_flag(message):
    name, values = re.search(r"--(pixel_range|pages|alpha_band)((?: -?[\d.]*\d| ignore)+)", message).groups()
    return {name: values.split()}


def save_twelve_bits(pixels, path):
    Image.fromarray(pixels[..., 0] * np.uint16(16)).save(path)


def save_floats(pixels, path):
    Image.fromarray(pixels[..., 0] / np.float32(256)).save(path)


def save_pages(pixels, path):
    first, *others = Image.fromarray(pixels).split()
    first.save(path, save_all=True, append_images=others)


def save_with_infrared(pixels, path):
    Image.fromarray(np.dstack([pixels, pixels[::-1, :, 0]])).save(path)


def copy_as(save, source, target, suffix=".tif"):
    for path in source.rglob("*.png"):
        copy = (target / path.relative_to(source)).with_suffix(suffix)
        copy.parent.mkdir(parents=True, exist_ok=True)
        save(np.asarray(Image.open(path).convert("RGB")), copy)
    return target


def probabilities(run, images, **flags):
    output = run.parent / "answers.csv"
    output.unlink(missing_ok=True)
    assert command("predict", model=run, images=images, output=output, **flags) == 0
    return pd.read_csv(output).select_dtypes(float).to_numpy()


@pytest.mark.parametrize(
    ("save", "suffix", "mode"),
    [
        (save_twelve_bits, ".tif", "L"),
        (save_floats, ".tif", "L"),
        (save_pages, ".tif", "RGB"),
        (save_with_infrared, ".tif", "RGB"),
        (save_with_infrared, ".png", "RGB"),
    ],
)
def test_following_a_refusals_advice_gives_the_results_of_ordinary_files(save, suffix, mode, tmp_path, said):
    plain = make_folder(tmp_path / "plain")
    for path in plain.rglob("*.png"):
        Image.open(path).convert(mode).save(path)
    odd = copy_as(save, plain, tmp_path / "odd", suffix)
    assert train(odd, tmp_path / "odd_run") == 2
    hparams = advised_hparams(said())
    inspecting = {"dataset": "ImageFolder", "data_dir": odd, "output_dir": tmp_path}
    assert command("inspect_data", **inspecting, hparams=TINY) == 1 and advised_hparams(said()) == hparams
    assert command("inspect_data", **inspecting, hparams=TINY | hparams) == 0
    assert train(odd, tmp_path / "odd_run", hparams=hparams) == train(plain, tmp_path / "run") == 0
    expected = probabilities(tmp_path / "run", plain / "art")
    assert np.array_equal(probabilities(tmp_path / "odd_run", odd / "art"), expected)

    said()
    assert command("predict", model=tmp_path / "run", images=odd / "art", output=tmp_path / "out.csv") == 2
    assert np.array_equal(probabilities(tmp_path / "run", odd / "art", **advised_flag(said())), expected)


def test_sites_may_differ_in_their_range(tmp_path, said):
    root = write_deep(tmp_path / "data", 4095, np.uint16, "png")
    shutil.copytree(write_deep(tmp_path / "full", 65535, np.uint16, "png") / "b", root / "b", dirs_exist_ok=True)
    assert train(root, tmp_path / "run") == 2 and advised_hparams(said()) == {
        "pixel_range": {"a": [0, 4095], "c": [0, 4095]}
    }
    assert train(root, tmp_path / "run", hparams={"pixel_range": [0, 4095]}) == 2
    assert train(root, tmp_path / "run", hparams=advised_hparams(said())) == 0
    assert records(tmp_path / "run")[0]["hparams"]["pixel_range"] == {"a": [0, 4095], "b": [0, 65535], "c": [0, 4095]}
    assert command("evaluate", model=tmp_path / "run") == 0


def refusal(lowest, highest, hparams, options=None):
    """Returns the message for a site of ten images whose values lie between these, or None if it is accepted."""
    findings, random = Findings(), np.random.default_rng(0)
    for top in np.resize(highest, 10):
        image = Image.fromarray(random.integers(lowest, top + 1, (16, 16), np.int32))
        findings.add("file", decoding.decode_image(image, 16, Reading.of(hparams, "site", options)))
    try:
        check_images({"site": findings}, hparams, options)
    except UserError as error:
        return str(error)
    return None


@pytest.mark.parametrize(
    ("lowest", "highest", "trained_with"),
    [(0, 16383, None), (-1024, 3000, None), (29_000, 31_000, None), (0, 1023, [0, 4095]), (0, 65535, [0, 4095])],
)
def test_a_new_site_in_another_range_is_refused_with_one_that_works(lowest, highest, trained_with):
    hparams = {"pixel_range": trained_with}
    advised = advised_flag(refusal(lowest, highest, hparams, PixelOptions()))["pixel_range"]
    low, high = map(float, advised)
    assert high - low < 1.3 * (highest - lowest)
    assert refusal(lowest, highest, hparams, PixelOptions([low, high])) is None


def test_a_range_that_is_meant_holds_and_a_site_of_two_ranges_is_refused():
    window = {"pixel_range": [-160, 240]}
    assert refusal(-1024, 3000, window) is None and refusal(-1024, 3000, window, PixelOptions()) is None
    assert refusal(0, 16383, {"pixel_range": [0, 65535]}) is None
    assert "allow_constant_images" in refusal(0, [4095, 65535, 65535], {})
    assert refusal(0, [4095, 65535, 65535], {"allow_constant_images": True}) is None
    assert "--pixel_range" in refusal(0, 4095, {"allow_constant_images": True}, PixelOptions())


def test_a_benchmark_is_not_refused_for_its_pages(tmp_path):
    root = layouts.build(tmp_path / "data", "PACS", "domainbed")
    path = next(path for path in sorted(root.rglob("*")) if path.is_file())
    picture("first").save(path, "GIF", save_all=True, append_images=[picture("second")])
    assert train(root, tmp_path / "run", dataset="PACS", steps=1) == 0


def test_images_that_only_their_misreading_makes_copies_get_the_advice_on_their_pixels(tmp_path, said):
    root = write_deep(tmp_path / "data", 4095, np.uint16, "png", heights=(128, 129, 130))
    assert train(root, tmp_path / "run", hparams={"allow_constant_images": True}) == 2 and "find_copies" in said()
    assert train(root, tmp_path / "run") == 2 and "[0, 4095]" in said()
    assert train(root, tmp_path / "run", hparams={"pixel_range": [0, 4095]}) == 0


@pytest.mark.parametrize(
    ("suffix", "content", "name"),
    [(".dcm", b"", "DICOM"), ("", bytes(128) + b"DICM", "DICOM"), (".nii.gz", b"", "NIfTI"), (".HEIC", b"", "HEIC")],
)
def test_files_of_other_types_are_named_and_their_conversions_train(suffix, content, name, data, tmp_path, said):
    root = copy_as(lambda _, path: path.write_bytes(content), data, tmp_path / "data", suffix)
    assert train(data, tmp_path / "plain") == 0
    assert train(root, tmp_path / "run") == 2 and name in said()
    assert command("predict", model=tmp_path / "plain", images=root / "art", output=tmp_path / "out.csv") == 2
    assert name in said()
    shutil.copytree(data, root, dirs_exist_ok=True)
    assert train(root, tmp_path / "run") == 0


def test_one_file_of_another_type_is_refused_until_it_is_converted_or_skipped(tmp_path, said):
    root = make_folder(tmp_path / "data")
    assert train(root, tmp_path / "earlier") == 0
    (root / "photo/cat/phone.HEIC").touch()
    assert command("evaluate", model=tmp_path / "earlier") == 0
    for classes in (None, ["cat", "dog", "fox"]):
        with pytest.raises(UserError, match=r"phone\.HEIC.*--skip_bad_files"):
            list_images(root, class_names=classes)
        assert len(list_images(root, ImageOptions(skip_bad_files=True), class_names=classes).paths) == 45
    said()
    assert train(root, tmp_path / "run") == 2 and "skip_bad_files" in said()
    assert train(root, tmp_path / "skipped", hparams={"skip_bad_files": True}) == 0
    write_picture(root / "photo/cat/phone.png")
    assert train(root, tmp_path / "run") == 0


@pytest.mark.parametrize(
    ("other", "image", "is_companion"),
    [
        ("IMG_1.MOV", "img_1.jpg", True),
        ("scan.dcm", "scan.dcm.png", True),
        ("head.nii.gz", "head_012.png", True),
        ("clip.mp4", "clip/001.jpg", True),
        ("a_mask.npy", "a.png", True),
        ("IMG_1.heic", "IMG_1_2.jpg", False),
        ("clip1.mp4", "clip12.jpg", False),
        ("a_2.npy", "a.png", False),
        ("cat/1.dcm", "dog/1.png", False),
    ],
)
def test_only_the_companions_of_images_are_passed_over(other, image, is_companion):
    assert other_types.unread([other, "notes.txt"], [image, "z.png"]) == ([] if is_companion else [other])


def test_a_file_of_another_type_is_named_whatever_it_is_called(tmp_path):
    (tmp_path / "scan.png").write_bytes(bytes(128) + b"DICM")
    assert "DICOM" in decoding.decode_image(tmp_path / "scan.png", 16).problem


@pytest.mark.parametrize("kind", ["AVIF", "WEBP", "PNG", "JPEG", "TIFF", "GIF", "BMP"])
def test_no_damage_to_a_file_gives_a_traceback(kind, tmp_path):
    if kind == "AVIF" and not features.check("avif"):
        pytest.skip("this Pillow reads no AVIF")
    content, random = io.BytesIO(), np.random.default_rng(0)
    picture("a", size=(64, 64)).save(content, kind)
    whole = content.getvalue()
    versions = [
        whole[:-60] + bytes(60),
        *(whole[:n] + bytes(8) + whole[n + 8 :] for n in random.integers(200, size=12)),
    ]
    for number, version in enumerate(versions):
        (tmp_path / str(number)).write_bytes(version)
    decoded = list(decoding.decode_all(tmp_path, list(map(str, range(len(versions)))), 16))
    assert all(image.problem if image.pixels is None else image.pixels.shape == (16, 16, 3) for image in decoded)


def test_a_file_that_could_not_be_opened_once_is_read_again(tmp_path, monkeypatch, said):
    root, real = make_folder(tmp_path / "data"), Image.open

    def refusing(path):
        if path == root / "art/cat/0.png":
            raise PermissionError("Permission denied")
        return real(path)

    with monkeypatch.context() as patch:
        patch.setattr(Image, "open", refusing)
        assert train(root, tmp_path / "run") == 2 and "Permission denied" in said()
    assert train(root, tmp_path / "run") == 0


def test_names_that_are_not_utf8_are_written_escaped(tmp_path):
    odd = os.fsdecode(b"caf\xe9")
    root, sweep = make_folder(tmp_path / "data", [odd, "b", "c"], ["cat", odd]), tmp_path / "sweep"
    assert launch(root, sweep, algorithms="VAUE", test_envs=2) == 0
    assert command("collect_results", input_dir=sweep, markdown=True, csv=True, html=True, latex=True) == 0
    assert all("udce9" in (sweep / f"results.{kind}").read_text() for kind in ("md", "csv", "html", "tex"))
    (run,) = sweep.glob("*/done")
    assert command("predict", model=run.parent, images=root / odd, output=tmp_path / "out.csv") == 0
    assert all("caf\\udce9" in path for path in pd.read_csv(tmp_path / "out.csv").path)
    assert command("evaluate", model=run.parent, output=tmp_path / "scores.json") == 0
    assert command("plot", "uncertainty", runs=run.parent, output=tmp_path / "figure", plugins="json") == 0
    assert command("inspect_data", dataset="ImageFolder", data_dir=root, output_dir=tmp_path, hparams=TINY) == 0
