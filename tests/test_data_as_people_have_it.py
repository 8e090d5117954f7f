"""Images, folders, lists and archives as they really come."""

import io
import os
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image, features

import domainbed_ext
from domainbed_ext.datasets import decoding
from domainbed_ext.datasets.index import Part
from domainbed_ext.errors import UserError
from tests import layouts
from tests.helpers import TINY, command, index_of, launch, make_folder, picture, records, train, write_picture


def write_deep(root, top, dtype, suffix):
    """The left half of a cat is bright, and the right half of a dog."""
    random = np.random.default_rng(0)
    for path in (root / d / c / f"{n}.{suffix}" for d in "abc" for c in ("cat", "dog") for n in range(5)):
        values = random.uniform(0, 0.4, (16, 16))
        values[:, :8] += 0.6 * (path.parent.name == "cat")
        values[:, 8:] += 0.6 * (path.parent.name == "dog")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((values * top).astype(dtype)).save(path)
    return root


@pytest.mark.parametrize(
    ("top", "dtype", "suffix", "advice"),
    [(4095, np.uint16, "png", "[0, 4095]"), (1023, np.uint16, "tif", "[0, 1023]"), (1, np.float32, "tif", "[0, 1]")],
)
def test_deep_images_are_refused_until_their_range_is_set(top, dtype, suffix, advice, tmp_path, said):
    root = write_deep(tmp_path / "data", top, dtype, suffix)
    assert train(root, tmp_path / "run") == 2
    output = said()
    assert "pixel_range" in output and advice in output
    assert command("inspect_data", dataset="ImageFolder", data_dir=root, output_dir=tmp_path, hparams=TINY) == 1
    assert "No problem files" not in said()
    assert train(root, tmp_path / "run", steps=30, hparams={"pixel_range": [0, top]}) == 0
    assert records(tmp_path / "run")[-1]["env0_in_acc"] == 1
    images = domainbed_ext.load_model(tmp_path / "run").read_images(sorted((root / "a" / "cat").iterdir()))
    assert images.max() > 0.97 and images.min() < 0.03
    assert command("predict", model=tmp_path / "run", images=root / "a", output=tmp_path / "out.csv") == 0
    assert list(pd.read_csv(tmp_path / "out.csv")["class"]) == ["cat"] * 5 + ["dog"] * 5


def test_dim_and_constant_images_are_named_whatever_their_depth(tmp_path, said):
    assert train(write_deep(tmp_path / "dim", 2**13, np.uint16, "png"), tmp_path / "first") == 0
    assert "lose contrast" in said()
    root = write_deep(tmp_path / "masks", 2, np.uint8, "png")
    assert train(root, tmp_path / "second") == 2 and "allow_constant_images" in said()
    assert train(root, tmp_path / "second", hparams={"allow_constant_images": True}) == 0
    for number, path in enumerate(sorted(root.rglob("*.png"))):
        Image.new("L", (16, 16), number % 10 * 25).save(path)
    said()
    assert train(root, tmp_path / "shades") == 0 and "nearly constant" in said()


@pytest.mark.parametrize(
    ("training", "other", "part"),
    [("Training", "Testing", Part.TEST), ("seg_train", "seg_test", Part.TEST), ("TrainSet", "val2017", Part.VAL)],
)
def test_split_folders_are_never_classes(training, other, part, tmp_path):
    for domain in "ab":
        make_folder(tmp_path / domain, [training, other])
    index = index_of("ImageFolder", tmp_path)
    assert index.classes == ["cat", "dog", "fox"] and set(index.domains[0].parts) == {Part.TRAIN, part}


def test_other_layouts_that_would_give_meaningless_classes_are_named(tmp_path):
    with pytest.raises(UserError, match="are splits, and hold no class folders"):
        index_of("ImageFolder", make_folder(tmp_path / "flat", "ab", ["Train", "Test"]))
    with pytest.raises(UserError, match="are splits, not domains"):
        index_of("ImageFolder", make_folder(tmp_path / "top", ["Training", "Testing"]))
    for domain in "ab":
        make_folder(tmp_path / "folds" / domain, ["fold1", "fold2"])
    assert "each holds the same folders (cat, dog, fox)" in index_of("ImageFolder", tmp_path / "folds").notes[-1]
    assert index_of("ImageFolder", make_folder(tmp_path / "vehicles", "ab", ["car", "train"])).classes == [
        "car",
        "train",
    ]


@pytest.mark.parametrize("classes", [["test_negative", "test_positive"], ["electric_train", "steam_train"]])
def test_classes_with_a_splits_word_in_their_names_stay_classes(classes, tmp_path):
    for domain in ("source_train", "target_test"):
        for name in classes:
            make_folder(tmp_path / domain, [name], [f"{name}_patient"])
    assert index_of("ImageFolder", tmp_path).classes == classes


def test_images_that_are_left_out_are_named_and_a_looping_link_is_refused(tmp_path):
    root = make_folder(tmp_path, classes=["cat", "dog", "splits"])
    write_picture(root / "stray.png")
    notes = " ".join(index_of("ImageFolder", root).notes)
    assert str(root / "art" / "splits") in notes and "stray.png" in notes
    (root / "art" / "cat" / "again").symlink_to(root / "art")
    with pytest.raises(UserError, match="link to a folder above it"):
        index_of("ImageFolder", root)


@pytest.mark.parametrize(
    ("given", "held_out", "warns"),
    [("1", "2", True), ("name:1", "1", False), ("index:1", "2", False), ("3", "3", False)],
)
def test_domains_that_are_named_by_numbers(given, held_out, warns, tmp_path, said):
    assert train(make_folder(tmp_path / "data", "123"), tmp_path / "run", test_envs=given, steps=1) == 0
    output = said()
    assert f"Target domain {held_out}:" in output and ("Write name:1" in output) == warns


def test_an_archive_with_two_copies_is_refused_until_one_is_chosen_and_its_lists_are_installed(tmp_path, said):
    source = layouts.build(tmp_path / "source", "PACS", "domainbed")
    shutil.move(source / "PACS" / "splits", source / "pacs_label")
    for copy in ("dct2_images/dct2_images", "pacs_data/pacs_data"):
        shutil.copytree(source / "PACS", source / copy)
    shutil.rmtree(source / "PACS")
    write_picture(source / "dct2_images/dct2_images/photo/dog/d2_c1_0.png", "transformed")
    flags = {"data_dir": tmp_path / "data", "datasets": "PACS", "archive": shutil.make_archive(source, "zip", source)}
    assert command("download", **flags) == 1 and not (tmp_path / "data" / "PACS").exists()
    output = said()
    assert "dct2_images/dct2_images and pacs_data/pacs_data" in output and "--archive_folder" in output
    assert command("download", **flags, archive_folder="pacs_data") == 0
    assert "Not installed, of what the archive holds: 60 files, as dct2_images/dct2_images" in said()
    file = "photo/dog/d2_c1_0.png"
    assert (tmp_path / "data/PACS" / file).read_bytes() == (source / "pacs_data/pacs_data" / file).read_bytes()
    assert (index_of("PACS", tmp_path / "data", split="official").domains[0].parts == Part.VAL).sum() == 3


@pytest.mark.parametrize(
    ("images", "lists", "train_ending", "val_ending"),
    [
        ("PACS/kfold", "PACS/datalists", "_train.txt", "_val.txt"),
        ("PACS/pacs_data/pacs_data", "PACS/pacs_label", "_train_kfold.txt", "_crossval_kfold.txt"),
        (
            "PACS/Raw images/kfold",
            "PACS/Train val splits and h5py files pre-read",
            "_train_kfold.txt",
            "_crossval_kfold.txt",
        ),
        ("pacs", "correct_txt_lists", "_train_kfold.txt", "_crossval_kfold.txt"),
        ("PACS", "PACS", "_train.txt", "_crossval.txt"),
    ],
)
def test_pacs_as_public_repositories_lay_it_out(images, lists, train_ending, val_ending, tmp_path):
    usual, root = layouts.build(tmp_path / "usual", "PACS", "domainbed"), tmp_path / "theirs"
    shutil.copytree(usual / "PACS", root / images, ignore=shutil.ignore_patterns("splits"))
    (root / lists).mkdir(exist_ok=True)
    for domain in layouts.PACS:
        for ours, theirs in (("_train_kfold.txt", train_ending), ("_crossval_kfold.txt", val_ending)):
            shutil.copy(usual / "PACS/splits" / f"{domain}{ours}", root / lists / f"{domain}{theirs}")
    expected, found = (
        [(d.paths, d.parts.tolist()) for d in index_of("PACS", r, split="official").domains] for r in (usual, root)
    )
    assert found == expected


@pytest.mark.parametrize("removed", [["train", "crossval"], ["crossval"], []])
def test_vlcs_has_every_image_once_whichever_folders_it_comes_with(removed, tmp_path):
    root = layouts.build(tmp_path, "VLCS", "dassl")
    for folder in (folder for name in removed for folder in root.glob(f"VLCS/*/{name}")):
        shutil.rmtree(folder)
    for domain in index_of("VLCS", root).domains:
        assert len(domain) == len({path.rpartition("/")[2] for path in domain.paths}) == 25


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


def test_a_model_scales_uint8_images_and_refuses_other_ranges(data, tmp_path):
    assert train(data, tmp_path) == 0
    model, pixels = domainbed_ext.load_model(tmp_path), torch.randint(256, (3, 3, 16, 16), dtype=torch.uint8)
    torch.testing.assert_close(model.predict(pixels), model.predict(pixels / 255))
    for wrong in (pixels.float(), (pixels / 255 - 0.45) / 0.22):
        with pytest.raises(UserError, match=r"floats in \[0, 1\]"):
            model.predict(wrong)
