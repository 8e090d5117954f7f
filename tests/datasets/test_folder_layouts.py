"""Folders and archives, as they are really laid out."""

import shutil

import pytest

from domainbed_ext.datasets import DomainList
from domainbed_ext.datasets.index import Part
from domainbed_ext.errors import UserError
from tests.support import layouts
from tests.support.helpers import command, index_of, make_folder, train, write_picture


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
    with pytest.raises(UserError, match=r"Test, Train.* splits"):
        index_of("ImageFolder", make_folder(tmp_path / "flat", "ab", ["Train", "Test"]))
    with pytest.raises(UserError, match=r"Testing, Training.* splits"):
        index_of("ImageFolder", make_folder(tmp_path / "top", ["Training", "Testing"]))
    for domain in "ab":
        make_folder(tmp_path / "folds" / domain, ["fold1", "fold2"])
    assert "(cat, dog, fox)" in index_of("ImageFolder", tmp_path / "folds").notes[-1]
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
    with pytest.raises(UserError, match="again is a link"):
        index_of("ImageFolder", root)


def test_a_number_that_is_another_domains_name_is_refused_with_both_spellings(tmp_path, said):
    data = make_folder(tmp_path / "data", "123")
    assert train(data, tmp_path / "run", test_envs="1", steps=1) == 2
    output = said()
    assert "name:1" in output and "index:1" in output
    assert train(data, tmp_path / "run", test_envs="index:1", steps=1) == 0 and "Target domain 2:" in said()


@pytest.mark.parametrize(
    ("names", "given", "env"),
    [
        ("1 2 3", "name:1", 0), ("1 2 3", "index:1", 1), ("1 2 3", "3", 2), ("1 2 3", 0, 0), ("0 1 2", "1", 1),
        ("1 2 3", 1, None), ("01 02 03", "1", None), ("01 02 03", "02", None), ("0 1 10 2", "2", None),
    ],
)  # fmt: skip
def test_domains_that_are_named_by_numbers(names, given, env):
    domains = DomainList("Sites", names.split(), names.split())
    if env is None:
        with pytest.raises(UserError, match=f"name:{given}"):
            domains.resolve_targets([given])
    else:
        assert domains.resolve_targets([given]) == [env]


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
    assert "60 files, as dct2_images/dct2_images" in said()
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
