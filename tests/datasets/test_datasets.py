"""The benchmarks in each layout, their split lists, and the datasets that are made here."""

import shutil
import struct

import numpy as np
import pytest
import torch
from PIL import Image

from domainbed_ext import datasets, hparams_registry
from domainbed_ext.datasets.benchmarks import split_lists
from domainbed_ext.datasets.domain_split import split_domain
from domainbed_ext.datasets.images import digests
from domainbed_ext.datasets.index import Part
from domainbed_ext.errors import UserError
from domainbed_ext.utils import limits
from tests.support import layouts
from tests.support.helpers import command, index_of, launch, make_folder, needs_shared, unpack_shared, write_picture

ALL_LAYOUTS = [(dataset, layout) for dataset, known in layouts.LAYOUTS.items() for layout in known]


def load(name, root, test_envs=(0,), **overrides):
    hparams = hparams_registry.resolve("ERM", name, 0, 0, overrides)
    return datasets.get_dataset_class(name)(str(root), list(test_envs), hparams)


def official(dataset, env, is_target):
    split = split_domain(dataset, env, is_target, "official", 0, 0.2)
    paths = dataset.index.domains[env].paths
    return [sorted({int(paths[position][-5]) for position in part}) for part in (split.inner, split.out)]


@pytest.mark.parametrize(("name", "layout"), ALL_LAYOUTS)
def test_every_layout_gives_each_image_its_domain_class_and_place(tmp_path, name, layout):
    dataset = load(name, layouts.build(tmp_path, name, layout), backbone="convnet")
    assert dataset.class_names == layouts.classes(name)
    assert len(dataset) == datasets.num_environments(name) == len(dataset.ENVIRONMENTS)
    for env, domain in enumerate(dataset.index.domains):
        expected = [(f"d{env}_c{c}_{n}.png", c) for c in range(dataset.num_classes) for n in range(layouts.PER_CLASS)]
        assert [
            (path.split("/")[-1], label) for path, label in zip(domain.paths, domain.labels, strict=True)
        ] == expected
    x, y = dataset[1][len(dataset[1]) - 1]
    assert isinstance(dataset[1], torch.utils.data.Dataset)
    assert (x.shape, y) == (dataset.input_shape, dataset.num_classes - 1)


@pytest.mark.parametrize(("name", "layout"), ALL_LAYOUTS)
def test_every_layouts_official_split(tmp_path, name, layout):
    dataset = load(name, layouts.build(tmp_path, name, layout), split="official", backbone="convnet")
    if name in ("PACS", "miniDomainNet") or layouts.LAYOUTS[name][layout][2]:
        assert official(dataset, 1, False) == [[0, 1, 3] if name == "VLCS" else [0, 1, 3, 4], [2]]
        assert official(dataset, 0, True)[0] == ([2] if name == "miniDomainNet" else [0, 1, 2, 3, 4])
    elif name == "OfficeHome":
        split = split_domain(dataset, 1, False, "official", 0, 0.2)
        assert (len(split.inner), len(split.out)) == (14, 1)
        assert len(split_domain(dataset, 0, True, "official", 0, 0.2).inner) == 15
    else:
        with pytest.raises(UserError, match="Google Drive id" if name == "VLCS" else "no official split"):
            official(dataset, 1, False)


@pytest.mark.parametrize("name", ["PACS", "OfficeHome", "VLCS"])
def test_layouts_share_a_fingerprint(tmp_path, name):
    indexes = [index_of(name, layouts.build(tmp_path / layout, name, layout)) for layout in layouts.LAYOUTS[name]]
    assert len({index.fingerprint([[]] * 4) for index in indexes}) == 1


def test_of_two_copies_the_official_split_takes_the_one_that_has_it(tmp_path):
    for layout in ("domainbed", "dassl"):
        layouts.build(tmp_path, "OfficeHome", layout)
    homes = [
        index_of("OfficeHome", tmp_path, split=split).domains[0].folder.parent.name
        for split in ("domainbed", "official")
    ]
    assert homes == ["office_home", "office_home_dg"]


@needs_shared
def test_the_real_lists(tmp_path):
    real = unpack_shared("split_lists.tar.gz", tmp_path) / "lists"
    for line in {line for path in (real / "pacs").glob("*test*") for line in path.read_text().splitlines()}:
        path = tmp_path / "PACS" / line.split()[0]
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    index = index_of("PACS", tmp_path, split="official", split_dir=str(real / "pacs"))
    parts = np.concatenate([domain.parts for domain in index.domains])
    assert ((parts == Part.TRAIN).sum(), (parts == Part.VAL).sum(), index.notes) == (8977, 1014, [])

    deleted = set((real / "domain_net_duplicates.txt").read_text().split())
    listed = [line.split()[0] for path in (real / "splits_mini").iterdir() for line in path.read_text().splitlines()]
    for folder in {path.rpartition("/")[0] for path in listed}:
        (tmp_path / "domain_net" / folder).mkdir(parents=True)

    def create(paths):
        for path in paths:
            open(f"{tmp_path}/domain_net/{path}", "w").close()

    create(set(listed) - deleted)
    with pytest.raises(UserError, match=r"2,727 absent files.*DomainBed's download.*allow_missing_files"):
        index_of("miniDomainNet", tmp_path, split_dir=str(real / "splits_mini"))
    create(set(listed) & deleted)
    index = index_of("miniDomainNet", tmp_path, split_dir=str(real / "splits_mini"))
    assert (sum(map(len, index.domains)), len(index.classes)) == (140_006, 126)
    assert [int((domain.parts == Part.VAL).sum()) for domain in index.domains] == [630] * 4
    assert not any("published" in note for note in index.notes)
    shutil.rmtree(tmp_path / "domain_net")


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: "\ufeff" + text,
        lambda text: text.replace(".png ", ".png\t"),
        lambda text: "\n" + text.replace("\n", "  \n\n"),
        lambda text: text.replace("/", "\\"),
        lambda text: text.rstrip(),
        lambda text: text.replace("photo/", "/home/my data/kfold/photo/"),
        lambda text: text.replace(" 1\n", " 0\n").replace(" 2\n", " 1\n").replace(" 3\n", " 2\n"),
    ],
)
def test_lists_as_people_save_them_read_as_clean_ones(tmp_path, change):
    clean = "photo/alarm clock/a b.png 1\nphoto/dog/c.png 2\nphoto/house/d.png 3\n"
    (tmp_path / "list.txt").write_bytes(change(clean).encode())
    assert split_lists.read_split_list(tmp_path / "list.txt") == [
        ("alarm clock", "a b.png"),
        ("dog", "c.png"),
        ("house", "d.png"),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a/dog/x.png 1\na/dog/y.png\n", "line 2: expected"),
        (b"a/dog/x.png 1\na/cat/y.png 1\n", "line 2: label 1"),
        (b"a/dog/x.png 1\na/dog/y.png 2\n", "line 2: label 2"),
        ("a/dog/x.png 1\n".encode("utf-16"), "not UTF-8"),
        (b"\n", "lists no images"),
    ],
)
def test_a_bad_list_is_named_with_its_line(tmp_path, content, message):
    (tmp_path / "list.txt").write_bytes(content)
    with pytest.raises(UserError, match=message):
        split_lists.read_split_list(tmp_path / "list.txt")


def test_a_huge_list_is_refused_unread(tmp_path):
    with (tmp_path / "list.txt").open("wb") as file:
        file.truncate(limits.LIST_BYTES + 1)
    with pytest.raises(UserError, match="the limit"):
        split_lists.read_split_list(tmp_path / "list.txt")


def test_lists_that_name_absent_files_overlap_or_are_absent(tmp_path):
    layouts.build(tmp_path, "PACS", "dassl")
    for number in (0, 1):
        (tmp_path / f"pacs/images/photo/dog/d2_c1_{number}.png").unlink()
    with pytest.raises(UserError, match=r"2 absent files: photo/dog/d2_c1_0\.png"):
        index_of("PACS", tmp_path, split="official")
    assert len(index_of("PACS", tmp_path, split="official", allow_missing_files=True).domains[2]) == 13
    splits = tmp_path / "pacs" / "splits"
    shutil.copy(splits / "cartoon_train_kfold.txt", splits / "cartoon_crossval_kfold.txt")
    with pytest.raises(UserError, match="is in both"):
        index_of("PACS", tmp_path, split="official")
    shutil.rmtree(splits)
    with pytest.raises(UserError, match=r"Dassl's copy of PACS.*split_dir"):
        index_of("PACS", tmp_path, split="official")


def test_clutter_moves_no_domain_class_or_image(tmp_path):
    before = index_of("ImageFolder", make_folder(tmp_path))
    for path in (
        "__MACOSX/art/cat/a.png",
        ".ipynb_checkpoints/x/a.png",
        "splits/x/a.png",
        "art/.git/a.png",
        "art/cat/._0.png",
    ):
        write_picture(tmp_path / path)
    for path in ("art/cat/Thumbs.db", "art/.DS_Store", "README.txt"):
        (tmp_path / path).touch()
    after = index_of("ImageFolder", tmp_path)
    assert [(d.name, d.stamp) for d in after.domains] == [(d.name, d.stamp) for d in before.domains]
    assert after.classes == before.classes
    assert len(after.notes) == 1 and after.notes[0].endswith(f": {tmp_path / 'splits'}.")


def test_a_missing_class_keeps_the_labels_and_is_reported_as_are_ignored_files(tmp_path):
    shutil.rmtree(make_folder(tmp_path) / "photo" / "cat")
    (tmp_path / "sketch" / "dog").rename(tmp_path / "sketch" / "Dog")
    (tmp_path / "art" / "cat" / "phone.heic").touch()
    write_picture(tmp_path / "art" / "cat" / "holiday" / "UPPER.JPG")
    index = index_of("ImageFolder", tmp_path)
    assert index.classes == ["cat", "dog", "fox"]
    assert [np.bincount(domain.labels).tolist() for domain in index.domains] == [[6, 5, 5], [0, 5, 5], [5, 5, 5]]
    assert "phone.heic" in index.notes[0] and "photo has no images of" in index.notes[1] and "cat" in index.notes[1]


def test_classes_that_differ_in_case_alone_and_a_class_named_train_stay_classes(tmp_path):
    assert index_of("ImageFolder", make_folder(tmp_path, classes=("A", "a", "train"))).classes == ["A", "a", "train"]


@pytest.mark.parametrize(
    ("name", "domains", "message"),
    [
        ("ImageFolder", ["only"], "two domains or more"),
        ("ImageFolder", ["train/a", "val/a"], "train, val.* splits"),
        ("ImageFolder", ["a/train", "a/val", "a", "b"], "train, val.*cat, dog"),
        ("PACS", ["PACS/photo", "PACS/sketch"], "PACS: art_painting, cartoon"),
        ("PACS", ["other"], "scripts.download --data_dir"),
    ],
)
def test_a_wrong_folder_is_explained(tmp_path, name, domains, message):
    with pytest.raises(UserError, match=message):
        index_of(name, make_folder(tmp_path, domains, per_class=1))


def test_output_is_kept_out_of_a_users_images(tmp_path, said, monkeypatch):
    monkeypatch.chdir(make_folder(tmp_path))
    before = sorted(tmp_path.rglob("*"))
    assert command("train", dataset="ImageFolder", data_dir=".") == 2
    assert command("inspect_data", dataset="ImageFolder", data_dir=tmp_path) == 2
    assert launch(".", tmp_path / "art" / "runs") == 2
    assert said().count("is inside --data_dir") == 3 and sorted(tmp_path.rglob("*")) == before


def test_counts_that_differ_from_the_published_ones_warn(tmp_path, caplog):
    load("PACS", layouts.build(tmp_path, "PACS", "domainbed"))
    assert "art_painting has 15 images here, and 2,048 as published" in caplog.text


def test_no_handwritten_digit_is_in_two_demo_domains():
    index = index_of("DemoDigits", ".")
    names = [path.split("/")[1] for domain in index.domains for path in domain.paths]
    assert len(names) == len(set(names)) == 1797 + 600
    assert (index.classes, index.notes) == (list("0123456789"), [])


def test_the_demos_files_are_the_same_on_every_machine():
    index = index_of("DemoDigits", ".")
    assert digests.content_fingerprint(index, with_parts=False) == "ee39073a9f5a"
    with Image.open(index.domains[1].file(0)) as image:
        image.verify()


def test_the_mnist_datasets(tmp_path):
    raw = tmp_path / "MNIST" / "raw"
    raw.mkdir(parents=True)
    bar = np.zeros((28, 28), np.uint8)
    bar[4:24, 13:15] = 255
    for half in ("train", "t10k"):
        (raw / f"{half}-images-idx3-ubyte").write_bytes(struct.pack(">4i", 2051, 3000, 28, 28) + bar.tobytes() * 3000)
        (raw / f"{half}-labels-idx1-ubyte").write_bytes(struct.pack(">2i", 2049, 3000) + bytes([3]) * 3000)
    torch.manual_seed(0)
    for domain, agreement in zip(load("ColoredMNIST", tmp_path).datasets, (0.9, 0.8, 0.1), strict=True):
        x, y = domain.tensors
        assert y.float().mean() == pytest.approx(0.75, abs=0.03)
        assert (x.sum((2, 3)).argmax(1) == y).float().mean() == pytest.approx(agreement, abs=0.03)
    rotated = load("RotatedMNIST", tmp_path)
    expected = np.asarray(Image.fromarray(bar).rotate(45, Image.Resampling.BILINEAR)) / 255
    assert (len(rotated), len(rotated[3])) == (6, 1000)
    assert np.abs(rotated[3][0][0][0].numpy() - expected).max() < 0.01
    assert command("train", dataset="ColoredMNIST", data_dir=raw, output_dir=tmp_path / "run") == 2
